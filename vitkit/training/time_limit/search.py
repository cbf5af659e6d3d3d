"""`--time-limit`: try ever dearer models, in the order in which they usually pay, for as long as there is time."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from ...data.splits import Split
from ...evaluation.metrics import with_interval
from ...features.backbones import Backbone, Role, backbone_named, backbones_for, small_backbone
from ...features.encoder import Encoder
from ...features.probing import Probe
from ...features.variant import Variant
from ...formats.downloading import download_weights
from ...heads.patch_scorer import MOST_VIEWS
from ...heads.patches import FEWEST_FOR_THRESHOLD
from ...heads.selection import FEW_MISTAKES, OutOfFold, cross_selected
from ...heads.tasks import REGRESSION, SINGLE_LABEL
from ...heads.values import FEWEST_VALUES
from ...repository import find_file
from ...support.answers import figure
from ...support.machine import available_memory
from ...support.ownership import CARD, MODEL_FILES
from ...vit import pair
from .. import mirroring
from ..methods.adapting import MOST_ADAPTED_TO
from ..methods.base import Fitted, Job, Start
from ..methods.blocks import FOLDS, Tuner
from ..methods.blocks import method as blocks
from ..methods.head import fit_probe, training_images
from ..methods.head import method as head
from ..methods.patches import fit_patch_probe
from ..methods.patches import method as patches
from ..methods.stored_tokens import crop_count
from ..methods.teaching import pseudo_labelled
from ..names import are_words, has_text_tower, names_for, open_tokenizer
from ..proportions import size_for_patches
from ..recipe import Recipe
from ..settings import Settings
from .clock import Clock, OutOfTime
from .ranking import Handicap

_FEWEST_SCORED = 50  # images to score tuning on
_CLEAR_GAIN = 0.9  # of the log loss, by another method. A few dozen images cannot tell a smaller one from luck.
_MORE_PIXELS = 1.43  # of each side, so twice the pixels
_SECONDS_FOR_TEXT_TOWER = 6.0  # to load it; each name then costs about as much as an image
_SCORER_COST, _MOST_SCORER_ROWS = 0.2, 1000  # A row takes a patch scorer this share of the time to encode it.
_PASSES_FOR_PATCHES, _SECONDS_FOR_CENTROIDS = 3, 6.0  # of a normal class, should the cache not hold the patches
_CLEARLY_SLOWER = 1.5
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Trial:
    job: Job
    probe: Probe
    judged: OutOfFold  # its better head, with its handicap


@dataclass
class Search:
    """The winner's settings make the same model again, with no search."""

    first: Job
    clock: Clock
    job_for: Callable[[Settings], Job]
    aspects: np.ndarray  # of the training images
    may_change_model: bool
    may_mirror: bool
    tried: list[dict[str, Any]] = field(default_factory=list)
    _candidates: list[OutOfFold] = field(default_factory=list)
    _trials: list[Trial] = field(default_factory=list)  # only the best so far, since each holds a model
    _backbones_tried: set[Backbone] = field(default_factory=set)
    _usual: Callable[[str], Variant] = field(default_factory=lambda: cache(Variant.usual))

    @property
    def best(self) -> Trial:
        return self._trials[0]

    def run(self) -> tuple[Job, Fitted]:
        encoder = self.first.encoder()
        self.clock.time_encoding(self._variant(self.first.settings), encoder.seconds_per_image(self._train))
        pseudo_labelled(self.first)  # Asked once and first, so that the plan knows what time is left.
        self._say_plan()
        first = self.first.settings
        self._try_frozen(first if self._fits(first) else self._on_fewer_images(first), encoder)
        del encoder  # Only the leader's is kept.
        job, fitted = self._improved() or self._finished_leader()
        self._say_choice(job.settings)
        return job, fitted

    def _improved(self) -> tuple[Job, Fitted] | None:
        """A winner that is no linear head, if there is one.

        Each step builds on the best so far, and one that does not fit is passed over.
        """
        if self._leader.most_images:
            self._try_each(self._with_names())
            return None
        self._try_each(self._backbones(Role.LARGE), self._with_view("close"), self._with_names())
        if self._makes_mistakes:  # The default is left, if the search did not start from it.
            self._try_each(*map(self._backbones, (Role.SMALL, Role.DEFAULT, Role.LARGE)), self._with_view("close"))
        if by_patches := self._try_normal_classes():
            return by_patches
        for view in ("mirrored", "zoomed") if self.may_mirror else ("zoomed",):
            self._try_each(self._with_view(view, spare=self._seconds_to_keep_for_tuning()))
        if tuned := self._try_tuning():
            return tuned
        self._try_each(self._with_more_pixels())
        return None

    def _finished_leader(self) -> tuple[Job, Fitted]:
        return self.best.job, head.finish(self.best.job, self.best.probe, self._candidates)

    @property
    def _leader(self) -> Settings:
        return self.best.job.settings

    @property
    def _makes_mistakes(self) -> bool:
        """Enough of them for cross-validation to tell a better model."""
        return self.best.probe.head.out_of_fold.loss > FEW_MISTAKES

    @property
    def _train(self) -> Split:
        return self.first.data.splits["train"]

    @property
    def _winners_images(self) -> int:
        """Those that only the winner encodes: to be scored on, and to adapt to."""
        adapted_to = 0 if self.first.teacher else min(len(self.first.unlabelled or ()), MOST_ADAPTED_TO)
        return len(self.first.data.splits.get("validation", ())) + adapted_to

    def _variant(self, settings: Settings) -> Variant:
        usual = self._usual(str(settings.model))
        return replace(usual, image_size=pair(settings.image_size or usual.image_size), views=settings.views)

    def _scaled(self, settings: Settings, factor: float) -> Settings:
        return replace(settings, image_size=list(self._variant(settings).scaled(factor).image_size))

    def _with_backbone(self, model: str) -> Settings:
        return replace(self.first.settings, model=model)

    def _slowness(self, settings: Settings) -> float:
        return self._variant(settings).cost / self._variant(self.first.settings).cost

    def _job(self, settings: Settings) -> Job:
        """A backbone that is already loaded is shared."""
        if self._has_best_backbone(settings):
            job = replace(self.best.job, settings=settings)
        elif _backbone_of(settings) == _backbone_of(self.first.settings):
            job = replace(self.first, settings=settings)
        else:
            return self.job_for(settings)
        return replace(job, names=job.names or names_for(settings, job.data.classes, job.options.allow_pickle))

    def _has_best_backbone(self, settings: Settings) -> bool:
        return bool(self._trials) and _backbone_of(settings) == _backbone_of(self._leader)

    # Frozen backbones

    def _try_each(self, *steps: Iterator[Settings]) -> None:
        for settings in chain(*steps):
            self._try_frozen(settings, self.best.probe.encoder if self._has_best_backbone(settings) else None)

    def _with_more_pixels(self) -> Iterator[Settings]:
        settings = self._scaled(self._leader, _MORE_PIXELS).changed(views=("whole",))
        if self.first.settings.image_size is None and self._makes_mistakes and self._fits(settings):
            yield settings

    def _with_view(self, view: str, spare: float = 0.0) -> Iterator[Settings]:
        settings = self._leader.changed(views=(*self._leader.views, view))
        is_new = view not in self._leader.views and not self._was_tried(settings)
        if is_new and self._fits(settings, spare) and (view != "mirrored" or self._is_mirroring_harmless()):
            yield settings

    def _with_names(self) -> Iterator[Settings]:
        """The names of the classes as a prior, where they alone already tell the training images apart."""
        settings, data = self._leader.changed(uses_names=True), self.first.data
        model = str(settings.model)
        may_tell = data.task is SINGLE_LABEL and are_words(data.classes) and has_text_tower(model)
        if settings.classes or not may_tell or backbone_named(model).role is Role.LARGE:  # Its text tower is huge.
            return
        reading = _SECONDS_FOR_TEXT_TOWER + len(data.classes) * self.clock.per_image(self._variant(settings))
        if self._fits(settings, reading) and self._is_at_hand(model, with_text_tower=True):
            job = self._job(settings)
            self._trials = [replace(self.best, job=replace(job, settings=self._leader))]  # The tower is read once.
            assert job.names is not None
            if job.names.are_telling(self.best.probe.pooled, training_images(job)):
                yield settings

    def _was_tried(self, settings: Settings) -> bool:
        return any(trial["name"] == self._describe(settings) for trial in self.tried)

    def _is_mirroring_harmless(self) -> bool:
        """A value may be an angle."""
        data = self.first.data
        return data.task is not REGRESSION and mirroring.is_harmless_to(data, self.best.probe.encoder)

    def _backbones(self, role: Role) -> Iterator[Settings]:
        """Those that this search, this machine and the time allow."""
        for row in backbones_for(role) if self.may_change_model else ():
            if self.clock.minutes < row.least_minutes or available_memory() < row.least_gib * 2**30:
                continue
            if row in self._backbones_tried:
                continue
            if role is Role.LARGE and not self._wants_larger(row.family):
                continue
            settings = self._with_backbone(row.id)
            if self._is_at_hand(row.id, weights=False) and self._fits(settings) and self._is_at_hand(row.id):
                yield settings

    def _wants_larger(self, family: str | None) -> bool:
        has_tried_one = any(row.role is Role.LARGE and row.family == family for row in self._backbones_tried)
        return family == backbone_named(str(self._leader.model)).family and not has_tried_one

    def _try_frozen(self, settings: Settings, encoder: Encoder | None) -> None:
        start = time.monotonic()
        job, variant = self._job(settings), self._variant(settings)
        encoder = encoder or job.encoder()
        probe = fit_probe(job, encoder)
        if encoder.encoded >= 32:  # A longer timing than the first, and of this model.
            self.clock.time_encoding(variant, encoder.encoding_seconds / encoder.encoded)
        handicap = Handicap.of(settings, self._slowness(settings))
        self._backbones_tried.add(backbone_named(variant.backbone))
        self._candidates += map(handicap.applied, probe.head.candidates)
        trials = [*self._trials, Trial(job, probe, handicap.applied(probe.head.out_of_fold))]
        self._trials = [min(trials, key=lambda trial: trial.judged.loss)]
        self._report(settings, training_images(job).select(probe.head.scored), probe.head.out_of_fold, start)

    def _frozen_seconds(self, settings: Settings) -> float:
        """To try these settings, and to score them on any validation split should they win."""
        train = training_images(replace(self.first, settings=settings))
        rows = new = len(train) * len(settings.views) + len((self.first.teacher and self.first.unlabelled) or ())
        if self._has_best_backbone(settings):
            new = sum(len(self.best.probe.encoder.missing(train, view)) for view in settings.views)
        encoding = self.clock.encoding(self._variant(settings), new + self._winners_images)
        scored_rows = min(len(train) * min(len(settings.views), MOST_VIEWS), _MOST_SCORER_ROWS)
        scoring = _SCORER_COST * scored_rows * self.clock.per_image(self._variant(self.first.settings))
        return encoding + scoring + self.clock.solving(rows)

    def _fits(self, settings: Settings, spare: float = 0.0) -> bool:
        """With `spare` seconds left over."""
        return self._frozen_seconds(settings) + spare <= self.clock.left

    def _on_fewer_images(self, settings: Settings) -> Settings:
        data, images = self.first.data, len(self._train)
        if not self.first.encoder().missing(self._train):
            return settings
        per_image = self.clock.per_image(self._variant(settings))
        affordable = int(0.8 * self.clock.left / per_image) - self._winners_images
        count = max(affordable, FEWEST_VALUES if data.task is REGRESSION else 2 * len(data.classes))
        if count >= images:
            return settings
        minutes = math.ceil((self.clock.used + self._frozen_seconds(settings)) / 60 + 0.2)
        logger.warning(
            f"there is time for only {count} of the {images} images, drawn evenly from the classes; "
            f"all of them need --time-limit {minutes}"
        )
        return settings.changed(most_images=count)

    # A normal class

    def _normal_candidates(self) -> Iterator[Settings]:
        """Of two classes, one may be whatever is unlike the other, as defects are."""
        first, data, counts = self.first.settings, self.first.data, self._train.counts()
        has_other_aims = first.teacher or self.first.unlabelled or first.pad or self.first.recipe.balance_classes
        has_two_classes = data.task is SINGLE_LABEL and len(data.classes) == len(counts) == 2
        if has_other_aims or not (has_two_classes and self.may_change_model and self._makes_mistakes):
            return
        if backbone_named(model := small_backbone()) not in self._backbones_tried:  # Then it may not be at hand.
            return
        size = size_for_patches(self._train, self.aspects, pair(self._usual(model).config.patch_size))
        for name in data.classes:
            settings = first.changed(model=model, method="patches", normal=name, image_size=size)
            groups = np.unique(np.asarray(self._train.groups)[[labels == (name,) for labels in self._train.labels]])
            passes = _PASSES_FOR_PATCHES * len(self._train) + self._winners_images
            seconds = self.clock.encoding(self._variant(settings), passes) + _SECONDS_FOR_CENTROIDS
            if len(groups) >= FEWEST_FOR_THRESHOLD and seconds <= self.clock.left:
                yield settings

    def _try_normal_classes(self) -> tuple[Job, Fitted] | None:
        """A clear winner among them."""
        leader = self.best.probe
        for settings in self._normal_candidates():
            start, job, problem = time.monotonic(), self.job_for(settings), leader.data.problem
            probe = fit_patch_probe(job)
            tried = problem.out_of_fold(probe.head.left_out[problem.scored])
            self._report(settings, self._train.select(problem.scored), tried, start)
            if tried.loss < _CLEAR_GAIN * leader.head.out_of_fold.loss:
                return job, _after_choosing(patches.finish(job, probe), tried, leader.head.out_of_fold)
        return None

    # Tuning

    @property
    def _tuning_recipe(self) -> Recipe:
        usual = blocks.default_recipe(Start.PRETRAINED, self.first.device)
        return usual.changed(balance_classes=self.first.recipe.balance_classes, flip=self.may_mirror and "auto")

    def _tuning_seconds(self, frozen: Settings) -> float:
        """With the fewest folds that can judge it."""
        variant, images = self._variant(frozen), len(self._train)
        passes = crop_count(self._tuning_recipe) * images + self._winners_images
        folds = min(FOLDS, math.ceil(_FEWEST_SCORED * FOLDS / images))
        tunings = 1 + folds * (FOLDS - 1) / FOLDS
        each = self.clock.tuning(variant, images, self._tuning_recipe.epochs)
        return self.clock.encoding(variant, passes) + tunings * each

    def _to_tune(self) -> Settings | None:
        """None if tuning is not worth a try."""
        leader, train = self._leader, self._train
        has_other_sources = leader.classes or leader.teacher or self.first.unlabelled or leader.most_images
        has_enough = min(train.counts().values()) >= 2 and 8 * FOLDS <= len(train) == len(self.best.probe.head.scored)
        if has_other_sources or self.first.data.task is REGRESSION or not has_enough or not self._makes_mistakes:
            return None
        frozen = leader.changed(uses_names=False)
        return frozen if self._tuning_seconds(frozen) <= self.clock.left else None

    def _seconds_to_keep_for_tuning(self) -> float:
        frozen = self._to_tune()
        return 0.0 if frozen is None else self._tuning_seconds(frozen)

    def _try_tuning(self) -> tuple[Job, Fitted] | None:
        frozen = self._to_tune()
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
            validation = self.clock.encoding(self._variant(job.settings), self._winners_images)
            if 1.1 * per_fold * (1 + FOLDS / (FOLDS - 1)) + validation > self.clock.left:
                break  # Another fold would leave no time to tune on every image.
        tuned, _, _ = tuner.out_of_fold()
        scored = self._train.select(tuner.scored)
        self._report(job.settings, scored, tuned, start)
        untuned, _, _ = tuner.out_of_fold(is_tuned=False)
        if not self._has_paid(scored, untuned, tuned):
            return None
        fitted = _after_choosing(tuner.finish(), tuned, untuned)
        return replace(job, settings=job.settings.changed(folds=tuner.folds_done)), fitted

    def _has_paid(self, scored: Split, untuned: OutOfFold, tuned: OutOfFold) -> bool:
        task, classes = self.first.data.classification, self.first.data.classes
        before, after = (task.accuracy(each.logits, task.labels(scored, classes)) for each in (untuned, tuned))
        return tuned.loss < _CLEAR_GAIN * untuned.loss and after >= before

    # Saying

    def _say_plan(self) -> None:
        first = self.first.settings
        seconds = self.clock.encoding(self._variant(first), len(self._train))
        logger.info(f"{max(self.clock.left, 0):.0f} s to spend; {first.model} takes {seconds:.0f} s for these images")
        backbones = "other backbones, " if self.may_change_model else ""
        if self.first.data.task is REGRESSION:
            logger.info(f"plan, as far as time allows: a closer view, {backbones}more views, more pixels")
            return
        logger.info(f"plan, as far as time allows: a closer view, the class names, {backbones}more views, tuning")
        logger.info(f"the largest class is {max(self._train.counts().values()) / len(self._train):.1%} of the images")

    def _say_choice(self, settings: Settings) -> None:
        rate, slowness = self.clock.images_per_second(self._variant(settings)), self._slowness(settings)
        logger.info(f"chose {self._describe(settings)}, after {self.clock.used / 60:.1f} minutes")
        speed = f"it answers about {rate:.2g} photos a second here"
        if slowness >= _CLEARLY_SLOWER:
            height, width = self._variant(self.first.settings).image_size
            flags = f"--model {self.first.settings.model} --image-size {height} {width}"
            speed += f", and takes {slowness:.1f} times as long as the first model; {flags} keeps to that speed"
        logger.info(speed)

    def _describe(self, settings: Settings) -> str:
        height, width = self._variant(settings).image_size
        parts = [f"{settings.model} at {height}x{width}", " + ".join(settings.views)]
        if settings.uses_names:
            parts.append("with the class names")
        if settings.method == "blocks":
            parts.append("last blocks tuned")
        if settings.normal:
            parts.append(f"with {settings.normal} as the normal class")
        return ", ".join(parts)

    def _report(self, settings: Settings, split: Split, candidate: OutOfFold, start: float) -> None:
        data, seconds = self.first.data, time.monotonic() - start
        name, labels = self._describe(settings), data.task.labels(split, data.classes)
        if data.task is REGRESSION:
            scores = {"mae": float(abs(candidate.logits - labels).mean()), "count": len(split)}
            said = f"mean absolute error {figure(scores['mae'])}"
        else:
            accuracy = data.classification.accuracy(candidate.logits, labels)
            scores = {"accuracy": accuracy, "count": len(split), "log_loss": candidate.loss}
            said = f"{with_interval(accuracy, len(split))}, log loss {candidate.loss:.3f}"
        rate = self.clock.images_per_second(self._variant(settings))
        self.tried.append({"name": name, **scores, "seconds": seconds, "images_per_second": rate})
        logger.info(f"{name}: {said}, in {seconds:.0f} s")

    def _is_at_hand(self, model: str, weights: bool = True, with_text_tower: bool = False) -> bool:
        """Download a backbone if need be. That happens once, and is not ours to plan, so the clock stands still."""
        try:
            with self.clock.paused():
                find_file(model, CARD)
                has_settings = all(find_file(model, name) for name in MODEL_FILES if name.endswith(".json"))
                if not has_settings or (weights and not download_weights(model, with_text_tower)):
                    raise OSError("it is not in the cache")
                if with_text_tower:
                    open_tokenizer(model)
        except OSError as error:
            part = f"the text tower of {model}" if with_text_tower else model
            logger.warning(f"{part} is left out of the search, since it cannot be downloaded ({error})")
            return False
        return True


def _after_choosing(fitted: Fitted, *candidates: OutOfFold) -> Fitted:
    """With a left-out score that allows for the luck of winning."""
    if fitted.scored is None or fitted.scored.how != "cross-validation":
        return fitted
    logits = cross_selected(candidates, np.asarray(fitted.scored.split.groups))
    return replace(fitted, scored=replace(fitted.scored, logits=logits), untuned_logits=None)


def _backbone_of(settings: Settings) -> tuple[object, ...]:
    return settings.model, settings.image_size
