"""Find bursts, video frames and re-saved, mirrored or turned copies: images that must not vouch for each other.

`matching` links images by their pixels, `names` by their file names, and `scenes` weighs the links against the labels.
No model is involved, so the groups are the same for every backbone and method.

Near-duplicates give away each other's label. A family is wider: it also holds a twin in a class that is the mirror
image of its own, and other shots of a scene. Those are no copies, but a fit that saw one is no fair judge of the rest.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...support.store import Store
from ...support.text import first_few
from ..splits import Split
from .links import Link, linked, members
from .names import named_alike
from .scenes import Scenes
from .sketches import Sketch

MOST_IMAGES = 200_000  # Each takes 9 kB for the while.
_VERSION = 1  # Raise it when a sketch or the matching changes.
logger = logging.getLogger("vitkit")


class NearDuplicates(NamedTuple):
    """For each image, a number that those like it share. Identical files do too."""

    copies: np.ndarray
    families: np.ndarray


def near_duplicates(split: Split, sketches: Mapping[int, Sketch]) -> NearDuplicates:
    assert split.digests is not None
    _, first, copy_of = np.unique(split.digests, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    images = split.select(distinct.tolist())
    scenes, found = Scenes(images), _matched(images, sketches) + named_alike(images)
    kept = scenes.without_fixed_cameras(found)
    families, copies = linked(len(images), kept), linked(len(images), scenes.duplicates(kept))
    parted = (scene for scene in members(linked(len(images), found)) if len(set(families[scene])) > 1)
    _warn_of_one_scene([name for scene in parted for name in scenes.engulfed(scene)])
    place = np.searchsorted(distinct, first[copy_of])
    return NearDuplicates(copies[place], families[place])


def _matched(images: Split, sketches: Mapping[int, Sketch]) -> list[Link]:
    """Labels, names and order have no part in it, so the same images find their links in the store."""
    digests, order = np.unique(np.asarray(images.digests), return_index=True)
    store = Store("links", [_VERSION, hashlib.sha256(digests.tobytes()).hexdigest()], warns=False)
    if stored := store.read([0]):
        links = [Link(*each) for each in json.loads(stored[0])]
    else:
        from .matching import Matcher  # It needs torch.

        links = Matcher(images, {digest: sketches[digest] for digest in digests.tolist()}).links()
        store.write({0: json.dumps(links).encode()})
    return [link._replace(first=int(order[link.first]), second=int(order[link.second])) for link in links]


def without_whole_classes(split: Split, families: np.ndarray) -> np.ndarray:
    """Families from 1, or 0. A small class can be all copies of one photo; kept together, it could not be scored."""
    scenes, numbers, classes = Scenes(split), families + 1, list[str]()
    for family in members(families):
        if engulfed := scenes.engulfed(family):
            numbers[family] = 0
            classes += engulfed
    _warn_of_one_scene(classes)
    return numbers


def _warn_of_one_scene(classes: list[str]) -> None:
    if classes:
        logger.warning(
            f"most images of {first_few(classes)} show one and the same scene, so the score says nothing of other "
            "scenes; add photos of some"
        )
