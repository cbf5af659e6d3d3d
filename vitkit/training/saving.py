"""A fitted model as a folder that is ready for the Hub: its scores, charts, card and record."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.splits import LabelledData
from ..evaluation import charts
from ..evaluation.metrics import Scorecard
from ..heads.abstainer import Abstainer
from ..heads.label_noise import DOUBTFUL, chance_wrong
from ..hub.card import CardFacts, write_card
from ..inference.training_set import HeadSettings, TrainingSet
from ..repository import keep_records_at_home
from ..results.learning import Training
from ..results.scores import Basis, Scores
from ..support.outputs import OutputFolder, write_json
from ..support.ownership import CONFUSION_CHART, CURVES_CHART, RUN_FILE
from .inputs import TrainingData
from .methods import get_method
from .methods.base import Fitted, Job, Predictions
from .records import Record


def save_run(
    job: Job, fitted: Fitted, inputs: TrainingData, record: Record, tried: list[dict[str, Any]] | None
) -> Training:
    """Replace what the output held. `tried` are the trials of a search."""
    data, settings, scored = job.data, job.settings, fitted.scored
    result = Training(
        str(settings.model),
        settings.method,
        data.classes,
        fitted.temperature,
        skipped=list(record["skipped"]),
        mirrored=fitted.was_mirrored or "mirrored" in settings.views,
        teacher_accuracy=job.teacher.accuracy if job.teacher else None,
        tried=tried,
        output=job.output,
    )
    scorecard = known = None
    if scored is not None:
        scorecard, labels = Scorecard(data.classes, data.task), data.task.labels(scored.split, data.classes).toarray()
        scorecard.add(scored.logits, labels)
        known = _training_set(job, fitted, scored, labels, inputs.fingerprints)
        result.scores = _scores(job, scored, labels, scorecard, known.abstainer, inputs.basis)
        result.doubtful_labels = _doubtful_labels(data, scored, labels)
        result.near_duplicates, result.has_test_split = inputs.near_duplicates, inputs.has_test_split

    method, recipe = get_method(settings.method), job.recipe.changed(flip=fitted.was_mirrored)
    used_settings = recipe.in_effect(method.follows_schedule, job.teacher is not None, method.has_adapters)
    training = CardFacts(data, fitted.trained_on, record, result, used_settings)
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
        write_json(draft / RUN_FILE, record | {"results": result.metrics})
    keep_records_at_home(job.output)
    return result


def _scores(
    job: Job, scored: Predictions, labels: np.ndarray, scorecard: Scorecard, abstainer: Abstainer | None, basis: Basis
) -> Scores:
    groups, plain = scored.split.groups, scored.plain_logits
    is_sure = abstainer.is_sure(scored.logits, scored.distances) if abstainer else np.zeros(len(labels), bool)
    return replace(
        scorecard.summary(groups),
        plain_head_accuracy=None if plain is None else job.data.task.accuracy(plain, labels),
        abstention=replace(scorecard.abstention(is_sure, groups), target_accuracy=job.settings.target_accuracy),
        basis=replace(basis, scored_by=scored.how, teacher_caveat=scored.teacher_caveat),
    )


def _doubtful_labels(data: LabelledData, scored: Predictions, labels: np.ndarray) -> int:
    are_unchecked = np.array([file not in data.checked for file in scored.split.file_names()])
    return int(((chance_wrong(scored.logits, labels, data.task) > DOUBTFUL) & are_unchecked).sum())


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
