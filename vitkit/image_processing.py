"""The image processor: the one definition of evaluation preprocessing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_processing_utils import BaseImageProcessor, BatchFeature

from .image_reading import channels_last, each_image, is_array, read_image, to_uint8
from .repository import find_file, hub_options, importers, read_json
from .vit import Size, pair

_FILE = "preprocessor_config.json"
_SETTINGS = "size", "crop_size", "resample", "image_mean", "image_std", "round_crop"
# A JPEG decoded at this many times the size it is about to be resized to gives the same picture.
DRAFT_MARGIN = 3


class VitkitImageProcessor(BaseImageProcessor):
    """Read with `read_image`, resize, crop the centre, and normalise.

    `size` is a side, {"height", "width"} or {"shortest_edge"}; `crop_size` is a side, {"height", "width"} or None.
    The length of `image_mean` is the number of channels. `round_crop` centres an odd margin as timm does.
    """

    _auto_class = "AutoImageProcessor"

    def __init__(
        self,
        size: Size | dict[str, int] = 224,
        crop_size: Size | dict[str, int] | None = None,
        resample: int = Image.Resampling.BICUBIC,
        image_mean: Sequence[float] = (0.5, 0.5, 0.5),
        image_std: Sequence[float] = (0.5, 0.5, 0.5),
        round_crop: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.crop_size = _sides(size), None if crop_size is None else _sides(crop_size)
        self.resample, self.round_crop = int(Image.Resampling(resample)), round_crop
        self.image_mean, self.image_std = list(image_mean), list(image_std)
        if len(self.image_mean) != len(self.image_std) or min(self.image_std) <= 0:
            raise ValueError("image_mean and image_std need one value per channel, and image_std above 0")
        if "height" not in (self.crop_size or self.size):
            raise ValueError("a shortest_edge size gives images of many shapes; add crop_size={'height', 'width'}")

    @property
    def output_size(self) -> tuple[int, int]:
        sides = self.crop_size or self.size
        return sides["height"], sides["width"]

    @property
    def num_channels(self) -> int:
        return len(self.image_mean)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def fitted(self, size: Size | None = None, channels: int | None = None) -> "VitkitImageProcessor":
        """The same preprocessing for another input size (keeping the share that is cropped) or channel count."""
        settings = self.settings()
        if size is not None and pair(size) != self.output_size:
            (height, width), (old_h, old_w) = pair(size), self.output_size
            edge = self.size.get("shortest_edge")
            full_h, full_w = (edge, edge) if edge else (self.size["height"], self.size["width"])
            full = round(full_h * height / old_h), round(full_w * width / old_w)
            settings["size"] = {"shortest_edge": full[0]} if edge and height == width else full
            settings["crop_size"] = self.crop_size and size
        if channels not in (None, self.num_channels):
            settings |= {
                name: [float(np.mean(settings[name]))] * (channels or 1) for name in ("image_mean", "image_std")
            }
        return type(self)(**settings)

    def pixels(self, source: Any, input_data_format: str | None = None) -> np.ndarray:
        """One image, resized and cropped, as (channels, height, width) uint8."""
        planes = self.planes(source, DRAFT_MARGIN * max(self.size.values()), input_data_format)
        return stack_planes([self._resize(plane) for plane in planes])

    def planes(self, source: Any, min_side: int, input_data_format: str | None = None) -> list[Image.Image]:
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
        if "shortest_edge" in self.size:
            width, height = [self.size["shortest_edge"] * side // min(width, height) for side in (width, height)]
        else:
            width, height = self.size["width"], self.size["height"]
        crop_h, crop_w = self.output_size
        left, top = (round(gap / 2) if self.round_crop else gap // 2 for gap in (width - crop_w, height - crop_h))
        return (width, height), (left, top, left + crop_w, top + crop_h)

    def _resize(self, image: Image.Image) -> Image.Image:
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

    def _statistics(self, like: torch.Tensor) -> torch.Tensor:
        both = torch.tensor([self.image_mean, self.image_std], dtype=torch.float32)
        return both.to(like.device, non_blocking=True)[..., None, None]

    def preprocess(
        self,
        images: Any,
        return_tensors: str | None = None,
        input_data_format: str | None = None,
        do_rescale: bool | None = None,  # transformers' callers pass it; the range is read from the image itself
        **overrides: Any,
    ) -> BatchFeature:
        """Turn one image, or a list or batch of them, into `pixel_values`."""
        processor = type(self)(**self.settings() | overrides) if overrides else self
        images = list(each_image(images))
        if not images:
            raise ValueError("the processor was given no images")
        values = processor.standardize(
            torch.from_numpy(np.stack([processor.pixels(i, input_data_format) for i in images]))
        )
        data = {"pixel_values": values if return_tensors == "pt" else list(values.numpy())}
        return BatchFeature(data, tensor_type=return_tensors)

    def to_dict(self) -> dict[str, Any]:
        name = VitkitImageProcessor.__name__
        return self.settings() | {
            "image_processor_type": name,
            "auto_map": {self._auto_class: f"image_processing.{name}"},
        }

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        settings = {name: value for name, value in (image_processor_dict | kwargs).items() if name in _SETTINGS}
        unused = {name: value for name, value in kwargs.items() if name not in (*_SETTINGS, "return_unused_kwargs")}
        return (cls(**settings), unused) if kwargs.get("return_unused_kwargs") else cls(**settings)

    @classmethod
    def of_checkpoint(cls, source: str | Path, **hub: Any) -> "VitkitImageProcessor | None":
        """The preprocessing that a checkpoint of any library states, if it states one."""
        path = find_file(source, _FILE, **hub)
        settings = read_json(path) if path else {}
        if settings.get("image_processor_type") != VitkitImageProcessor.__name__:
            config = read_json(path) if (path := find_file(source, "config.json", **hub)) else {}
            if not settings and config.get("model_type") == "vitkit":
                return None
            settings = importers().convert_preprocessing(settings, config)
        return cls.from_dict(settings) if settings else None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        processor = cls.of_checkpoint(pretrained_model_name_or_path, **hub_options(kwargs))
        if processor is None:
            raise OSError(f"{pretrained_model_name_or_path} has no {_FILE}; build a VitkitImageProcessor yourself")
        return cls.from_dict(processor.settings(), **kwargs)

    def save_with_model(self, folder: Path) -> None:
        """Write the settings on a model's behalf, but never over a processor that was saved there on purpose."""
        path = folder / _FILE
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
