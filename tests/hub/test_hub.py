import json
import re
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from datasets import load_dataset
from helpers import WITHOUT_VITKIT, make_photos, picture, python
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

from vitkit import Classifier
from vitkit.repository import SHIPPED

WHOLE = {*SHIPPED, "config.json", "model.safetensors", "preprocessor_config.json"}


def test_a_stranger_loads_fine_tunes_resumes_and_pushes_again(cli, forked, trained, photos, tmp_path):
    hub = forked.hub
    with hub.in_this_process():
        cli("push", trained, "me/first", "--private")
    shutil.copytree(trained, tmp_path / "during", ignore=shutil.ignore_patterns("checkpoint-*"))
    assert set(hub.repos["me/first"]) == WHOLE | {
        ".vitkit.json",
        "README.md",
        "learning_curves.png",
        "confusion_matrix.png",
        "training_set.safetensors",
        "vitkit_scores.json",
    }
    assert hub.private == {"me/first"}

    deep = np.asarray(picture((90, 90, 90), 0).convert("L")).astype(np.uint16) * 257
    Image.fromarray(deep).save(tmp_path / "image.jpg", "PNG")  # The stock pipeline would read this as white.
    snippet = re.search(r"```python\n(.*?)```", hub.repos["me/first"]["README.md"].decode(), re.S)[1]
    stranger = Path(__file__).with_name("stranger.py").read_text()
    output = forked("-c", WITHOUT_VITKIT + snippet + stranger, photos).stdout.splitlines()
    (expected,) = Classifier(trained).predict(tmp_path / "image.jpg")
    assert json.loads(output[0].replace("'", '"')) == [pytest.approx(each, abs=1e-5) for each in expected]
    mid_training = [files for repo, files in hub.commits if repo == "me/during"]
    assert len(mid_training) > 1 and all(files >= WHOLE for files in mid_training)
    assert set(hub.repos["me/second"]) >= WHOLE
    assert not any(files & {"run.json", "training_set.safetensors"} for files in mid_training)
    assert not any(str(tmp_path).encode() in content for content in hub.repos["me/second"].values())

    second = """
from transformers import AutoModel, pipeline
assert AutoModel.from_pretrained("me/during", trust_remote_code=True).config.labels == ["b", "g", "r"]
print(pipeline("image-classification", "me/second", trust_remote_code=True)(sys.argv[1])[0]["label"])
"""
    env = hub.env | {"HF_HOME": str(tmp_path / "other-home")}
    assert python("-c", WITHOUT_VITKIT + second, photos / "red/0.png", env=env).stdout.split() == ["r"]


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


def test_card_metadata_is_true_of_a_hub_model_and_dataset(forked, base, photos, tmp_path):
    hub = forked.hub
    hub.put("me/base", base)
    hub.repos["me/base"]["README.md"] = b"---\nlicense: other\nlicense_name: own\nlicense_link: TERMS.md\n---\n"
    hub.repos["me/base"]["TERMS.md"] = b"the terms"
    rows = load_dataset("imagefolder", data_files=f"{photos}/**", split="train", cache_dir=tmp_path / "cache")
    embedded = rows.map(lambda row: {"image": row["image"].copy()})
    for number, split in enumerate(("train", "dev")):
        embedded.shard(2, number, contiguous=False).to_parquet(tmp_path / f"set/{split}.parquet")
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "dev")]
    header = json.dumps({"configs": [{"config_name": "small", "data_files": files}]})
    (tmp_path / "set/README.md").write_text(f"---\n{header}\n---\n")
    hub.put("me/set", tmp_path / "set")
    forked("-m", "vitkit", "train", "me/set:small", "--model", "me/base", "--output", tmp_path / "out")
    metadata = ModelCard.load(tmp_path / "out/README.md").data
    assert metadata.license_link.startswith(hub.url)
    assert urlopen(metadata.license_link).read() == b"the terms"
    scored = {(each.dataset_type, each.dataset_config, each.dataset_split) for each in metadata.eval_results}
    assert scored == {("me/set", "small", "dev")}
    assert [each.metric_type for each in metadata.eval_results] == ["accuracy", "f1"]


def test_a_local_licence_travels_with_the_card_into_an_export(cli, base, photos, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE.md\n---\n")
    (source / "LICENSE.md").write_text("the terms")
    cli("train", photos, "--model", source, "--output", tmp_path / "out")
    cli("export", tmp_path / "out", "--format", "timm", "--output", tmp_path / "export")
    card = ModelCard.load(tmp_path / "export/README.md")
    assert (tmp_path / "export" / card.data.license_link).read_text() == "the terms"
    assert (card.data.library_name, card.data.eval_results[0].dataset_split) == ("timm", "train")
    assert "trust_remote_code" not in card.text and (tmp_path / "export/confusion_matrix.png").exists()
