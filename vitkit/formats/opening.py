"""Open a model in order to run it."""

from pathlib import Path

import torch

from .registration import ViTForImageClassification, ViTModel


def open_classifier(source: str | Path) -> ViTForImageClassification:
    """In fp32 at its processor's size. A checkpoint with no head is refused, since a new head answers at random."""
    model, info = ViTForImageClassification.from_pretrained(
        source, dtype=torch.float32, merge_adapter=True, output_loading_info=True
    )
    if info["missing_keys"]:
        raise ValueError(f"{source} has no classification head; give it one with `vitkit train DATA --model {source}`")
    model.vit.resize(model.image_processor.output_size)
    return model.requires_grad_(False)


def open_encoder(source: str | Path) -> ViTModel:
    """The same, without any head."""
    model = ViTModel.from_pretrained(source, dtype=torch.float32, merge_adapter=True)
    model.resize(model.image_processor.output_size)
    return model.requires_grad_(False)
