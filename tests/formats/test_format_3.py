"""tests/format_3/ is what commit b8e9fd1 made, less its code and chart, and that commit's answers. It never changes.

Its training set has a vector for each photo, and class statistics. published.safetensors is what a push sent for that.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import vitkit
from vitkit.inference.training_set import write_published

STORED = Path(__file__).parents[1] / "format_3"
ANSWERS = json.loads((STORED / "answers.json").read_text())
IMAGES = [STORED / "images" / name for name in ANSWERS]


@pytest.mark.parametrize("form", ["at home", "published then", "published now"])
def test_it_gives_its_scores_and_statuses(form, tmp_path):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    file = folder / "training_set.safetensors"
    if form == "published then":
        shutil.copy(STORED / "published.safetensors", file)
    if form == "published now":
        write_published(folder, file, folder / "model.safetensors")
        assert max(len(each) for name, each in load_file(file).items() if each.ndim and name != "notes") == 3
    for answer, stored in zip(vitkit.predict(folder, IMAGES, top_k=1), ANSWERS.values(), strict=True):
        assert answer["predictions"] == [{"label": stored["label"], "score": pytest.approx(stored["score"], abs=1e-4)}]
        assert answer["status"] == stored["status" if form == "at home" else "published_status"]
