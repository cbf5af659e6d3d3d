"""A fitted model as a folder that is ready for the Hub: its scores, charts, card and record."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import dense
from ..evaluation import charts
from ..evaluation.metrics import Scorecard
from ..hub.card import Training, write_card
from ..inference.decisions import is_right
from ..inference.training_set import LeftOut, TrainingSet, class_means_of, known_region
from ..repository import keep_records_at_home
from ..support.outputs import OutputFolder, write_json
from ..support.ownership import CONFUSION_CHART, CURVES_CHART, RUN_FILE
from .doubts import DOUBTFUL, chance_wrong
from .inputs import Inputs
from .methods import get_method
from .methods.base import Fitted, Job, Predictions
from .objective import label_rows
from .records import Record


def save_run(job: Job, fitted: Fitted, inputs: Inputs, record: Record, tried: list[dict[str, Any]]) -> dict[str, Any]:
    """Replace what the output held, and return the results. `tried` are the trials of a search."""
    data, settings, scored = job.data, job.settings, fitted.scored
    results: dict[str, Any] = {}
    scorecard = known = None
    if scored is not None:
        scorecard = Scorecard(data.classes, data.task)
        scorecard.add(scored.logits, scored.split.targets(data.classes, data.task))
        known, distances = _training_set(job, fitted, scored)
        results = _scores(job, fitted, scored, scorecard)
        is_sure = known.is_sure(scored.logits, distances, data.task)
        abstention = scorecard.abstention(is_sure.numpy(), scored.split.groups)
        results["abstention"] = abstention | {"target_accuracy": settings.target_accuracy}
        results |= {"near_duplicates": inputs.near_duplicates, "has_test_split": inputs.has_test_split}
        results |= inputs.basis
    results |= {"model": settings.model, "method": settings.method, "classes": data.classes}
    results |= {"temperature": fitted.temperature, "output": str(job.output), "skipped": list(record["skipped"])}
    results["mirrored"] = fitted.was_mirrored or "mirrored" in settings.effort.views
    if job.teacher is not None and job.teacher.accuracy is not None:
        results["teacher_accuracy"] = job.teacher.accuracy
    if scored is not None and scored.teacher_caveat:
        results["teacher_caveat"] = scored.teacher_caveat
    if tried:
        results["tried"] = tried

    method, recipe = get_method(settings.method), job.recipe.changed(flip=fitted.was_mirrored)
    training = Training(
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
            replace(known, fingerprints=inputs.fingerprints).save(draft)
        if scorecard is not None:
            charts.confusion(scorecard).savefig(draft / CONFUSION_CHART)
        if fitted.history:
            charts.learning_curves(fitted.history).savefig(draft / CURVES_CHART)
        write_card(draft, job.output.resolve().name, fitted.model, training)
        write_json(draft / RUN_FILE, record | {"results": results})
    keep_records_at_home(job.output)
    return results


def _scores(job: Job, fitted: Fitted, scored: Predictions, scorecard: Scorecard) -> dict[str, Any]:
    classes, task = job.data.classes, job.data.task
    targets = torch.from_numpy(dense(scored.split.targets(classes, task)))
    scores = scorecard.summary(scored.split.groups) | {"scored_by": scored.how}
    if plain_head := fitted.model.plain_head:
        plain_logits = scored.plain_logits if scored.pooled is None else plain_head(scored.pooled)
        if plain_logits is not None:
            scores["plain_head_accuracy"] = float(is_right(plain_logits, targets, task).float().mean())
    rows, _ = label_rows(targets, len(classes), task)
    are_unchecked = torch.tensor([file not in job.data.checked for file in scored.split.file_names()])
    are_doubtful = chance_wrong(scored.logits, rows, task) > DOUBTFUL
    return scores | {"doubtful_labels": int((are_doubtful & are_unchecked).sum())}


def _training_set(job: Job, fitted: Fitted, scored: Predictions) -> tuple[TrainingSet, Tensor | None]:
    """And the distance of each scored image to the nearest class mean."""
    assert fitted.examples is not None
    assert fitted.trained_on is not None
    settings, head_settings = job.settings, None
    has_other_sources = settings.teacher or settings.classes or settings.effort.names
    if get_method(settings.method).fits_head_only and not has_other_sources:
        balance = job.recipe.balance_classes
        head_settings = {
            "views": settings.effort.views,
            "balance": balance,
            "target_accuracy": settings.target_accuracy,
        }
    means, distances, task = class_means_of(*fitted.examples), scored.distances, job.data.task
    if means and scored.pooled is not None:
        distances = means.distances(scored.pooled)
    logits = scored.logits if scored.own_logits is None else scored.own_logits
    right = is_right(logits, scored.split.targets(job.data.classes, task), task)
    left_out = LeftOut(logits, right, distances, means.means if means else None)
    least, habits = left_out.thresholds(task, settings.target_accuracy)
    digests, region = np.asarray(fitted.trained_on.digests), known_region(*fitted.examples, scored.pooled)
    return TrainingSet(digests, *region, least, head_settings, habits), distances
