"""Decode a photo once, for all that is to be learnt from it. A later run finds that in the store."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..image_reading import OWN_DEPTH, ImageError, image_name, read_image
from ..preprocessor import DRAFT_MARGIN, Preprocessor
from ..support.image_files import content_of
from ..support.store import Store
from .duplicates.sketches import COLOUR_SIDE, SIDE, Sketch
from .group_keys import time_taken

DECODED_SIDE = DRAFT_MARGIN * 224  # as for the usual backbones
_MOST_KEPT_BYTES = 2**29
_VERSION = 1  # Raise it when the reader or a sketch changes.


class Examined(NamedTuple):
    digest: int  # 0 if it is unreadable
    depth: int | None = None  # the bits that a 16-bit image uses
    time: int = 0  # when it was taken, if it says
    aspect: float = 1.0  # width over height
    sketch: Sketch | None = None
    fault: str | None = None


@dataclass
class DecodedPixels:
    """What a model will see of the photos that have just been decoded, so that it need not decode them again."""

    processor: Preprocessor
    by_digest: dict[int, np.ndarray] = field(default_factory=dict)

    def keep(self, digest: int, picture: Image.Image) -> None:
        """Only where preprocessing the result again changes nothing, and as far as there is room."""
        processor = self.processor
        is_whole = processor.do_resize and (processor.pads or not processor.do_center_crop)
        is_as_decoded = DRAFT_MARGIN * max(processor.size.values()) == DECODED_SIDE and OWN_DEPTH not in picture.info
        has_room = len(self.by_digest) * 3 * np.prod(processor.output_size) < _MOST_KEPT_BYTES
        if is_whole and is_as_decoded and has_room and processor.num_channels == 3:
            self.by_digest[digest] = processor.pixels(np.asarray(picture), "channels_last")


class Examiner:
    def __init__(self, with_sketches: bool, decoded: DecodedPixels | None = None) -> None:
        self._with_sketches, self._decoded = with_sketches, decoded
        self._store = Store("examined", _VERSION, warns=False)

    def examine(self, images: list[Any]) -> list[Examined]:
        digests = list(map(_digest_if_readable, images))
        stored = {digest: _unpacked(digest, record) for digest, record in self._store.read(digests).items()}
        found = [
            stored.get(digest) or self._decode(image, digest) for image, digest in zip(images, digests, strict=True)
        ]
        files = set(digests) - stored.keys()
        self._store.write({each.digest: _packed(each) for each in found if each.sketch and each.digest in files})
        return found if self._with_sketches else [each._replace(sketch=None) for each in found]

    def _decode(self, image: Any, digest: int) -> Examined:
        try:
            picture = read_image(image, min_side=DECODED_SIDE if self._with_sketches else 1, bit_depth=None)
        except ImageError as error:
            return Examined(0, fault=str(error).removeprefix(f"{image_name(image)}: "))
        digest = digest or digest_of(image)
        if self._decoded and self._with_sketches:
            self._decoded.keep(digest, picture)
        sketch = Sketch.of(picture) if self._with_sketches else None
        return Examined(digest, picture.info.get(OWN_DEPTH), time_taken(image), picture.width / picture.height, sketch)


def digest_of(image: Any) -> int:
    """Of a file's bytes, or of the pixels of an image that is in memory. It is never 0."""
    content = content_of(image)
    if isinstance(content, str):
        with Path(content).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    elif isinstance(content, bytes):
        digest = hashlib.sha256(content)
    else:
        picture = read_image(content, bit_depth=None)
        digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes())
        if picture.info.get(OWN_DEPTH, 16) < 16:  # A copy four times as bright gives the same picture.
            digest.update(bytes([picture.info[OWN_DEPTH]]))
    return int.from_bytes(digest.digest()[:8]) | 1


def _digest_if_readable(image: Any) -> int:
    """0 for a file that cannot be opened, and for pixels in memory, whose digest leaves out when they were taken."""
    content = content_of(image)
    try:
        return digest_of(content) if isinstance(content, str | bytes) else 0
    except (OSError, ValueError):
        return 0


def _packed(found: Examined) -> bytes:
    assert found.sketch is not None
    grey, colours, side = found.sketch
    return grey.tobytes() + colours.tobytes() + json.dumps([found.depth, found.time, found.aspect, side]).encode()


def _unpacked(digest: int, record: bytes) -> Examined:
    grey, colours, rest = np.split(np.frombuffer(record, np.uint8), np.cumsum([SIDE**2, 3 * COLOUR_SIDE**2]))
    depth, time, aspect, side = json.loads(rest.tobytes())
    sketch = Sketch(grey.reshape(SIDE, SIDE), colours.reshape(3, COLOUR_SIDE, COLOUR_SIDE), side)
    return Examined(digest, depth, time, aspect, sketch)
