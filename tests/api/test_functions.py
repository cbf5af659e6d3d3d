"""The commands as functions, and their results."""

import csv
import json
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import COLOURS, assert_same_weights, free_port, make_photos, picture, weights
from PIL import Image
from sklearn.metrics import confusion_matrix

import vitkit
from vitkit.api import running
from vitkit.heads.out_of_distribution import Drift


def test_predict_gives_the_commands_records(cli, headed, photos):
    answers = vitkit.predict(headed, photos, top_k=2, abstain=True)
    assert list(answers) == cli("predict", headed, photos, "--top-k", 2, "--abstain")
    assert answers.labels == [name for name in COLOURS for _ in range(14)]
    assert answers._repr_html_().count("<tr>") == 31 and "42 in all" in repr(answers)


def test_predict_takes_images_in_memory(headed, photos, tmp_path, caplog):
    file = photos / "red/0.png"
    images = [file, Image.open(file), np.asarray(Image.open(file)), file.read_bytes(), b"no picture"]
    answers = vitkit.predict(headed, iter(images), csv=tmp_path / "answers.csv", top_k=1)
    assert answers.labels == ["red"] * 4 + [None] and list(answers.unreadable) == ["image 5"]
    assert "cannot read image 5" in caplog.text
    with answers.output.open(encoding="utf-8-sig") as table:
        assert [row["path"] for row in csv.DictReader(table)] == [str(file), *(f"image {n}" for n in range(2, 6))]
    assert vitkit.predict(headed, images[2]).labels == ["red"]
    with pytest.raises(ValueError, match="in memory"):
        vitkit.predict(headed, images, sort_into=tmp_path / "sorted")
    with pytest.raises(ValueError, match="no image could be read"):
        vitkit.predict(headed, tmp_path / "mistyped")


def test_the_first_answer_comes_before_the_last_image_is_taken(headed):
    images = iter([picture(COLOURS["red"], 0)] * 5000)
    answers = running.each_answer(running.PredictArgs.of({"model": headed, "images": images, "batch_size": 2}), Drift())
    assert next(answers)["predictions"][0]["label"] == "red" and len(list(images)) > 4900
    answers.close()


def test_evaluate_has_each_answer_and_the_confusion_matrix(cli, headed, tmp_path):
    data = make_photos(tmp_path / "photos", 4)
    (data / "red/3.png").rename(data / "blue/9.png")
    (data / "green/1.png").write_bytes(b"cut")
    result = vitkit.evaluate(headed, data, skip_unreadable=True)
    best = {each["path"]: each["predictions"][0] for each in vitkit.predict(headed, data) if "error" not in each}
    expected = [
        {"file": file, "label": Path(file).parent.name, "predicted": top["label"], "score": pytest.approx(top["score"])}
        for file, top in best.items()
    ]
    assert result.answers == expected and result.classes == list(COLOURS)
    reference = confusion_matrix(*([each[key] for each in expected] for key in ("label", "predicted")))
    assert result.confusion_matrix.tolist() == reference.tolist() == [[4, 0, 1], [0, 3, 0], [0, 0, 3]]
    printed = cli("evaluate", headed, data, "--skip-unreadable")
    assert printed == json.loads(json.dumps(result.metrics)) and "0.png" not in str(printed)


def test_evaluate_with_several_labels_an_image(base, tmp_path):
    colours = {("red",): (200, 0, 0), ("blue",): (0, 0, 200), ("blue", "red"): (200, 0, 200)}
    pairs = [(picture(colours[names], i), list(names)) for i, names in enumerate(list(colours) * 8)]
    result = vitkit.evaluate(vitkit.train(pairs, tmp_path, model=base).output, [(pairs[0][0], ["blue", "red"])])
    assert [(each["label"], each["predicted"]) for each in result.answers] == [(["blue", "red"], ["red"])]
    assert result.classes == ["blue", "red", "(no label)"]
    assert result.confusion_matrix.tolist() == [[0, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_results_are_typed_and_show_a_users_text_as_text(base, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = make_photos(tmp_path / "photos", 6, ["<i>a", "<i>b", "<i>c\x1b"])
    model, image = "~/<i>model", data / "<i>a/0.png"
    results = [
        vitkit.train("~/photos", model, model=base),
        found := vitkit.inspect("~/photos"),
        vitkit.predict(model, "~/photos"),
        vitkit.evaluate(model, data, report="~/<i>report.html"),
        vitkit.review(data, model=model, report="~/<i>.html"),
        explanation := vitkit.explain(model, image, output="~/map.png"),
        embeddings := vitkit.embed(model, "~/photos", output="~/<i>.parquet"),
        exported := vitkit.export(model, format="transformers", output="~/<i>export", plain_head=True),
        refreshed := vitkit.refresh(model),
    ]
    for result in results:
        assert "&lt;i&gt;" in result._repr_html_() and "<i>" not in result._repr_html_()
        assert "<i>" in repr(result) and "\x1b" not in repr(result)
    assert found.images == {"train": 18} and explanation.label == "<i>a"
    assert len(pq.read_table(embeddings.output)) == embeddings.count == 18
    assert exported.max_logit_difference < 1e-3 and (exported.output / "config.json").exists()
    assert refreshed.refreshed == [str(tmp_path / "<i>model")]
    assert vitkit.tokens().total_params == 86_567_656 and vitkit.cache().images >= 18


def test_several_sources_train_repeat_and_resume_as_one(cli, base, tmp_path):
    whole, months = make_photos(tmp_path / "whole", 8), [tmp_path / "january", tmp_path / "february"]
    for file in whole.glob("*/*"):
        folder = months[int(file.stem) % 2] / file.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    output = vitkit.train(months, tmp_path / "model", model=base).output
    assert json.loads((output / "run.json").read_text())["settings"]["data"] == list(map(str, months))
    assert cli("train", "--settings", output / "run.json", "--output", tmp_path / "again")["count"] == 24
    assert_same_weights(weights(tmp_path / "again"), weights(output))
    said = cli("train", *months, "--model", base, "--output", output, "--resume", text=True)
    assert "already finished" in cli.err and f"review {months[0]} {months[1]} " in said
    assert "other images" in cli("train", months[0], "--model", base, "--output", output, "--resume", fails=True)
    assert cli("inspect", *months)["splits"] == vitkit.inspect(whole).splits
    assert cli("evaluate", output, *months)["count"] == vitkit.review(months, model=base)["count"] == 24
    with pytest.raises((ValueError, OSError), match="february"):
        vitkit.train(months, months[1], model=base, overwrite=True)


def test_serve_answers_until_it_is_stopped_and_leaves_this_process_alone(headed, photos):
    def state():
        return dict(os.environ), tempfile.gettempdir(), signal.getsignal(signal.SIGINT)

    before, port = state(), free_port()
    with vitkit.serve(headed, port=port) as server, httpx.Client(base_url=server.url, trust_env=False) as client:
        assert state() == before and f'href="http://127.0.0.1:{port}/"' in server._repr_html_()
        reply = client.post("predict", content=(photos / "red/0.png").read_bytes(), timeout=60).json()
        assert reply[0]["label"] == "red"
    server.stop()
    assert "No longer" in repr(server)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_serve_raises_what_kept_it_from_starting(photos):
    with pytest.raises(OSError, match=r"no config\.json"):
        vitkit.serve(photos, port=free_port())


def test_optimize_takes_several_sources(headed, photos, tmp_path):
    more = tmp_path / "more"
    for i, (name, colour) in enumerate(COLOURS.items()):
        (more / name).mkdir(parents=True)
        picture(colour, 500 + i).save(more / name / "new.png")
    result = vitkit.optimize(headed, [photos, more], max_drop=1, output=tmp_path / "fast")
    assert result.metrics["images"] == 45 and vitkit.evaluate(result.output, photos).accuracy == 1
