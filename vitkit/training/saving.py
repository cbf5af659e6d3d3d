"""A fitted model as a folder that is ready for the Hub: its scores, charts, card and record."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.splits import LabelledData
from ..evaluation.estimates import Estimates
from ..evaluation.metrics import Scorecard
from ..features.probing import divide_logits
from ..heads.abstainer import Abstainer
from ..heads.label_noise import DOUBTFUL, chance_wrong
from ..heads.operating_points import as_option, fit_shifts
from ..heads.patches import FALSE_ALARMS
from ..heads.tasks import REGRESSION, dense
from ..heads.values import chance_of_slip
from ..hub.card import CardFacts, write_card
from ..inference.training_set import HeadSettings, TrainingSet
from ..repository import keep_records_at_home
from ..results.learning import Training
from ..results.scores import Basis, FalseAlarms, Scores
from ..support.outputs import OutputFolder, write_json
from ..support.ownership import CONFUSION_CHART, CURVES_CHART, RUN_FILE
from .inputs import TrainingData
from .methods import get_method
from .methods.base import Fitted, Job, Predictions
from .records import Record

logger = logging.getLogger("vitkit")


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
        train_images=inputs.facts.get("train_images"),
        teacher_accuracy=job.teacher.accuracy if job.teacher else None,
        adapted_to=fitted.adapted_to,
        tried=tried,
        output=job.output,
    )
    scorecard = known = None
    if scored is not None:
        basis = replace(inputs.basis, scored_by=scored.how, teacher_caveat=scored.teacher_caveat)
        labels = dense(data.task.labels(scored.split, data.classes))
        result.near_duplicates, result.has_test_split = inputs.near_duplicates, inputs.has_test_split
        result.doubtful_labels = None if settings.normal else _doubtful_labels(data, fitted, scored, labels)
        scored, abstainer = _at_operating_points(job, fitted, scored, labels), None
        if data.task is REGRESSION:
            result.errors = Estimates(scored.split, scored.logits[:, 0], fitted.model.config.quantity, basis).errors
        elif list(scored.split.counts()) == [settings.normal]:
            result.alarms = _false_alarms(job, scored, labels, basis)
        else:
            scorecard, abstainer = Scorecard.of(fitted.model.config), _abstainer(job, fitted, scored, labels)
            result.scores = _scores(job, scored, labels, scorecard, abstainer, basis)
            for caveat in result.scores.caveats():
                logger.warning(caveat)
        assert fitted.trained_on is not None
        head_settings = None if fitted.adapted_to else _head_settings(job)
        known = TrainingSet(abstainer, np.asarray(fitted.trained_on.digests), inputs.fingerprints, head_settings)

    method, recipe = get_method(settings.method), job.recipe.changed(flip=fitted.was_mirrored)
    used_settings = recipe.in_effect(method.follows_schedule, job.teacher is not None, method.has_adapters)
    as_made = record | {"settings": settings.record()}  # The record keeps a tuning that was set aside.
    training = CardFacts(data, fitted.trained_on, as_made, result, used_settings)
    best = [Path(fitted.best_checkpoint).name] if fitted.best_checkpoint else []
    with OutputFolder(job.output).replacing(keep=best) as draft, ThreadPoolExecutor(1) as beside:
        drawing = beside.submit(_draw_charts, draft, scorecard, fitted.history)  # It takes as long as the weights.
        fitted.model.save_pretrained(draft)
        if known is not None:
            known.save(draft)
        drawing.result()
        write_card(draft, job.output.resolve().name, fitted.model, training)
        write_json(draft / RUN_FILE, record | {"results": result.metrics})
    keep_records_at_home(job.output)
    return result


def _draw_charts(folder: Path, scorecard: Scorecard | None, history: list[dict[str, float]]) -> None:
    from ..evaluation import charts

    if scorecard is not None:
        charts.confusion(scorecard).savefig(folder / CONFUSION_CHART)
    if history:
        charts.learning_curves(history).savefig(folder / CURVES_CHART)


def _at_operating_points(job: Job, fitted: Fitted, scored: Predictions, labels: np.ndarray) -> Predictions:
    """The model is changed in place. Its plain head then has no score, since the shifts were not fitted to that."""
    model, data, recall = fitted.model, job.data, job.settings.recall
    if not recall:
        return scored
    both = scored.own_logits, scored.logits  # The first are the model's own, and the second the fairer.
    shifts = np.maximum(*(fit_shifts(data.classification, each, labels, data.classes, recall) for each in both))
    divide_logits(model, 1.0, shifts)
    model.config.operating_points = as_option(data.classes, recall, shifts)
    return replace(scored, logits=scored.logits + shifts, own_logits=scored.own_logits + shifts, plain_logits=None)


def _false_alarms(job: Job, scored: Predictions, labels: np.ndarray, basis: Basis) -> FalseAlarms:
    accuracy = job.data.classification.accuracy(scored.logits, labels)
    aim = min([FALSE_ALARMS, *(1 - share for share in (job.settings.recall or {}).values())])
    return FalseAlarms(1 - accuracy, len(scored.split), aim, basis)


def _scores(
    job: Job, scored: Predictions, labels: np.ndarray, scorecard: Scorecard, abstainer: Abstainer | None, basis: Basis
) -> Scores:
    groups, plain = scored.split.groups, scored.plain_logits
    scorecard.add(scored.logits, labels)
    is_sure = abstainer.is_sure(scored.logits, scored.distances) if abstainer else np.zeros(len(labels), bool)
    return replace(
        scorecard.summary(groups),
        plain_head_accuracy=None if plain is None else scorecard.task.accuracy(plain, labels),
        abstention=replace(scorecard.abstention(is_sure, groups), target_accuracy=job.settings.target_accuracy),
        basis=basis,
    )


def _doubtful_labels(data: LabelledData, fitted: Fitted, scored: Predictions, labels: np.ndarray) -> int:
    if quantity := fitted.model.config.quantity:
        chances = chance_of_slip(quantity, scored.logits, labels)
    else:
        chances = chance_wrong(scored.logits, labels, data.classification)
    are_unchecked = np.array([file not in data.checked for file in scored.split.file_names()])
    return int(((chances > DOUBTFUL) & are_unchecked).sum())


def _abstainer(job: Job, fitted: Fitted, scored: Predictions, labels: np.ndarray) -> Abstainer | None:
    if fitted.region is None:
        return None
    task, target = job.data.classification, job.settings.target_accuracy
    fit = partial(Abstainer.fit, task, fitted.region, labels=labels, distances=scored.distances)
    if not fitted.adapted_to:
        return fit(scored.own_logits, target_accuracy=target)
    # Its guesses carry the labels of left-out images, whose answers are then too good. The fairer ones set a limit.
    share = fit(scored.logits, target_accuracy=target).is_sure(scored.logits, None).mean()
    return fit(scored.own_logits, target_accuracy=(1 + target) / 2).sure_of_at_most(share, scored.own_logits)


def _head_settings(job: Job) -> HeadSettings | None:
    """Only where they would give the same head again."""
    settings = job.settings
    has_more_to_it = settings.teacher or settings.classes or settings.uses_names or settings.recall
    if has_more_to_it or not get_method(settings.method).fits_head_only:
        return None
    return HeadSettings(list(settings.views), job.recipe.balance_classes, settings.target_accuracy)
