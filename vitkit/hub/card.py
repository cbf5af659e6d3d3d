"""A model's own README.md."""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData, hf_hub_url, metadata_load

from ..data.splits import LabelledData, Split
from ..modeling import ViTForImageClassification
from ..ownership import CARD, CONFUSION_CHART, CURVES_CHART, LICENCE, is_our_card
from ..presets import PRESETS
from ..repository import find_file
from ..task import Task
from ..text import markdown, printable

_METRICS = {"accuracy": "Accuracy", "f1": "Macro F1", "top5_accuracy": "Top-5 accuracy"}
_USE_SECTION = re.compile(r"^## Use\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Lineage:
    """The Hub model that the weights descend from, and its licence, which binds them too."""

    base_model: str | None
    licence: dict[str, Any]  # as card metadata


@dataclass(frozen=True)
class Training:
    data: LabelledData
    trained_on: Split | None
    scored_on: Split | None
    record: dict[str, Any]  # run.json
    results: dict[str, Any]
    used_settings: dict[str, Any]  # the part of the recipe that had an effect


def write_card(folder: Path, name: str, model: ViTForImageClassification, training: Training) -> None:
    data, settings, results = training.data, training.record["settings"], training.results
    lineage = _lineage(settings["model"], folder)
    has_top5 = "top5_accuracy" in results and model.config.num_labels > 5
    metadata = ModelCardData(
        base_model=lineage.base_model,
        datasets=[data.hub_id.partition(":")[0]] if data.hub_id else None,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit", "vision-transformer", "image-classification"],
        metrics=["accuracy", "f1"] if training.scored_on else None,
        model_name=printable(name),
        eval_results=_eval_results(training, has_top5) if training.scored_on else None,
        **lineage.licence,
    )
    card = _render(
        "card.md.jinja",
        metadata=metadata.to_yaml(line_break="\n"),
        name=name,
        use=_use_section("vitkit", name),
        licence=lineage.licence.get("license"),
        scratch=settings["model"] in PRESETS,
        config=model.config,
        parameters=model.num_parameters(),
        size=model.image_processor.output_size,
        crops=model.image_processor.do_center_crop,
        trained_counts=training.trained_on.counts() if training.trained_on else {},
        per_class=results.get("per_class", {}),
        multi_label=data.task is Task.MULTI_LABEL,
        has_top5=has_top5,
        has_curves=(folder / CURVES_CHART).exists(),
        settings=settings,
        **vars(training),
    )
    (folder / CARD).write_text(card, "utf-8")


def write_optimized_card(folder: Path, name: str, source: str, result: dict[str, Any]) -> None:
    lineage = _lineage(source, folder)
    metadata = ModelCardData(
        base_model=lineage.base_model,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit"],
        **lineage.licence,
    )
    values = {"source": source, "result": result, "use": _use_section("vitkit", name)}
    card = _render("optimized.md.jinja", metadata=metadata.to_yaml(line_break="\n"), **values)
    (folder / CARD).write_text(card, "utf-8")


def exported_card(source: str | Path, library: str, name: str, note: str = "") -> str | None:
    """The model's card, if it has one. In one of ours, the instructions become those for the other library."""
    file = find_file(source, CARD)
    if file is None:
        return None
    card = file.read_text("utf-8", "replace")
    if not is_our_card(card.encode()):
        return card
    card = card.replace(
        "\nlibrary_name: transformers\n", f"\nlibrary_name: {library.replace('standalone', 'onnx')}\n", 1
    )
    section = _use_section(library, name) + (f"\n{note} The results below are the original's.\n\n" if note else "\n")
    return _USE_SECTION.sub(lambda _: section, card, count=1)


def copy_card(source: str | Path, folder: Path, library: str, name: str, note: str) -> None:
    """With the charts and the licence that it links to."""
    card = exported_card(source, library, name, note)
    if card is None:
        return
    (folder / CARD).write_text(card, "utf-8")
    for linked in CONFUSION_CHART, CURVES_CHART, LICENCE:
        file = find_file(source, linked) if linked in card else None
        if file:
            shutil.copyfile(file, folder / linked)


def for_repository(card: str, repo: str) -> str:
    """The card with its examples loading the copy on the Hub."""
    card = re.sub(r'(?m)^repo = "local-dir:.*"$', f"repo = 'hf-hub:{repo}'", card)
    return re.sub(r'(?m)^repo = ".*"$', f'repo = "{repo}"', card)


def _use_section(library: str, name: str) -> str:
    location = f"local-dir:{name}" if library == "timm" else name
    literal = json.dumps(location, ensure_ascii=False).replace("`", r"\x60")
    return _render("use.md.jinja", library=library, repo=literal)


def _render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vitkit.hub", "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters.update(text=markdown, percent="{:.1%}".format, public=_public_name)
    return templates.get_template(template).render(**values)


def _eval_results(training: Training, has_top5: bool) -> list[EvalResult]:
    """With the dataset and the split that gave the scores, by the names that they have there."""
    data, results = training.data, training.results
    split = "validation" if results["scored_by"] == "validation" else "train"
    dataset, _, configuration = (data.hub_id or "").partition(":")
    return [
        EvalResult(
            task_type="image-classification",
            dataset_type=dataset or "imagefolder",
            dataset_name=dataset or printable(_public_name(training.record["settings"]["data"])),
            dataset_config=configuration or None,
            dataset_split=data.published_names.get(split, split),
            metric_type=key,
            metric_name=title,
            metric_value=round(results[key], 4),
        )
        for key, title in _METRICS.items()
        if key != "top5_accuracy" or has_top5
    ]


def _public_name(source: str) -> str:
    """A local path appears only by its last part."""
    is_local = Path(source).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.:-]+)?", source)
    return Path(source).resolve().name if is_local else source


def _lineage(source: str, folder: Path) -> Lineage:
    if source in PRESETS:
        return Lineage(None, {})
    try:
        card = find_file(source, CARD)
        stated = (metadata_load(card) if card else None) or {}
    except (OSError, ValueError, yaml.YAMLError):
        stated = {}
    base = stated.get("base_model") if Path(source).exists() else source
    licence = {key: stated[key] for key in ("license", "license_name") if key in stated}
    link = _licence_link(str(stated["license_link"]), source, base, folder) if stated.get("license_link") else None
    if link:
        licence["license_link"] = link
    if base and not licence:
        logger.warning(f"found no licence for {source}; add it to the model's README.md before you share it")
    return Lineage(base, licence)


def _licence_link(link: str, source: str, base: Any, folder: Path) -> str | None:
    """A link such as LICENSE.md leads somewhere only from the card that it was written in."""
    if "://" in link:
        return link
    if not Path(source).exists():
        return hf_hub_url(source, link)
    file = Path(source, Path(link).name)
    if file.is_file():
        shutil.copyfile(file, folder / LICENCE)
        return LICENCE
    return hf_hub_url(base, link) if isinstance(base, str) else None
