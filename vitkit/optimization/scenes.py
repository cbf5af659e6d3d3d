"""How a backbone would do under a change of scene, told from photos of one scene.

A left-out photo usually has a look-alike among the rest, so even a weak model gets it right. A photo from another day
has none. So each photo is answered here by a head that learnt from only the farther half of every class.
"""

import numpy as np

from ..data.splits import Split
from ..heads.calibration import fit_temperature
from ..heads.tasks import Classification
from .budget import soft_rightness

SHARE_SHOWN = 1 / 3  # of a real loss in other scenes, roughly, for a backbone that is nearly as good
_MOST_IMAGES = 480  # The cost grows with the fourth power.
_TARGET, _PENALTY = 10.0, 0.1  # of the ridge head


def sample_for_scenes(images: Split) -> Split:
    return images.even_sample(_MOST_IMAGES, seed=0)


def accuracy_elsewhere(vectors: np.ndarray, labels: np.ndarray, task: Classification) -> float:
    """In percent. The vectors are centred, and their mean squared length is 1."""
    gram, targets = vectors @ vectors.T, _TARGET * (labels - labels.mean(0))
    distances = gram.diagonal() - 2 * gram  # in each row, up to a constant
    classes = np.unique(labels, axis=0, return_inverse=True)[1]
    members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
    farther = np.hstack([own[distances[:, own].argsort(1)[:, len(own) // 2 :]] for own in members])
    outputs = np.empty_like(targets)
    for image, kept in enumerate(farther):
        kept = kept[kept != image]  # The only one of its class is left out too.
        system = gram[np.ix_(kept, kept)] + 1 + _PENALTY * np.eye(len(kept))  # The 1 gives the head a bias.
        outputs[image] = np.linalg.solve(system, gram[image, kept] + 1) @ targets[kept]
    outputs += _TARGET * (labels.mean(0) - 0.5)
    logits = outputs / fit_temperature(outputs, labels, task)
    return 100 * float(soft_rightness(task.margins(logits, labels)).mean())
