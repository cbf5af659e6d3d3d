"""The card's fine-tuning example, run without vitkit and judged by the accuracy that it leaves."""

import json
import re

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import COLOURS, WITHOUT_VITKIT, assert_same_weights, make_photos, picture, weights
from PIL import Image
from sklearn.datasets import load_digits

import vitkit
from vitkit.hub.card_text import use_section

BACKBONE = "facebook/dinov2-small"


def digits(start, stop):
    data = load_digits()
    images = [Image.fromarray((15 * pixels).astype(np.uint8)) for pixels in data.images[start:stop]]
    return [(image, str(digit)) for image, digit in zip(images, data.target[start:stop], strict=True)]


def save_photos(rows, desk):
    for i, (image, label) in enumerate(rows):
        (desk / "photos" / label).mkdir(parents=True, exist_ok=True)
        image.save(desk / "photos" / label / f"{i}.png")


def run_example(model, desk, forked, change=("", "")):
    """Returns the held-out accuracy that it printed last."""
    code = re.findall(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[-1]
    (desk / model.name).symlink_to(model)
    printed = forked("-c", WITHOUT_VITKIT + code.replace(*change), cwd=desk).stdout
    return float(re.findall(r"accuracy went from [\d.]+ to (\d\.\d+)", printed)[-1])


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """Real weights, since a tiny random network is not fragile as they are."""
    return vitkit.train(
        digits(0, 100), tmp_path_factory.mktemp("models") / "digits", model=BACKBONE, image_size=42
    ).output


@pytest.mark.pretrained
@pytest.mark.parametrize(("photos", "least_gain"), [(100, -0.01), (400, 0.01)], ids=["the same photos", "more photos"])
def test_the_example_leaves_a_good_model(reader, tmp_path, forked, photos, least_gain):
    save_photos(digits(0, photos), tmp_path)
    assert run_example(reader, tmp_path, forked) > 0.7
    before = vitkit.evaluate(reader, digits(1000, 1400)).accuracy
    assert vitkit.evaluate(tmp_path / "fine-tuned", digits(1000, 1400)).accuracy >= before + least_gain


def test_the_example_teaches_other_classes(headed, tmp_path, forked):
    make_photos(tmp_path / "photos", names=("sea", "grass", "brick"))
    assert (
        run_example(headed, tmp_path, forked)
        == vitkit.evaluate(tmp_path / "fine-tuned", tmp_path / "photos").accuracy
        == 1
    )


def test_the_example_keeps_a_model_that_it_would_ruin(headed, tmp_path, forked):
    make_photos(tmp_path / "photos")
    assert run_example(headed, tmp_path, forked, change=("3e-3", "1e6")) < 1
    assert_same_weights(weights(tmp_path / "fine-tuned"), weights(headed))


@pytest.mark.parametrize("names", [("brick", "grass", "sea"), ("green", "red")], ids=["other", "fewer"])
def test_the_example_saves_the_classes_of_the_photos_when_its_score_falls(headed, tmp_path, forked, names):
    make_photos(tmp_path / "photos", names=names)
    run_example(headed, tmp_path, forked, change=("<= before", "<= 2"))
    saved = json.loads((tmp_path / "fine-tuned/config.json").read_text())
    assert tuple(saved["id2label"].values()) == names


def test_the_example_for_several_labels_an_image(base, tmp_path, forked):
    (tmp_path / "photos").mkdir()
    mixtures = [["red"], ["blue"], ["blue", "red"]] * 14
    for i, names in enumerate(mixtures):
        picture(np.max([COLOURS[name] for name in names], axis=0), i).save(tmp_path / f"photos/{i}.png")
    lines = [json.dumps({"file_name": f"{i}.png", "labels": names}) for i, names in enumerate(mixtures)]
    (tmp_path / "photos/metadata.jsonl").write_text("\n".join(lines))
    model = vitkit.train(tmp_path / "photos", tmp_path / "models/mixtures", model=base).output
    assert (
        run_example(model, tmp_path, forked)
        == vitkit.evaluate(tmp_path / "fine-tuned", tmp_path / "photos").accuracy
        == 1
    )


def test_the_manual_shows_the_cards_example(pytestconfig):
    example = use_section("vitkit", "my-model").partition("```\n\n")[2]
    assert example in (pytestconfig.rootpath / "docs/hub.md").read_text()


@pytest.mark.pretrained
def test_the_backbone_is_no_more_fragile_than_in_transformers():
    """At Trainer's own rate, where both go wrong, each step takes the same course."""
    ours, theirs = vitkit.ViTModel.from_pretrained(BACKBONE), hf.AutoModel.from_pretrained(BACKBONE)
    generator = torch.Generator().manual_seed(0)
    pixels, head = torch.randn(4, 3, 42, 42, generator=generator), torch.randn(384, 4, generator=generator) / 10

    def losses(model):
        optimiser = torch.optim.AdamW(model.train().parameters(), 5e-5)
        for _ in range(3):
            loss = torch.nn.functional.cross_entropy(model(pixels).pooler_output @ head, torch.arange(4))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    assert list(losses(ours)) == pytest.approx(list(losses(theirs)), rel=0.02)
