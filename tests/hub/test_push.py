"""What a push sends, who can see it, and what it replaces."""

import io
import json
import shutil
import socket

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import COLOURS, pairs, picture, tiny_model, weights
from huggingface_hub import constants, snapshot_download
from PIL import Image, PngImagePlugin
from safetensors.torch import load, load_file, save_file

import vitkit
from vitkit import Classifier, ViTForImageClassification
from vitkit.inference.training_set import TrainingSet
from vitkit.support.ownership import RECEIPT, receipt_for

MARK = "zzsecretzz"
KNOWN = "training_set.safetensors"


@pytest.fixture(autouse=True)
def connected(hub, no_web_runtime):
    with hub.in_this_process():
        yield


@pytest.fixture
def model(headed, tmp_path):
    return shutil.copytree(headed, tmp_path / "model")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def made_from(folder, base=None, **settings):
    (folder / "README.md").write_text(f"---\nbase_model: {json.dumps(base)}\n---\n")
    edit_json(folder / "run.json", settings=settings)
    return folder


@pytest.fixture
def sources(hub, tmp_path, monkeypatch):
    """Models to start from, on the Hub and in the current folder."""
    hub.repos |= {name: {} for name in ("org/gated", "org/private")}
    for name, base in ("org/open", "org/deleted"), ("org/derived", "org/gated"):
        hub.repos[name] = {"README.md": f"---\nbase_model: {base}\n---\n".encode()}
    hub.gated.add("org/gated")
    hub.private.add("org/private")
    monkeypatch.chdir(tmp_path)
    cards = {"copy": "extra_gated_prompt: Agree", "tuned": "base_model: org/gated", "own": "license: mit"}
    for name, header in cards.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text(f"---\n{header}\n---\n")
    for name in "download/.cache/huggingface", "tuned/checkpoint-3", "models--org--private/snapshots/abc":
        (tmp_path / name).mkdir(parents=True)


@pytest.mark.parametrize(
    ("origin", "visibility"),
    [
        ({"base": "org/open"}, "public"),
        ({"model": "vit-tiny"}, "public"),
        ({"model": "own"}, "public"),
        ({"base": "org/gated"}, "private"),
        ({"base": ["org/open", "org/private"]}, "private"),
        ({"base": "org/derived"}, "private"),
        ({"base": "org/deleted"}, "private"),
        ({"base": "org/open", "teacher": "org/gated"}, "private"),
        ({"teacher": "tuned"}, "private"),
        ({"model": "tuned/checkpoint-3"}, "private"),
        ({"model": "copy"}, "private"),
        ({"model": "download"}, "private"),
        ({"model": "models--org--private/snapshots/abc"}, "private"),
        ({"model": "/moved/away"}, "private"),
    ],
    ids=str,
)
def test_a_model_is_no_more_open_than_what_it_comes_from(cli, hub, sources, model, origin, visibility):
    result = cli("push", made_from(model, **origin), "me/x")
    assert result["visibility"] == visibility and ("me/x" in hub.private) == (visibility == "private")
    assert result["files"] == sorted(hub.repos["me/x"])


def test_only_the_user_makes_a_gated_bases_model_public(cli, hub, sources, model):
    hub.repos["me/open"] = {}
    for base in "org/deleted", "org/gated":
        assert f"is public, but the model comes from {base}" in cli(
            "push", made_from(model, base), "me/open", fails=True
        )
    assert "exists and is public" in cli("push", model, "me/open", "--private", fails=True)
    assert "exists and is private" in cli("push", model, "org/private", "--public", fails=True)
    hub.faults["api/models/org/gated"] = 503, "down", ""
    assert "503" in cli("push", model, "me/new", fails=True) and not hub.commits
    text = cli("push", model, "me/new", "--public", text=True)
    assert "me/new" not in hub.private and "anyone can see" in text
    assert all(name in text for name in hub.repos["me/new"])


def test_a_published_model_can_be_updated_after_its_base_is_gone(cli, hub, sources, model):
    cli("push", made_from(model, "org/open"), "me/x")
    del hub.repos["org/open"]
    assert cli("push", model, "me/x")["visibility"] == "public"
    assert "org/deleted" in cli("push", made_from(model, "org/deleted"), "me/x", fails=True)


def test_train_pushes_a_gated_bases_model_in_private(cli, hub, sources, base, photos):
    hub.put("org/gated", base)
    result = cli("train", photos, "--model", "org/gated", "--output", "out", "--push-to-hub", "me/x")
    assert "me/x" in hub.private and (result["visibility"], result["files"]) == ("private", sorted(hub.repos["me/x"]))
    assert "only you" in cli.err and "model.safetensors" in cli.err


@pytest.mark.parametrize("restriction", ["private", "gated"])
def test_a_space_is_never_more_visible_than_its_model(cli, hub, model, restriction):
    hub.repos |= {"me/x": {}, "spaces/me/x": {}}
    getattr(hub, restriction).add("me/x")
    assert "Space me/x is public" in cli("push", model, "me/x", "--space", "--overwrite", fails=True)
    assert not hub.commits and not hub.blobs
    del hub.repos["spaces/me/x"]
    result = cli("push", model, "me/x", "--space")
    assert "spaces/me/x" in hub.private and (result["visibility"], result["space_visibility"]) == (
        restriction,
        "private",
    )
    assert result["space_files"] == sorted(hub.repos["spaces/me/x"])


def test_no_local_name_or_stray_file_is_sent(cli, hub, tmp_path):
    folder = tmp_path / MARK
    tiny_model().save_pretrained(folder)
    lora = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    peft.get_peft_model(ViTForImageClassification.from_pretrained(folder), lora).save_pretrained(tmp_path / "adapter")
    assert "names the local model" in cli("push", tmp_path / "adapter", "me/x", fails=True)
    for file in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(file, folder)
    edit_json(folder / "adapter_config.json", auto_mapping={"parent_library": f"transformers_modules.{MARK}.modeling"})
    for name in "config.json", "preprocessor_config.json":
        edit_json(folder / name, _name_or_path=str(folder))
    save_file({k: v.clone() for k, v in weights(folder).items()}, folder / "model.safetensors", {"source": str(folder)})
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Title", MARK)
    picture((9, 9, 9), 0).save(folder / "confusion_matrix.png", pnginfo=notes)
    for name in f"model-{MARK}.safetensors", "model-00001-of-00002.safetensors", "model.onnx", "optimized.json":
        (folder / name).write_text(MARK)

    cli("push", folder, "me/x", "--space")
    for repo in "me/x", "spaces/me/x":
        assert [name for name, content in hub.repos[repo].items() if MARK.encode() in content + name.encode()] == []
    assert Image.open(io.BytesIO(hub.repos["me/x"]["confusion_matrix.png"])).size == (24, 20)
    image = picture(COLOURS["red"], 1)
    assert Classifier("me/x").predict(image) == Classifier(folder).predict(image)


def test_a_trained_model_names_neither_its_data_nor_its_base_nor_its_folder(cli, hub, base, headed, photos, tmp_path):
    data, start = (shutil.copytree(each, tmp_path / f"{MARK}{each.name}") for each in (photos, base))
    teacher, output = shutil.copytree(headed, tmp_path / f"{MARK}teacher"), tmp_path / MARK
    cli(
        "train",
        data,
        "--model",
        start,
        "--teacher",
        teacher,
        "--epochs",
        1,
        "--output",
        output,
        "--push-to-hub",
        "me/x",
    )
    assert [name for name, content in hub.repos["me/x"].items() if MARK.encode() in content] == []
    assert {"README.md", KNOWN} <= hub.repos["me/x"].keys()


def test_a_pushed_model_abstains_by_the_means_of_its_classes(cli, hub, model, photos, tmp_path):
    before = (model / KNOWN).read_bytes()
    cli("push", model, "me/x")
    assert (model / KNOWN).read_bytes() == before
    local, sent = load_file(model / KNOWN), b"".join(hub.repos["me/x"].values())
    vectors = F.normalize(
        torch.cat([torch.tensor(each.outputs.pooled) for each in Classifier(model).batches(sorted(photos.glob("*/*")))])
    )
    private = [*vectors, *vectors.half(), *local["digests"], *local["fingerprints"]]
    assert not any(row.numpy().tobytes() in sent for row in private)
    means = F.normalize(vectors.view(3, 14, -1).mean(1))
    torch.testing.assert_close(load(hub.repos["me/x"][KNOWN])["vectors"].float(), means, atol=1e-3, rtol=0)

    images = [picture(colour, 5000) for colour in (*COLOURS.values(), (250, 250, 20), (0, 0, 0))]
    expected = Classifier(model).predict(images, abstain=True)
    assert [each["status"] == "unknown" for each in expected] == [False] * 3 + [True] * 2
    cli("push", snapshot_download("me/x", local_dir=tmp_path / "copy"), "me/again")
    for each in (each for answer in expected for each in answer["predictions"]):
        each["score"] = pytest.approx(each["score"], abs=1e-5)  # A folder and a Hub id get different engines.
    for source in "me/x", tmp_path / "copy", "me/again":
        assert Classifier(source).predict(images, abstain=True) == expected
    assert TrainingSet.if_any(model).knows_images and not TrainingSet.if_any("me/x").knows_images


def test_a_multi_label_model_abstains_after_a_push(cli, base, tmp_path):
    rows = [(image, [["cold"], ["cold", "leaf"], ["warm"]][label]) for image, label in pairs(24)]
    cli("push", vitkit.train(rows, tmp_path / "model", model=base).output, "me/x")
    images = [picture(colour, 5000) for colour in (*COLOURS.values(), (0, 0, 0))]
    answers = Classifier("me/x").predict(images, abstain=True)
    assert [each["status"] == "unknown" for each in answers] == [False] * 3 + [True]


def test_a_push_replaces_the_last_releases_without_its_record_of_each_photo(cli, hub, model):
    (model / "run.json").unlink()
    (model / RECEIPT).write_bytes(receipt_for(model.iterdir()))
    for stale in False, True:
        hub.put("me/x", model)
        if stale:
            tiny_model(0.3).save_pretrained(model)
        cli("push", model, "me/x")
        assert KNOWN not in hub.repos["me/x"] if stale else len(load(hub.repos["me/x"][KNOWN])["vectors"]) == 3
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_the_class_means_get_past_what_a_trainer_left(cli, hub, model):
    tiny_model().save_pretrained(model / "checkpoint-1")
    hub.repos["me/x"] = {".gitignore": (model / ".gitignore").read_bytes()}
    cli("push", model, "me/x")
    assert KNOWN in hub.repos["me/x"]


def test_a_push_removes_our_earlier_files_and_no_others(cli, hub, model, tmp_path):
    cli("push", model, "me/x")
    theirs = {"notes.txt": b"mine", "model-backup.safetensors": b"mine", "a/model.onnx": b"mine", "README.md": b"mine"}
    hub.repos["me/x"] |= theirs
    tiny_model().save_pretrained(sharded := tmp_path / "sharded", max_shard_size="20KB")
    expected = {file.name for file in sharded.iterdir()} | theirs.keys() | {RECEIPT}
    (sharded / "modeling.py").write_text("raise ImportError('the code of an earlier release')")
    (sharded / "model-00009-of-00009.safetensors").write_text("of an earlier save")
    assert "model.safetensors" in cli("push", sharded, "me/x")["deleted"]
    assert hub.repos["me/x"].keys() == expected and hub.repos["me/x"].items() >= theirs.items()
    assert b"class VitkitModel" in hub.repos["me/x"]["modeling.py"]


@pytest.mark.parametrize(
    ("repo", "name"),
    [
        *(("me/x", name) for name in ("README.md", "model.safetensors", "modeling.py", "adapter_config.json")),
        *(("spaces/me/x", name) for name in ("README.md", "index.html", "onnx/model.onnx")),
    ],
)
def test_what_was_changed_on_the_hub_needs_overwrite(cli, hub, model, repo, name):
    push = "push", model, "me/x", *(["--space"] if repo != "me/x" else [])
    cli(*push)
    ours = dict(hub.repos[repo])
    hub.repos[repo][name] = ours.get(name, b"") + b"\n# edited"
    hub.commits.clear()
    assert f"holds {name}, which" in cli(*push, fails=True) and not hub.commits
    cli(*push, "--overwrite")
    assert hub.repos[repo] == ours


def test_another_model_is_not_replaced_and_train_says_so_first(cli, hub, model, base, photos, tmp_path):
    hub.put("me/x", base)
    train = "train", photos, "--model", base, "--output", tmp_path / "out", "--overwrite", "--push-to-hub", "me/x"
    for command in ("push", model, "me/x"), train:
        assert "README.md, config.json, model.safetensors" in cli(*command, fails=True)
    assert not hub.commits and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [
        ("objects/batch", 403, "Private repository storage limit reached"),
        ("repos/create.*space", 402, "Your account cannot create Spaces"),
        ("/tree/", 429, "Slow down"),
    ],
)
def test_the_hubs_reason_is_passed_on(cli, hub, model, request_, status, reason):
    hub.faults[request_] = status, reason, ""
    assert f"{status} ({reason})" in cli("push", model, "me/x", "--space", fails=True) and not hub.commits


def test_a_receipt_that_cannot_be_read_is_an_error(cli, hub, model):
    cli("push", model, "me/x")
    hub.faults[RECEIPT] = 503, "down", ""
    assert "503 (down)" in cli("push", model, "me/x", "--overwrite", fails=True)


def test_push_failures_are_one_line_and_come_before_training(cli, photos, base, tmp_path):
    command = "train", photos, "--model", base, "--output", tmp_path / "out", "--push-to-hub", "me/x"
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        for token, says in ("", "hf auth login"), ("reader", "permission"), ("writer", "reach"):
            patch.setenv("HF_TOKEN", token)
            if says == "reach":
                closed.bind(("127.0.0.1", 0))  # Ours, and bound, but not listening.
                patch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
                patch.setenv("HF_ENDPOINT", constants.ENDPOINT)
            assert says in cli(*command, fails=True) and len(cli.err.splitlines()) == 1
            assert not (tmp_path / "out").exists()


def test_a_late_push_failure_keeps_the_model(cli, hub, photos, base, tmp_path):
    hub.refuse_commits = True
    command = "train", photos, "--model", base, "--output", tmp_path / "out", "--push-to-hub", "me/x"
    assert "The model is safe in" in cli(*command, fails=True)
    assert Classifier(tmp_path / "out").predict(photos / "red/0.png")[0][0]["label"] == "red"


def test_a_broken_folder_is_not_pushed(cli, hub, model):
    (model / "model.safetensors").write_bytes(b"cut")
    assert "truncated" in cli("push", model, "me/x", fails=True) and not hub.repos
