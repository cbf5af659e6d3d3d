"""A patch head, an operating point and a regression, from `train` along every route to an answer."""

import csv
import json
import shutil

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import WITHOUT_VITKIT, free_port, hosting, python
from PIL import Image

import vitkit
from vitkit import ViTForImageClassification
from vitkit.formats.arrays import NetworkArrays
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.formats.opening import note_precision, open_model
from vitkit.serving.server import serving

KINDS = "normal", "defects", "recall", "values"
PIPELINES = """
import json, transformers
def answers(model):
    return transformers.pipeline("image-classification", model=model, trust_remote_code=True)(sys.argv[2:])
print(json.dumps({model: answers(model) for model in sys.argv[1].split(",")}))
"""


def part(seed, depth=0):
    """A grey part, with a red mark at the returned (row, column) of 4 x 8 squares."""
    rng = np.random.default_rng(seed)
    pixels, (row, column) = rng.normal(110, 6, (16, 32, 3)), rng.integers([4, 8])
    pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] += [depth, -depth, -depth]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), (row, column)


def write_parts(folder, first_seed, good, bad, depth=lambda seed: 90):
    for name, seeds in ("good", range(good)), ("crack", range(good, good + bad)):
        for seed in seeds:
            (folder / name).mkdir(parents=True, exist_ok=True)
            part(first_seed + seed, depth(seed) * (name == "crack"))[0].save(folder / name / f"{first_seed + seed}.png")


def write_leaves(folder, first_seed, count):
    """Their values are as a German spreadsheet saves them."""
    folder.mkdir()
    rows = []
    for seed in range(first_seed, first_seed + count):
        rng = np.random.default_rng(seed)
        pixels = rng.normal([60, 160, 60], 15, (256, 3))
        pixels[rng.permutation(256)[: (brown := int(160 * rng.random() ** 2))]] += [110, -80, 0]
        Image.fromarray(pixels.reshape(16, 16, 3).clip(0, 255).astype(np.uint8)).save(folder / f"{seed}.png")
        rows.append(f"{seed}.png;{brown / 2.56:.1f} %".replace(".", ",").replace(",png", ".png"))
    (folder / "labels.csv").write_text("\n".join(["file;<b>damage", *rows]))


@pytest.fixture(scope="module")
def desk(tmp_path_factory, base):
    desk = tmp_path_factory.mktemp("desk")
    write_parts(desk / "good only", 0, 24, 0)
    write_parts(desk / "parts", 0, 24, 6)
    write_parts(desk / "new parts", 100, 30, 20)
    for name, seed in ("faint", 200), ("new faint", 400):
        write_parts(desk / name, seed, 80, 40, depth=lambda seed: 1 + seed % 12)
    write_leaves(desk / "leaves", 0, 80)
    write_leaves(desk / "new leaves", 100, 60)
    for kind, data in ("normal", "good only"), ("defects", "parts"):
        vitkit.train(desk / data, desk / kind, model=base, normal="good")
    vitkit.train(desk / "faint", desk / "recall", model=base, recall={"crack": 0.9})
    assert open_model(desk / "recall").config.has_patch_scorers  # So those take every route too.
    vitkit.train(desk / "leaves", desk / "values", model=base)
    (desk / "files").mkdir()
    for file in "new parts/good/100.png", "new parts/crack/140.png", "new faint/crack/481.png", "new leaves/101.png":
        shutil.copy(desk / file, desk / "files")
    return desk


def assert_as_predict(desk, kind, best, tolerance=1e-3):
    """`best` is each file's first prediction."""
    expected = [each["predictions"][0] for each in vitkit.predict(desk / kind, desk / "files")]
    assert [each["label"] for each in best] == [each["label"] for each in expected]
    for key in {"score", "value", "interval"} & expected[0].keys():
        np.testing.assert_allclose(*([each[key] for each in side] for side in (best, expected)), tolerance, tolerance)


@pytest.mark.parametrize("kind", ["normal", "defects"])
def test_a_normal_class_finds_marks_and_maps_them(cli, desk, kind, tmp_path):
    scores = cli("evaluate", desk / kind, desk / "new parts", "--report", tmp_path / "report.html")
    assert scores["auroc"] > 0.99 and scores["false_alarms"] <= 0.15 and scores["balanced_accuracy"] > 0.9
    assert ("abstention" in scores) == (kind == "defects")
    assert kind == "normal" or scores["abstention"]["per_class"]["crack"] == 1
    assert list(scores["per_class"]) == (["good", "anomaly"] if kind == "normal" else ["crack", "good"])
    assert "Found against false alarms" in (page := (tmp_path / "report.html").read_text()) and '"map": "data:' in page
    for seed in range(130, 134):
        file, picture = desk / f"new parts/crack/{seed}.png", tmp_path / f"{seed}.png"
        heat = np.array(cli("explain", desk / kind, file, "--output", picture)["heat"])
        assert heat.shape == (8, 16) and tuple(np.array(divmod(heat.argmax(), 16)) // 2) == part(seed)[1]


def test_with_no_defects_it_says_what_it_cannot_know(cli, desk, base, tmp_path):
    train = "--model", base, "--output", tmp_path / "model"
    assert "pass --normal good" in cli("train", desk / "good only", *train, fails=True)
    assert "has crack, good" in cli("train", desk / "parts", "--normal", "fine", *train, fails=True)
    said = cli("train", desk / "good only/good", "--normal", "ok", *train, text=True)
    assert "set for 5% false alarms" in said and "cannot know how many it will miss" in said and "accuracy" not in said
    assert cli("train", desk / "good only/good", "--normal", "ok", *train, "--resume", text=True) == said
    assert "cannot know how many" in (tmp_path / "model/README.md").read_text()
    assert "seen no defects" in cli("predict", desk / "normal", desk / "files", "--abstain", fails=True)
    cli("calibrate", desk / "normal", desk / "new parts", "--recall", "crack=0.9", "--output", tmp_path / "calibrated")
    assert "status" in cli("predict", tmp_path / "calibrated", desk / "files")[0]


def test_recall_holds_on_new_images_and_calibrate_moves_it_both_ways(cli, desk, base, tmp_path):
    def found(model):
        return vitkit.evaluate(model, desk / "new faint").scores.per_class["crack"].recall

    usual = vitkit.train(desk / "faint", tmp_path / "usual", model=base).output
    assert found(usual) < 0.8 and found(desk / "recall") >= 0.85
    model, before = (
        shutil.copytree(desk / "recall", tmp_path / "model"),
        vitkit.predict(desk / "recall", desk / "faint"),
    )
    point = cli("calibrate", model, desk / "new faint")["operating_points"]["crack"]
    assert point["asked"] == 0.9 and vitkit.predict(model, desk / "faint").labels == before.labels
    said = cli("calibrate", model, desk / "new faint", "--recall", "crack=99%", text=True)
    assert found(model) == 1 and "false alarms on" in said and "that needs 299" in cli.err
    assert "Set to find 99%" in (model / "README.md").read_text() and "90% of" not in (model / "README.md").read_text()
    (model / "README.md").write_text("mine")
    vitkit.calibrate(model, desk / "new faint", recall={"crack": 0.05})
    assert (model / "README.md").read_text() == "mine"
    assert found(usual) <= found(model) < 0.3
    for wrong, fault in (
        ("crack=95", "above 0 and below 1"),
        ("0.9", "a class and a share"),
        ("dent=0.9", "among crack"),
    ):
        assert fault in cli("calibrate", model, desk / "new faint", "--recall", wrong, fails=True)


def test_optimizing_keeps_an_operating_point_and_int8_takes_a_new_one(desk, tmp_path):
    fast = vitkit.optimize(
        desk / "recall", desk / "faint", max_drop=5, time_limit=0.02, output=tmp_path / "fast"
    ).output
    assert vitkit.evaluate(fast, desk / "new faint").scores.operating_points["crack"].found >= 0.85
    (fast / "model.onnx").write_bytes(to_engine_graph(NetworkArrays.of(open_model(fast))))
    note_precision(fast, "int8")
    fast = vitkit.calibrate(fast, desk / "new faint", recall={"crack": 0.5}, output=tmp_path / "moved").output
    by_graph, exact = (vitkit.predict(fast, desk / "faint", precision=each).labels for each in (None, "fp32"))
    assert by_graph == exact != vitkit.predict(desk / "recall", desk / "faint").labels


@pytest.mark.parametrize("options", [{}, {"method": "lora", "epochs": 1}], ids=["head", "lora"])
def test_recall_of_one_label_among_several(desk, base, tmp_path, options):
    def labelled(name):
        return [(Image.open(file), ["part", file.parent.name]) for file in sorted(desk.glob(f"{name}/*/*"))]

    trained = vitkit.train(labelled("faint"), tmp_path / "model", model=base, recall={"crack": 0.9}, **options)
    assert trained.scores.operating_points["crack"].found > 0.9
    assert vitkit.evaluate(trained.output, labelled("new faint")).scores.per_class["crack"].recall >= 0.85


def test_a_column_of_measurements_trains_a_regression(cli, desk, tmp_path):
    scores = cli("evaluate", desk / "values", desk / "new leaves", "--report", tmp_path / "report.html")
    truth = pd.read_csv(desk / "new leaves/labels.csv", sep=";").iloc[:, 1].str.rstrip(" %").str.replace(",", ".")
    answers, truth = cli("predict", desk / "values", desk / "new leaves"), truth.astype(float)
    assert scores["mae"] == pytest.approx(abs(truth - [each["value"] for each in answers]).mean(), rel=1e-4)
    assert scores["mae"] < 0.2 * scores["median_mae"] == pytest.approx(0.2 * abs(truth - truth.median()).mean())
    assert scores["coverage"] > 0.75 and min(each["interval"][0] for each in answers) >= 0
    assert (
        answers[0]["predictions"][0]["label"] == "<b>damage"
        and "<b>damage" not in (tmp_path / "report.html").read_text()
    )
    assert "<b>damage " in cli("predict", desk / "values", desk / "files", "--csv", tmp_path / "answers.csv", text=True)
    row = next(csv.DictReader((tmp_path / "answers.csv").open(encoding="utf-8-sig")))
    assert float(row["low"]) <= float(row["value"]) <= float(row["high"])
    assert np.ptp(cli("explain", desk / "values", desk / "files/101.png", "--output", tmp_path / "map.png")["heat"]) > 0
    (tmp_path / "grams.csv").write_text(f"file,mass\n{desk}/files/101.png,3 g\n")
    assert "are in g, and the model's in %" in cli("evaluate", desk / "values", tmp_path / "grams.csv", fails=True)


@pytest.mark.parametrize("factor", [10, 1000])
def test_review_finds_a_slipped_decimal_point(cli, desk, base, tmp_path, factor):
    folder = shutil.copytree(desk / "leaves", tmp_path / "leaves")
    lines = (folder / "labels.csv").read_text().splitlines()
    lines[1] = lines[1].replace(",", "").replace(" %", f"{factor}"[2:] + " %")
    (folder / "labels.csv").write_text("\n".join(lines))
    found = cli("review", folder, "--model", base, "--report", tmp_path / "review.html")
    first = found["label_issues"][0]
    assert first["path"].endswith("/0.png") and first["suggested"] == pytest.approx(first["label"] / factor, rel=0.3)
    assert found["doubtful_labels"] == 1 and "0.png" in (tmp_path / "review.html").read_text()


def test_grades_are_classes_until_asked(cli, desk, base, tmp_path):
    rows = [line.split(";") for line in (desk / "leaves/labels.csv").read_text().splitlines()[1:]]
    graded = "".join(f"{desk}/leaves/{file},{int(value.split(',')[0]) // 16}\n" for file, value in rows)
    (tmp_path / "grades.csv").write_text(f"file,grade\n{graded}")
    train = "train", tmp_path / "grades.csv", "--model", base, "--output", tmp_path / "model", "--overwrite"
    assert "accuracy" in cli(*train) and "--task regression" in cli.err
    assert "learnt by a head" in cli(*train, "--task", "regression", "--epochs", 1, fails=True)
    searched = cli(*train, "--task", "regression", "--time-limit", 1)
    assert searched["mae"] < 0.3 and len(searched["tried"]) > 1
    assert all(0 <= each["value"] <= 3 for each in vitkit.predict(tmp_path / "model", desk / "files"))


def test_each_is_pushed_and_answers_without_vitkit(desk, forked):
    with forked.hub.in_this_process():
        for kind in KINDS:
            vitkit.push(desk / kind, f"me/{kind}")
    assert "training_set.safetensors" not in forked.hub.repos["me/normal"]
    models = [*(f"me/{kind}" for kind in KINDS), str(desk / "values")]
    done = forked("-c", WITHOUT_VITKIT + PIPELINES, ",".join(models), *sorted(desk.glob("files/*")))
    for model, answers in json.loads(done.stdout).items():
        assert_as_predict(desk, model.rpartition("/")[2], [each[0] for each in answers])


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_and_the_server_answer_as_predict(desk, kind, tmp_path):
    job = vitkit.predict(desk / kind, desk / "files", output=tmp_path / "job")
    assert_as_predict(desk, kind, pd.read_parquet(job.output).to_dict("records"))
    assert ("interval" in job[0]) == (kind == "values")
    with serving(desk / kind, "127.0.0.1", free_port()) as url, httpx.Client(base_url=url, trust_env=False) as client:
        best = [client.post("/predict", content=file.read_bytes()).json()[0] for file in sorted(desk.glob("files/*"))]
        picture = client.post("/heat-map", params=best[0], content=(desk / "files/140.png").read_bytes())
    assert_as_predict(desk, kind, best)
    assert picture.headers["content-type"] == "image/jpeg"


@pytest.mark.parametrize("kind", ["defects", "values"])
def test_the_standalone_export_answers_as_predict(cli, desk, kind, tmp_path):
    vitkit.export(desk / kind, format="standalone", output=tmp_path / "out", exact=True)
    records = list(map(json.loads, python(tmp_path / "out/predict.py", desk / "files").stdout.splitlines()))
    assert_as_predict(desk, kind, [each["predictions"][0] for each in records])
    assert records[0].keys() == vitkit.predict(desk / kind, desk / "files")[0].keys()
    assert "cannot express" in cli("export", desk / kind, "--format", "timm", "--output", tmp_path / "timm", fails=True)


@pytest.mark.pretrained  # It downloads onnxruntime-web.
@pytest.mark.parametrize("kind", ["normal", "recall", "values"])
def test_the_site_answers_as_predict(desk, kind, page, tmp_path):
    vitkit.export(desk / kind, format="web", output=tmp_path / "site")
    with hosting(tmp_path / "site") as (url, _):
        page.goto(url)
        page.set_input_files("#files", sorted(desk.glob("files/*")))
        page.get_by_text("4 photos done", exact=True).wait_for()
        with page.expect_download() as download:
            page.click("#save")
    best = pd.read_csv(download.value.path()).query("rank == 1").to_dict("records")
    assert_as_predict(desk, kind, [each | {"interval": [each.get("low"), each.get("high")]} for each in best], 0.1)
    assert page.get_by_text("90% interval").count() == (5 if kind == "values" else 0)


@pytest.mark.parametrize("kind", ["defects", "values"])
def test_it_can_be_tuned_further_and_other_labels_leave_nothing_of_it(desk, kind):
    model = ViTForImageClassification.from_pretrained(desk / kind).train()
    pixels = model.image_processor(sorted(desk.glob("files/*")), return_tensors="pt").pixel_values
    model(pixels, labels=torch.tensor([1, 1, 0, 0])).loss.backward()
    assert model.classifier.weight.grad.any() and model.vit.encoder.blocks[0].fc1.weight.grad.any()
    other = ViTForImageClassification.from_pretrained(desk / kind, id2label={0: "good", 1: "dent"})
    assert other.was_given_new_head and not (other.config.patch_blocks or other.config.quantity)
    assert other.config.to_dict()["format_version"] == 1 and model.config.to_dict()["format_version"] == 4
