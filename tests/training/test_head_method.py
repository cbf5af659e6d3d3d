"""The default: its preprocessing, its two heads, its cache, and what it learns from besides labels."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import (
    COLOURS,
    WITHOUT_VITKIT,
    assert_same_weights,
    marked,
    pairs,
    picture,
    save_towers,
    tiny_model,
    weights,
)
from PIL import Image

import vitkit
from vitkit import Classifier, ViTForImageClassification, VitkitImageProcessor
from vitkit.features import probing
from vitkit.features.encoder import Encoder
from vitkit.formats.arrays import NetworkArrays
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.inference.engines.int8 import to_int8
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.support.store import shards_in
from vitkit.training.names import as_words


@pytest.fixture(scope="module")
def summarising(base, tmp_path_factory):
    return vitkit.train(marked(80), tmp_path_factory.mktemp("models") / "summarising", model=base)


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The number of images in each call for features that the cache lacks."""
    counts, run = [], Encoder.run

    def counted(encoder, images, view):
        counts.append(len(images))
        yield from run(encoder, images, view)

    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Encoder, "run", counted)
    return counts


def test_the_whole_image_is_seen_unless_cropping_is_asked_for(tmp_path):
    model = tiny_model(0)
    model.image_processor = VitkitImageProcessor({"shortest_edge": 18}, 16)
    model.save_pretrained(tmp_path / "base")
    rows = []
    for i in range(60):
        image = picture((128, 128, 128), i, (20, 60))
        image.paste(list(COLOURS.values())[i % 2], (0, 0, 15, 20))
        rows.append((image, i % 2))
    whole = vitkit.train(rows, tmp_path / "whole", model=tmp_path / "base")
    cropped = vitkit.train(rows, tmp_path / "cropped", model=tmp_path / "base", crop=True)
    assert cropped.accuracy < 0.75 < whole.accuracy == vitkit.evaluate(whole.output, rows).accuracy == 1

    record = json.loads((whole.output / "run.json").read_text()) | {"format_version": 1}
    del record["settings"]["centre_crop"]
    (tmp_path / "old.json").write_text(json.dumps(record))
    repeated = vitkit.train(rows, tmp_path / "repeated", settings=tmp_path / "old.json")
    assert_same_weights(weights(repeated.output), weights(cropped.output))


def test_the_summary_head_is_used_where_it_helps_and_its_score_holds(summarising, photos, base, tmp_path):
    scores = summarising.metrics
    assert (scores["count"], scores["scored_by"]) == (80, "cross-validation")
    assert scores["accuracy"] > scores["plain_head_accuracy"] + 0.05
    assert vitkit.evaluate(summarising.output, marked(300, 1)).accuracy == pytest.approx(scores["accuracy"], abs=0.06)
    easy = vitkit.train(photos, tmp_path, model=base).output
    versions = [json.loads((each / "config.json").read_text())["format_version"] for each in (summarising.output, easy)]
    assert versions == [5, 1]


def test_a_summary_head_travels_and_an_export_says_what_it_loses(summarising, cli, tmp_path, forked):
    marked(1)[0][0].save(image := tmp_path / "image.png")
    code = "from transformers import pipeline\n"
    code += "print(pipeline('image-classification', sys.argv[1], trust_remote_code=True)(sys.argv[2])[0]['score'])"
    score = float(forked("-c", WITHOUT_VITKIT + code, summarising.output, image).stdout)
    assert score == pytest.approx(Classifier(summarising.output).predict(image)[0][0]["score"], abs=1e-4)
    assert cli("explain", summarising.output, image, "--output", tmp_path / "heat.png")["score"] == pytest.approx(
        score, abs=1e-4
    )
    cli("export", summarising.output, "--format", "onnx", "--output", tmp_path / "m.onnx")
    for library in "transformers", "timm":
        cli("export", summarising.output, "--format", library, "--plain-head", "--output", tmp_path / library)
        assert f"scored {summarising.metrics['plain_head_accuracy']:.1%} where" in cli.err
        assert "has only the plain head" in (tmp_path / library / "README.md").read_text()


def test_other_labels_for_a_summary_head(summarising):
    load, x = ViTForImageClassification.from_pretrained, torch.randn(2, 3, 16, 16)
    swapped = load(summarising.output, id2label={0: "marked", 1: "clean"})
    torch.testing.assert_close(swapped(x).logits.flip(1), load(summarising.output)(x).logits)
    assert not load(summarising.output, num_labels=5).config.summary_head


def test_many_images_are_projected_as_they_come(base, tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "MOST_WHOLE_ROWS", 100)
    monkeypatch.setattr(probing, "_BASIS_IMAGES", 96)
    result = vitkit.train(marked(200), tmp_path, model=base)
    assert vitkit.evaluate(result.output, marked(200, 1)).accuracy > result.metrics["plain_head_accuracy"] + 0.05


def test_a_given_validation_split_stays_held_out(photos, base, tmp_path):
    shutil.copytree(photos, tmp_path / "data/train")
    (tmp_path / "data/val/blue").mkdir(parents=True)
    for i in range(14):
        picture(COLOURS["red"], 9000 + i).save(tmp_path / f"data/val/blue/{i}.png")
    split = vitkit.train(tmp_path / "data", tmp_path / "split", model=base)
    assert (split.accuracy, split.metrics["count"], split.metrics["scored_by"]) == (0, 14, "validation")
    assert_same_weights(weights(split.output), weights(vitkit.train(photos, tmp_path / "alone", model=base).output))


def test_only_new_images_are_encoded(cli, photos, base, tmp_path, encoded):
    folder = shutil.copytree(photos, tmp_path / "my photos")
    command = "train", folder, "--model", base, "--output", tmp_path / "m", "--overwrite"
    cli(*command)
    (folder / "red/0.png").rename(folder / "blue/relabelled.png")
    picture(COLOURS["red"], 99).save(folder / "red/new.png")
    cli(*command)
    cli(*command, "--image-size", 24)
    tiny_model(0.2).save_pretrained(tmp_path / "other")
    cli("train", folder, "--model", tmp_path / "other", "--output", tmp_path / "m", "--overwrite")
    assert encoded == [42, 1, 43, 43] and cli("cache")["images"] == 129 and cli("cache", "--clear")["images"] == 0


def test_a_damaged_cache_is_rebuilt_with_a_warning(cli, photos, base, tmp_path, encoded):
    cli("train", photos, "--model", base, "--output", tmp_path / "first")
    (shard,) = (each for each in shards_in(tmp_path / "cache") if each.parent.name.startswith("features"))
    content = bytearray(shard.read_bytes())
    content[100] ^= 1
    shard.write_bytes(content)
    cli("train", photos, "--model", base, "--output", tmp_path / "second")
    assert cli.err.count("is damaged") == 1 and encoded == [42, 42]
    assert_same_weights(weights(tmp_path / "second"), weights(tmp_path / "first"), 1e-3)


def test_the_cache_keeps_to_its_limit_and_may_be_unwritable(cli, photos, base, tmp_path, encoded, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE_GIB", str(20_000 / 2**30))
    for size in 16, 24:
        cli("train", photos, "--model", base, "--image-size", size, "--output", tmp_path / str(size))
    assert 15_000 < cli("cache")["bytes"] <= 20_000
    monkeypatch.setenv("VITKIT_CACHE", str(photos / "red/0.png"))
    assert cli("train", photos, "--model", base, "--output", tmp_path / "m")["accuracy"] == 1
    assert cli.err.count("cannot write the feature cache") == 1


def test_a_teacher_labels_more_images_for_the_head(base, summarising, tmp_path):
    (more := tmp_path / "more").mkdir()
    for i, (image, _) in enumerate(marked(150, 2)):
        image.save(more / f"{i}.png")
    alone = vitkit.train(marked(6, 3), tmp_path / "alone", model=base)
    taught = vitkit.train(marked(6, 3), tmp_path / "taught", model=base, teacher=summarising.output, unlabelled=more)
    scores = [vitkit.evaluate(each.output, marked(200, 1)).accuracy for each in (alone, taught)]
    assert taught.metrics["method"] == "head" and scores[1] > scores[0] + 0.05


@pytest.fixture(params=["siglip", "clip"])
def towers(request, tmp_path):
    return save_towers(tmp_path / "towers", request.param)


def test_names_alone_rank_the_classes_as_transformers_does(cli, towers, tmp_path, monkeypatch):
    monkeypatch.setattr("vitkit.training.names._PROMPTS", ["a photo of {}"])
    result = cli("train", "--classes", "Red, green,blue", "--model", towers, "--output", tmp_path / "m")
    assert "accuracy" not in result and not any("text" in key for key in weights(tmp_path / "m"))
    ours = ViTForImageClassification.from_pretrained(tmp_path / "m")
    pixels = ours.image_processor([image for image, _ in pairs(9)], "pt").pixel_values
    prompts = [f"a photo of {name}" for name in ("red", "green", "blue")]
    ids = hf.AutoTokenizer.from_pretrained(towers)(prompts, padding="max_length", max_length=8, return_tensors="pt")
    theirs = hf.AutoModel.from_pretrained(towers)(ids.input_ids, pixels).logits_per_image
    centred = theirs - theirs.mean(1, keepdim=True)
    assert torch.cosine_similarity(ours(pixels).logits, centred).min() > 0.9999


def test_a_model_made_from_names_is_calibrated(cli, towers, photos, tmp_path):
    cli("train", "--classes", "red,green,blue", "--model", towers, "--output", tmp_path / "m")
    before = cli("predict", tmp_path / "m", photos)
    cli("calibrate", tmp_path / "m", photos)
    after = cli("predict", tmp_path / "m", photos, "--abstain")
    assert [each["predictions"][0]["label"] for each in after] == [each["predictions"][0]["label"] for each in before]
    assert after[0]["predictions"] != before[0]["predictions"] and after[0]["status"] != "unknown"


def test_images_refine_the_names(cli, towers, photos, tmp_path):
    flags = "--model", towers, "--output", tmp_path / "m", "--classes"
    assert "'red', which the model lacks" in cli("train", photos, *flags, "blue,green", fails=True)
    result = cli("train", photos, *flags, "pink,red,green,blue")
    assert (
        result["classes"][0] == "pink"
        and result["accuracy"] == cli("evaluate", tmp_path / "m", photos)["accuracy"] == 1
    )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--classes", "cat"], "two or more names"),
        (["--classes", "cat,,dog"], "none blank"),
        (["--classes", "cat,dog,Cat"], "cat more than once"),
        (["--classes", "cat,dog"], "no text tower"),
        (["--classes", "cat,dog", "--method", "full"], "cannot use --classes"),
        (["photos", "--time-limit", 0], "minutes above 0"),
        (["photos", "--time-limit", 1, "--epochs", 2], "chooses the method"),
    ],
)
def test_bad_values_get_one_line(cli, base, tmp_path, flags, says):
    assert says in cli("train", *flags, "--model", base, "--output", tmp_path / "m", fails=True)
    assert len(cli.err.splitlines()) == 1 and not (tmp_path / "m").exists()


def test_a_summary_head_survives_merging_and_int8(summarising, tmp_path):
    model = ViTForImageClassification.from_pretrained(summarising.output, token_merging=1).requires_grad_(False)
    pixels = torch.from_numpy(np.stack([model.image_processor.pixels(image) for image, _ in marked(40, 1)]))
    values = model.image_processor.standardize(pixels)
    engine = OnnxEngine(to_engine_graph(to_int8(NetworkArrays.of(model), pixels.numpy())), model.image_processor)
    assert (engine(pixels.numpy()).logits.argmax(1) == model(values).logits.argmax(1).numpy()).mean() > 0.85


def test_training_on_some_of_a_models_classes_says_so(cli, headed, photos, tmp_path):
    fewer = shutil.copytree(photos, tmp_path / "fewer", ignore=shutil.ignore_patterns("green"))
    cli("train", fewer, "--model", headed, "--output", tmp_path / "two")
    assert "will not know 1 of the 3 classes" in cli.err and "(green)" in cli.err
    cli("train", photos, "--model", headed, "--output", tmp_path / "three")
    assert "will not know" not in cli.err


def test_class_names_keep_a_minus_sign():
    names = "HER2-", "HER2+", "Rh-", "-20 C", "ER-/PR+", "CD4-CD8-", "Golden-Retriever", "sea_lion"
    expected = "her2-", "her2+", "rh-", "-20 c", "er-/pr+", "cd4-cd8-", "golden retriever", "sea lion"
    assert tuple(map(as_words, names)) == expected


@pytest.mark.parametrize("depth", [10, 12])
def test_data_of_fewer_bits_than_its_files_gives_the_model_of_its_8_bit_copy(cli, base, tmp_path, depth):
    for i, (image, label) in enumerate(marked(40)):
        grey = np.array(image.convert("L"))
        grey[0] = 255
        for name, pixels in ("shallow", grey), ("deep", (grey / 255 * (2**depth - 1)).round().astype(np.uint16)):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / name / label / f"{i}.png")
    scores = []
    for name in "shallow", "deep":
        cli("train", tmp_path / name, "--model", base, "--output", tmp_path / f"{name}-model")
        scores.append(cli("predict", tmp_path / f"{name}-model", tmp_path / name / "marked/1.png")[0]["predictions"])
    assert scores[0] == [pytest.approx(each, abs=1e-3) for each in scores[1]]
    assert json.loads((tmp_path / "deep-model/preprocessor_config.json").read_text())["bit_depth"] == depth
