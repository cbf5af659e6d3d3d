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

from ..data.splits import LabelledData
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


def write_card(
    folder: Path,
    name: str,
    model: ViTForImageClassification,
    data: LabelledData,
    record: dict[str, Any],
    results: dict[str, Any],
    used_settings: dict[str, Any],
) -> None:
    """`record` is the run's run.json, and `used_settings` the part of its recipe that had an effect."""
    settings = record["settings"]
    lineage = _lineage(settings["model"], folder)
    has_top5 = "top5_accuracy" in results and model.config.num_labels > 5
    scores = {key: results[key] for key in _METRICS if key != "top5_accuracy" or has_top5}
    scored_on = _scored_data(settings["data"], data, held_out="validation_images" not in record["data"])
    metadata = ModelCardData(
        base_model=lineage.base_model,
        datasets=[scored_on["dataset_type"]] if data.hub_id else None,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit", "vision-transformer", "image-classification"],
        metrics=["accuracy", "f1"],
        model_name=printable(name),
        eval_results=[
            EvalResult(
                task_type="image-classification",
                metric_type=key,
                metric_name=_METRICS[key],
                metric_value=round(value, 4),
                **scored_on,
            )
            for key, value in scores.items()
        ],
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
        counts={split_name: split.counts() for split_name, split in data.splits.items()},
        data=data,
        multi_label=data.task is Task.MULTI_LABEL,
        has_top5=has_top5,
        has_curves=(folder / CURVES_CHART).exists(),
        results=results,
        record=record,
        settings=settings,
        used_settings=used_settings,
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


def exported_card(source: str | Path, library: str, name: str) -> str | None:
    """The model's card, if it has one. In one of ours, the instructions become those for the other library."""
    file = find_file(source, CARD)
    if file is None:
        return None
    card = file.read_text("utf-8", "replace")
    if not is_our_card(card.encode()):
        return card
    card = card.replace("\nlibrary_name: transformers\n", f"\nlibrary_name: {library}\n", 1)
    return _USE_SECTION.sub(lambda _: _use_section(library, name) + "\n", card, count=1)


def copy_card(source: str | Path, folder: Path, library: str, name: str) -> None:
    """With the charts and the licence that it links to."""
    card = exported_card(source, library, name)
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


def _scored_data(source: str, data: LabelledData, held_out: bool) -> dict[str, Any]:
    """Which dataset and split gave the scores, by the names that they have there."""
    split = "train" if held_out else "validation"
    dataset, _, configuration = (data.hub_id or "").partition(":")
    return {
        "dataset_type": dataset or "imagefolder",
        "dataset_name": dataset or printable(_public_name(source)),
        "dataset_config": configuration or None,
        "dataset_split": data.published_names.get(split, split),
    }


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
