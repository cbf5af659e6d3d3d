"""The demo: train on scikit-learn's bundled digits, then score the saved model through the Auto classes."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import AutoImageProcessor, AutoModelForImageClassification

from ..evaluation.metrics import Scorecard
from ..heads.tasks import SINGLE_LABEL
from ..results.learning import Demo
from ..results.scores import Scores
from ..support.outputs import output_folder
from ..support.ownership import CARD, MODEL_FILES, RUN_FILE, owned_in_folder
from ..training.records import read_settings
from .learning import train

EXAMPLE = "example-digit.png"
_MODEL, _DATA = "vit-pico-28", "digits"
_RECIPE = {"base": "quick", "epochs": 25, "batch_size": 64, "muon": True, "flip": False, "shift": 0.0, "crop": 0.8}


def run_demo(output: Path, overwrite: bool) -> Demo:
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
    scores = _scores(output, [pairs[i] for i in held_out])
    return Demo(validation.accuracy, str(output / EXAMPLE), scores=scores, output=output)


def _holds_the_demo(output: Path) -> bool:
    """The demo may replace its own model, which was trained in a temporary folder, but no other."""
    if RUN_FILE not in owned_in_folder(output):
        return False
    settings = read_settings(output / RUN_FILE)
    data = Path(str(settings.data))
    return settings.model == _MODEL and data.name == _DATA and data.is_absolute() and not data.parent.exists()


@torch.no_grad()
def _scores(folder: Path, pairs: list[tuple[Image.Image, str]]) -> Scores:
    model = AutoModelForImageClassification.from_pretrained(folder, trust_remote_code=True)
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
    images, labels = zip(*pairs, strict=True)
    scorecard, ids = Scorecard(model.config.labels, SINGLE_LABEL), [model.config.label2id[label] for label in labels]
    logits = model(**processor(images, return_tensors="pt")).logits.numpy()
    scorecard.add(logits, SINGLE_LABEL.label_rows(np.array(ids), logits.shape[1]))
    return scorecard.summary()
