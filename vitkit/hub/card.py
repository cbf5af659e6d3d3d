"""A model's own README.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import EvalResult, ModelCardData

from ..data.splits import LabelledData, Split
from ..preprocessor import Preprocessor
from ..results.learning import Training
from ..results.optimization import Optimization
from ..results.scores import Scores
from ..support.ownership import CARD, CURVES_CHART
from ..support.presets import PRESETS
from ..support.text import printable
from .card_text import LOCAL_DATA, LOCAL_MODEL, TRAINING_SET_NOTE, Card, fill_in, literal, use_section, use_section_of
from .earlier_cards import bring_up_to_date
from .lineage import is_on_hub, lineage_of
from .scores import StoredScores

_METRICS = {"accuracy": "Accuracy", "f1": "Macro F1", "top5_accuracy": "Top-5 accuracy"}


class Model(Protocol):
    @property
    def config(self) -> Any: ...

    @property
    def image_processor(self) -> Preprocessor: ...

    def num_parameters(self) -> int: ...


@dataclass(frozen=True)
class CardFacts:
    data: LabelledData
    trained_on: Split | None
    record: dict[str, Any]  # run.json
    result: Training
    used_settings: dict[str, Any]  # the part of the recipe that had an effect


def write_card(folder: Path, name: str, model: Model, training: CardFacts) -> None:
    """And its scores, for programs to read."""
    data, settings, scores = training.data, training.record["settings"], training.result.scores
    lineage = lineage_of(settings["model"], folder)
    others = training.result.errors or training.result.alarms
    stored = StoredScores.of(scores) if scores else StoredScores.in_words(others) if others else None
    metadata = ModelCardData(
        datasets=[data.hub_id.partition(":")[0]] if data.hub_id else None,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit", "vision-transformer", "image-classification"],
        metrics=["accuracy", "f1"] if scores else None,
        model_name=printable(name),
        eval_results=_eval_results(data, scores) if scores else None,
        **lineage.metadata(),
    )
    card = fill_in(
        "card.md.jinja",
        metadata=metadata.to_yaml(line_break="\n"),
        name=name,
        use=use_section("vitkit", name, model.config.to_dict()),
        lineage=lineage,
        base=_public_name(settings["model"]),
        teacher=settings["teacher"] and _public_name(settings["teacher"]),
        training_set_note=TRAINING_SET_NOTE,
        scratch=settings["model"] in PRESETS,
        config=model.config,
        bit_depth=model.image_processor.bit_depth,
        parameters=model.num_parameters(),
        size=model.image_processor.output_size,
        crops=model.image_processor.do_center_crop,
        trained_counts=training.trained_on.counts() if training.trained_on else {},
        scores=scores,
        notes=stored.notes if stored else (),
        per_class=scores.per_class if scores else {},
        multi_label=data.task.is_multi_label,
        has_curves=(folder / CURVES_CHART).exists(),
        settings=settings,
        **vars(training),
    )
    (folder / CARD).write_text(card, "utf-8")
    if stored:
        stored.save(folder)


def write_optimized_card(folder: Path, name: str, source: str, result: Optimization, student: str | None) -> None:
    """A `student` is the backbone that has taken the place of the source's own."""
    lineage = lineage_of(student or source, folder)
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["vitkit"],
        **lineage.metadata(),
    )
    values = {"name": name, "source": _public_name(source), "result": result, "use": use_section_of(source, name)}
    backbone = student and _public_name(student)
    card = fill_in("optimized.md.jinja", metadata=metadata.to_yaml(line_break="\n"), student=backbone, **values)
    (folder / CARD).write_text(card, "utf-8")


def for_repository(card: str, repo: str, folder: Path) -> str:
    """The card in `folder` as it goes on the Hub: under the repository's name, and with no local one."""
    edited = Card.parse(card)
    bring_up_to_date(edited, folder)
    edited.rename(repo.rpartition("/")[2])
    if edited.location is not None:
        location = f"hf-hub:{repo}" if edited.location.startswith(("local-dir:", "hf-hub:")) else repo
        edited.text = edited.text.replace(f"\nrepo = {literal(edited.location)}\n", f"\nrepo = {literal(location)}\n")
    return str(edited)


def _eval_results(data: LabelledData, scores: Scores) -> list[EvalResult]:
    """With the dataset and the split that gave the scores, by the names that they have there."""
    split = "validation" if scores.basis.scored_by == "validation" else "train"
    dataset, _, configuration = (data.hub_id or "").partition(":")
    return [
        EvalResult(
            task_type="image-classification",
            dataset_type=dataset or "imagefolder",
            dataset_name=dataset or LOCAL_DATA,
            dataset_config=configuration or None,
            dataset_split=data.published_names.get(split, split),
            metric_type=key,
            metric_name=title,
            metric_value=round(getattr(scores, key), 4),
        )
        for key, title in _METRICS.items()
        if key != "top5_accuracy" or scores.has_top5
    ]


def _public_name(model: str) -> str:
    return model if is_on_hub(model) else LOCAL_MODEL
