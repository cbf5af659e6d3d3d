"""The demo: train on scikit-learn's bundled digits, then score the saved model through the Auto classes."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import AutoImageProcessor, AutoModelForImageClassification

from ..evaluation.metrics import wilson_interval
from ..support.outputs import output_folder
from ..support.ownership import CARD, MODEL_FILES, RUN_FILE, owned_in_folder
from ..training.records import read_settings
from .learning import train

EXAMPLE = "example-digit.png"
_MODEL, _DATA = "vit-pico-28", "digits"
_RECIPE = {"base": "quick", "epochs": 25, "batch_size": 64, "muon": True, "flip": False, "shift": 0.0, "crop": 0.8}


def run_demo(output: Path, overwrite: bool) -> dict[str, Any]:
    digits = load_digits()
    images = [Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)) for image in digits.images]
    pairs = list(zip(images, map(str, digits.target), strict=True))
    seen, held_out = train_test_split(range(len(pairs)), test_size=0.2, stratify=digits.target, random_state=0)
    claim = output_folder(output, overwrite or _holds_the_demo(output), [*MODEL_FILES, CARD, RUN_FILE])
    with claim as folder, tempfile.TemporaryDirectory() as scratch:
        photos, trained = Path(scratch, _DATA), Path(scratch, "model", output.resolve().name)
        for i in seen:
            image, label = pairs[i]
            (photos / label).mkdir(parents=True, exist_ok=True)
            image.save(photos / label / f"{i}.png")
        validation = train(photos, trained, model=_MODEL, channels=1, recipe=_RECIPE)
        with folder.replacing() as draft:
            for file in filter(Path.is_file, trained.iterdir()):
                shutil.copyfile(file, draft / file.name)
            images[held_out[0]].save(draft / EXAMPLE)
    accuracy = _accuracy(output, [pairs[i] for i in held_out])
    return {
        "accuracy": accuracy,
        "accuracy_interval": wilson_interval(accuracy * len(held_out), len(held_out)),
        "largest_class_share": float(np.bincount(digits.target[held_out]).max() / len(held_out)),
        "count": len(held_out),
        "validation_accuracy": validation.accuracy,
        "output": str(output),
        "example": str(output / EXAMPLE),
    }


def _holds_the_demo(output: Path) -> bool:
    """The demo may replace its own model, which was trained in a temporary folder, but no other."""
    if RUN_FILE not in owned_in_folder(output):
        return False
    settings = read_settings(output / RUN_FILE)
    data = Path(str(settings.data))
    return settings.model == _MODEL and data.name == _DATA and data.is_absolute() and not data.parent.exists()


@torch.no_grad()
def _accuracy(folder: Path, pairs: list[tuple[Image.Image, str]]) -> float:
    model = AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=True)
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    images, labels = zip(*pairs, strict=True)
    guesses = model(**processor(images, return_tensors="pt")).logits.argmax(1).tolist()
    return float(np.mean([model.config.id2label[guess] == label for guess, label in zip(guesses, labels, strict=True)]))
