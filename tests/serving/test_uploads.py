import os
import signal

import pytest

from vitkit.serving.uploads import upload_folder


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def serve_until(stop):
    if (child := os.fork()) == 0:
        try:
            if stop != signal.SIGKILL:
                signal.signal(stop, signal.SIG_DFL)
            with upload_folder() as folder:
                (folder / "visitor.jpg").touch()
                signal.raise_signal(stop)
        except KeyboardInterrupt:
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(tmp_path, stop):
    assert serve_until(stop) == 0 and not list(tmp_path.iterdir())


def test_the_next_server_sweeps_up_after_a_dead_one_only(tmp_path):
    (tmp_path / "vitkit-uploads-mine/photos").mkdir(parents=True)
    (tmp_path / "vitkit-uploads-mine/photos/mine.jpg").touch()
    assert serve_until(signal.SIGKILL) == -signal.SIGKILL and list(tmp_path.rglob("visitor.jpg"))
    with upload_folder() as folder, pytest.MonkeyPatch.context() as patched:
        (folder / "running.jpg").touch()
        patched.setattr("tempfile.tempdir", str(tmp_path))
        with upload_folder():
            assert {file.name for file in tmp_path.rglob("*.jpg")} == {"mine.jpg", "running.jpg"}
