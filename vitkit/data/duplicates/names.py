"""Copies that their file names give away, however much they were changed."""

import re
from collections import defaultdict
from pathlib import PurePath

from ..splits import Split
from .links import MOST_DIFFERENCE, Link

# Roboflow exports each version of leaf.jpg as leaf_jpg.rf.HASH.jpg.
_EXPORTED = re.compile(r"(.+?)\.rf\.[0-9a-f]{32}")
_MOST_VERSIONS = 50  # More than that are different photos, which were all called something like image.jpg.


def named_alike(images: Split) -> list[Link]:
    """Only within a folder and a label, since cat/1.jpg and dog/1.jpg are exported under one name too."""
    versions = defaultdict(list)
    for index, labels in enumerate(images.labels):
        path = PurePath(images.describe(index))
        if source := _EXPORTED.match(path.name):
            versions[path.parent, source[1], labels].append(index)
    kept = (indices for indices in versions.values() if len(indices) <= _MOST_VERSIONS)
    return [Link(first, other, MOST_DIFFERENCE) for first, *others in kept for other in others]
