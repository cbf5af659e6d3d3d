import json
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from helpers import COLOURS, picture
from PIL import Image


@pytest.mark.pretrained  # It downloads the requirements.
def test_it_prints_predicts_lines_with_only_its_requirements(cli, headed, tmp_path):
    files, image, exif = tmp_path / "files", picture(COLOURS["red"], 0, (32, 48)), Image.Exif()
    files.mkdir()
    exif[0x0112] = 6
    image.save(files / "turned.jpg", exif=exif)
    image.convert("CMYK").save(files / "print.tif")
    pillow_heif.from_pillow(image).save(files / "phone.heic")
    Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257).save(files / "deep.png")
    (files / "cut.jpg").write_bytes((files / "turned.jpg").read_bytes()[:700])
    cli("export", headed, "--format", "standalone", "--output", tmp_path / "out")
    assert "python predict.py" in (tmp_path / "out/README.md").read_text()

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    install = "install", "--quiet", "--no-compile", "--requirement", tmp_path / "out/requirements.txt"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    assert not list((tmp_path / "venv").rglob("torch"))
    paths = files, tmp_path / "missing.png"
    done = subprocess.run([python, "-E", tmp_path / "out/predict.py", *paths], capture_output=True, text=True, cwd="/")

    assert (done.returncode, done.stderr.strip()) == (1, cli("predict", headed, *paths, fails=True))
    expected = [json.loads(line) for line in cli.out.splitlines()]
    for each in (each for record in expected for each in record.get("predictions", ())):
        each["score"] = pytest.approx(each["score"], abs=1e-4)
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected and len(expected) == 6
