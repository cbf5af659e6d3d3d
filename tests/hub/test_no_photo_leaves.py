"""Every way to make a model, against every way to publish one."""

import shutil

import numpy as np
import onnx
import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import COLOURS, make_photos, picture
from huggingface_hub import upload_folder
from loopback_hub import LoopbackHub
from safetensors.torch import load, load_file, save_file

import vitkit
from vitkit import Classifier, ViTForImageClassification
from vitkit.deploying import web_runtime
from vitkit.inference.training_set import abstainer_of, write_published

KNOWN = "training_set.safetensors"
WAYS = "head", "full", "calibrated", "stock", "adapter", "pulled", "pulled and calibrated", "optimized", "format 2"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with (
        LoopbackHub(tmp_path_factory.mktemp("hub")) as server,
        server.in_this_process(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(web_runtime, "runtime_files", lambda: dict.fromkeys(web_runtime.FILES, b"left out"))
        yield server


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "others"
    for number, (name, colour) in enumerate(COLOURS.items()):
        (folder / name).mkdir(parents=True)
        for i in range(8):
            picture(colour, 5000 + 100 * number + i).save(folder / name / f"{i}.png")
    return folder


def make(way, folder, headed, trained, others):
    if way in ("head", "full"):
        return shutil.copytree(headed if way == "head" else trained, folder)
    if way == "calibrated":
        return vitkit.calibrate(headed, others, output=folder).output
    if way.startswith("pulled"):
        vitkit.push(headed, "me/pulled")
        if way == "pulled":
            from huggingface_hub import snapshot_download

            return snapshot_download("me/pulled", local_dir=folder) and folder
        return vitkit.calibrate("me/pulled", others, output=folder).output
    model, start = ViTForImageClassification.from_pretrained(headed), folder.with_name("start")
    if way == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["qkv"]))
    model.save_pretrained(start)  # as after a stock Trainer
    calibrated = vitkit.calibrate(start, others, output=folder.with_name("calibrated")).output
    if way == "optimized":
        return vitkit.optimize(calibrated, others, max_drop=0, time_limit=0.01, output=folder).output
    if way == "format 2":  # With few right answers, not even the class means tell such a file from a pushed one.
        tensors = load_file(calibrated / KNOWN)
        vectors = torch.cat(
            [torch.tensor(batch.outputs.pooled) for batch in Classifier(calibrated).batches(others.glob("*/*"))]
        )
        kept = {name: tensors[name].clone() for name in ("digests", "notes")}
        save_file(kept | {"vectors": F.normalize(vectors).half()}, calibrated / KNOWN)
    return calibrated


def rows_in(content, name):
    """Of everything as wide as a pooled vector."""
    if name == KNOWN:
        tensors = list(load(content).values())
    else:
        tensors = [
            torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load_from_string(content).graph.initializer
        ]
    tables = [each if each.shape[1] == 32 else each.T for each in tensors if each.ndim == 2 and 32 in each.shape]
    assert all(len(each) <= len(COLOURS) for each in tables)
    return torch.cat(tables).float()


@pytest.mark.parametrize("way", WAYS)
def test_no_photos_vector_is_published(way, hub, headed, trained, photos, others, tmp_path):
    folder, repo = make(way, tmp_path / "model", headed, trained, others), f"me/{WAYS.index(way)}"
    vitkit.push(folder, repo, space=True, private=False)
    vitkit.export(repo, format="web", output=tmp_path / "web")
    published = [
        (hub.repos[repo][KNOWN], KNOWN),
        (hub.repos[f"spaces/{repo}"]["status.onnx"], "graph"),
        ((tmp_path / "web/status.onnx").read_bytes(), "graph"),
    ]
    if way == "stock":  # It writes the same graph as the others, and is slow.
        vitkit.export(folder, format="standalone", output=tmp_path / "standalone")
        published.append(((tmp_path / "standalone/status.onnx").read_bytes(), "graph"))

    files = [*photos.glob("*/*"), *others.glob("*/*")]
    vectors = F.normalize(
        torch.cat([torch.tensor(batch.outputs.pooled) for batch in Classifier(folder).batches(files)])
    )
    apart = torch.cdist(vectors, vectors).fill_diagonal_(np.inf).min()
    for content, name in published:
        assert torch.cdist(F.normalize(rows_in(content, name)), vectors).min() > apart / 5
    assert load(hub.repos[repo][KNOWN]).keys().isdisjoint({"fingerprints"}) and not len(
        load(published[0][0])["digests"]
    )
    strangers = [picture(colour, 1) for colour in ((0, 0, 0), (200, 200, 40), (150, 40, 40), (120, 100, 40))]
    here, there = (
        [each["status"] for each in Classifier(at).predict(files + strangers, abstain=True)] for at in (folder, repo)
    )
    assert here == there and there[0] != "unknown"

    if way != "pulled":
        hub.repos["me/whole"] = {}
        upload_folder(repo_id="me/whole", folder_path=folder)
        assert "model.safetensors" in hub.repos["me/whole"] and hub.repos["me/whole"].keys().isdisjoint(
            {KNOWN, "run.json"}
        )


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_summary_is_published_again_as_it_is(hub, headed, tmp_path, is_marked):
    folder, region = shutil.copytree(headed, tmp_path / "model"), abstainer_of(headed).region
    write_published(folder, folder / KNOWN, folder / "model.safetensors")
    if not is_marked:  # As the release pushed it
        tensors = {name: each.clone() for name, each in load_file(folder / KNOWN).items() if name != "is_summary"}
        save_file(tensors | {"vectors": tensors["vectors"].half()}, folder / KNOWN)
    again = abstainer_of(folder).region
    assert np.array_equal(again.means, region.means) and again.radius == region.radius


def test_a_gitignore_of_the_users_is_added_to(hub, base, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/.gitignore").write_text("/notes.txt")
    vitkit.train(make_photos(tmp_path / "photos", 6), tmp_path / "model", model=base, overwrite=True)
    (tmp_path / "model/notes.txt").write_text("mine")
    hub.repos["me/own"] = {}
    upload_folder(repo_id="me/own", folder_path=tmp_path / "model")
    assert hub.repos["me/own"].keys().isdisjoint({KNOWN, "notes.txt"})
    for _ in range(2):
        vitkit.push(tmp_path / "model", "me/own", overwrite=True)
        assert KNOWN in hub.repos["me/own"] and hub.repos["me/own"][".gitignore"].strip() == b"/notes.txt"
