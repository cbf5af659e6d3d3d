"""`--time-limit`: try ever dearer models, in the order in which they usually pay, for as long as there is time."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ...features.backbones import Role, backbone_named, backbones_for
from ...formats.downloading import download_weights
from ...formats.opening import has_text_tower
from ...heads.tasks import REGRESSION, SINGLE_LABEL
from ...heads.values import FEWEST_VALUES
from ...repository import find_file
from ...support.machine import available_memory
from ...support.ownership import CARD, MODEL_FILES
from .. import mirroring
from ..methods.base import Fitted, Job
from ..methods.head import method as head
from ..methods.head import training_images
from ..methods.teaching import pseudo_labelled
from ..names import are_words, open_tokenizer
from ..settings import Settings
from .normal_class import try_normal_classes
from .trials import Trials
from .tuning import Tuning

_MORE_PIXELS = 1.43  # of each side, so twice the pixels
_SECONDS_FOR_TEXT_TOWER = 6.0  # to load it; each name then costs about as much as an image
_CLEARLY_SLOWER = 1.5
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Search:
    """The winner's settings make the same model again, with no search."""

    trials: Trials
    aspects: np.ndarray  # of the training images
    may_change_model: bool
    may_mirror: bool

    def run(self) -> tuple[Job, Fitted]:
        self._try_first()
        job, fitted = self._improved() or self._finished_leader()
        self._say_choice(job.settings)
        return job, fitted

    def _try_first(self) -> None:
        trials, first = self.trials, self.trials.first
        encoder, settings = trials.timed_first_encoder(), first.settings
        pseudo_labelled(first)  # Asked once and first, so that the plan knows what time is left.
        self._say_plan()
        has_time = trials.fits(settings) or not encoder.missing(trials.train)
        trials.try_frozen(settings if has_time else self._on_fewer_images(settings), encoder)

    def _improved(self) -> tuple[Job, Fitted] | None:
        """A winner that is no linear head, if there is one.

        Each step builds on the best so far, and one that does not fit is passed over.
        """
        if self.trials.leader.most_images:
            self._try_each(self._with_names())
            return None
        self._try_each(self._backbones(Role.LARGE), self._with_view("close"), self._with_names())
        if self.trials.makes_mistakes:  # The default is left, if the search did not start from it.
            self._try_each(*map(self._backbones, (Role.SMALL, Role.DEFAULT, Role.LARGE)), self._with_view("close"))
        if self.may_change_model and (by_patches := try_normal_classes(self.trials, self.aspects)):
            return by_patches
        tuning = Tuning(self.trials, self.may_mirror)
        for view in ("mirrored", "zoomed") if self.may_mirror else ("zoomed",):
            self._try_each(self._with_view(view, spare=tuning.seconds_to_keep()))
        if tuned := tuning.run():
            return tuned
        self._try_each(self._with_more_pixels())
        return None

    def _finished_leader(self) -> tuple[Job, Fitted]:
        best = self.trials.best
        return best.job, head.finish(best.job, best.probe, self.trials.candidates)

    def _try_each(self, *steps: Iterator[Settings]) -> None:
        for settings in chain(*steps):
            self.trials.try_frozen(settings)

    def _with_view(self, view: str, spare: float = 0.0) -> Iterator[Settings]:
        trials = self.trials
        settings = trials.leader.changed(views=(*trials.leader.views, view))
        is_new = view not in trials.leader.views and not trials.was_tried(settings)
        if is_new and trials.fits(settings, spare) and (view != "mirrored" or self._is_mirroring_harmless()):
            yield settings

    def _with_names(self) -> Iterator[Settings]:
        """The names of the classes as a prior, where they alone already tell the training images apart."""
        trials = self.trials
        settings, data = trials.leader.changed(uses_names=True), trials.first.data
        model = str(settings.model)
        may_tell = data.task is SINGLE_LABEL and are_words(data.classes) and has_text_tower(model)
        if settings.classes or not may_tell or backbone_named(model).role is Role.LARGE:  # Its text tower is huge.
            return
        reading = _SECONDS_FOR_TEXT_TOWER + len(data.classes) * trials.clock.per_image(trials.variant(settings))
        if trials.fits(settings, reading) and self._is_at_hand(model, with_text_tower=True):
            job = trials.job(settings)
            assert job.names is not None
            trials.keep_names(job.names)
            if job.names.are_telling(trials.best.probe.pooled, training_images(job)):
                yield settings

    def _with_more_pixels(self) -> Iterator[Settings]:
        trials = self.trials
        size = trials.variant(trials.leader).scaled(_MORE_PIXELS).image_size
        settings = trials.leader.changed(image_size=list(size), views=("whole",))
        if trials.first.settings.image_size is None and trials.makes_mistakes and trials.fits(settings):
            yield settings

    def _is_mirroring_harmless(self) -> bool:
        """A value may be an angle."""
        data = self.trials.first.data
        return data.task is not REGRESSION and mirroring.is_harmless_to(data, self.trials.best.probe.encoder)

    def _backbones(self, role: Role) -> Iterator[Settings]:
        """Those that this search, this machine and the time allow."""
        trials = self.trials
        for row in backbones_for(role) if self.may_change_model else ():
            if trials.clock.minutes < row.least_minutes or available_memory() < row.least_gib * 2**30:
                continue
            if row in trials.backbones_tried:
                continue
            if role is Role.LARGE and not self._wants_larger(row.family):
                continue
            settings = trials.first.settings.changed(model=row.id)
            if self._is_at_hand(row.id, weights=False) and trials.fits(settings) and self._is_at_hand(row.id):
                yield settings

    def _wants_larger(self, family: str | None) -> bool:
        has_tried_one = any(row.role is Role.LARGE and row.family == family for row in self.trials.backbones_tried)
        return family == backbone_named(str(self.trials.leader.model)).family and not has_tried_one

    def _on_fewer_images(self, settings: Settings) -> Settings:
        trials = self.trials
        data, images = trials.first.data, len(trials.train)
        per_image = trials.clock.per_image(trials.variant(settings)) / trials.speedup(settings)
        affordable = int(0.8 * trials.clock.left / per_image) - trials.winners_images
        count = max(affordable, FEWEST_VALUES if data.task is REGRESSION else 2 * len(data.classes))
        if count >= images:
            return settings
        minutes = math.ceil((trials.clock.used + trials.frozen_seconds(settings)) / 60 + 0.2)
        logger.warning(
            f"there is time for only {count} of the {images} images, drawn evenly from the classes; "
            f"all of them need --time-limit {minutes}"
        )
        return settings.changed(most_images=count)

    def _say_plan(self) -> None:
        trials = self.trials
        first = trials.first.settings
        seconds = trials.clock.encoding(trials.variant(first), len(trials.train), trials.speedup(first))
        logger.info(f"{max(trials.clock.left, 0):.0f} s to spend; {first.model} takes {seconds:.0f} s for these images")
        backbones = "other backbones, " if self.may_change_model else ""
        if trials.first.data.task is REGRESSION:
            logger.info(f"plan, as far as time allows: {backbones}a closer view, more views, more pixels")
            return
        logger.info(f"plan, as far as time allows: {backbones}a closer view, the class names, more views, tuning")
        logger.info(f"the largest class is {max(trials.train.counts().values()) / len(trials.train):.1%} of the images")

    def _say_choice(self, settings: Settings) -> None:
        trials = self.trials
        rate, slowness = trials.clock.images_per_second(trials.variant(settings)), trials.slowness(settings)
        logger.info(f"chose {trials.describe(settings)}, after {trials.clock.used / 60:.1f} minutes")
        speed = f"it answers about {rate:.2g} photos a second here"
        if slowness >= _CLEARLY_SLOWER:
            height, width = trials.variant(trials.first.settings).image_size
            flags = f"--model {trials.first.settings.model} --image-size {height} {width}"
            speed += f", and takes {slowness:.1f} times as long as the first model; {flags} keeps to that speed"
        logger.info(speed)

    def _is_at_hand(self, model: str, weights: bool = True, with_text_tower: bool = False) -> bool:
        """Download a backbone if need be. That happens once, and is not ours to plan, so the clock stands still."""
        try:
            with self.trials.clock.paused():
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
