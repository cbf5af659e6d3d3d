"""A fitted model as a folder that is ready for the Hub: its scores, charts, card and record."""

from pathlib import Path
from typing import Any

import torch

from ..evaluation import charts
from ..evaluation.metrics import Scorecard, is_right
from ..hub.card import Training, write_card
from ..outputs import OutputFolder
from ..ownership import CONFUSION_CHART, CURVES_CHART, RUN_FILE
from .methods import get_method
from .methods.base import Fitted, Job
from .records import Record, write_record


def save_run(job: Job, fitted: Fitted, record: Record, tried: list[dict[str, Any]]) -> dict[str, Any]:
    """Replace what the output held, and return the results. `tried` are the trials of a search."""
    data, settings, scored = job.data, job.settings, fitted.scored
    results: dict[str, Any] = {}
    scorecard = None
    if scored is not None:
        targets = torch.from_numpy(scored.split.targets(data.classes, data.task))
        scorecard = Scorecard(data.classes, data.task)
        scorecard.add(scored.logits, targets)
        results = scorecard.summary() | {"scored_by": scored.how}
        if scored.plain_logits is not None:
            results["plain_head_accuracy"] = float(is_right(scored.plain_logits, targets, data.task).float().mean())
    results |= {"model": settings.model, "method": settings.method, "classes": data.classes}
    results |= {"temperature": fitted.temperature, "output": str(job.output), "skipped": list(record["skipped"])}
    if job.teacher is not None and job.teacher.accuracy is not None:
        results["teacher_accuracy"] = job.teacher.accuracy
    if tried:
        results["tried"] = tried

    training = Training(
        data,
        trained_on=fitted.trained_on,
        scored_on=None if scored is None else scored.split,
        record=record,
        results=results,
        used_settings=job.recipe.in_effect(get_method(settings.method).follows_schedule, job.teacher is not None),
    )
    best = [Path(fitted.best_checkpoint).name] if fitted.best_checkpoint else []
    with OutputFolder(job.output).replacing(keep=best) as draft:
        fitted.model.save_pretrained(draft)
        if scorecard is not None:
            charts.confusion(scorecard).savefig(draft / CONFUSION_CHART)
        if fitted.history:
            charts.learning_curves(fitted.history).savefig(draft / CURVES_CHART)
        write_card(draft, job.output.resolve().name, fitted.model, training)
        write_record(draft / RUN_FILE, record | {"results": results})
    return results
