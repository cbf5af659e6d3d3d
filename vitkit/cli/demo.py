"""The demo: train on scikit-learn's bundled digits, then score the saved model through the Auto classes."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import AutoImageProcessor, AutoModelForImageClassification

from ..training.recipe import RECIPES
from ..training.run import Options, train
from ..training.settings import RUN_FILE, Settings

EXAMPLE = "example-digit.png"


def run_demo(output: Path, overwrite: bool) -> dict[str, Any]:
    digits = load_digits()
    images = [Image.fromarray(np.rint(image * 255 / 16).astype(np.uint8)) for image in digits.images]
    seen, held_out = train_test_split(range(len(images)), test_size=0.2, stratify=digits.target, random_state=0)
    recipe = RECIPES["quick"].changed(epochs=25, batch_size=64, muon=True, flip=False, shift=0.0, crop=0.8)
    again = (output / EXAMPLE).exists() and (output / RUN_FILE).exists()  # The demo may replace its own output.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "digits")
        for i in seen:
            (folder / str(digits.target[i])).mkdir(parents=True, exist_ok=True)
            images[i].save(folder / str(digits.target[i]) / f"{i}.png")
        settings = Settings(str(folder), model="vit-pico-28", channels=1, recipe=recipe)
        validation = train(settings, output, Options(overwrite=overwrite or again))
    images[held_out[0]].save(output / EXAMPLE)

    model = AutoModelForImageClassification.from_pretrained(output, trust_remote_code=True)
    processor = AutoImageProcessor.from_pretrained(output, trust_remote_code=True)
    with torch.no_grad():
        predicted = model(**processor([images[i] for i in held_out], return_tensors="pt")).logits.argmax(1)
    right = [
        model.config.id2label[int(guess)] == str(digits.target[i]) for guess, i in zip(predicted, held_out, strict=True)
    ]
    return {
        "accuracy": float(np.mean(right)),
        "count": len(right),
        "validation_accuracy": validation["accuracy"],
        "output": str(output),
        "example": str(output / EXAMPLE),
    }
