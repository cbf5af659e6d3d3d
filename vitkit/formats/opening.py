"""Open a model in order to run it."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ..adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..ownership import CARD, INT8_GRAPH, MODEL_FILES, RECEIPT, RUN_FILE, SEARCH_RECORD, WEIGHTS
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


def model_files(source: str | Path) -> Iterator[Path]:
    """The files that make up the model, if it is a local one."""
    folder = Path(source)
    if folder.is_dir():
        names = {*MODEL_FILES, CARD, RUN_FILE, RECEIPT, ADAPTER_CONFIG, ADAPTER_WEIGHTS, "pytorch_model.bin"}
        if (folder / SEARCH_RECORD).exists():
            names |= {SEARCH_RECORD, INT8_GRAPH}
        yield from (file for file in folder.iterdir() if file.name in names or WEIGHTS.fullmatch(file.name))
