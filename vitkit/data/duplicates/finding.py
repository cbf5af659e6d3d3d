"""Find bursts, video frames and re-saved, mirrored or turned copies: images that must not vouch for each other.

`matching` links images by their pixels, `names` by their file names, and `scenes` weighs the links against the labels.
No model is involved, so the groups are the same for every backbone and method.

Near-duplicates give away each other's label. A family is wider: it also holds a twin in a class that is the mirror
image of its own, and other shots of a scene. Those are no copies, but a fit that saw one is no fair judge of the rest.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...support.text import first_few
from ..splits import Split
from .links import components, linked, members
from .matching import Matcher
from .names import named_alike
from .scenes import Scenes
from .sketches import Sketch

__all__ = ["MOST_IMAGES", "grouped", "members", "near_duplicates"]

MOST_IMAGES = 200_000  # Each takes 9 kB for the while.
_FAMILIES = 2**32  # A group's number, modulo this, is its family's.
logger = logging.getLogger("vitkit")


def near_duplicates(split: Split, sketches: Mapping[int, Sketch]) -> np.ndarray:
    """For each image, the number of its group. Identical files share one too."""
    assert split.digests is not None
    _, first, copy_of = np.unique(split.digests, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    images = split.select(distinct.tolist())
    matcher = Matcher(images, [sketches[digest] for digest in split.digests[distinct].tolist()])
    scenes, found = Scenes(images), matcher.links() + named_alike(images)
    kept = scenes.without_fixed_cameras(found)
    families, groups = linked(len(images), kept), linked(len(images), scenes.duplicates(kept))
    parted = (scene for scene in members(linked(len(images), found)) if len(set(families[scene])) > 1)
    _warn_of_one_scene([name for scene in parted for name in scenes.engulfed(scene)])
    return (groups.astype(np.int64) * _FAMILIES + families)[np.searchsorted(distinct, first[copy_of])]


def grouped(split: Split, alike: np.ndarray | None = None) -> Split:
    """With groups that join the user's own, identical files, and the families of any `near_duplicates`."""
    assert split.digests is not None
    assert split.groups is not None
    ties = [
        split.digests,
        split.groups,
        *([] if alike is None else [_without_whole_classes(split, alike.astype(np.int64) % _FAMILIES)]),
    ]
    pairs = []
    for tie in ties:
        _, first, group = np.unique(tie, return_index=True, return_inverse=True)
        pairs.append(np.stack([np.arange(len(split)), first[group]], axis=1))
    _, first, group = np.unique(components(len(split), np.concatenate(pairs)), return_index=True, return_inverse=True)
    return replace(split, groups=split.digests[first][group])  # Named by a member, so splits can be joined.


def _without_whole_classes(split: Split, families: np.ndarray) -> np.ndarray:
    """A small class can be all copies of one photo. Kept together, it could not be scored at all."""
    scenes, families, classes = Scenes(split), families.copy(), list[str]()
    for family in members(families):
        if engulfed := scenes.engulfed(family):
            families[family] = -1 - np.array(family)
            classes += engulfed
    _warn_of_one_scene(classes)
    return families


def _warn_of_one_scene(classes: list[str]) -> None:
    if classes:
        logger.warning(
            f"most images of {first_few(classes)} show one and the same scene, so the score says nothing of other "
            "scenes; add photos of some"
        )
