import json
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from helpers import COLOURS, WITHOUT_VITKIT, picture, python, tiny_model
from PIL import Image

import vitkit
from vitkit.deploying import standalone

# Stands in for ONNX Runtime, and ends the program once it has been told to stop its events.
WATCHER = """
import os
at_import = os.environ["ORT_DISABLE_TELEMETRY"]
def disable_telemetry_events():
    print(at_import)
    raise SystemExit
"""


def test_onnx_runtime_starts_with_its_telemetry_off(tmp_path):
    standalone.write_code(tmp_path)
    (tmp_path / "onnxruntime.py").write_text(WATCHER)
    in_vitkit = "-c", "from vitkit.formats.onnx_session import require_onnx; require_onnx()"
    for arguments in ("predict.py", "image.jpg"), in_vitkit:
        assert python(*arguments, cwd=tmp_path, env={"ORT_DISABLE_TELEMETRY": "0"}).stdout == "1\n"


def test_it_reads_12_bit_images_at_their_depth(cli, tmp_path):
    model, grey = tiny_model(), np.asarray(picture(COLOURS["red"], 0))[..., 0]
    model.image_processor = model.image_processor.changed(bit_depth=12)
    model.save_pretrained(tmp_path / "model")
    Image.fromarray(grey).save(tmp_path / "8.png")
    Image.fromarray(np.rint(grey / 255 * 4095).astype(np.uint16)).save(tmp_path / "12.png")
    cli("export", tmp_path / "model", "--format", "standalone", "--output", tmp_path / "out")
    lines = python(tmp_path / "out/predict.py", tmp_path / "8.png", tmp_path / "12.png").stdout.splitlines()
    plain, deep = (json.loads(line)["predictions"] for line in lines)
    assert deep == plain and not any("status" in json.loads(line) for line in lines)  # It was never trained.


def test_a_program_gives_it_arrays_and_its_weights_are_small(headed, photos, tmp_path):
    for name, exact in ("small", False), ("exact", True):
        vitkit.export(headed, format="standalone", output=tmp_path / name, exact=exact)
    assert (tmp_path / "small/model.onnx").stat().st_size < 0.6 * (tmp_path / "exact/model.onnx").stat().st_size
    (tmp_path / "files.py").write_text("raise SystemExit('This module is not for it.')")
    program = """
import json, numpy, PIL.Image
from small.predict import classify
frame = numpy.asarray(PIL.Image.open(sys.argv[1]))
print(json.dumps([classify(frame), classify(frame[..., ::-1])]))
assert "torch" not in sys.modules
"""
    rgb, bgr = json.loads(python("-c", WITHOUT_VITKIT + program, photos / "red/0.png", cwd=tmp_path).stdout)
    (expected,) = vitkit.Classifier(headed).predict(photos / "red/0.png", abstain=True)
    assert rgb["predictions"][0] == {
        "label": "red",
        "score": pytest.approx(expected["predictions"][0]["score"], abs=0.01),
    }
    assert rgb["status"] == expected["status"] and bgr["predictions"][0]["label"] == "blue"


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
    cli("export", headed, "--format", "standalone", "--exact", "--output", tmp_path / "out")
    assert "python predict.py" in (tmp_path / "out/README.md").read_text()

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    isolated = tmp_path / "venv/bin/python"
    install = "install", "--quiet", "--no-compile", "--requirement", tmp_path / "out/requirements.txt"
    subprocess.run([sys.executable, "-m", "pip", "--python", isolated, *install], check=True)
    assert not list((tmp_path / "venv").rglob("torch"))
    paths = files, tmp_path / "missing.png"
    done = subprocess.run(
        [isolated, "-E", tmp_path / "out/predict.py", *paths], capture_output=True, text=True, cwd="/"
    )

    assert (done.returncode, done.stderr.strip()) == (1, cli("predict", headed, *paths, fails=True))
    expected = [json.loads(line) for line in cli.out.splitlines()]
    for each in (each for record in expected for each in record.get("predictions", ())):
        each["score"] = pytest.approx(each["score"], abs=1e-4)
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected and len(expected) == 6
    assert sum("status" in record for record in expected) == 4
