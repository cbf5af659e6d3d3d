"""The page and the API, in a process of their own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pillow_heif
import pytest
from helpers import AWKWARD_NAMES, COLOURS, free_port, make_photos, picture, python
from PIL import Image

import vitkit

ROOT = Path(__file__).parents[2]
CLIENT = httpx.Client(timeout=60, trust_env=False)


def heed_interrupts():
    """A shell's background job ignores them, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def running(*arguments, cwd, env=None, stop=signal.SIGINT):
    command, env = [sys.executable, *map(str, arguments)], os.environ | (env or {})
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd, env=env, preexec_fn=heed_interrupts)
    try:
        yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        process.send_signal(stop)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.communicate()


def call(url, *paths):
    files = [{"path": str(path), "meta": {"_type": "gradio.FileData"}} for path in paths]
    return CLIENT.post(f"{url}/gradio_api/api/predict", json={"data": [files]})


def ask(url, *files):
    uploaded = CLIENT.post(f"{url}/gradio_api/upload", files=[("files", (f.name, f.read_bytes())) for f in files])
    return call(url, *uploaded.json()).json()["data"][0]


def assert_same(served, predicted):
    for ours, theirs in zip(served, predicted, strict=True):
        assert (ours.get("status"), ours.get("error")) == (theirs.get("status"), theirs.get("error"))
        scores = [{each["label"]: each["score"] for each in r.get("predictions", ())} for r in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@pytest.fixture(scope="module")
def desk(tmp_path_factory, base):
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
    (desk / "files/broken.jpg").write_bytes(b"\xff\xd8 cut")
    return desk


@pytest.fixture(scope="module")
def url(desk):
    with running("-m", "vitkit", "serve", "<b>model", "--port", free_port(), cwd=desk) as url:
        yield url


def predicted(cli, desk):
    cli("predict", desk / "<b>model", desk / "files", "--abstain", fails=True)
    return [json.loads(line) for line in cli.out.splitlines()]


def test_eight_clients_get_predicts_answers(cli, desk, url):
    expected = predicted(cli, desk) * 2
    with ThreadPoolExecutor(8) as clients:
        answers = clients.map(lambda record: ask(url, Path(record["path"]))[0], expected)
        assert_same(list(answers), expected)


def test_the_documented_call(desk, url, tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)
    shutil.copy(desk / "photos" / AWKWARD_NAMES[2] / "0.png", tmp_path / "image.jpg")
    script = script.replace("http://127.0.0.1:7860", url)
    answer = json.loads(subprocess.check_output(["bash", "-ec", script], cwd=tmp_path))
    assert answer["data"][0][0]["predictions"][0]["label"] == AWKWARD_NAMES[2]


def test_it_serves_no_other_file_and_takes_no_large_one(desk, url, hub):
    private = desk / "files/turned.jpg"
    for path in private, "files/turned.jpg", "<b>model/config.json":
        assert CLIENT.get(f"{url}/gradio_api/file={path}").status_code == 403
    assert not call(url, private).is_success
    assert "fetches no URL" in call(url, f"{hub.url}/image.jpg").text
    assert CLIENT.post(f"{url}/gradio_api/upload", files={"files": ("big.png", bytes(51 * 2**20))}).status_code == 413
    assert CLIENT.get(f"{url}/config").json()["analytics_enabled"] is False
    assert "predictions" in ask(url, private)[0]


def test_a_port_in_use_is_one_line(desk, url):
    done = python("-m", "vitkit", "serve", "<b>model", "--port", url.rpartition(":")[2], cwd=desk, check=False)
    assert done.returncode == 1 and "choose another --port" in done.stderr.splitlines()[-1]


def test_no_photo_outlasts_a_kill(desk, tmp_path):
    def photos():
        return [file for file in tmp_path.rglob("*") if file.is_file() and photo.read_bytes() in file.read_bytes()]

    photo, command = desk / "files/turned.jpg", ("-m", "vitkit", "serve", "<b>model", "--port", free_port())
    with running(*command, cwd=desk, env={"TMPDIR": str(tmp_path)}, stop=signal.SIGTERM) as url:
        ask(url, photo)
        too_large = {"files": ("big.jpg", photo.read_bytes() + bytes(51 * 2**20))}
        assert CLIENT.post(f"{url}/gradio_api/upload", files=too_large).status_code == 413
        assert photos()
    assert not photos()


def test_the_page(cli, desk, url, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(url)
    expected = predicted(cli, desk)
    for records in expected, expected[-1:]:  # It goes on after the bad file.
        page.set_input_files("input[type=file]", [record["path"] for record in records])
        page.wait_for_function(f"document.querySelectorAll('.answers figure').length == {len(records)}")
        for card, record in zip(page.locator(".answers figure").all(), records, strict=True):
            best = record.get("predictions", [None])[0]
            assert (f"{best['label']}\n{best['score']:.3f}" if best else record["error"]) in card.inner_text()
            assert card.locator(f".status.{record.get('status', 'fault')}").count() == 1
    assert page.locator(".answers img").evaluate("image => image.naturalWidth") > 0 and page.is_visible("#legend")
    assert page.inner_text("h1") == "<b>model" and page.outside == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_space_runs_from_its_own_files(cli, desk, forked, tmp_path):
    hub = forked.hub
    hub.repos["spaces/me/pets"] = {"app.py": b"print('mine')"}
    push = "-m", "vitkit", "push", desk / "<b>model", "me/pets", "--space", "--json"
    assert "holds another app" in forked(*push, check=False).stderr and not hub.commits
    hub.repos["spaces/me/pets"] = {"app.py": b"# Written by `vitkit push --space`.", "model/model.onnx": b"old"}
    assert json.loads(forked(*push).stdout)["space_url"] == f"{hub.url}/spaces/me/pets"
    files = hub.repos["spaces/me/pets"]
    assert "model.safetensors" in hub.repos["me/pets"] and not files.keys() & {"model/run.json", "model/model.onnx"}
    assert b"sdk: gradio" in files["README.md"] and b"transformers" in files["requirements.txt"]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    env = {"GRADIO_SERVER_PORT": str(free_port()), "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    with running("app.py", cwd=tmp_path, env=env) as url:
        expected = predicted(cli, desk)
        assert_same(ask(url, *(Path(record["path"]) for record in expected)), expected)
    assert (tmp_path / "vitkit/serving/__pycache__").exists()  # So it ran its own copy.
