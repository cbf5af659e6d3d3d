"""Vision Transformers that go from a folder of images to the Hugging Face Hub.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"  # pyproject.toml reads it here, and CHANGELOG.md has a section for it.

if TYPE_CHECKING:
    from .api import (
        cache,
        calibrate,
        demo,
        embed,
        evaluate,
        explain,
        export,
        inspect,
        metric,
        optimize,
        predict,
        push,
        refresh,
        review,
        serve,
        tokens,
        train,
    )
    from .formats.registration import ViTBackbone, ViTConfig, ViTForImageClassification, VitkitImageProcessor, ViTModel
    from .image_reading import read_image
    from .inference.classifier import Classifier
    from .support.costs import patch_embedding_stats
    from .training.loop.trainer import VitkitTrainer
    from .vit import ViT

__all__ = [
    "Classifier",
    "ViT",
    "ViTBackbone",
    "ViTConfig",
    "ViTForImageClassification",
    "ViTModel",
    "VitkitImageProcessor",
    "VitkitTrainer",
    "cache",
    "calibrate",
    "demo",
    "embed",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "metric",
    "optimize",
    "patch_embedding_stats",
    "predict",
    "push",
    "read_image",
    "refresh",
    "review",
    "serve",
    "tokens",
    "train",
]

_HOMES = {  # of all but the commands
    **dict.fromkeys(
        ("ViTBackbone", "ViTConfig", "ViTForImageClassification", "ViTModel", "VitkitImageProcessor"),
        "formats.registration",
    ),
    "Classifier": "inference.classifier",
    "ViT": "vit",
    "VitkitTrainer": "training.loop.trainer",
    "patch_embedding_stats": "support.costs",
    "read_image": "image_reading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'vitkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vitkit.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if sys.modules.get("transformers"):  # Its import is already paid for, so let the Auto classes know us at once.
    importlib.import_module("vitkit.formats.registration")
