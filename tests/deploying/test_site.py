import csv
import json
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import AWKWARD_NAMES, COLOURS, hosting, make_photos, picture, tiny_model

import vitkit
from vitkit.deploying import small_graph, web_runtime
from vitkit.deploying.status_graph import status_graph
from vitkit.formats.onnx_session import open_session
from vitkit.heads.abstainer import Abstainer
from vitkit.heads.class_means import KnownRegion
from vitkit.heads.features import unit_length
from vitkit.heads.out_of_distribution import OutOfDistribution
from vitkit.heads.tasks import classification_of
from vitkit.support.answers import STATUSES

WIDE = {"hidden_size": 128, "intermediate_size": 512}


@pytest.mark.parametrize(
    "changes",
    [
        {"pooling": "cls_mean", "layerscale_value": 0.5, "summary_head": True, "token_merging": 3},
        {"pooling": "attention", "use_cls_token": False, "hidden_act": "gelu_pytorch_tanh"},
        {"num_channels": 1, "use_distillation_token": True, "image_size": [12, 24]},
    ],
    ids=["DINOv2, merging", "SigLIP", "grey DeiT"],
)
@torch.no_grad()
def test_the_graph_is_small_and_near_for_any_batch(changes):
    model = tiny_model(0.02, **WIDE | changes)
    graph, _ = small_graph.small_graph(model, takes_rgb=True)
    assert len(graph) < sum(each.nbytes for each in model.parameters()) / 3
    pixels = torch.randn(5, model.config.num_channels, *model.image_processor.output_size)
    (logits,) = open_session(graph).run(["logits"], {"pixel_values": pixels.expand(-1, 3, -1, -1).contiguous().numpy()})
    exact = model.outputs(pixels).logits
    assert (torch.from_numpy(logits) - exact).abs().median() < 0.02 * exact.std()


@pytest.mark.parametrize("problem_type", ["single_label_classification", "multi_label_classification"])
@pytest.mark.parametrize("labels", [2, 5])
def test_the_status_graph_follows_the_rule(problem_type, labels):
    config = tiny_model(id2label=dict(enumerate("abcde"[:labels])), problem_type=problem_type).config
    task, rng = classification_of(config), np.random.default_rng(0)
    logits, means = (
        3 * rng.standard_normal((300, labels), np.float32),
        unit_length(rng.standard_normal((3, 32), np.float32)),
    )
    pooled = 7 * (np.tile(means, (100, 1)) + 0.1 * rng.standard_normal((300, 32), np.float32))
    distances = KnownRegion(means, 0).distances(pooled)
    detector = OutOfDistribution.fit(task, logits, np.ones(300, bool), distances, 0.19)
    region, least = (
        KnownRegion(means, np.quantile(distances, 0.9)),
        np.quantile(task.confidence(logits), 0.5 * rng.random(labels)),
    )
    found = []
    for abstainer in Abstainer(task, region, least, detector), Abstainer(task, region, least, None):
        session = open_session(status_graph(abstainer, config))
        indices = [
            session.run(None, {"logits": a[None], "pooled": b[None]}) for a, b in zip(logits, pooled, strict=True)
        ]
        found.append([STATUSES[int(index[0])] for (index,) in indices])
        assert found[-1] == abstainer.statuses(logits, pooled) and set(found[-1]) == set(STATUSES)
    assert found[0] != found[1] or labels == 2


def test_a_site_holds_no_photo_or_path_and_replaces_only_its_own_files(cli, headed, tmp_path, no_web_runtime):
    site = tmp_path / "site"
    export = "export", headed, "--format", "web", "--output", site, "--overwrite"
    cli(*export)
    content = b"".join(file.read_bytes() for file in site.rglob("*") if file.is_file())
    assert str(headed.parent).encode() not in content
    assert (site / "status.onnx").stat().st_size < 42 * 32 * 2  # a vector for each photo, in half precision
    assert json.loads((site / "config.json").read_text())["id2label"] == {"0": "blue", "1": "green", "2": "red"}

    (site / "CNAME").write_text("mine")
    tiny_model().save_pretrained(tmp_path / "untrained")
    cli("export", tmp_path / "untrained", *export[2:])
    assert (site / "CNAME").exists() and not (site / "status.onnx").exists()
    (site / "onnx/mine.onnx").write_text("mine")
    assert "holds onnx, which" in cli(*export, fails=True) and (site / "onnx/mine.onnx").exists()


def test_a_site_that_would_answer_otherwise_is_not_made(cli, tmp_path, no_web_runtime, monkeypatch):
    tiny_model(num_channels=5).save_pretrained(tmp_path / "bands")
    tiny_model(0.5).save_pretrained(tmp_path / "model")
    export = "--format", "web", "--output", tmp_path / "site"
    assert "5 channels" in cli("export", tmp_path / "bands", *export, fails=True)
    monkeypatch.setattr(small_graph, "_LEVELS", 1)
    assert "logits change" in cli("export", tmp_path / "model", *export, fails=True)
    assert not (tmp_path / "site").exists()


def test_the_runtime_comes_from_the_users_registry_and_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    with hosting(tmp_path) as (url, requests):
        monkeypatch.setenv("npm_config_registry", f"{url}/npm/")
        with pytest.raises(OSError, match=r"404.*npm pack onnxruntime-web@"):
            web_runtime.fetch_archive()
        (archive := tmp_path / requests[0].removeprefix("GET /")).parent.mkdir(parents=True)
        archive.write_bytes(b"something else")
        with pytest.raises(OSError, match="wrong hash"):
            web_runtime.fetch_archive()
    assert not (tmp_path / "cache").exists()


@pytest.mark.pretrained  # It downloads onnxruntime-web.
def test_a_visitor_gets_predicts_answers_and_sends_nothing(cli, page, base, tmp_path):
    model = vitkit.train(make_photos(tmp_path / "photos", names=AWKWARD_NAMES), tmp_path / "model", model=base).output
    cli("export", model, "--format", "web", "--output", site := tmp_path / "www/some/path")
    (new := tmp_path / "new").mkdir()
    for name, colour in (COLOURS | {"black": (0, 0, 0)}).items():
        picture(colour, 5000).save(new / f"{name}.png")
    expected = cli("predict", model, new)
    picture(COLOURS["red"], 0).save(new / "scan.tif")

    with hosting(tmp_path / "www") as (url, requests), hosting(tmp_path) as (elsewhere, leaks):
        page.goto(f"{url}/some/path/")
        page.set_input_files("#files", sorted(new.iterdir()))
        page.get_by_text("5 photos done; 1 could not be read", exact=True).wait_for()
        with page.expect_download() as saving:
            page.click("#save")
        for context in page, *page.workers:
            assert context.evaluate("url => fetch(url, {mode: 'no-cors'}).then(() => 1, () => 0)", elsewhere) == 0
        assert leaks == page.outside == [] and all(each.startswith("GET /some/path/") for each in requests)
        *rows, refused = csv.DictReader(saving.value.path().read_text("utf-8-sig").splitlines())
        assert [row["error"] for row in rows if row["error"]] == []
        for row, record in zip([row for row in rows if row["rank"] == "1"], expected, strict=True):
            best = record["predictions"][0]
            assert (row["label"], row["status"]) == (best["label"], record["status"])
            assert float(row["score"]) == pytest.approx(best["score"], abs=0.02)
        assert {"sure", "unknown"} <= {row["status"] for row in rows} and "TIFF" in refused["error"]
    page.goto((site / "index.html").as_uri())
    page.get_by_text("run `python -m http.server").last.wait_for()


@pytest.mark.pretrained
def test_a_returning_visitor_never_gets_a_mix_of_two_exports(cli, page, headed, base, tmp_path):
    """Their files have the same lengths and the same old date, so a browser keeps its copies, and the host agrees."""
    other = vitkit.train(make_photos(tmp_path / "photos", names=["sky", "leaf", "fire"]), tmp_path / "m", model=base)
    for name, model in {"old": headed, "new": other.output}.items():
        cli("export", model, "--format", "web", "--output", tmp_path / name)
    picture(COLOURS["red"], 5000).save(tmp_path / "photo.png")
    visitor = page.context.browser.new_page()  # Routes, which `page` has, turn the cache off.
    visitor.add_init_script("delete Crypto.prototype.subtle")

    def upload(export, files="**/*.*"):
        for file in (tmp_path / export).glob(files):
            copy = tmp_path / "www" / file.relative_to(tmp_path / export)
            copy.parent.mkdir(parents=True, exist_ok=True)
            os.utime(shutil.copy(file, copy), (0, 0))

    def outcome(shown_class):
        visitor.goto("about:blank")
        visitor.goto(url)
        visitor.locator("#classes", has_text=shown_class).wait_for()
        visitor.wait_for_selector("#loading[hidden]", state="attached")
        visitor.set_input_files("#files", tmp_path / "photo.png")
        return visitor.locator("#fault:visible, .guess.applies").inner_text()

    upload("old")
    with hosting(tmp_path / "www") as (url, requests):
        assert outcome("red").startswith("red")
        upload("new", "index.html")
        upload("new", "status.onnx")
        assert outcome("fire").startswith("onnx/model.onnx did not load")
        upload("new")
        assert outcome("fire").startswith("fire")
    assert sum("onnxruntime.bin" in each for each in requests) == 1
