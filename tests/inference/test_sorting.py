import os
import shutil
from pathlib import Path

import pytest
from helpers import COLOURS, picture

import vitkit
from vitkit.data.files import walk_images

SORTED = {f"{name}/{name}.png" for name in COLOURS}


@pytest.fixture(scope="module")
def headed(tmp_path_factory, photos, base):
    """At this target it doubts none of the usual photos."""
    return vitkit.train(photos, tmp_path_factory.mktemp("models") / "m", model=base, target_accuracy=0.8).output


def files_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and not file.name.startswith(".vitkit-sorted"))
    return {str(file.relative_to(folder)) for file in files}


def new_photos(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, colour in COLOURS.items():
        picture(colour, 77).save(folder / f"{name}.png")
    return folder


@pytest.mark.parametrize("link", [[], ["--link"]])
@pytest.mark.parametrize(
    ("inside", "given"), [(".", "."), ("new", "."), ("new", "new"), ("a/b", "a"), ("new", "new/*"), (".", "*")]
)
def test_a_folder_that_holds_the_input_is_sorted_into_once(cli, headed, tmp_path, monkeypatch, inside, given, link):
    monkeypatch.chdir(tmp_path)
    new_photos(tmp_path / inside)
    originals = files_in(tmp_path)
    paths = list(Path().glob(given)) if "*" in given else [given]
    for said in "3 files", "0 files":
        assert len(cli("predict", headed, *paths, "--sort-into", ".", *link)) == 3
        assert files_in(tmp_path) == originals | SORTED and said in cli.err
    assert "were there already" in cli.err


def test_a_correction_stays_and_a_backup_is_no_class(cli, headed, tmp_path):
    shutil.copytree(new_photos(tmp_path / "new"), tmp_path / "backup/june")
    cli("predict", headed, tmp_path / "new", "--sort-into", tmp_path)
    assert files_in(tmp_path) > SORTED
    (tmp_path / "red").rename(tmp_path / "crimson")
    corrected = files_in(tmp_path)
    cli("predict", headed, tmp_path / "new", "--sort-into", tmp_path)
    assert files_in(tmp_path) == corrected


def test_nothing_to_sort_is_an_error(cli, headed, photos):
    assert "nothing to sort" in cli("predict", headed, photos, "--sort-into", photos, fails=True)


def test_a_kill_leaves_no_half_photo_and_the_next_run_tidies_up(cli, headed, tmp_path, monkeypatch):
    def dying(source, target):
        """The disk as a kill at this moment would leave it."""
        Path(target).write_bytes(Path(source).read_bytes()[:200])
        shutil.copytree(tmp_path / "first", tmp_path / "killed", copy_function=os.link)
        raise KeyboardInterrupt

    new = new_photos(tmp_path / "new")
    with monkeypatch.context() as patched, pytest.raises(AssertionError, match="interrupted"):
        patched.setattr(shutil, "copyfile", dying)
        cli("predict", headed, new, "--sort-into", tmp_path / "first")
    assert files_in(tmp_path / "killed") and not list(walk_images(str(tmp_path / "killed"), {}))
    cli("predict", headed, new, "--sort-into", tmp_path / "killed")
    assert files_in(tmp_path / "killed") == SORTED
    assert (tmp_path / "killed/blue/blue.png").read_bytes() == (new / "blue.png").read_bytes()
