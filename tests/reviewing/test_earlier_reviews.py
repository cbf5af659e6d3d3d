"""Decisions from one review to the next, in a browser."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import COLOURS, make_photos, picture

import vitkit
from vitkit.reviewing.keys import add_keys, scope_of


@pytest.fixture
def review(tab, base, tmp_path, monkeypatch):
    """Writes a page beside `photos`, and opens it."""
    monkeypatch.chdir(make_photos(tmp_path / "photos", 4).parent)

    def review(data="photos", report="review.html", **options):
        vitkit.review(data, model=base, report=report, overwrite=True, **options)
        tab.goto((tmp_path / report).as_uri())

    return review


@pytest.fixture
def manifest(tmp_path):
    return tmp_path / "reviewed.jsonl"


def add_photos(folder, seed):
    Path(folder).mkdir()
    for number, (name, colour) in enumerate(COLOURS.items()):
        picture(colour, seed + number).save(f"{folder}/{name}.png")


def press(tab, keys_by_file):
    for file, keys in keys_by_file.items():
        tab.locator("#lists").get_by_text("All images" if file.startswith("photos/") else "Photos to label").click()
        tab.locator(f".card:has(img[alt='{file}'])").focus()
        tab.keyboard.type(keys)


def labels_in(folder):
    return {file.as_posix(): [file.parent.name] for file in Path(folder).glob("*/*")}


def test_taking_over_drops_the_same_file_and_never_the_last_copy(tab, review, save, manifest):
    for copy, original in ("red/a", "red/0"), ("blue/a", "blue/0"), ("blue/b", "blue/0"), ("red/b", "green/0"):
        shutil.copy(f"photos/{original}.png", f"photos/{copy}.png")
    review()
    dropped = ["red/0", "blue/0", "blue/a", "green/0", "green/1"]
    press(tab, {f"photos/{name}.png": "d" for name in dropped})
    Path("photos/red/0.png").unlink()
    Path("photos/blue/0.png").unlink()
    Path("photos/red/b.png").replace("photos/green/0.png")  # The copy that stayed takes the other's place.
    review()
    tab.click("text=Take them over")
    assert labels_in("photos").keys() - save(manifest).keys() == {"photos/blue/a.png", "photos/green/1.png"}


def test_storage_is_not_asked_for_before_the_browser_knows_the_page(tab, review):
    """Asking too early loses a race, but too seldom to test. Chromium answers for cookies only once it is safe."""
    tab.add_init_script("""
        window.asked = [];
        for (const name of ["cookie", "localStorage", "sessionStorage"]) {
            const owner = name === "cookie" ? Document.prototype : window;
            const { get } = Object.getOwnPropertyDescriptor(owner, name);
            Object.defineProperty(owner, name, { get() { asked.push(name); return get.call(this); } });
        }""")
    review()
    assert tab.evaluate("[...new Set(asked)]") == ["cookie", "localStorage", "sessionStorage"]


def test_the_newest_decision_is_taken_over_in_any_class(tab, review, save, manifest):
    add_photos("new", 50)
    review(unlabelled="new")
    press(tab, {"new/red.png": "cpink\n\n", "photos/red/0.png": "cpink\n", "photos/blue/0.png": "2"})
    for number, keys in enumerate(["d", "1", "3"]):
        Path(f"photos/green/{number}.png").unlink()
        review(unlabelled="new")
        tab.click("text=Take them over")
        press(tab, {"photos/blue/0.png": keys})
    expected = labels_in("photos") | {"new/red.png": ["pink"], "photos/red/0.png": ["pink"]}
    assert save(manifest) == expected | {"photos/blue/0.png": ["red"]}

    review(manifest)
    assert tab.is_hidden("#earlier")
    press(tab, {"photos/blue/0.png": "2"})
    review(unlabelled="new")  # Here it was last called red.
    assert save(manifest) == expected | {"photos/blue/0.png": ["green"]}

    review("new", "other.html", classes="indoors,outdoors")
    assert tab.is_hidden("#earlier") and tab.inner_text("#tally") == ""


def test_decisions_with_no_date_are_kept_but_drop_no_last_copy(tab, review, save, manifest):
    """As pages stored them before they kept records."""
    rows = [{"labels": ["cat"], "split": split} for split in ("test", "train")]
    add_keys(rows, [7, 7])
    assert [row["key"] for row in rows] == ["8f16837304064a44.2", "8f16837304064a44.1"]
    assert scope_of(rows, [], []) == "13cd9db825ead5a1"

    shutil.copy("photos/red/0.png", "photos/red/copy.png")
    review()
    store = """([scope, file, labels]) => {
        const { key } = rows.find((row) => row.file === file);
        localStorage.setItem(`vitkit-review/${scope ?? content.scope}/${key}`, JSON.stringify(labels));
    }"""
    stored = [(None, "red/0", None), (None, "red/1", None), (None, "blue/0", ["pink"])]
    for scope, name, labels in [*stored, ("one", "blue/1", ["red"]), ("other", "blue/1", ["green"])]:
        tab.evaluate(store, [scope, f"photos/{name}.png", labels])
    tab.reload()
    press(tab, {"photos/blue/0.png": "du"})
    assert tab.inner_text("#tally") == "1 changed, 2 dropped"
    Path("photos/red/0.png").unlink()
    review()
    tab.click("text=Take them over")
    expected = labels_in("photos") | {"photos/blue/0.png": ["pink"]}
    del expected["photos/red/1.png"]
    assert save(manifest) == expected


@pytest.mark.parametrize("options", [{}, {"data": None, "classes": list(COLOURS)}], ids=["labelled", "unlabelled"])
def test_the_manifest_keeps_the_labels_of_earlier_folders(tab, review, save, manifest, options):
    for seed, folder in enumerate(["may", "june", "july"]):
        add_photos(folder, 50 + 10 * seed)
    review(unlabelled="may", **options)
    press(tab, {"may/red.png": "3", "may/blue.png": "1", "may/green.png": "d"})
    review(unlabelled="june", **options)  # Only the browser has those of May.
    press(tab, {"june/green.png": "2"})
    expected = {"may/red.png": ["red"], "may/blue.png": ["blue"], "june/green.png": ["green"]}
    expected |= {} if options else labels_in("photos")
    assert save(manifest) == expected and "keeps 2 photos" in tab.inner_text("#carried")

    tab.evaluate("localStorage.clear()")  # Only the manifest has them.
    Path("review.html").unlink()
    Path("may/blue.png").unlink()
    Path("may/red.png").rename("july/moved.png")
    shutil.copy("july/moved.png", "may/red.png")
    review(unlabelled="july", **options)
    del expected["may/blue.png"]
    expected["july/moved.png"] = expected.pop("may/red.png")
    assert save(manifest) == expected and '"may/green.png","label":null' in manifest.read_text()


def test_labels_that_cannot_be_kept_are_offered_or_named(tab, review, save, manifest, caplog):
    add_photos("may", 50)
    review(unlabelled="may")
    press(tab, {"may/red.png": "3", "may/blue.png": "1", "photos/red/0.png": "2"})
    saved = save(manifest)
    review(report="elsewhere/review.html")
    assert "lack 2 photos" in tab.inner_text("#left-out")

    tab.evaluate("localStorage.clear()")
    picture(COLOURS["green"], 99).save("may/blue.png")
    os.utime("may/blue.png", (0, manifest.stat().st_mtime + 60))
    Path("notes.html").write_bytes(b"<title>Review of a book</title>" + b" " * 2000 + b'id="content">[]</script>')
    review(unlabelled="may")
    tab.click("text=Take them over")
    del saved["may/blue.png"]
    assert save(manifest) == saved and "other data" not in caplog.text

    review(make_photos(Path("others"), 2))
    assert "reviewed.jsonl is of other data" in caplog.text and tab.is_hidden("#carried")
    caplog.clear()
    manifest.write_text("not JSON")
    review()
    assert "reviewed.jsonl is of other data" in caplog.text
