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
from ...features.variant import Variant
from ...formats.downloading import download_weights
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
from ..methods.stored_tokens import crop_count
from ..methods.teaching import pseudo_labelled
from ..names import are_words, has_text_tower, names_for, open_tokenizer
from ..recipe import Recipe
from ..settings import Settings
from .clock import Clock, OutOfTime
from .ranking import Handicap

_FEWEST_SCORED = 50  # images to score tuning on
_CLEAR_GAIN = 0.9  # of the log loss, by tuning. A few dozen images cannot tell a smaller one from luck.
_MORE_PIXELS = 1.43  # of each side, so twice the pixels
_SECONDS_FOR_TEXT_TOWER = 6.0  # to load it; each name then costs about as much as an image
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
    may_change_model: bool
    may_mirror: bool
    tried: list[dict[str, Any]] = field(default_factory=list)
    _candidates: list[OutOfFold] = field(default_factory=list)
    _trials: list[Trial] = field(default_factory=list)  # only the best so far, since each holds a model
    _backbones_tried: set[str] = field(default_factory=set)
    _usual: Callable[[str], Variant] = field(default_factory=lambda: cache(Variant.usual))

    @property
    def best(self) -> Trial:
        return self._trials[0]

    def run(self) -> tuple[Job, Fitted]:
        encoder = self.first.encoder()
        self.clock.time_encoding(self._variant(self.first.settings), encoder.seconds_per_image(self._train))
        pseudo_labelled(self.first)  # Asked once and first, so that the plan knows what time is left.
        self._say_plan()
        for settings in self._frozen_candidates():
            self._try_frozen(settings)
        tuned = self._try_tuning()
        larger = self._scaled(self._leader, _MORE_PIXELS).changed(views=("whole",))
        is_open = self.first.settings.image_size is None and not larger.most_images
        if tuned is None and is_open and self._makes_mistakes and self._fits(larger):
            self._try_frozen(larger)
        best = self.best
        job, fitted = tuned or (best.job, head.finish(best.job, best.probe, self._candidates))
        self._say_choice(job.settings)
        return job, fitted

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
    def _validation_images(self) -> int:
        """And any others that only the winner encodes."""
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

    def _frozen_candidates(self) -> Iterator[Settings]:
        """Each is made after the one before has been tried, so it can build on the best so far.

        The order is the same for every limit, so more time tries all that less time would.
        """
        first = self.first.settings
        yield first if self._fits(first) else self._on_fewer_images(first)
        if self._leader.most_images:
            yield from self._with_names()
            return
        yield from self._with_view("close")
        yield from self._with_names()
        if self._makes_mistakes:
            yield from self._backbones(Role.SMALL)
            yield from self._backbones(Role.DEFAULT)  # if the search did not start from it
        yield from self._backbones(Role.LARGE)
        for view in ("close", "mirrored", "zoomed") if self.may_mirror else ("close", "zoomed"):
            yield from self._with_view(view, spare=self._seconds_to_keep_for_tuning())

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
        if settings.classes or not may_tell:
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
        if self.first.data.task is REGRESSION:  # It may be an angle.
            return False
        classes, task = self.first.data.classes, self.first.data.classification
        encode = mirroring.by_encoder(self.best.probe.encoder)
        return mirroring.is_harmless(self._train, self._train.targets(classes, task), classes, task, encode)

    def _backbones(self, role: Role) -> Iterator[Settings]:
        """Those that this search, this machine and the time allow."""
        for row in backbones_for(role) if self.may_change_model else ():
            if self.clock.minutes < row.least_minutes or available_memory() < row.least_gib * 2**30:
                continue
            if row.id in self._backbones_tried:
                continue
            if role is Role.LARGE and row.family != backbone_named(str(self._leader.model)).family:
                continue
            settings = self._with_backbone(row.id)
            spare = self._seconds_to_keep_for_tuning() if role is Role.LARGE else 0.0
            if self._is_at_hand(row.id, weights=False) and self._fits(settings, spare) and self._is_at_hand(row.id):
                yield settings

    def _try_frozen(self, settings: Settings) -> None:
        start = time.monotonic()
        job, variant = self._job(settings), self._variant(settings)
        encoder = job.encoder()
        probe = fit_probe(job, encoder)
        if encoder.encoded >= 32:  # A longer timing than the first, and of this model.
            self.clock.time_encoding(variant, encoder.encoding_seconds / encoder.encoded)
        handicap = Handicap.of(settings, self._slowness(settings))
        self._backbones_tried.add(variant.backbone)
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
        return self.clock.encoding(self._variant(settings), new + self._validation_images) + self.clock.solving(rows)

    def _fits(self, settings: Settings, spare: float = 0.0) -> bool:
        """With `spare` seconds left over."""
        return self._frozen_seconds(settings) + spare <= self.clock.left

    def _on_fewer_images(self, settings: Settings) -> Settings:
        data, images = self.first.data, len(self._train)
        if not self.first.encoder().missing(self._train):
            return settings
        per_image = self.clock.per_image(self._variant(settings))
        affordable = int(0.8 * self.clock.left / per_image) - self._validation_images
        count = max(affordable, FEWEST_VALUES if data.task is REGRESSION else 2 * len(data.classes))
        if count >= images:
            return settings
        minutes = math.ceil((self.clock.used + self._frozen_seconds(settings)) / 60 + 0.2)
        logger.warning(
            f"there is time for only {count} of the {images} images, drawn evenly from the classes; "
            f"all of them need --time-limit {minutes}"
        )
        return settings.changed(most_images=count)

    # Tuning

    @property
    def _tuning_recipe(self) -> Recipe:
        usual = blocks.default_recipe(Start.PRETRAINED, self.first.device)
        return usual.changed(balance_classes=self.first.recipe.balance_classes, flip=self.may_mirror and "auto")

    def _tuning_seconds(self, frozen: Settings) -> float:
        """With the fewest folds that can judge it."""
        variant, images = self._variant(frozen), len(self._train)
        passes = crop_count(self._tuning_recipe) * images + self._validation_images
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
            validation = self.clock.encoding(self._variant(job.settings), self._validation_images)
            if 1.1 * per_fold * (1 + FOLDS / (FOLDS - 1)) + validation > self.clock.left:
                break  # Another fold would leave no time to tune on every image.
        tuned, _, _ = tuner.out_of_fold()
        scored = self._train.select(tuner.scored)
        self._report(job.settings, scored, tuned, start)
        untuned, _, _ = tuner.out_of_fold(is_tuned=False)
        if not self._has_paid(scored, untuned, tuned):
            return None
        fitted = tuner.finish()
        if fitted.scored is not None and fitted.scored.how == "cross-validation":
            logits = cross_selected([tuned, untuned], np.asarray(scored.groups))
            fitted = replace(fitted, scored=replace(fitted.scored, logits=logits), untuned_logits=None)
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


def _backbone_of(settings: Settings) -> tuple[object, ...]:
    return settings.model, settings.image_size
