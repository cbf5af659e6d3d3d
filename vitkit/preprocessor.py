"""From a picture to the pixels that a model sees. This file needs only numpy and Pillow."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from .image_reading import ImageError, channels_last, image_name, is_array, read_image, require_bit_depth, to_uint8

Size = int | Sequence[int]
P = TypeVar("P", bound="Preprocessor")
PROCESSOR_FILE, PROCESSOR_TYPE = "preprocessor_config.json", "VitkitImageProcessor"
PROCESSOR_AUTO_MAP = {"AutoImageProcessor": f"modeling.{PROCESSOR_TYPE}"}
SETTINGS = (
    *("size", "crop_size", "resample", "image_mean", "image_std", "round_crop"),
    *("do_resize", "do_center_crop", "do_rescale", "rescale_factor", "do_normalize", "bit_depth"),
)
# A JPEG decoded at this many times the size it is about to be resized to gives the same picture.
DRAFT_MARGIN = 3
LONGEST_SIDE = 8192
_SIZE_KEYS = {"height", "width"}, {"shortest_edge"}, {"max_height", "max_width"}


class Preprocessor:
    """How a picture is resized, cropped and normalised.

    `size` is a side, {"height", "width"}, {"shortest_edge"} or {"max_height", "max_width"}.
    `crop_size` is a side, {"height", "width"} or None. Where the crop is larger than the picture, it is black.
    The length of `image_mean` is the number of channels. `round_crop` centres an odd margin as timm does.
    The `do_` options switch a step off, as in transformers; by default there is a crop if there is a `crop_size`.
    `bit_depth` is how many bits of a 16-bit image's values are in use, such as 12; 8-bit images ignore it.
    """

    def __init__(
        self,
        size: Size | dict[str, int] = 224,
        crop_size: Size | dict[str, int] | None = None,
        resample: int = Image.Resampling.BICUBIC,
        image_mean: Sequence[float] = (0.5, 0.5, 0.5),
        image_std: Sequence[float] = (0.5, 0.5, 0.5),
        round_crop: bool = False,
        *,
        do_resize: bool = True,
        do_center_crop: bool | None = None,
        do_rescale: bool = True,
        rescale_factor: float = 1 / 255,
        do_normalize: bool = True,
        bit_depth: int = 16,
    ) -> None:
        super().__init__()
        require_bit_depth(bit_depth)
        self.bit_depth = int(bit_depth)
        self.size = _sides(size)
        self.crop_size = None if crop_size is None else _sides(crop_size)
        self.resample, self.round_crop = int(Image.Resampling(resample)), round_crop
        self.image_mean, self.image_std = list(image_mean), list(image_std)
        self.do_resize, self._do_center_crop = do_resize, do_center_crop
        self.do_rescale, self.rescale_factor, self.do_normalize = do_rescale, rescale_factor, do_normalize
        if len(self.image_mean) != len(self.image_std) or min(self.image_std) <= 0:
            raise ValueError("image_mean and image_std need one value per channel, and image_std above 0")
        if do_center_crop and self.crop_size is None:
            raise ValueError("do_center_crop needs a crop_size; give one")
        if "height" not in (self.crop_size or self.size) and do_center_crop is not False:
            raise ValueError(f"size {self.size} gives images of many shapes; add crop_size={{'height', 'width'}}")

    @property
    def do_center_crop(self) -> bool:
        return self.crop_size is not None if self._do_center_crop is None else self._do_center_crop

    @do_center_crop.setter
    def do_center_crop(self, crops: bool | None) -> None:
        self._do_center_crop = crops

    @property
    def pads(self) -> bool:
        """Whether the whole picture keeps its proportions, between black bars."""
        return "max_height" in self.size

    @property
    def resized_size(self) -> tuple[int, int]:
        """The (height, width) before the crop, of an image that has the crop's shape."""
        if self.pads:
            return self.size["max_height"], self.size["max_width"]
        if "shortest_edge" in self.size:
            return self.size["shortest_edge"], self.size["shortest_edge"]
        return self.size["height"], self.size["width"]

    @property
    def output_size(self) -> tuple[int, int]:
        if self.do_center_crop and self.crop_size:
            return self.crop_size["height"], self.crop_size["width"]
        return self.resized_size

    @property
    def num_channels(self) -> int:
        return len(self.image_mean)

    def settings(self) -> dict[str, Any]:
        """The arguments that would build this processor."""
        return {name: getattr(self, name) for name in SETTINGS} | {"do_center_crop": self._do_center_crop}

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Preprocessor":
        return cls(**{name: value for name, value in saved.items() if name in SETTINGS})

    def changed(self: P, **changes: Any) -> P:
        return type(self)(**self.settings() | changes)

    def whole(self: P, pads: bool) -> P:
        """With nothing cut off: the picture is stretched to fit, or else padded."""
        height, width = size = self.output_size
        if pads:
            return self.changed(size={"max_height": height, "max_width": width}, crop_size=size, do_center_crop=None)
        return self.changed(size=size, crop_size=None, do_center_crop=None)

    def to_dict(self) -> dict[str, Any]:
        stated = {name: value for name, value in self.settings().items() if value is not None or name == "crop_size"}
        return stated | {"image_processor_type": PROCESSOR_TYPE, "auto_map": dict(PROCESSOR_AUTO_MAP)}

    def save_with_model(self, folder: Path) -> None:
        """Write the settings on a model's behalf."""
        (folder / PROCESSOR_FILE).write_text(json.dumps(self.to_dict() | {"saved_with_model": True}, indent=2) + "\n")

    def pixels(self, source: Any, input_data_format: str | None = None) -> np.ndarray:
        """One image as (channels, height, width) uint8 of `output_size`, so that any of them make a batch."""
        pixels = self._decoded(source, input_data_format)
        if pixels.shape[1:] != self.output_size:
            raise ImageError(
                f"{image_name(source)}: it comes out at {pixels.shape[1:]}, not {self.output_size}; "
                f"switch do_resize and do_center_crop back on in {PROCESSOR_FILE}"
            )
        return pixels

    def _decoded(self, source: Any, input_data_format: str | None) -> np.ndarray:
        min_side = DRAFT_MARGIN * max(self.size.values()) if self.do_resize else None
        return stack_planes([self._frame(plane) for plane in self.planes(source, min_side, input_data_format)])

    def planes(self, source: Any, min_side: int | None, input_data_format: str | None = None) -> list[Image.Image]:
        """The picture in the model's channels: one grey or RGB image, or a grey image for each band."""
        count = self.num_channels
        if count in (1, 3):
            image = read_image(source, min_side=min_side, input_data_format=input_data_format, bit_depth=self.bit_depth)
            return [image.convert("L") if count == 1 else image]
        if not is_array(source):
            raise ValueError(f"this model takes {count} channels; give arrays or tensors, since files are read as RGB")
        bands = to_uint8(channels_last(source, range(count, count + 1), input_data_format), self.bit_depth)
        return [Image.fromarray(bands[..., i]) for i in range(count)]

    def geometry(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The (width, height) that an image is resized to, and the (left, top, right, bottom) then cut from it."""
        if self.do_resize and "shortest_edge" in self.size:
            width, height = [self.size["shortest_edge"] * side // min(width, height) for side in (width, height)]
        elif self.do_resize and self.pads:
            scale = min(self.size["max_height"] / height, self.size["max_width"] / width)
            width, height = [max(1, int(side * scale)) for side in (width, height)]
        elif self.do_resize:
            height, width = self.resized_size
        crop_h, crop_w = self.output_size if self.do_center_crop else (height, width)
        to_whole = round if self.round_crop else int if self.pads else math.floor
        left, top = (to_whole(gap / 2) for gap in (width - crop_w, height - crop_h))
        return (width, height), (left, top, left + crop_w, top + crop_h)

    def _frame(self, image: Image.Image) -> Image.Image:
        (width, height), (left, top, right, bottom) = self.geometry(*image.size)
        crop = right - left, bottom - top
        if width * height > 16 * crop[0] * crop[1] and min(left, top) >= 0:  # A long strip: resize only what is kept.
            x, y = image.width / width, image.height / height
            return image.resize(
                crop, self.resample, (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
            )
        return image.resize((width, height), self.resample).crop((left, top, right, bottom))

    def statistics(self) -> tuple[list[float], list[float]]:
        """The mean and deviation that, on pixels in 0-1, do all the rescaling and normalising that is switched on."""
        scale = 255 * self.rescale_factor if self.do_rescale else 255
        if not self.do_normalize:
            return [0.0] * self.num_channels, [1 / scale] * self.num_channels
        return [mean / scale for mean in self.image_mean], [std / scale for std in self.image_std]

    def normalisation(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and gain, each (channels, 1, 1), that turn 0-255 pixels into the model's input."""
        mean, std = np.array(self.statistics(), np.float32)[..., None, None]
        return -mean / std, 1 / (255 * std)


def stack_planes(planes: list[Image.Image]) -> np.ndarray:
    """The result of `planes`, all of one size, as (channels, height, width)."""
    return np.concatenate([np.atleast_3d(np.asarray(plane)).transpose(2, 0, 1) for plane in planes])


def _sides(size: Size | dict[str, int]) -> dict[str, int]:
    if isinstance(size, int):
        size = size, size
    sides = dict(size) if isinstance(size, dict) else {"height": size[0], "width": size[1]}
    if sides.keys() not in _SIZE_KEYS or min(sides.values()) < 1:
        raise ValueError(f"size {size!r} must be a positive side, or have the keys {list(map(sorted, _SIZE_KEYS))}")
    if max(sides.values()) > LONGEST_SIDE:
        raise ValueError(f"size {size!r} is past the limit of {LONGEST_SIDE:,} pixels a side; choose a smaller one")
    return sides
