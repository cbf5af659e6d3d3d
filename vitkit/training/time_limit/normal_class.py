"""Of two classes, one may be whatever is unlike the other, as defects are. So try each as `--normal`."""

import time
from collections.abc import Iterator

import numpy as np

from ...features.backbones import backbone_named, small_backbone
from ...heads.patches import FEWEST_FOR_THRESHOLD
from ...heads.tasks import SINGLE_LABEL
from ...vit import pair
from ..methods.base import Fitted, Job
from ..methods.patches import fit_patch_probe
from ..methods.patches import method as patches
from ..proportions import size_for_patches
from ..settings import Settings
from .trials import CLEAR_GAIN, Trials, after_choosing

_PASSES_FOR_PATCHES, _SECONDS_FOR_CENTROIDS = 3, 6.0  # of a normal class, should the cache not hold the patches


def try_normal_classes(trials: Trials, aspects: np.ndarray) -> tuple[Job, Fitted] | None:
    """A clear winner, if there is one. `aspects` are those of the training images."""
    leader = trials.best.probe
    for settings in _candidates(trials, aspects):
        start, job, problem = time.monotonic(), trials.job_for(settings), leader.data.problem
        probe = fit_patch_probe(job)
        tried = problem.out_of_fold(probe.head.left_out[problem.scored])
        trials.report(settings, trials.train.select(problem.scored), tried, start)
        if tried.loss < CLEAR_GAIN * leader.head.out_of_fold.loss:
            return job, after_choosing(patches.finish(job, probe), tried, leader.head.out_of_fold)
    return None


def _candidates(trials: Trials, aspects: np.ndarray) -> Iterator[Settings]:
    first, data, counts = trials.first.settings, trials.first.data, trials.train.counts()
    has_other_aims = first.teacher or trials.first.unlabelled or first.pad or trials.first.recipe.balance_classes
    has_two_classes = data.task is SINGLE_LABEL and len(data.classes) == len(counts) == 2
    if has_other_aims or not (has_two_classes and trials.makes_mistakes):
        return
    if backbone_named(model := small_backbone()) not in trials.backbones_tried:  # Then it may not be at hand.
        return
    size = size_for_patches(trials.train, aspects, pair(trials.usual(model).config.patch_size))
    for name in data.classes:
        settings = first.changed(model=model, method="patches", normal=name, image_size=size)
        groups = np.unique(np.asarray(trials.train.groups)[[labels == (name,) for labels in trials.train.labels]])
        passes = _PASSES_FOR_PATCHES * len(trials.train) + trials.winners_images
        seconds = trials.clock.encoding(trials.variant(settings), passes) + _SECONDS_FOR_CENTROIDS
        if len(groups) >= FEWEST_FOR_THRESHOLD and seconds <= trials.clock.left:
            yield settings
