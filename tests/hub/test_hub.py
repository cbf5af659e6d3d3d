import json
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from helpers import WITHOUT_VITKIT, make_photos, picture, python
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

from vitkit import Classifier
from vitkit.repository import SHIPPED

WHOLE = {*SHIPPED, "config.json", "model.safetensors", "preprocessor_config.json"}


def test_a_stranger_loads_fine_tunes_resumes_and_pushes_again(hub, trained, photos, tmp_path):
    python("-m", "vitkit", "push", trained, "me/first", "--private", env=hub.env)
    assert set(hub.repos["me/first"]) == WHOLE | {"README.md", "learning_curves.png", "confusion_matrix.png"}
    assert hub.private == {"me/first"}

    deep = np.asarray(picture((90, 90, 90), 0).convert("L")).astype(np.uint16) * 257
    Image.fromarray(deep).save(tmp_path / "image.jpg", "PNG")  # The stock pipeline would read this as white.
    snippet = re.search(r"```python\n(.*?)```", hub.repos["me/first"]["README.md"].decode(), re.S)[1]
    stranger = Path(__file__).with_name("stranger.py").read_text()
    output = python("-c", WITHOUT_VITKIT + snippet + stranger, photos, env=hub.env, cwd=tmp_path).stdout.splitlines()
    (expected,) = Classifier(trained).predict(tmp_path / "image.jpg")
    assert json.loads(output[0].replace("'", '"')) == [pytest.approx(each, abs=1e-5) for each in expected]
    mid_training = [files for repo, files in hub.commits if repo == "me/during"]
    assert len(mid_training) > 1 and all(files >= WHOLE for files in mid_training)
    assert set(hub.repos["me/second"]) >= WHOLE

    second = """
from transformers import AutoModel, pipeline
assert AutoModel.from_pretrained("me/during", trust_remote_code=True).config.labels == ["b", "g", "r"]
print(pipeline("image-classification", "me/second", trust_remote_code=True)(sys.argv[1])[0]["label"])
"""
    env = hub.env | {"HF_HOME": str(tmp_path / "other-home")}
    assert python("-c", WITHOUT_VITKIT + second, photos / "red/0.png", env=env).stdout.split() == ["r"]


def test_push_failures_are_one_line_and_come_before_training(hub, photos, base, tmp_path):
    with socket.socket() as closed:  # Ours, and bound, but not listening.
        closed.bind(("127.0.0.1", 0))
        unreachable = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        for change, says in (
            ({"HF_TOKEN": ""}, "hf auth login"),
            ({"HF_TOKEN": "reader"}, "permission"),
            (unreachable, "reach"),
        ):
            command = "train", photos, "--model", base, "--output", tmp_path / "out", "--push-to-hub", "me/x"
            done = python("-m", "vitkit", *command, env=hub.env | change, check=False)
            assert done.returncode == 1 and says in done.stderr and len(done.stderr.splitlines()) == 1, done.stderr
            assert not (tmp_path / "out").exists()


def test_a_late_push_failure_keeps_the_model(hub, photos, base, tmp_path):
    hub.refuse_commits = True
    command = "train", photos, "--model", base, "--output", tmp_path / "out", "--push-to-hub", "me/x"
    done = python("-m", "vitkit", *command, env=hub.env, check=False)
    assert done.returncode == 1 and "The model is safe in" in done.stderr.splitlines()[-1]
    assert Classifier(tmp_path / "out").predict(photos / "red/0.png")[0][0]["label"] == "red"


def test_card_has_valid_metadata_and_keeps_names_as_text(cli, base, tmp_path):
    names = "a|b <img src=x>", "[link](x) *b* `c`", "no: yes\n---\n# $x$"
    photos, out = make_photos(tmp_path / "photos", 7, names), tmp_path / "it's: {a} #model"
    result = cli("train", photos, "--model", base, "--output", out)
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.base_model, card.data.model_name) == ("mit", "some/origin", out.name)
    assert {r.metric_type: r.metric_value for r in card.data.eval_results}["accuracy"] == round(result["accuracy"], 4)
    html = MarkdownIt().enable("table").render(card.text)
    assert "<td>a|b &lt;img src=x&gt;</td>" in html and "<td>[link](x) *b* `c`</td>" in html and html.count("<h1>") == 1
    assert str(tmp_path) not in card.content
    assert all((out / name).exists() for name in re.findall(r"!\[.*?\]\((.*?)\)", card.text))


def test_a_broken_folder_is_not_pushed(hub, trained, tmp_path):
    broken = shutil.copytree(trained, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    assert "truncated" in python("-m", "vitkit", "push", broken, "me/x", env=hub.env, check=False).stderr
    assert not hub.repos
