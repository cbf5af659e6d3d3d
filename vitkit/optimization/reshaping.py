"""Fewer blocks, the small backbone, or fewer pixels, each with a head of its own. Few tasks need all of a backbone."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..features.probing import ProbeData, read_features
from ..features.reader import FeatureReader
from ..features.variant import Variant
from ..inference.engines.layers import light_copy
from ..positions import refit_positions
from . import student
from .comparison import fits
from .original import Original
from .scenes import distant_answers, loss_elsewhere
from .shapes import Shape, Trunk

SIDES, _DEPTHS = (0.75, 0.5), (1, 0.75, 2 / 3, 0.5, 1 / 3)  # shares of the backbone's own
_KEPT_FOR_PRECISION = 0.25  # of the time limit
_FIRST_LOOK, _FIRST_LOOK_A_CLASS, _MOST_IN_SCENES = 96, 4, 1000  # images
_FITS_PLANNED = 3
logger = logging.getLogger("vitkit")


def depths_of(variant: Variant) -> list[int]:
    """Its own, then ever shallower."""
    shares = _DEPTHS if variant.can_cut_short else (1,)
    return sorted({max(1, round(share * variant.depth)) for share in shares}, reverse=True)


class Reshaper:
    """Finds the cheapest shape that fits the budget, both on the judging images and under a change of scene."""

    def __init__(self, original: Original) -> None:
        self._original, self._baseline, self._clock = original, original.baseline, original.baseline.clock
        self._best, self._least_cost = original.shape, original.variant.cost
        self._exact_elsewhere: dict[int, Tensor] = {}  # by the number of images
        self._seconds_a_shape = 0.0
        self.tried: list[dict[str, Any]] = []

    @torch.no_grad()
    def cheapest(self) -> Shape:
        trunk = self._original.trunk
        if trunk is not None:
            self._try_depths(trunk)
        if not student.is_small(self._original.variant):
            self._try_student()
            return self._best
        if self._original.validation.unlabelled is not None:
            logger.warning("the model is as small as its student would be, so the unlabelled images are not needed")
        for side in SIDES:
            if trunk is None or not self._try_resized(trunk, side):
                break
        return self._best

    @property
    def _seconds(self) -> float:
        return self._clock.left - _KEPT_FOR_PRECISION * 60 * self._clock.minutes

    def _try_resized(self, trunk: Trunk, side: float) -> bool:
        """Returns whether any depth fits."""
        variant, model = trunk.variant.scaled(side), light_copy(trunk.reader.model)
        model.image_processor = model.image_processor.fitted(variant.image_size)
        model.vit.resize(variant.image_size, refit_positions)
        trunk = replace(trunk, variant=variant, reader=FeatureReader(model, self._clock.device, exact=True))
        encoding = self._clock.encoding(variant, trunk.images_to_encode(self._baseline.images))
        if encoding + _FITS_PLANNED * self._seconds_a_shape > self._seconds:
            return False
        return self._looks_hopeful(trunk) and self._try_depths(trunk)

    def _try_student(self) -> None:
        if obstacle := student.obstacle(self._original):
            logger.warning(f"the small student is left out of the search: {obstacle}")
            return
        trunk = student.open_student(self._original, self._clock)
        if trunk is None:
            return
        lessons = None
        if self._clock.encoding(trunk.variant, len(self._sample(self._first_look))) <= self._seconds:
            if not self._looks_hopeful(trunk):
                return
            seconds = self._seconds - _FITS_PLANNED * self._seconds_a_shape
            lessons = student.Lessons.within(seconds, trunk, self._original, self._clock)
        if lessons is None:
            logger.warning("there is no time for the small student; raise --time-limit, or lower --max-images")
            return
        self._try_depths(lessons.trunk, lessons.unspoilt)

    @property
    def _first_look(self) -> int:
        return max(_FIRST_LOOK, _FIRST_LOOK_A_CLASS * len(self._baseline.images.counts()))

    def _looks_hopeful(self, trunk: Trunk) -> bool:
        """By a few images, before all are encoded."""
        elsewhere = self._elsewhere(trunk.reader, self._first_look)
        if not self._is_hopeless(elsewhere):
            return True
        self._record(trunk.variant, None, elsewhere, passes=False)
        return False

    def _try_depths(self, trunk: Trunk, unspoilt: Callable[[Shape], Shape] = lambda shape: shape) -> bool:
        """Ever shallower, until that is hopeless. Returns whether any fits."""
        best_before, max_drop = self._best, self._baseline.max_drop
        for index, depth in enumerate(depths_of(trunk.variant)):
            variant = replace(trunk.variant, depth=depth)
            if variant.cost >= self._least_cost:
                continue
            if index and max(self._seconds_a_shape, self._clock.solving(trunk.rows)) > self._seconds:
                break
            started, encoding = self._clock.used, trunk.reader.encoding_seconds
            probe = trunk.probe(depth)
            shape = unspoilt(trunk.shape(probe, probe.reader, self._baseline.images, None))
            loss, elsewhere = self._baseline.reference.judge(shape.logits), self._elsewhere(probe.reader)
            self._seconds_a_shape = self._clock.used - started - (trunk.reader.encoding_seconds - encoding)
            passes = fits(loss, max_drop) and elsewhere["expected_drop"] <= max_drop
            self._record(variant, loss, elsewhere, passes)
            if passes:
                backbone = variant.backbone if self._is_student(variant) else None
                earlier = self._original.shape.known
                known = replace(trunk.training_set(probe), fingerprints=earlier.fingerprints if earlier else None)
                shape = replace(shape, name=self._name(variant), known=known, backbone=backbone)
                self._best, self._least_cost = shape, variant.cost
            if self._is_hopeless(loss) or self._is_hopeless(elsewhere):
                break
        return self._best is not best_before

    def _is_hopeless(self, loss: dict[str, Any]) -> bool:
        return bool(loss["expected_drop"] - loss["standard_error"] > self._baseline.max_drop)

    def _sample(self, count: int) -> np.ndarray:
        return np.sort(self._baseline.images.even_order(seed=0)[:count])

    def _elsewhere(self, reader: FeatureReader, count: int = _MOST_IN_SCENES) -> dict[str, Any]:
        """What the reader's features lose under a change of scene, by up to `count` of the judging images."""
        rows = self._sample(count)
        images, labels = self._baseline.images.select(rows), self._baseline.reference[rows]

        def answers(reader: FeatureReader) -> Tensor:
            return distant_answers(read_features(reader, ProbeData(images), len(images)).placed, labels)

        if len(rows) not in self._exact_elsewhere:
            self._exact_elsewhere[len(rows)] = answers(self._original.reader)
        return loss_elsewhere(self._exact_elsewhere[len(rows)], answers(reader), labels)

    def _is_student(self, variant: Variant) -> bool:
        return variant.backbone != self._original.variant.backbone

    def _name(self, variant: Variant) -> str:
        height, width = variant.image_size
        name = f"{variant.depth} blocks at {height}x{width}"
        return f"small student, {name}" if self._is_student(variant) else name

    def _record(self, variant: Variant, loss: dict[str, Any] | None, elsewhere: dict[str, Any], passes: bool) -> None:
        name, saving = self._name(variant), 1 - variant.cost / self._original.variant.cost
        drop_elsewhere = elsewhere["expected_drop"]
        self.tried.append(
            {"name": name, "saving": saving, "drop_elsewhere": drop_elsewhere, "fits": passes} | (loss or {})
        )
        measured = f"{loss['drop']:.1f} lost, bound {loss['most_drop']:.1f}, and " if loss else ""
        verdict = "fits" if passes else "does not fit"
        logger.info(f"{name}: {measured}{drop_elsewhere:.1f} lost under a change of scene; it {verdict}")
