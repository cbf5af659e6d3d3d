import compileall
import gc
import json
import os
import re
import shutil
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and their models are tiny.
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}  # No bucket is real.

import forking
import pytest
from helpers import free_port, make_photos, tiny_model
from hypothesis import settings
from loopback_hub import LoopbackHub

import vitkit
from vitkit.cli import main

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_sessionstart():
    compileall.compile_dir(vitkit.__path__[0], quiet=2)  # Or under PYTHONDONTWRITEBYTECODE every program would.


def pytest_runtest_logstart():
    """Or each collection that Trainer asks for would walk the millions of objects of the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["VITKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    """Run a command in this process; return its JSON lines, or with `fails` its one line of error."""

    def run(*arguments, fails=False, text=False):
        capsys.readouterr()
        code = main([*map(str, arguments), *["--json"] * (not text)])
        run.out, run.err = capsys.readouterr()
        assert (code != 0) == fails, run.err
        if fails:
            last = run.err.splitlines()[-1]
            assert "vitkit: error: " in last
            return last
        records = run.out if text else [json.loads(line) for line in run.out.splitlines()]
        return records if text or arguments[0] == "predict" else records[0]

    return run


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A small stand-in for a pretrained model."""
    folder = tmp_path_factory.mktemp("models") / "base"
    tiny_model(noise=0).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\nbase_model: some/origin\n---\n")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, photos, base):
    folder = tmp_path_factory.mktemp("models") / "colours"
    assert (
        main(
            [
                "train",
                str(photos),
                "--output",
                str(folder),
                "--model",
                str(base),
                "--epochs",
                "3",
                "--learning-rate",
                "1e-3",
            ]
        )
        == 0
    )
    return folder


@pytest.fixture
def hub(tmp_path):
    with LoopbackHub(tmp_path / "hf-home") as server:
        yield server


@pytest.fixture
def no_web_runtime(monkeypatch):
    """For a site that no browser opens, so that nothing is downloaded."""
    from vitkit.deploying import web_runtime

    monkeypatch.setattr(web_runtime, "runtime_files", lambda: dict.fromkeys(web_runtime.FILES, b"left out"))


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    """The link to the cache, and the Hub's port."""
    home, port = tmp_path_factory.mktemp("forks") / "hf-home", free_port()
    with LoopbackHub(home, port) as server:
        forking.start_server(server.env)
    return home, port


@pytest.fixture
def forked(fork_server, tmp_path):
    """As `helpers.python`, but with the libraries loaded already. Its programs see only `forked.hub`."""

    def run(*arguments, cwd=tmp_path, check=True):
        return forking.Program(arguments, cwd, run.hub.env).finish(check)

    home, port = fork_server
    home.unlink(missing_ok=True)
    home.symlink_to(tempfile.mkdtemp(dir=home.parent))
    with LoopbackHub(home, port) as run.hub:
        yield run


@pytest.fixture(scope="session")
def headed(tmp_path_factory, photos, base):
    """As `train` leaves it by default: a new head on a frozen backbone."""
    return vitkit.train(photos, tmp_path_factory.mktemp("models") / "headed", model=base).output


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """`page.outside` lists what it asked of other computers, which is blocked, and any alert."""

    def block(route):
        page.outside.append(route.request.url)
        route.abort()

    with browser.new_context() as context:
        page = context.new_page()
        page.outside = []
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), block)
        page.on("dialog", lambda dialog: (page.outside.append(dialog.type), dialog.accept()))
        yield page
