"""A trained model's own README.md."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import EvalResult, ModelCardData, metadata_load

from ..data.splits import LabelledData
from ..modeling import ViTForImageClassification
from ..presets import PRESETS
from ..repository import find_file
from ..text import markdown, printable

logger = logging.getLogger("vitkit")


def write_card(
    folder: Path,
    name: str,
    model: ViTForImageClassification,
    data: LabelledData,
    record: dict[str, Any],
    results: dict[str, Any],
) -> None:
    """`record` is the run's run.json. Local paths appear only by their last part."""
    settings = record["settings"]
    base, licence = _lineage(settings["model"])
    dataset = _public_name(settings["data"])
    scores = {"accuracy": "Accuracy", "f1": "Macro F1", "top5_accuracy": "Top-5 accuracy"}
    metadata = ModelCardData(
        base_model=base,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit", "vision-transformer", "image-classification"],
        metrics=["accuracy", "f1"],
        model_name=printable(name),
        eval_results=[
            EvalResult(
                task_type="image-classification",
                dataset_type=dataset if not Path(settings["data"]).exists() else "imagefolder",
                dataset_name=printable(dataset),
                dataset_split="validation",
                metric_type=key,
                metric_name=title,
                metric_value=round(results[key], 4),
            )
            for key, title in scores.items()
            if key in results
        ],
        **licence,
    )
    card = _render(
        "card.md.jinja",
        metadata,
        name=name,
        repo=json.dumps(name, ensure_ascii=False).replace("`", r"\x60"),
        base=base,
        licence=licence.get("license"),
        scratch=settings["model"] in PRESETS,
        config=model.config,
        parameters=model.num_parameters(),
        size=model.image_processor.output_size,
        counts={split_name: split.counts() for split_name, split in data.splits.items()},
        data=data,
        has_curves=(folder / "learning_curves.png").exists(),
        results=results,
        record=record,
        settings=settings,
    )
    (folder / "README.md").write_text(card, "utf-8")


def write_optimized_card(folder: Path, source: str, result: dict[str, Any]) -> None:
    base, licence = _lineage(source)
    metadata = ModelCardData(
        base_model=base, library_name="transformers", pipeline_tag="image-classification", tags=["vitkit"], **licence
    )
    card = _render("optimized.md.jinja", metadata, source=source, result=result)
    (folder / "README.md").write_text(card, "utf-8")


def _render(template: str, metadata: ModelCardData, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vitkit.hub", "."), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters.update(text=markdown, percent="{:.1%}".format, public=_public_name)
    return templates.get_template(template).render(metadata=metadata.to_yaml(line_break="\n"), **values)


def _public_name(source: str) -> str:
    is_local = Path(source).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.:-]+)?", source)
    return Path(source).resolve().name if is_local else source


def _lineage(source: str) -> tuple[str | None, dict[str, Any]]:
    """The Hub model that the weights descend from, and its licence, which binds them too."""
    if source in PRESETS:
        return None, {}
    try:
        card = find_file(source, "README.md")
        stated = (metadata_load(card) if card else None) or {}
    except (OSError, ValueError, yaml.YAMLError):
        stated = {}
    licence = {key: stated[key] for key in ("license", "license_name", "license_link") if key in stated}
    base = stated.get("base_model") if Path(source).exists() else source
    if base and not licence:
        logger.warning(f"found no licence for {source}; add it to the model's README.md before you share it")
    return base, licence
