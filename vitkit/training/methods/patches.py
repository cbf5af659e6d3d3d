"""Learn what the patches of normal images are like on a frozen backbone, and use any defects too."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ...data.holdout import assign_folds
from ...features.encoder import Encoder
from ...features.probing import answers_for, class_means_of
from ...heads.class_means import FEWEST_IN_A_MEAN
from ...heads.patches import FEWEST_FOR_THRESHOLD, PatchHead
from .base import Fitted, Job, Method, Predictions

_FOLDS = 5
_DEPTHS = 0.5, 0.75, 0.85, 1.0  # of the blocks that are read. Earlier ones see texture, and later ones shape.
logger = logging.getLogger("vitkit")


class PatchProbe(NamedTuple):
    encoder: Encoder
    head: PatchHead
    pooled: np.ndarray  # of the training images


class Patches(Method):
    def fit(self, job: Job) -> Fitted:
        return self.finish(job, fit_patch_probe(job))

    def finish(self, job: Job, probe: PatchProbe) -> Fitted:
        model, train, (encoder, head, pooled) = job.model, job.data.splits["train"], probe
        model.set_patch_head(*map(torch.from_numpy, (*head.linear, head.usual.metric, head.usual.centroids)))
        means = class_means_of(train, pooled, model.config)
        region = means.region() if means else None
        if (validation := job.data.splits.get("validation")) is not None:
            answers = answers_for(model, encoder, validation, "encoding validation")
            scored = Predictions.of_new("validation", validation, answers, model, region)
        else:
            distances = means.left_out_distances(pooled, np.asarray(train.groups)) if means else None
            scored = Predictions("cross-validation", train, head.left_out, head.left_out, distances)
        return Fitted(model, train, scored, head.temperature, region)


def fit_patch_probe(job: Job) -> PatchProbe:
    model, train, classes = job.model, job.data.splits["train"], job.data.classes
    ids, groups = train.targets(classes, job.data.classification), np.asarray(train.groups)
    folds, normal = assign_folds(train, groups, _FOLDS, job.settings.seed), classes.index(str(job.settings.normal))
    _require_enough(classes[normal], np.asarray(train.digests)[ids == normal], folds[ids == normal])
    model.config.patch_blocks = sorted({max(1, round(each * model.config.num_hidden_layers)) for each in _DEPTHS})
    model.config.normal_label, encoder = classes[normal], job.encoder()
    pooled = np.empty((len(train), model.config.pooled_width), np.float32)

    def read(rows: np.ndarray) -> Iterator[np.ndarray]:
        """It also fills in `pooled`. Another pass would encode again whatever the cache cannot hold."""
        batches = encoder.batches(train.select(rows), with_patches=True)
        images = chain.from_iterable(zip(*batch.arrays, strict=True) for batch in batches)
        for row, (vector, _, patches) in zip(rows, images, strict=True):
            pooled[row] = vector
            yield patches

    return PatchProbe(encoder, PatchHead(len(classes), normal).fit(read, ids, folds), pooled)


def _require_enough(name: str, digests: np.ndarray, folds: np.ndarray) -> None:
    count = len(np.unique(digests))
    if count < FEWEST_IN_A_MEAN or len(np.unique(folds)) < 2:
        raise ValueError(
            f"--normal needs {FEWEST_IN_A_MEAN} different images of {name}, not all of one group, and there are "
            f"{count}; add some, {FEWEST_FOR_THRESHOLD} or more if you can"
        )
    if count < FEWEST_FOR_THRESHOLD:
        logger.warning(
            f"{count} images of {name} are too few to promise 5% false alarms, so the threshold is an estimate; "
            f"that needs {FEWEST_FOR_THRESHOLD}"
        )


method = Patches()
