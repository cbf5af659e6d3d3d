"""The image processor: the one definition of evaluation preprocessing."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BaseImageProcessor, BatchFeature

from .image_reading import MOST_UNIT_FLOAT, channels_last, each_image, is_array
from .preprocessor import PROCESSOR_FILE, PROCESSOR_TYPE, SETTINGS, Preprocessor, stack_planes
from .repository import converters_for, expanded, find_file, hub_options, read_json, ship_code
from .vit import Size, pair

_DELIVERY = "data_format", "device"  # They change no value, and are not saved.
_DATA_FORMATS = "channels_first", "channels_last"


class VitkitImageProcessor(Preprocessor, BaseImageProcessor):
    """Read with `read_image`, resize, crop the centre, and normalise. `Preprocessor` describes the arguments.

    transformers' `data_format` and `device` say how the pixels are handed over. Its `do_convert_rgb` and
    `disable_grouping` have nothing to decide, since each image is read on its own, into the model's channels.
    """

    def __init__(
        self,
        *args: Any,
        data_format: str = "channels_first",
        device: str | torch.device | None = None,
        do_convert_rgb: bool | None = None,
        disable_grouping: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(*args, **settings)
        if data_format not in _DATA_FORMATS:
            raise ValueError(f"data_format={data_format!r} is unknown; use one of {_DATA_FORMATS}")
        self.data_format, self.device = data_format, device

    def changed(self, **changes: Any) -> "VitkitImageProcessor":
        return super().changed(**{name: getattr(self, name) for name in _DELIVERY} | changes)

    def fitted(self, size: Size | None = None, channels: int | None = None) -> "VitkitImageProcessor":
        """The same preprocessing for another input size (keeping the share that is cropped) or channel count."""
        settings = self.settings()
        if size is not None and pair(size) != self.output_size:
            sides = zip(self.resized_size, pair(size), self.output_size, strict=True)
            resized = [round(before_crop * new / old) for before_crop, new, old in sides]
            keeps_shape = "shortest_edge" in self.size and len(set(pair(size))) == 1
            settings["size"] = {"shortest_edge": resized[0]} if keeps_shape else resized
            if self.pads:
                settings["size"] = {"max_height": resized[0], "max_width": resized[1]}
            settings["crop_size"] = size if self.crop_size else None
        if channels is not None and channels != self.num_channels:
            for name in "image_mean", "image_std":
                settings[name] = [float(np.mean(settings[name]))] * channels
        return self.changed(**settings)

    def standardize(self, pixels: torch.Tensor) -> torch.Tensor:
        """(..., channels, height, width) pixels in 0-255 as the floats that the model takes."""
        mean, std = self._statistics(pixels)
        return torch.addcmul(-mean / std, pixels.float(), 1 / (255 * std))

    def unstandardize(self, values: torch.Tensor) -> torch.Tensor:
        mean, std = self._statistics(values)
        return torch.addcmul(255 * mean, values, 255 * std)

    def _statistics(self, like: torch.Tensor) -> torch.Tensor:
        both = torch.tensor(self.statistics(), dtype=torch.float32)
        return both.to(like.device, non_blocking=like.is_cuda)[..., None, None]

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
        if processor.data_format == "channels_last":
            values = [each.movedim(0, -1) for each in values]
        if return_tensors is None:
            return BatchFeature({"pixel_values": [each.numpy() for each in values]})
        if len({each.shape for each in values}) > 1:
            raise ValueError("images of several sizes make no batch; switch do_resize and do_center_crop back on")
        batch = torch.stack(values)
        pixels = batch.to(processor.device) if return_tensors == "pt" else batch.numpy()
        return BatchFeature({"pixel_values": pixels}, return_tensors)

    def _values(self, source: Any, input_data_format: str | None) -> torch.Tensor:
        if self.do_rescale or not is_array(source):
            return self.standardize(torch.from_numpy(self._decoded(source, input_data_format)))
        # The caller's floats keep their own scale, where otherwise 0-1 is read as 0-255.
        array = channels_last(source, range(1, max(self.num_channels, 4) + 1), input_data_format)
        is_float = array.dtype.kind == "f"
        if is_float and not self.do_resize and array.shape[2] == self.num_channels:  # No need to round them.
            bands = np.moveaxis(array.astype(np.float32), 2, 0)
            pixels = stack_planes([self._frame(Image.fromarray(band)) for band in bands])
        else:
            pixels = self._decoded(array, "channels_last")
            if is_float and array.max() <= MOST_UNIT_FLOAT:
                pixels = pixels / 255
        return self.standardize(torch.from_numpy(pixels))

    def save_with_model(self, folder: Path) -> None:
        """Never over a processor that was saved there on purpose."""
        path = folder / PROCESSOR_FILE
        if not path.exists() or read_json(path).get("saved_with_model"):
            super().save_with_model(folder)

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """With the code that loads it."""
        save_directory = expanded(save_directory)
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        ship_code(Path(save_directory))
        files = super().save_pretrained(save_directory)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
        return files

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        settings = {name: value for name, value in (image_processor_dict | kwargs).items() if name in SETTINGS}
        settings |= {name: kwargs[name] for name in _DELIVERY if kwargs.get(name) is not None}
        unused = {name: value for name, value in kwargs.items() if name not in (*settings, "return_unused_kwargs")}
        return (cls(**settings), unused) if kwargs.get("return_unused_kwargs") else cls(**settings)

    @classmethod
    def of_checkpoint(cls, source: str | Path, **hub: Any) -> "VitkitImageProcessor | None":
        """The preprocessing that a checkpoint of any library states, if it states one."""
        path = find_file(source, PROCESSOR_FILE, **hub)
        settings = read_json(path) if path else {}
        if settings.get("image_processor_type") != PROCESSOR_TYPE:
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
