"""What the page saves, as the other commands read it; and the paths that it is given."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import make_photos, put

import vitkit
from vitkit.data.guesses import note_guess
from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data
from vitkit.support.digests import digest


def write(manifest, *rows):
    lines = (json.dumps({"file": file, "label": label and [label], "review": review}) for file, label, review in rows)
    manifest.parent.mkdir(exist_ok=True)
    manifest.write_text("\n".join(lines))
    return manifest


def files_in(page):
    content = json.loads(re.search(r'id="content">(.*?)</script>', page.read_text())[1])
    return [row["file"] for row in content["rows"]]


def test_what_was_checked_is_raised_again_only_in_a_conflict(cli, hurried, base, tmp_path):
    rows = [(file, file.parent.name) for file in sorted(hurried.glob("train/*/*"))]
    shutil.copy(rows[0][0], copy := tmp_path / "copy.png")
    rows.append((copy, next(label for _, label in rows if label != rows[0][1])))
    shutil.copy(rows[1][0], twin := tmp_path / "twin.png")
    rows.append((twin, rows[1][1]))
    counts = []
    for verdict in "unchecked", "checked":
        manifest = write(tmp_path / "reviewed.jsonl", *((str(file), label, verdict) for file, label in rows))
        found = cli("review", manifest, "--model", base)
        trained = cli("train", manifest, "--model", base, "--output", tmp_path / verdict)
        counts.append((found["labels_to_check"], len(found["near_duplicates"]), trained["doubtful_labels"] > 0))
    assert counts == [(4, 2, True), (2, 1, False)]


def test_dropped_files_are_left_out_and_need_not_exist(tmp_path, caplog):
    put(tmp_path, "a.png", "b.png", "c.png")
    rows = [("gone.png", None, "dropped"), ("a.png", "x", "checked"), ("b.png", None, "dropped"), ("c.png", "y", None)]
    data = load_data(write(tmp_path / "reviewed.jsonl", *rows))
    assert data.splits["train"].counts() == {"x": 1, "y": 1} and "WARNING" not in caplog.text
    assert (data.checked, data.dropped) == ({str(tmp_path / "a.png")}, [str(tmp_path / "b.png")])
    with pytest.raises(FileNotFoundError, match=r"line 5: there is no file d\.png"):
        load_data(write(tmp_path / "reviewed.jsonl", *rows, ("d.png", "y", "checked")))
    theirs = write(tmp_path / "theirs.jsonl", ("a.png", "x", "good"), ("b.png", "y", "dropped"))
    assert len(load_data(theirs).splits["train"]) == 2


def test_a_checked_label_is_no_guess_of_sorting(tmp_path):
    put(tmp_path, "x/a.png", "x/b.png", "y/c.png")
    for name in "a.png", "b.png":
        note_guess(tmp_path / "x", digest(tmp_path / "x" / name), "run")
    rows = ("x/a.png", "x", "checked"), ("x/b.png", "x", "unchecked"), ("y/c.png", "y", "unchecked")
    kept = load_data(write(tmp_path / "reviewed.jsonl", *rows)).splits["train"]
    assert [Path(file).name for file in kept] == ["a.png", "c.png"]


def test_a_manifest_left_in_downloads(tmp_path, monkeypatch):
    put(tmp_path, "work/photos/a.png", "new/b.png")
    rows = ("photos/a.png", "x", "checked"), ("../new/b.png", "y", "checked")
    manifest, expected = write(tmp_path / "Downloads/reviewed.jsonl", *rows), ["work/photos/a.png", "new/b.png"]

    def read(**options):
        files = load_data(manifest, ReadOptions(**options)).splits["train"]
        return [Path(file).resolve().relative_to(tmp_path).as_posix() for file in files]

    with pytest.raises(FileNotFoundError, match=r"move it to the folder that the review page names, or pass --image-f"):
        read()
    assert read(image_folder=tmp_path / "work") == expected
    monkeypatch.chdir(tmp_path / "work")
    assert read() == expected


def test_paths_do_not_name_the_user(cli, base, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    months = [make_photos(home / month, 2) for month in ("may", "june")]
    put(tmp_path, "stick/new.png")
    page = tmp_path / "review.html"
    said = cli("review", *months, "--unlabelled", tmp_path / "stick", "--model", base, "--report", page, text=True)
    assert "thumbnails" in said and f"manifest as {home / 'reviewed.jsonl'}" in said
    assert "alice" not in re.sub(r"base64,[^\"]*", "", page.read_text()) and tmp_path.name not in page.read_text()
    assert "beside <code>may</code>" in page.read_text()
    assert {(home / file).resolve() for file in files_in(page)} == set(tmp_path.rglob("*.png"))


def test_paths_into_an_archive_hold_after_a_move(photos, base, tmp_path):
    shutil.make_archive(tmp_path / "work/photos", "zip", photos)
    vitkit.review(tmp_path / "work/photos.zip", model=base, report=tmp_path / "work/review.html")
    moved = (tmp_path / "work").rename(tmp_path / "moved")
    files = files_in(moved / "review.html")
    assert "photos.zip/red/0.png" in files
    manifest = write(moved / "reviewed.jsonl", *((file, file.split("/")[1], "unchecked") for file in files))
    assert vitkit.review(manifest, model=base, report=moved / "again.html")["count"] == 42
    assert files_in(moved / "again.html") == files
