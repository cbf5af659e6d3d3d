import pillow_heif
import pytest
import torch
from helpers import AWKWARD_NAMES, COLOURS, free_port, make_photos, picture, tiny_model
from PIL import Image

import vitkit
from vitkit.serving.server import serving


@pytest.fixture(scope="session")
def desk(tmp_path_factory, base):
    """A model, and `files` of every kind to ask it about."""
    desk = tmp_path_factory.mktemp("desk")
    vitkit.train(make_photos(desk / "photos", 14, AWKWARD_NAMES), desk / "<b>model", model=base)
    image, exif = picture(COLOURS["red"], 7, (32, 48)), Image.Exif()
    image.paste(picture(COLOURS["blue"], 7, (16, 16)))
    exif[0x0112] = 6
    (desk / "files").mkdir()
    image.save(desk / "files/turned.jpg", exif=exif)
    pillow_heif.from_pillow(image).save(desk / "files/phone.heic")
    image.putalpha(128)
    image.save(desk / "files/<script>alert(1) '透明'.png")
    (desk / "files/broken.jpg").write_bytes((desk / "files/turned.jpg").read_bytes()[:-200])
    return desk


@pytest.fixture(scope="module")
def url(desk):
    with serving(desk / "<b>model", "127.0.0.1", free_port()) as url:
        yield url


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A multi-label model that gives every image the first 7 of its 9 labels, and cannot abstain."""
    folder = tmp_path_factory.mktemp("models") / "tagger"
    model = tiny_model(id2label={i: f"={i}" for i in range(9)}, problem_type="multi_label_classification")
    torch.nn.init.zeros_(model.classifier.weight)
    model.classifier.bias.data = 6.5 - torch.arange(9)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tagger_url(tagger):
    with serving(tagger, "127.0.0.1", free_port()) as url:
        yield url
