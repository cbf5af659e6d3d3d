"""A fitted model as a folder that is ready for the Hub: its scores, charts, card and record."""

from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation import charts
from ..evaluation.metrics import Scorecard
from ..heads.abstainer import Abstainer
from ..heads.label_noise import DOUBTFUL, chance_wrong
from ..hub.card import CardFacts, write_card
from ..inference.training_set import HeadSettings, TrainingSet
from ..repository import keep_records_at_home
from ..support.outputs import OutputFolder, write_json
from ..support.ownership import CONFUSION_CHART, CURVES_CHART, RUN_FILE
from ..support.serialising import to_dict
from .inputs import TrainingData
from .methods import get_method
from .methods.base import Fitted, Job, Predictions
from .records import Record


def save_run(
    job: Job, fitted: Fitted, inputs: TrainingData, record: Record, tried: list[dict[str, Any]]
) -> dict[str, Any]:
    """Replace what the output held, and return the results. `tried` are the trials of a search."""
    data, settings, scored = job.data, job.settings, fitted.scored
    results: dict[str, Any] = {}
    scorecard = known = None
    if scored is not None:
        scorecard = Scorecard(data.classes, data.task)
        labels = scorecard.task.labels(scored.split, data.classes).toarray()
        scorecard.add(scored.logits, labels)
        known = _training_set(job, fitted, scored, labels, inputs.fingerprints)
        results = _scores(job, fitted, scored, labels, scorecard)
        is_sure = np.zeros(len(scored.split), bool)
        if known.abstainer:
            is_sure = known.abstainer.is_sure(scored.logits, scored.distances)
        abstention = scorecard.abstention(is_sure, scored.split.groups)
        results["abstention"] = to_dict(abstention) | {"target_accuracy": settings.target_accuracy}
        results |= {"near_duplicates": inputs.near_duplicates, "has_test_split": inputs.has_test_split}
        results |= inputs.basis
    results |= {"model": settings.model, "method": settings.method, "classes": data.classes}
    results |= {"temperature": fitted.temperature, "output": str(job.output), "skipped": list(record["skipped"])}
    results["mirrored"] = fitted.was_mirrored or "mirrored" in settings.views
    if job.teacher is not None and job.teacher.accuracy is not None:
        results["teacher_accuracy"] = job.teacher.accuracy
    if scored is not None and scored.teacher_caveat:
        results["teacher_caveat"] = scored.teacher_caveat
    if tried:
        results["tried"] = tried

    method, recipe = get_method(settings.method), job.recipe.changed(flip=fitted.was_mirrored)
    training = CardFacts(
        data,
        trained_on=fitted.trained_on,
        scored_on=None if scored is None else scored.split,
        record=record,
        results=results,
        used_settings=recipe.in_effect(method.follows_schedule, job.teacher is not None, method.has_adapters),
    )
    best = [Path(fitted.best_checkpoint).name] if fitted.best_checkpoint else []
    with OutputFolder(job.output).replacing(keep=best) as draft:
        fitted.model.save_pretrained(draft)
        if known is not None:
            known.save(draft)
        if scorecard is not None:
            charts.confusion(scorecard).savefig(draft / CONFUSION_CHART)
        if fitted.history:
            charts.learning_curves(fitted.history).savefig(draft / CURVES_CHART)
        write_card(draft, job.output.resolve().name, fitted.model, training)
        write_json(draft / RUN_FILE, record | {"results": results})
    keep_records_at_home(job.output)
    return results


def _scores(job: Job, fitted: Fitted, scored: Predictions, labels: np.ndarray, scorecard: Scorecard) -> dict[str, Any]:
    scores = to_dict(scorecard.summary(scored.split.groups)) | {"scored_by": scored.how}
    if fitted.model.plain_head and scored.plain_logits is not None:
        scores["plain_head_accuracy"] = job.data.task.accuracy(scored.plain_logits, labels)
    are_unchecked = np.array([file not in job.data.checked for file in scored.split.file_names()])
    are_doubtful = chance_wrong(scored.logits, labels, job.data.task) > DOUBTFUL
    return scores | {"doubtful_labels": int((are_doubtful & are_unchecked).sum())}


def _training_set(
    job: Job, fitted: Fitted, scored: Predictions, labels: np.ndarray, fingerprints: np.ndarray | None
) -> TrainingSet:
    assert fitted.trained_on is not None
    settings, abstainer, head_settings = job.settings, None, None
    if fitted.region:
        target = settings.target_accuracy
        abstainer = Abstainer.fit(job.data.task, fitted.region, scored.own_logits, labels, scored.distances, target)
    has_other_sources = settings.teacher or settings.classes or settings.uses_names
    if get_method(settings.method).fits_head_only and not has_other_sources:
        head_settings = HeadSettings(list(settings.views), job.recipe.balance_classes, settings.target_accuracy)
    return TrainingSet(abstainer, np.asarray(fitted.trained_on.digests), fingerprints, head_settings)
