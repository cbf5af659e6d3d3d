"""What a variant loses under a change of scene, told from photos of one scene.

A left-out photo usually has a look-alike among the rest, so even a weak model gets it right. A photo from another day
has none. So each photo is answered here by a head that learnt from only the farther half of every class.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Task
from ..features.calibration import fit_temperature
from ..features.ridge import unit_gain
from .comparison import Reference

_TARGET, _PENALTY = 10.0, 0.1  # of the ridge head, for features whose mean squared length is 1
_PART_IMAGES, _MOST_PART_IMAGES, _PART_IMAGES_A_CLASS = 320, 480, 4  # A part's cost grows with the fourth power.


def distant_answers(features: Tensor, labels: Reference, disturbed: Tensor | None = None) -> Tensor:
    """Calibrated logits for each of the `features`. With `disturbed` ones, the same heads' logits for those follow."""
    assert labels.targets is not None
    rows = _rows(labels.targets, labels.logits.shape[1], labels.task)
    classes = rows.unique(dim=0, return_inverse=True)[1] if labels.task is Task.MULTI_LABEL else labels.targets
    gain = unit_gain(features)
    versions = [(each - each.mean(0)) * gain for each in ([features] if disturbed is None else [features, disturbed])]
    outputs = torch.empty(len(versions), *rows.shape)
    for part in _parts(classes):
        products = torch.stack([each[part] @ versions[0][part].T for each in versions])
        outputs[:, part] = _from_farther_halves(products, rows[part], classes[part])
    return outputs.flatten(0, 1) / fit_temperature(outputs[0], rows, labels.task)


def loss_elsewhere(exact: Tensor, variant: Tensor, labels: Reference) -> dict[str, Any]:
    """From the `distant_answers` of both."""
    return Reference(exact, labels.targets, labels.task).judge(variant)


def _rows(targets: Tensor, classes: int, task: Task) -> Tensor:
    return (targets if task is Task.MULTI_LABEL else F.one_hot(targets, classes)).float()


def _parts(classes: Tensor) -> list[Tensor]:
    """The images in parts that each have their share of every class."""
    size = np.clip(_PART_IMAGES_A_CLASS * len(classes.unique()), _PART_IMAGES, _MOST_PART_IMAGES)
    order, count = classes.argsort(stable=True), math.ceil(len(classes) / size)
    return [order[start::count] for start in range(count)]


def _from_farther_halves(products: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
    """`products` are (versions, images, images): of each version of an image with every image as it is."""
    gram, targets = products[0], _TARGET * (rows - rows.mean(0))
    distances = (gram.diag() - 2 * gram).fill_diagonal_(-math.inf)  # in each row, up to a constant
    members = [torch.nonzero(classes == each)[:, 0] for each in classes.unique()]
    farther = torch.cat([own[distances[:, own].argsort(1)[:, len(own) // 2 :]] for own in members], dim=1)
    outputs = torch.empty(len(products), *rows.shape)
    for image, kept in enumerate(farther):
        kept = kept[kept != image]  # The only one of its class is left out too.
        system = gram[kept[:, None], kept] + 1 + _PENALTY * torch.eye(len(kept))  # The 1 gives the head a bias.
        weights = torch.linalg.solve(system, products[:, image, kept].T + 1)
        outputs[:, image] = weights.T @ targets[kept]
    return outputs + _TARGET * (rows.mean(0) - 0.5)
