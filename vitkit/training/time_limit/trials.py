"""What a search has tried, which of it leads, and how long another trial would take."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from ...data.splits import Split
from ...evaluation.metrics import with_interval
from ...features.backbones import Backbone, backbone_named
from ...features.encoder import Encoder
from ...features.probing import Probe
from ...features.variant import Variant
from ...heads.patch_scorer import MOST_VIEWS
from ...heads.selection import FEW_MISTAKES, OutOfFold, cross_selected
from ...heads.tasks import REGRESSION
from ...support.answers import figure
from ...vit import pair
from ..methods.adapting import MOST_ADAPTED_TO
from ..methods.base import Fitted, Job
from ..methods.head import fit_probe, training_images
from ..names import ClassNames, names_for
from ..settings import Settings
from .clock import Clock
from .ranking import Handicap

CLEAR_GAIN = 0.9  # of the log loss, by another method. A few dozen images cannot tell a smaller one from luck.
_SCORER_COST, _MOST_SCORER_ROWS = 0.2, 1000  # A row takes a patch scorer this share of the time to encode it.
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Trial:
    job: Job
    probe: Probe
    judged: OutOfFold  # its better head, with its handicap


@dataclass
class Trials:
    first: Job
    clock: Clock
    job_for: Callable[[Settings], Job]
    tried: list[dict[str, Any]] = field(default_factory=list)  # for the record
    candidates: list[OutOfFold] = field(default_factory=list)  # every linear head, with its handicap
    backbones_tried: set[Backbone] = field(default_factory=set)
    usual: Callable[[str], Variant] = field(default_factory=lambda: cache(Variant.usual))
    _int8_speedup: float = 1.0  # of the first backbone
    _best: Trial | None = None  # No other is kept, since each holds a model.

    @property
    def best(self) -> Trial:
        assert self._best is not None
        return self._best

    @property
    def leader(self) -> Settings:
        return self.best.job.settings

    @property
    def makes_mistakes(self) -> bool:
        """Enough of them for cross-validation to tell a better model."""
        return self.best.probe.head.out_of_fold.loss > FEW_MISTAKES

    @property
    def train(self) -> Split:
        return self.first.data.splits["train"]

    @property
    def winners_images(self) -> int:
        """Those that only the winner encodes: to be scored on, and to adapt to."""
        adapted_to = 0 if self.first.teacher else min(len(self.first.unlabelled or ()), MOST_ADAPTED_TO)
        return len(self.first.data.splits.get("validation", ())) + adapted_to

    def variant(self, settings: Settings) -> Variant:
        usual = self.usual(str(settings.model))
        return replace(usual, image_size=pair(settings.image_size or usual.image_size), views=settings.views)

    def slowness(self, settings: Settings) -> float:
        return self.variant(settings).cost / self.variant(self.first.settings).cost

    def timed_first_encoder(self) -> Encoder:
        """The clock gets the rate in floats, which tuning has, and any backbone that int8 would disturb."""
        in_floats = self.first.float_encoder()
        seconds = in_floats.seconds_per_image(self.train)
        self.clock.time_encoding(self.variant(self.first.settings), seconds)
        encoder = self.first.quickened(in_floats)
        if encoder is not in_floats:
            self._int8_speedup = seconds / encoder.seconds_per_image(self.train)
        return encoder

    def speedup(self, settings: Settings) -> float:
        """Of encoding for a head, over the clock's rate."""
        return self._int8_speedup if _backbone_of(settings) == _backbone_of(self.first.settings) else 1.0

    def job(self, settings: Settings) -> Job:
        """A backbone that is already loaded is shared."""
        if self._has_best_backbone(settings):
            job = replace(self.best.job, settings=settings)
        elif _backbone_of(settings) == _backbone_of(self.first.settings):
            job = replace(self.first, settings=settings)
        else:
            return self.job_for(settings)
        return replace(job, names=job.names or names_for(settings, job.data.classes, job.options.allow_pickle))

    def _has_best_backbone(self, settings: Settings) -> bool:
        return self._best is not None and _backbone_of(settings) == _backbone_of(self.leader)

    def keep_names(self, names: ClassNames) -> None:
        """With the leader, so that its text tower is read once."""
        self._best = replace(self.best, job=replace(self.best.job, names=names))

    def try_frozen(self, settings: Settings, encoder: Encoder | None = None) -> None:
        start = time.monotonic()
        job, variant = self.job(settings), self.variant(settings)
        encoder = self.best.probe.encoder if self._has_best_backbone(settings) else encoder or job.encoder()
        probe = fit_probe(job, encoder)
        if encoder.encoded >= 32 and encoder.precision != "int8":  # A longer timing than the first, and of this model.
            self.clock.time_encoding(variant, encoder.encoding_seconds / encoder.encoded)
        handicap = Handicap.of(settings, self.slowness(settings))
        self.backbones_tried.add(backbone_named(variant.backbone))
        self.candidates += map(handicap.applied, probe.head.candidates)
        judged = handicap.applied(probe.head.out_of_fold)
        if self._best is None or judged.loss < self._best.judged.loss:
            self._best = Trial(job, probe, judged)
        self.report(settings, training_images(job).select(probe.head.scored), probe.head.out_of_fold, start)

    def frozen_seconds(self, settings: Settings) -> float:
        """To try these settings, and to score them on any validation split should they win."""
        train = training_images(replace(self.first, settings=settings))
        rows = new = len(train) * len(settings.views) + len((self.first.teacher and self.first.unlabelled) or ())
        if self._has_best_backbone(settings):
            new = sum(len(self.best.probe.encoder.missing(train, view)) for view in settings.views)
        encoding = self.clock.encoding(self.variant(settings), new + self.winners_images, self.speedup(settings))
        scored_rows = min(len(train) * min(len(settings.views), MOST_VIEWS), _MOST_SCORER_ROWS)
        scoring = _SCORER_COST * scored_rows * self.clock.per_image(self.variant(self.first.settings))
        return encoding + scoring + self.clock.solving(rows)

    def fits(self, settings: Settings, spare: float = 0.0) -> bool:
        """With `spare` seconds left over."""
        return self.frozen_seconds(settings) + spare <= self.clock.left

    def was_tried(self, settings: Settings) -> bool:
        return any(trial["name"] == self.describe(settings) for trial in self.tried)

    def describe(self, settings: Settings) -> str:
        height, width = self.variant(settings).image_size
        parts = [f"{settings.model} at {height}x{width}", " + ".join(settings.views)]
        if settings.uses_names:
            parts.append("with the class names")
        if settings.method == "blocks":
            parts.append("last blocks tuned")
        if settings.normal:
            parts.append(f"with {settings.normal} as the normal class")
        return ", ".join(parts)

    def report(self, settings: Settings, split: Split, candidate: OutOfFold, start: float) -> None:
        data, seconds = self.first.data, time.monotonic() - start
        name, labels = self.describe(settings), data.task.labels(split, data.classes)
        if data.task is REGRESSION:
            scores = {"mae": float(abs(candidate.logits - labels).mean()), "count": len(split)}
            said = f"mean absolute error {figure(scores['mae'])}"
        else:
            accuracy = data.classification.accuracy(candidate.logits, labels)
            scores = {"accuracy": accuracy, "count": len(split), "log_loss": candidate.loss}
            said = f"{with_interval(accuracy, len(split))}, log loss {candidate.loss:.3f}"
        rate = self.clock.images_per_second(self.variant(settings))
        self.tried.append({"name": name, **scores, "seconds": seconds, "images_per_second": rate})
        logger.info(f"{name}: {said}, in {seconds:.0f} s")


def after_choosing(fitted: Fitted, *candidates: OutOfFold) -> Fitted:
    """With a left-out score that allows for the luck of winning."""
    if fitted.scored is None or fitted.scored.how != "cross-validation":
        return fitted
    logits = cross_selected(candidates, np.asarray(fitted.scored.split.groups))
    return replace(fitted, scored=replace(fitted.scored, logits=logits), untuned_logits=None)


def _backbone_of(settings: Settings) -> tuple[object, ...]:
    return settings.model, settings.image_size
