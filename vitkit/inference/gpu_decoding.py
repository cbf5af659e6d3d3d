"""Decode and resize JPEGs on the device, for the files where that gives `read_image`'s picture."""

import importlib.util
import io
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

from ..preprocessor import Preprocessor

_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_MOST_PIXELS = 4_000_000  # Beyond this, a CPU decoding at reduced size is the cheaper way.
_MOST_DIFFERENCE = 1.0  # mean, of 255
logger = logging.getLogger("vitkit")


def _jpeg_decoder() -> Callable[..., Any]:
    """torchvision has deprecated its own in favour of TorchCodec's, and will remove it."""
    if importlib.util.find_spec("torchcodec"):
        decoders = importlib.import_module("torchcodec.decoders")
        if hasattr(decoders, "decode_jpeg"):
            return decoders.decode_jpeg
    torchvision_io = importlib.import_module("torchvision.io")
    if not hasattr(torchvision_io, "decode_jpeg"):
        raise ImportError("--gpu-decode needs the extra vitkit[gpu-decode]; run `pip install torchcodec`")
    return partial(torchvision_io.decode_jpeg, mode=torchvision_io.ImageReadMode.RGB)


class DeviceDecoder:
    def __init__(self, processor: Preprocessor, device: str) -> None:
        if processor.num_channels != 3 or processor.resample not in _MODES:
            raise ValueError("--gpu-decode needs an RGB model with bilinear or bicubic resizing; drop the flag")
        self.processor, self.device, self.trusted = processor, device, True
        self._decode, self._checked = _jpeg_decoder(), False

    def plain_jpeg(self, source: Any) -> bytes | None:
        """The file, if it is a whole, upright RGB JPEG with no colour profile; others go through the reader."""
        if not self.trusted or not isinstance(source, str | os.PathLike):
            return None
        try:
            content = Path(source).read_bytes()
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        except (OSError, SyntaxError, ValueError):
            return None
        plain = image.mode == "RGB" and not image.info.keys() & {"icc_profile", "progressive"}
        modest = image.width * image.height <= _MOST_PIXELS and max(image.size) <= 4 * min(image.size)
        return content if upright and plain and modest and content.endswith(b"\xff\xd9") else None

    def __call__(self, files: list[bytes]) -> list[Tensor] | None:
        """uint8 pixels for each file, or None if the reader must do it. The first batch is compared with the reader."""
        try:
            encoded = [torch.frombuffer(bytearray(content), dtype=torch.uint8) for content in files]
            pixels = [self._resize(image) for image in self._decode(encoded, device=self.device)]
        except RuntimeError:
            return None  # One file is damaged; the reader will say which.
        if not self._checked:
            self._checked = True
            pairs = zip(pixels[:16], files, strict=False)
            worst = max(
                (ours.cpu().float() - torch.from_numpy(self.processor.pixels(f))).abs().mean() for ours, f in pairs
            )
            if worst > _MOST_DIFFERENCE:
                logger.warning(
                    f"this device decodes JPEGs differently (by {worst:.1f} of 255), so the CPU decodes them"
                )
                self.trusted = False
        return pixels if self.trusted else None

    def stack(self, images: list[Any]) -> Any:
        """Its own pixels and the reader's, as a batch on the device."""
        return torch.stack([torch.as_tensor(image, device=self.device) for image in images])

    def _resize(self, image: Tensor) -> Tensor:
        (width, height), (left, top, right, bottom) = self.processor.geometry(image.shape[2], image.shape[1])
        x = F.interpolate(
            image[None].float(), (height, width), mode=_MODES[Image.Resampling(self.processor.resample)], antialias=True
        )
        return F.pad(x[0], (-left, right - width, -top, bottom - height)).round_().clamp_(0, 255).to(torch.uint8)
