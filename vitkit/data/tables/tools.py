"""The files that labelling tools export, as tables. Each reader gives None for a file that is not its tool's."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..splits import split_named
from .columns import DETECTION_CURE
from .grids import GridRow, table_of_records
from .table import Rows

_Object = dict[str, Any]
_LABEL_STUDIO_LOG = "annotation_id", "created_at", "updated_at", "lead_time", "agreement"
_VERTEX_USE = "aiplatform.googleapis.com/ml_use"


def read_json_export(path: Path, records: list[_Object]) -> Rows | None:
    try:
        return _label_studio(path, records) or _fiftyone(path, records) or _vertex_lines(path, records)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is a labelling tool's export, but not whole ({error!r}); export it again") from None


def _label_studio(path: Path, tasks: list[_Object]) -> Rows | None:
    """The full JSON export. Each question is a column, and each annotation a row."""
    if not (isinstance(tasks[0].get("data"), dict) and "annotations" in tasks[0]):
        return None
    records, numbers, questions = [], [], dict[str, None]()
    for number, task in enumerate(tasks, 1):
        annotations = [each["result"] for each in task["annotations"] if not each.get("was_cancelled")]
        for results in annotations or [[]]:
            if any(each["type"].endswith("labels") for each in results):  # rectanglelabels, polygonlabels, ...
                raise _marks_objects(path)
            values = {each["from_name"]: each["value"] for each in results}
            answers = {question: value["choices"] for question, value in values.items() if "choices" in value}
            questions |= dict.fromkeys(answers)
            records.append((task["data"], answers))
            numbers.append(number)
    if not questions:
        raise ValueError(f"{path} holds no annotation with choices; label the images with a Choices tag")
    unanswered = dict.fromkeys(["annotator", *questions])
    table = table_of_records(path, [given | unanswered | answers for given, answers in records], numbers)
    return Rows(table.cells, numbers, "task", label_columns=list(questions), may_lack_labels=True)


def label_studio_table(path: Path, table: Rows) -> Rows:
    """Its CSV and JSON-MIN exports, where one choice is bare and several are an object. Any other table is kept."""
    columns = {name: [_choices_in(cell) for cell in cells] for name, cells in table.cells.items()}
    if not columns.keys() >= {"annotation_id", "annotator"}:
        return Rows(columns, table.lines, table.unit)
    if any("original_width" in str(cell) for cells in columns.values() for cell in cells):
        raise _marks_objects(path)
    kept = {name: cells for name, cells in columns.items() if name not in _LABEL_STUDIO_LOG}
    return Rows(kept, table.lines, table.unit, may_lack_labels=True)


def _choices_in(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith('{"choices"'):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return cell
    return cell["choices"] if isinstance(cell, dict) and "choices" in cell else cell


def _fiftyone(path: Path, records: list[_Object]) -> Rows | None:
    """labels.json maps each file's stem to a class, a class's number, an object that holds one, or a list of those."""
    if len(records) > 1 or not isinstance(records[0].get("labels"), dict) or records[0].keys() - {"classes", "labels"}:
        return None
    classes = records[0].get("classes")

    def named(target: Any) -> Any:
        if isinstance(target, list):
            return [named(each) for each in target]
        if isinstance(target, dict):
            if "bounding_box" in target:
                raise _marks_objects(path)
            return named(target["label"])
        return _class_at(target, classes, str(path)) if classes and str(target).isdecimal() else target

    return _table([(stem, named(target), None) for stem, target in records[0]["labels"].items()], "entry")


def _vertex_lines(path: Path, records: list[_Object]) -> Rows | None:
    if "imageGcsUri" not in records[0]:
        return None
    rows = []
    for record in records:
        if record.get("boundingBoxAnnotations"):
            raise _marks_objects(path)
        annotations = record.get("classificationAnnotations") or [record.get("classificationAnnotation")]
        names = [each["displayName"] for each in annotations if each]
        rows.append((record["imageGcsUri"], names or None, record.get("dataItemResourceLabels", {}).get(_VERTEX_USE)))
    return _table(rows, "entry")


def vertex_rows(path: Path, rows: list[GridRow]) -> Rows | None:
    """Its CSV has no header. A row is [use,] gs://address, and any number of labels."""
    found = []
    for _, cells in rows:
        use, address, *labels = ["", *cells] if cells[0].startswith("gs://") else [*cells, ""]
        if not address.startswith("gs://") or not (use.lower() in ("", "unassigned") or split_named(use)):
            return None
        if sum(bool(re.fullmatch(r"[01]?\.\d+|[01]", label)) for label in labels[1:]) >= 4:
            raise _marks_objects(path)
        found.append((address, list(filter(None, labels)) or None, use))
    has_split_last = all(labels and len(labels) > 1 and split_named(labels[-1]) for _, labels, _ in found)
    return None if has_split_last else _table(found, "line", [line for line, _ in rows])


def numbered_list(path: Path, rows: list[GridRow], classes: list[str]) -> Rows | None:
    """An ImageNet-style list, as CVAT writes it: each file with its classes' places in synsets.txt."""
    if not all(cell.isdecimal() for _, cells in rows for cell in cells[1:]):
        return None
    found = [
        (file, [_class_at(number, classes, f"{path} line {line}") for number in numbers] or None, None)
        for line, (file, *numbers) in rows
    ]
    return _table(found, "line", [line for line, _ in rows])


def read_cvat(path: Path) -> Rows:
    """CVAT for images 1.1, where an image's labels are its tags."""
    try:
        images = ElementTree.parse(path).findall("image")
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"{path} is not valid XML ({error}); export it again") from None
    tags = [[tag.get("label") for tag in image.findall("tag")] for image in images]
    if not any(tags):
        if any(map(len, images)):
            raise _marks_objects(path)
        raise ValueError(f"{path} tags no images; export them as CVAT for images 1.1, or list them in a CSV")
    rows = [(image.get("name"), its or None, image.get("subset")) for image, its in zip(images, tags, strict=True)]
    return _table(rows, "image")


def _table(rows: Sequence[tuple[Any, Any, str | None]], unit: str, lines: list[int] | None = None) -> Rows:
    """Rows of an image, its labels or None, and the tool's name for its split."""
    columns = {"image": [row[0] for row in rows], "label": [row[1] for row in rows]}
    splits = [split_named(row[2] or "") for row in rows]
    if any(splits):
        columns["split"] = [split or "train" for split in splits]
    return Rows(columns, lines or list(range(1, len(rows) + 1)), unit, may_lack_labels=True)


def _class_at(number: str, classes: list[str], where: str) -> str:
    if len(number) > 9 or int(number) >= len(classes):
        raise ValueError(f"{where} has the class {number}, but {len(classes)} are named; number them from 0")
    return classes[int(number)]


def _marks_objects(path: Path) -> ValueError:
    return ValueError(f"{path} marks objects, as a detection set does; {DETECTION_CURE}")
