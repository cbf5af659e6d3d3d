import csv
import itertools
import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers as hf
from helpers import TINY, make_photos, pairs, picture, tiny_model
from PIL import Image

import vitkit
from vitkit import Classifier, VitkitImageProcessor, ViTModel
from vitkit.formats.network_graph import Wanted
from vitkit.heads import tasks
from vitkit.inference.engines.pytorch import TorchEngine, compile_blocks
from vitkit.inference.gpu_decoding import DeviceDecoder
from vitkit.inference.streaming import stream_batches


def test_predictions_are_the_models_in_order(trained):
    images, model = [image for image, _ in pairs(11)], hf.AutoModelForImageClassification.from_pretrained(trained)
    expected = model(**hf.AutoImageProcessor.from_pretrained(trained)(images, return_tensors="pt")).logits.softmax(1)
    for answer, row in zip(Classifier(trained, batch_size=4).predict(images, top_k=9), expected.tolist(), strict=True):
        ranked = sorted(zip(row, model.config.labels, strict=True), reverse=True)
        assert answer == [{"label": label, "score": pytest.approx(score, abs=1e-5)} for score, label in ranked]


def test_stream_reads_only_a_little_ahead(trained):
    taken = itertools.count()
    endless = (picture((0, 0, 0), next(taken)) for _ in itertools.repeat(None))
    assert len(list(itertools.islice(Classifier(trained, batch_size=2).stream(endless), 10))) == 10
    assert next(taken) < 50


def test_a_live_source_gets_each_answer_before_it_gives_the_next_image(trained):
    taken, images = [], [image for image, _ in pairs(20)]
    camera = (taken.append(image) or image for image in images)
    live = [(len(taken), answer[0]["label"]) for _, answer in Classifier(trained).stream(camera)]
    assert live == [(count, answer[0]["label"]) for count, answer in enumerate(Classifier(trained).predict(images), 1)]


def test_predict_reports_a_bad_file_and_finishes_the_rest(cli, trained, photos, tmp_path):
    for name, source in ("1.png", "red"), ("3.png", "blue"):
        shutil.copy(photos / source / "0.png", tmp_path / name)
    (tmp_path / "2.png").write_text("<html>")
    cli("predict", trained, tmp_path, "=gone()", "--top-k", 1, "--csv", tmp_path / "table.csv", fails=True)
    lines = [json.loads(line) for line in cli.out.splitlines()]
    said = [line.get("error", "")[:12] or line["predictions"][0]["label"] for line in lines]
    assert said == ["red", "not an image", "blue", "no such file"]
    assert list(csv.reader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))[-1][0] == "'=gone()"
    with pytest.raises(ValueError, match=r"2\.png: not an image"):
        Classifier(trained).predict([tmp_path / "1.png", tmp_path / "2.png"])


@pytest.mark.parametrize(
    ("problem_type", "biases", "scores"),
    [("regression", [-3.0, 20.0], [20, -3]), ("regression", [20.0], [20]), (None, [0.0], [0.5])],
)
def test_a_model_with_no_classes_predicts(cli, photos, tmp_path, problem_type, biases, scores):
    model, file = tiny_model(num_labels=len(biases), problem_type=problem_type), photos / "red/0.png"
    torch.nn.init.zeros_(model.classifier.weight)
    model.classifier.bias.data = torch.tensor(biases)
    model.save_pretrained(folder := tmp_path / "model")
    (printed,) = cli("predict", folder, file, "--csv", tmp_path / "answers.csv")
    (stored,) = vitkit.predict(folder, file, output=tmp_path / "job")
    assert [each["score"] for each in printed["predictions"]] == pytest.approx(scores)
    assert stored["predictions"] == printed["predictions"] == Classifier(folder).predict(file)[0]
    assert "regression model" in cli("predict", folder, file, "--sort-into", tmp_path / "sorted", fails=True)


def test_a_task_that_is_not_known_is_not_taken_for_another(trained, photos, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", [tasks.MULTI_LABEL])
    with pytest.raises(ValueError, match="single_label_classification"):
        vitkit.predict(trained, photos)


def test_a_model_without_a_head_is_refused(tmp_path):
    hf.ViTModel(hf.ViTConfig(**TINY)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no classification head"):
        Classifier(tmp_path)


def test_evaluate_matches_labels_by_name(cli, trained, photos, tmp_path):
    shutil.copytree(photos / "red", tmp_path / "some/red")  # first here, last in the model
    assert cli("evaluate", trained, tmp_path / "some")["accuracy"] == 1
    assert "no split 'test'" in cli("evaluate", trained, tmp_path / "some", "--split", "test", fails=True)
    (tmp_path / "some/red/bad.png").touch()
    assert "bad.png" in cli("evaluate", trained, tmp_path / "some", fails=True)
    assert cli("evaluate", trained, tmp_path / "some", "--skip-unreadable")["count"] == 14
    assert "'pink', which the model lacks" in cli(
        "evaluate", trained, make_photos(tmp_path / "other", 1, ["pink"]), fails=True
    )


def test_embed_writes_the_pooled_output(cli, trained, photos, tmp_path):
    assert cli("embed", trained, photos, "--output", tmp_path / "v.parquet")["count"] == 42
    row, model = pq.read_table(tmp_path / "v.parquet").to_pylist()[20], ViTModel.from_pretrained(trained)
    expected = model(**model.image_processor(row["path"], return_tensors="pt")).pooler_output[0]
    np.testing.assert_allclose(row["embedding"], expected.detach(), atol=1e-5)


def test_half_precision_is_close_and_gpu_options_are_refused_on_a_cpu(trained, photos):
    exact, half = (
        Classifier(trained, device="cpu", precision=p).predict(photos / "red/0.png")[0][0] for p in ("fp32", "bf16")
    )
    assert 0 < abs(exact["score"] - half["score"]) < 0.03
    for options, says in (
        ({"precision": "fp8"}, "GPU"),
        ({"gpu_decode": True}, "GPU"),
        ({"precision": "int8"}, "optimize"),
    ):
        with pytest.raises((ValueError, OSError), match=says):
            Classifier(trained, device="cpu", **options)


def test_a_short_batch_replays_the_graph_of_a_full_one(monkeypatch):
    """CUDA's part is imitated: a replay reads the captured input and overwrites the captured output."""
    model, pixels = tiny_model(), torch.randint(256, (11, 3, 16, 16), dtype=torch.uint8)
    model.image_processor = VitkitImageProcessor(16, image_mean=(0.2, 0.4, 0.6), image_std=(0.1, 0.2, 0.3))
    engine = TorchEngine(model, "cpu")
    expected, engine.replays = model(model.image_processor.standardize(pixels)).logits, True

    def replay():
        ((_, inputs, outputs),) = engine._graphs.values()
        for captured, fresh in zip(outputs.values(), engine._forward(inputs).values(), strict=True):
            captured.copy_(fresh)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=replay))
    for name in "graph", "device":
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    torch.testing.assert_close(torch.cat([torch.tensor(engine(batch).logits) for batch in pixels.split(4)]), expected)


def test_merging_blocks_share_their_compiled_graphs(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    model, x, graphs = tiny_model(num_hidden_layers=8, image_size=32, token_merging=3), torch.randn(2, 3, 32, 32), []
    with torch.no_grad():
        expected = model(x).logits
        compile_blocks(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        torch.testing.assert_close(model(x).logits, expected)
    assert len(graphs) <= 4  # Fixed shapes would take 8.


def test_device_decoding_takes_only_files_that_it_reads_like_the_reader(tmp_path):
    model, exif = tiny_model(), Image.Exif()
    model.image_processor = processor = VitkitImageProcessor({"shortest_edge": 18}, 16)
    image, exif[274] = picture((200, 90, 30), 0, (40, 60)), 6
    image.save(tmp_path / "plain.jpg")
    image.save(tmp_path / "turned.jpg", exif=exif)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "plain.jpg").read_bytes()[:-99])
    files, decoder = sorted(tmp_path.iterdir()), DeviceDecoder(processor, "cpu")
    assert [file.name for file in files if decoder.plain_jpeg(file)] == ["plain.jpg"]
    assert decoder([files[2].read_bytes()]) is not None
    engine = TorchEngine(model, "cpu")
    (ours,), (usual,) = (stream_batches(engine, processor, files, on) for on in (True, False))
    assert str(ours.errors) == str(usual.errors) and list(ours.errors) == [1]
    assert np.allclose(ours.outputs.logits, usual.outputs.logits, atol=0.01)


@pytest.mark.parametrize(("block", "changes"), [(1, {"pooling": "cls_mean"}), (0, {"norm_before_blocks": True})])
@torch.no_grad()
def test_the_tokens_before_a_block_lead_to_the_same_features(block, changes):
    model, pixels = tiny_model(**changes), torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    expected = model.outputs(model.image_processor.standardize(pixels), with_summaries=True)
    found = TorchEngine(model, "cpu", wanted=Wanted(True, block))(pixels).map(torch.from_numpy)
    torch.testing.assert_close((found.pooled, found.summaries), (expected.pooled, expected.summaries))
    torch.testing.assert_close(model.outputs(found.tokens, start=block).logits, expected.logits)
