import json

import pytest
from huggingface_hub import SpaceCard

from vitkit.deploying import web_runtime
from vitkit.support.ownership import RECEIPT

SPACE = "spaces/me/x"
NEW_SPACE = {
    "README.md": b"Check out the configuration reference at https://huggingface.co/docs/hub/spaces-config-reference",
    "index.html": b"<h1>Welcome to your static Space!</h1>",
    "style.css": b"h1 {}",
}


@pytest.fixture
def push(cli, hub, headed, no_web_runtime):
    with hub.in_this_process():
        yield lambda *flags, **options: cli("push", headed, "me/x", "--space", *flags, **options)


def test_a_space_is_the_site(cli, push, hub, headed, tmp_path):
    space = hub.repos[SPACE] = dict(NEW_SPACE)
    assert push()["space_url"] == f"{hub.url}/{SPACE}"
    assert SpaceCard(space["README.md"].decode()).data.sdk == "static"
    cli("export", headed, "--format", "web", "--output", site := tmp_path / "x")
    assert space.keys() - {RECEIPT} == json.loads((site / RECEIPT).read_text())["files"].keys() - {
        "confusion_matrix.png"
    }
    assert all(space[name] == (site / name).read_bytes() for name in ("onnx/model.onnx", "status.onnx", "config.json"))
    assert b"hf.co" in space["index.html"] and "hf.co" not in (site / "index.html").read_text()


def test_no_record_of_a_photo_outlives_our_gradio_space(push, hub, headed):
    push()
    static = hub.repos[SPACE]
    space = hub.repos[SPACE] = {f"model/{file.name}": file.read_bytes() for file in headed.iterdir()}
    space["app.py"] = b"# Written by `vitkit push --space`.\nimport os\n"
    space |= {"README.md": b"old", "requirements.txt": b"torch", "vitkit/vit.py": b"old", "notes.txt": b"mine"}
    assert "--overwrite" in push(fails=True)
    push("--overwrite")
    assert space == static | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["app.py", "index.html"])
def test_another_app_needs_overwrite(push, hub, name):
    hub.repos[SPACE] = NEW_SPACE | {name: b"mine", "model/model.safetensors": b"mine"}
    assert "holds another app" in push(fails=True) and not hub.commits
    push("--overwrite")
    assert b"startPage" in hub.repos[SPACE]["index.html"] and "model/model.safetensors" in hub.repos[SPACE]


def test_a_protected_space_is_open_to_everyone(push, hub):
    hub.repos |= {"me/x": {}, SPACE: {}}
    hub.private |= {"me/x", SPACE}
    hub.protected.add(SPACE)
    assert "is protected, and would give away a model that is private" in push(fails=True) and not hub.commits
    hub.private.remove("me/x")
    assert push()["space_visibility"] == "protected"


def test_nothing_is_created_if_the_site_cannot_be_built(push, hub, monkeypatch):
    def offline():
        raise OSError("no runtime")

    monkeypatch.setattr(web_runtime, "runtime_files", offline)
    assert "no runtime" in push(fails=True) and not hub.repos
