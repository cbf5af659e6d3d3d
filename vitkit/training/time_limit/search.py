"""`--time-limit`: try ever dearer models, in the order in which they usually pay, for as long as there is time."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from ...data.splits import Split
from ...evaluation.metrics import with_interval
from ...features.backbones import Role, backbone_named, backbones_for
from ...features.probing import Probe
from ...features.reader import FeatureReader
from ...features.selection import OutOfFold, cross_selected
from ...features.variant import Variant
from ...formats.downloading import download_weights
from ...inference.decisions import is_right
from ...repository import find_file
from ...support.machine import available_memory
from ...support.ownership import CARD, MODEL_FILES
from ...vit import pair
from .. import mirroring
from ..methods.base import Fitted, Job
from ..methods.blocks import FOLDS, Tuner
from ..methods.blocks import method as blocks
from ..methods.head import method as head
from ..methods.head import probe_data, taught, training_images
from ..recipe import Recipe
from ..settings import Settings
from .clock import Clock, OutOfTime

# A near tie is noise, so the loser's log loss is multiplied by these. On draws from the benchmark's train/ folders,
# more views seldom lose; and tuning is scored with a quarter fewer images than it ends up with.
_FEWER_VIEWS_HANDICAP, _FROZEN_HANDICAP = 1.03, 1.05
_TUNING_PAYS_FROM = 40  # images a class; with fewer, another view is the better use of the time
_MOST_GAIN_FROM_TUNING = 2.0  # It about halves the default backbone's log loss, at best.
_FEWEST_SCORED = 50  # images to score tuning on
_MORE_PIXELS = 1.43  # of each side, so twice the pixels
_FEWER_PIXELS = 0.86, 0.71  # of each side. With fewer than half its pixels, SigLIP 2 falls behind the default.
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Trial:
    job: Job
    reader: FeatureReader
    probe: Probe
    handicap: float

    @property
    def rank(self) -> tuple[float, float]:
        """With one image a class there is no loss to go by."""
        return self.probe.best.loss * self.handicap, self.handicap


@dataclass
class Search:
    """The winner's settings make the same model again, with no search."""

    first: Job
    clock: Clock
    job_for: Callable[[Settings], Job]
    may_change_model: bool
    may_mirror: bool
    tried: list[dict[str, Any]] = field(default_factory=list)
    _candidates: list[OutOfFold] = field(default_factory=list)
    _trials: list[Trial] = field(default_factory=list)  # only the best so far, since each holds a model
    _first_loss: float = math.inf
    _usual: Callable[[str], Variant] = field(default_factory=lambda: cache(Variant.usual))

    @property
    def best(self) -> Trial:
        return self._trials[0]

    def run(self) -> tuple[Job, Fitted]:
        reader = FeatureReader(self.first.model.eval(), self.first.device)
        self.clock.time_encoding(self._variant(self.first.settings), reader.seconds_per_image(self._train))
        taught(self.first)  # Asked once and first, so that the plan knows what time is left.
        self._say_plan()
        for settings in self._frozen_candidates():
            self._try_frozen(settings)
        tuned = self._try_tuning()
        if tuned is None:
            for settings in self._last_resorts():
                self._try_frozen(settings)
        best = self.best
        job, fitted = tuned or (best.job, head.finish(best.job, best.probe, self._candidates))
        logger.info(f"chose {self._describe(job.settings)}, after {self.clock.used / 60:.1f} minutes")
        return job, fitted

    @property
    def _train(self) -> Split:
        return self.first.data.splits["train"]

    @property
    def _validation_images(self) -> int:
        return len(self.first.data.splits.get("validation", ()))

    @property
    def _has_many_images(self) -> bool:
        return len(self._train) >= _TUNING_PAYS_FROM * len(self.first.data.classes)

    def _variant(self, settings: Settings) -> Variant:
        usual = self._usual(str(settings.model))
        return replace(
            usual, image_size=pair(settings.image_size or usual.image_size), views=tuple(settings.effort.views)
        )

    def _scaled(self, settings: Settings, factor: float) -> Settings:
        return replace(settings, image_size=list(self._variant(settings).scaled(factor).image_size))

    def _job(self, settings: Settings) -> Job:
        """The best backbone so far is shared, not loaded again."""
        if settings == self.first.settings:
            return self.first
        if not self._has_best_backbone(settings):
            return self.job_for(settings)
        return replace(self.best.job, settings=settings)

    def _has_best_backbone(self, settings: Settings) -> bool:
        best = self.best.job.settings if self._trials else None
        return best is not None and (settings.model, settings.image_size) == (best.model, best.image_size)

    # Frozen backbones

    def _frozen_candidates(self) -> Iterator[Settings]:
        """Each is made after the one before has been tried, so it can build on the best so far."""
        first = self.first.settings
        strong = list(filter(None, map(self._with_affordable_pixels, self._backbones(Role.STRONG))))
        if strong and not self._fits(first, strong[0]):
            yield strong[0]  # There is time for only one, and this one is usually the better.
        else:
            yield first if self._fits(first) else self._on_fewer_images(first)
            yield from filter(self._fits, strong)
        yield from self._affordable(Role.LARGE)
        for view in ("zoomed", "mirrored") if self.may_mirror else ("zoomed",):
            leader = self.best.job.settings
            with_view = leader.with_effort(views=[*leader.effort.views, view])
            will_tune = self._has_many_images and self._may_tune(leader.with_effort(views=["whole"]))
            tuning = self._tuning_seconds(with_view) if will_tune else 0
            has_time = not leader.effort.most_images and self._frozen_seconds(with_view) + tuning <= self.clock.left
            if has_time and (view != "mirrored" or self._is_mirroring_harmless()):
                yield with_view

    def _is_mirroring_harmless(self) -> bool:
        classes, task = self.first.data.classes, self.first.data.task
        encode = mirroring.by_reader(self.best.reader)
        return mirroring.is_harmless(self._train, self._train.targets(classes, task), classes, task, encode)

    def _backbones(self, role: Role) -> Iterator[Settings]:
        """Those that this search and this machine allow. Their weights may be yet to download."""
        for row in backbones_for(role) if self.may_change_model else ():
            if self.clock.minutes < row.least_minutes or available_memory() < row.least_gib * 2**30:
                continue
            if role is Role.LARGE and row.family != backbone_named(str(self.best.job.settings.model)).family:
                continue
            if self._is_at_hand(row.id, weights=role is Role.STRONG):
                yield replace(self.first.settings, model=row.id)

    def _affordable(self, role: Role) -> Iterator[Settings]:
        return (each for each in self._backbones(role) if self._fits(each) and self._is_at_hand(str(each.model)))

    def _with_affordable_pixels(self, usual: Settings) -> Settings | None:
        smaller = [self._scaled(usual, factor) for factor in _FEWER_PIXELS]
        return next(filter(self._fits, [usual, *smaller]), None)

    def _last_resorts(self) -> Iterator[Settings]:
        """Where tuning has lost, or there was no time for it."""
        leader = self.best.job.settings
        if leader.effort.most_images or backbone_named(str(leader.model)).role is Role.LARGE:
            return
        larger = self._scaled(leader, _MORE_PIXELS).with_effort(views=["whole"])
        if self.first.settings.image_size is None and self._fits(larger):
            yield larger
        yield from self._affordable(Role.LAST_RESORT)

    def _try_frozen(self, settings: Settings) -> None:
        start = time.monotonic()
        job, variant = self._job(settings), self._variant(settings)
        reader = FeatureReader(job.model.eval(), job.device)
        probe = variant.probe(reader, probe_data(job))
        if reader.encoded >= 32:  # A longer timing than the first, and of this model.
            self.clock.time_encoding(variant, reader.encoding_seconds / reader.encoded)
        handicap = backbone_named(variant.backbone).handicap / _FEWER_VIEWS_HANDICAP ** len(variant.views)
        if settings == self.first.settings:
            self._first_loss = probe.best.loss
        self._candidates += [candidate.with_handicap(handicap) for candidate in probe.candidates]
        trials = [*self._trials, Trial(job, reader, probe, handicap)]
        self._trials = [min(trials, key=lambda trial: trial.rank)]
        self._report(settings, training_images(job).select(probe.scored), probe.best, start)

    def _frozen_seconds(self, settings: Settings) -> float:
        """To try these settings, and to score them on any validation split should they win."""
        rows = new = len(self._train) * len(settings.effort.views) + len(self.first.unlabelled or ())
        if self._has_best_backbone(settings):
            new = sum(len(self.best.reader.missing(self._train, view)) for view in settings.effort.views)
        return self.clock.encoding(self._variant(settings), new + self._validation_images) + self.clock.solving(rows)

    def _fits(self, *candidates: Settings) -> bool:
        return sum(map(self._frozen_seconds, candidates)) <= self.clock.left

    def _on_fewer_images(self, settings: Settings) -> Settings:
        data, images = self.first.data, len(self._train)
        if not FeatureReader(self.first.model, self.first.device).missing(self._train):
            return settings
        per_image = self.clock.per_image(self._variant(settings))
        affordable = int(0.8 * self.clock.left / per_image) - self._validation_images
        count = max(affordable, 2 * len(data.classes))
        if count >= images:
            return settings
        minutes = math.ceil((self.clock.used + self._frozen_seconds(settings)) / 60 + 0.2)
        logger.warning(
            f"there is time for only {count} of the {images} images, drawn evenly from the classes; "
            f"all of them need --time-limit {minutes}"
        )
        return settings.with_effort(most_images=count)

    # Tuning

    @property
    def _tuning_recipe(self) -> Recipe:
        usual = blocks.default_recipe(False, self.first.device)
        return usual.changed(balance_classes=self.first.recipe.balance_classes)

    def _tuning_seconds(self, frozen: Settings) -> float:
        """With the fewest folds that can judge it."""
        variant, images = self._variant(frozen), len(self._train)
        passes = len(variant.views) * images + self._validation_images
        folds = min(FOLDS, math.ceil(_FEWEST_SCORED * FOLDS / images))
        tunings = 1 + folds * (FOLDS - 1) / FOLDS
        each = self.clock.tuning(variant, images, self._tuning_recipe.epochs)
        return self.clock.encoding(variant, passes) + tunings * each

    def _may_tune(self, frozen: Settings) -> bool:
        has_other_sources = frozen.classes or frozen.teacher or frozen.effort.most_images
        all_are_scored = len(self.best.probe.scored) == len(self._train)
        has_enough = all_are_scored and min(self._train.counts().values()) >= 2 and len(self._train) >= 8 * FOLDS
        return not has_other_sources and has_enough and self._tuning_seconds(frozen) <= self.clock.left

    def _worth_tuning(self) -> Settings:
        """From few images, tuning adds points to the default backbone and next to nothing to the stronger ones."""
        leader = self.best.job.settings
        may_catch_up = self._first_loss <= _MOST_GAIN_FROM_TUNING * self.best.probe.best.loss
        if may_catch_up and not self._has_many_images:
            return self.first.settings.with_effort(views=leader.effort.views)
        return leader

    def _try_tuning(self) -> tuple[Job, Fitted] | None:
        chosen = self._worth_tuning()
        fewer_views = (
            chosen.with_effort(views=chosen.effort.views[:count]) for count in range(len(chosen.effort.views), 0, -1)
        )
        frozen = next(filter(self._may_tune, fewer_views), None)
        if frozen is None:
            return None
        job = self._job(replace(frozen, method="blocks", recipe=self._tuning_recipe))
        try:
            return self._tune_if_better(job, Tuner(job, on_step=self.clock.require_time))
        except OutOfTime:
            logger.warning("tuning took longer than planned, so it was stopped")
            return None

    def _tune_if_better(self, job: Job, tuner: Tuner) -> tuple[Job, Fitted] | None:
        start = time.monotonic()
        for fold in range(1, tuner.useful_folds + 1):
            tuner.score_next_fold()
            per_fold = (time.monotonic() - start) / fold
            validation = self.clock.encoding(self._variant(job.settings), self._validation_images)
            if 1.1 * per_fold * (1 + FOLDS / (FOLDS - 1)) + validation > self.clock.left:
                break  # Another fold would leave no time to tune on every image.
        tuned, _, _ = tuner.out_of_fold()
        scored = self._train.select(tuner.scored)
        self._report(job.settings, scored, tuned, start)
        # The leader's handicap against tuning takes the place of the one that it had against the other frozen models.
        handicap = _FROZEN_HANDICAP
        if not self._has_best_backbone(job.settings):
            handicap /= backbone_named(str(job.settings.model)).handicap
        frozen = [each.only(tuner.scored).with_handicap(handicap / self.best.handicap) for each in self._candidates]
        if tuned.loss >= self.best.probe.best.only(tuner.scored).loss * handicap:
            return None
        fitted = tuner.finish()
        if fitted.scored is not None and fitted.scored.how == "cross-validation":
            logits = cross_selected([tuned, *frozen], np.asarray(scored.groups))
            fitted = replace(fitted, scored=replace(fitted.scored, logits=logits))
        return replace(job, settings=job.settings.with_effort(folds=tuner.folds_done)), fitted

    # Saying

    def _say_plan(self) -> None:
        first = self.first.settings
        seconds = self.clock.encoding(self._variant(first), len(self._train))
        logger.info(f"{max(self.clock.left, 0):.0f} s to spend; {first.model} takes {seconds:.0f} s for these images")
        backbones = "a stronger backbone, " if self.may_change_model else ""
        logger.info(f"plan, as far as time allows: {backbones}more views of each image, tuning, more pixels")
        logger.info(f"the largest class is {max(self._train.counts().values()) / len(self._train):.1%} of the images")

    def _describe(self, settings: Settings) -> str:
        height, width = self._variant(settings).image_size
        tuned = ", last blocks tuned" if settings.method == "blocks" else ""
        return f"{settings.model} at {height}x{width}, {' + '.join(settings.effort.views)}{tuned}"

    def _report(self, settings: Settings, split: Split, candidate: OutOfFold, start: float) -> None:
        data, seconds = self.first.data, time.monotonic() - start
        targets = split.targets(data.classes, data.task)
        accuracy = float(is_right(candidate.logits, targets, data.task).float().mean())
        name, loss = self._describe(settings), candidate.loss / len(split)
        self.tried.append(
            {"name": name, "accuracy": accuracy, "count": len(split), "log_loss": loss, "seconds": seconds}
        )
        logger.info(f"{name}: {with_interval(accuracy, len(split))}, log loss {loss:.3f}, in {seconds:.0f} s")

    def _is_at_hand(self, model: str, weights: bool = True) -> bool:
        """Download a backbone if need be. That happens once, and is not ours to plan, so the clock stands still."""
        try:
            with self.clock.paused():
                find_file(model, CARD)
                has_settings = all(find_file(model, name) for name in MODEL_FILES if name.endswith(".json"))
                if not has_settings or (weights and not download_weights(model)):
                    raise OSError("it is not in the cache")
        except OSError as error:
            logger.warning(f"{model} is left out of the search, since it cannot be downloaded ({error})")
            return False
        return True
