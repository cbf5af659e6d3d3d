"""Other libraries' checkpoints as ours. `registration` hands these functions to the shipped code."""

from pathlib import Path
from types import ModuleType
from typing import Any

from ..repository import State, read_tensors, read_weights
from . import dinov3_format, text_paired_format, timm_format, transformers_format
from .downloading import image_tower_file


def convert_config(config: dict[str, Any], source: str | Path) -> dict[str, Any]:
    try:
        return {"model_type": "vitkit", **_format(config).convert_config(config)}
    except NotImplementedError as feature:
        raise UnsupportedModel(
            f"{source} uses {feature}, which vitkit cannot represent; choose a ViT, DeiT, DINO, SigLIP or CLIP"
        ) from None


def read_needed_weights(source: str | Path, allow_pickle: bool, variant: str | None, **hub: Any) -> State:
    """A text tower is neither downloaded nor read, where that can be helped."""
    file = None if variant else image_tower_file(source, **hub)
    if file is None:
        return read_weights(source, allow_pickle, variant, **hub)
    return read_tensors(file, unread=text_paired_format.TEXT_SIDE)


def convert_weights(state: State, config: dict[str, Any], source: str | Path) -> State:
    """This may empty `state`, so that tensors are freed as they are fused."""
    try:
        return _format(config).convert_weights(state, config)
    except KeyError as key:
        raise ValueError(f"{source} is missing the tensor {key}; restore or download it again") from None


def convert_preprocessing(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Our processor's settings, or none if the checkpoint states none. It works for convnets too."""
    if "pretrained_cfg" in config:
        return timm_format.convert_preprocessing(config)
    return transformers_format.convert_preprocessing(settings, config) if settings else {}


class UnsupportedModel(ValueError):
    """An architecture that our blocks cannot express."""


def _format(config: dict[str, Any]) -> ModuleType:
    if "architecture" in config:
        return timm_format
    if config.get("model_type") in text_paired_format.MODEL_TYPES:
        return text_paired_format
    return dinov3_format if config.get("model_type") == "dinov3_vit" else transformers_format
