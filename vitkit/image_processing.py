"""The image processor: the one definition of evaluation preprocessing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature

from .image_reading import (
    MOST_UNIT_FLOAT,
    ImageError,
    channels_last,
    each_image,
    image_name,
    is_array,
    read_image,
    to_uint8,
)
from .repository import converters_for, find_file, hub_options, read_json, ship_code
from .vit import Size, pair

PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_AUTO_MAP = {"AutoImageProcessor": "modeling.VitkitImageProcessor"}
_SETTINGS = (
    *("size", "crop_size", "resample", "image_mean", "image_std", "round_crop"),
    *("do_resize", "do_center_crop", "do_rescale", "rescale_factor", "do_normalize"),
)
# A JPEG decoded at this many times the size it is about to be resized to gives the same picture.
DRAFT_MARGIN = 3


class VitkitImageProcessor(BaseImageProcessor):
    """Read with `read_image`, resize, crop the centre, and normalise.

    `size` is a side, {"height", "width"} or {"shortest_edge"}; `crop_size` is a side, {"height", "width"} or None.
    The length of `image_mean` is the number of channels. `round_crop` centres an odd margin as timm does.
    The `do_` options switch a step off, as in transformers; by default there is a crop if there is a `crop_size`.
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
    ) -> None:
        super().__init__()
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
            raise ValueError("a shortest_edge size gives images of many shapes; add crop_size={'height', 'width'}")

    @property
    def do_center_crop(self) -> bool:
        return self.crop_size is not None if self._do_center_crop is None else self._do_center_crop

    @do_center_crop.setter
    def do_center_crop(self, crops: bool | None) -> None:
        self._do_center_crop = crops

    @property
    def resized_size(self) -> tuple[int, int]:
        """The (height, width) of a square image before the crop."""
        if "shortest_edge" in self.size:
            return pair(self.size["shortest_edge"])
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
        return {name: getattr(self, name) for name in _SETTINGS} | {"do_center_crop": self._do_center_crop}

    def changed(self, **changes: Any) -> "VitkitImageProcessor":
        return type(self)(**self.settings() | changes)

    def fitted(self, size: Size | None = None, channels: int | None = None) -> "VitkitImageProcessor":
        """The same preprocessing for another input size (keeping the share that is cropped) or channel count."""
        settings = self.settings()
        if size is not None and pair(size) != self.output_size:
            sides = zip(self.resized_size, pair(size), self.output_size, strict=True)
            resized = [round(before_crop * new / old) for before_crop, new, old in sides]
            keeps_shape = "shortest_edge" in self.size and len(set(pair(size))) == 1
            settings["size"] = {"shortest_edge": resized[0]} if keeps_shape else resized
            settings["crop_size"] = size if self.crop_size else None
        if channels is not None and channels != self.num_channels:
            for name in "image_mean", "image_std":
                settings[name] = [float(np.mean(settings[name]))] * channels
        return type(self)(**settings)

    def pixels(self, source: Any, input_data_format: str | None = None) -> np.ndarray:
        """One image as (channels, height, width) uint8 of `output_size`, so that any of them make a batch."""
        pixels = self._framed(source, input_data_format)
        if pixels.shape[1:] != self.output_size:
            raise ImageError(
                f"{image_name(source)}: it comes out at {pixels.shape[1:]}, not {self.output_size}; "
                f"switch do_resize and do_center_crop back on in {PROCESSOR_FILE}"
            )
        return pixels

    def _framed(self, source: Any, input_data_format: str | None) -> np.ndarray:
        min_side = DRAFT_MARGIN * max(self.size.values()) if self.do_resize else None
        return stack_planes([self._frame(plane) for plane in self.planes(source, min_side, input_data_format)])

    def planes(self, source: Any, min_side: int | None, input_data_format: str | None = None) -> list[Image.Image]:
        """The picture in the model's channels: one grey or RGB image, or a grey image for each band."""
        count = self.num_channels
        if count in (1, 3):
            image = read_image(source, min_side=min_side, input_data_format=input_data_format)
            return [image.convert("L") if count == 1 else image]
        if not is_array(source):
            raise ValueError(f"this model takes {count} channels; give arrays or tensors, since files are read as RGB")
        bands = to_uint8(channels_last(source, range(count, count + 1), input_data_format))
        return [Image.fromarray(bands[..., i]) for i in range(count)]

    def geometry(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The (width, height) that an image is resized to, and the (left, top, right, bottom) then cut from it."""
        if self.do_resize and "shortest_edge" in self.size:
            width, height = [self.size["shortest_edge"] * side // min(width, height) for side in (width, height)]
        elif self.do_resize:
            height, width = self.resized_size
        crop_h, crop_w = self.output_size if self.do_center_crop else (height, width)
        left, top = (round(gap / 2) if self.round_crop else gap // 2 for gap in (width - crop_w, height - crop_h))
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

    def standardize(self, pixels: torch.Tensor) -> torch.Tensor:
        """(..., channels, height, width) pixels in 0-255 as the floats that the model takes."""
        mean, std = self._statistics(pixels)
        return torch.addcmul(-mean / std, pixels.float(), 1 / (255 * std))

    def unstandardize(self, values: torch.Tensor) -> torch.Tensor:
        mean, std = self._statistics(values)
        return torch.addcmul(255 * mean, values, 255 * std)

    def statistics(self) -> tuple[list[float], list[float]]:
        """The mean and deviation that, on pixels in 0-1, do all the rescaling and normalising that is switched on."""
        scale = 255 * self.rescale_factor if self.do_rescale else 255
        if not self.do_normalize:
            return [0.0] * self.num_channels, [1 / scale] * self.num_channels
        return [mean / scale for mean in self.image_mean], [std / scale for std in self.image_std]

    def _statistics(self, like: torch.Tensor) -> torch.Tensor:
        both = torch.tensor(self.statistics(), dtype=torch.float32)
        return both.to(like.device, non_blocking=True)[..., None, None]

    def preprocess(
        self,
        images: Any,
        return_tensors: str | None = None,
        input_data_format: str | None = None,
        do_rescale: bool | None = None,
        **overrides: Any,
    ) -> BatchFeature:
        """Turn one image, or a list or batch of them, into `pixel_values`. Any setting can be changed for the call."""
        overrides["do_rescale"] = do_rescale
        changes = {name: value for name, value in overrides.items() if value is not None or name == "crop_size"}
        processor = self.changed(**changes)
        values = [processor._values(image, input_data_format) for image in each_image(images)]
        if not values:
            raise ValueError("the processor was given no images")
        if return_tensors is None:
            return BatchFeature({"pixel_values": [each.numpy() for each in values]})
        if len({each.shape for each in values}) > 1:
            raise ValueError("images of several sizes make no batch; switch do_resize and do_center_crop back on")
        batch = torch.stack(values)
        return BatchFeature({"pixel_values": batch if return_tensors == "pt" else batch.numpy()}, return_tensors)

    def _values(self, source: Any, input_data_format: str | None) -> torch.Tensor:
        if self.do_rescale or not is_array(source):
            return self.standardize(torch.from_numpy(self._framed(source, input_data_format)))
        # The caller's floats keep their own scale, where otherwise 0-1 is read as 0-255.
        array = channels_last(source, range(1, max(self.num_channels, 4) + 1), input_data_format)
        is_float = array.dtype.kind == "f"
        if is_float and not self.do_resize and array.shape[2] == self.num_channels:  # No need to round them.
            bands = np.moveaxis(array.astype(np.float32), 2, 0)
            pixels = stack_planes([self._frame(Image.fromarray(band)) for band in bands])
        else:
            pixels = self._framed(array, "channels_last")
            if is_float and array.max() <= MOST_UNIT_FLOAT:
                pixels = pixels / 255
        return self.standardize(torch.from_numpy(pixels))

    def to_dict(self) -> dict[str, Any]:
        stated = {name: value for name, value in self.settings().items() if value is not None or name == "crop_size"}
        return stated | {"image_processor_type": VitkitImageProcessor.__name__, "auto_map": dict(PROCESSOR_AUTO_MAP)}

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """With the code that loads it."""
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        ship_code(Path(save_directory))
        files = super().save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
        return files

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        settings = {name: value for name, value in (image_processor_dict | kwargs).items() if name in _SETTINGS}
        unused = {name: value for name, value in kwargs.items() if name not in (*_SETTINGS, "return_unused_kwargs")}
        return (cls(**settings), unused) if kwargs.get("return_unused_kwargs") else cls(**settings)

    @classmethod
    def of_checkpoint(cls, source: str | Path, **hub: Any) -> "VitkitImageProcessor | None":
        """The preprocessing that a checkpoint of any library states, if it states one."""
        path = find_file(source, PROCESSOR_FILE, **hub)
        settings = read_json(path) if path else {}
        if settings.get("image_processor_type") != VitkitImageProcessor.__name__:
            config_file = find_file(source, "config.json", **hub)
            config = read_json(config_file) if config_file else {}
            if not settings and config.get("model_type") == "vitkit":
                return None
            settings = converters_for(source).convert_preprocessing(settings, config)
        return cls.from_dict(settings) if settings else None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        processor = cls.of_checkpoint(pretrained_model_name_or_path, **hub_options(kwargs))
        if processor is None:
            raise OSError(
                f"{pretrained_model_name_or_path} has no {PROCESSOR_FILE}; build a VitkitImageProcessor yourself"
            )
        return cls.from_dict(processor.settings(), **kwargs)

    def save_with_model(self, folder: Path) -> None:
        """Write the settings on a model's behalf, but never over a processor that was saved there on purpose."""
        path = folder / PROCESSOR_FILE
        if not path.exists() or read_json(path).get("saved_with_model"):
            path.write_text(json.dumps(self.to_dict() | {"saved_with_model": True}, indent=2) + "\n")


def stack_planes(planes: list[Image.Image]) -> np.ndarray:
    """The result of `planes`, all of one size, as (channels, height, width)."""
    return np.concatenate([np.atleast_3d(np.asarray(plane)).transpose(2, 0, 1) for plane in planes])


def _sides(size: Size | dict[str, int]) -> dict[str, int]:
    sides = dict(size) if isinstance(size, dict) else dict(zip(("height", "width"), pair(size), strict=True))
    if sides.keys() not in ({"height", "width"}, {"shortest_edge"}) or min(sides.values()) < 1:
        raise ValueError(f"size {size!r} must be a positive side, {{'height', 'width'}} or {{'shortest_edge'}}")
    return sides
