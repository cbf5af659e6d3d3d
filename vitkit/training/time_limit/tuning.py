"""Tune the leader's last blocks, if there is time both to judge that and to do it on every image."""

import logging
import math
import time
from dataclasses import dataclass, replace

from ...data.splits import Split
from ...heads.selection import OutOfFold
from ...heads.tasks import REGRESSION
from ..methods.base import Fitted, Job, Start
from ..methods.blocks import FOLDS, Tuner
from ..methods.blocks import method as blocks
from ..methods.stored_tokens import crop_count
from ..recipe import Recipe
from ..settings import Settings
from .clock import OutOfTime
from .trials import CLEAR_GAIN, Trials, after_choosing

_FEWEST_SCORED = 50  # images to score tuning on
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Tuning:
    trials: Trials
    may_mirror: bool

    def run(self) -> tuple[Job, Fitted] | None:
        """The tuned model, if it wins."""
        frozen = self._to_tune()
        if frozen is None:
            return None
        job = self.trials.job(replace(frozen, method="blocks", recipe=self._recipe))
        try:
            return self._tune_if_better(job, Tuner(job, on_step=self.trials.clock.require_time))
        except OutOfTime:
            logger.warning("tuning took longer than planned, so it was stopped")
            return None

    def seconds_to_keep(self) -> float:
        frozen = self._to_tune()
        return 0.0 if frozen is None else self._seconds(frozen)

    @property
    def _recipe(self) -> Recipe:
        usual = blocks.default_recipe(Start.PRETRAINED, self.trials.first.device)
        return usual.changed(balance_classes=self.trials.first.recipe.balance_classes, flip=self.may_mirror and "auto")

    def _seconds(self, frozen: Settings) -> float:
        """With the fewest folds that can judge it."""
        trials = self.trials
        variant, images = trials.variant(frozen), len(trials.train)
        passes = crop_count(self._recipe) * images + trials.winners_images
        folds = min(FOLDS, math.ceil(_FEWEST_SCORED * FOLDS / images))
        tunings = 1 + folds * (FOLDS - 1) / FOLDS
        each = trials.clock.tuning(variant, images, self._recipe.epochs)
        return trials.clock.encoding(variant, passes) + tunings * each

    def _to_tune(self) -> Settings | None:
        """None if tuning is not worth a try."""
        trials = self.trials
        leader, train = trials.leader, trials.train
        has_other_sources = leader.classes or leader.teacher or trials.first.unlabelled or leader.most_images
        has_enough = min(train.counts().values()) >= 2 and 8 * FOLDS <= len(train) == len(trials.best.probe.head.scored)
        if has_other_sources or trials.first.data.task is REGRESSION or not has_enough or not trials.makes_mistakes:
            return None
        frozen = leader.changed(uses_names=False)
        return frozen if self._seconds(frozen) <= trials.clock.left else None

    def _tune_if_better(self, job: Job, tuner: Tuner) -> tuple[Job, Fitted] | None:
        trials = self.trials
        start = time.monotonic()
        for fold in range(1, tuner.useful_folds + 1):
            tuner.score_next_fold()
            per_fold = (time.monotonic() - start) / fold
            validation = trials.clock.encoding(trials.variant(job.settings), trials.winners_images)
            if 1.1 * per_fold * (1 + FOLDS / (FOLDS - 1)) + validation > trials.clock.left:
                break  # Another fold would leave no time to tune on every image.
        tuned, _, _ = tuner.out_of_fold()
        scored = trials.train.select(tuner.scored)
        trials.report(job.settings, scored, tuned, start)
        untuned, _, _ = tuner.out_of_fold(is_tuned=False)
        if not self._has_paid(scored, untuned, tuned):
            return None
        fitted = after_choosing(tuner.finish(), tuned, untuned)
        return replace(job, settings=job.settings.changed(folds=tuner.folds_done)), fitted

    def _has_paid(self, scored: Split, untuned: OutOfFold, tuned: OutOfFold) -> bool:
        task, classes = self.trials.first.data.classification, self.trials.first.data.classes
        before, after = (task.accuracy(each.logits, task.labels(scored, classes)) for each in (untuned, tuned))
        return tuned.loss < CLEAR_GAIN * untuned.loss and after >= before
