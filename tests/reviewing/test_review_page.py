"""Whole tasks, in a browser."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

from helpers import AWKWARD_NAMES, COLOURS, make_photos
from playwright.sync_api import expect

import vitkit
from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data

MARKED = ".card.marked"


def marked_file(tab):
    return tab.get_attribute(f"{MARKED} img", "alt")


def test_decisions_outlast_a_reload_a_move_and_another_tab(tab, save, hurried, base, tmp_path):
    work = tmp_path / "work"
    photos = shutil.move(hurried, work / "photos")
    shutil.copy(photos / f"train/{AWKWARD_NAMES[2]}/7.png", photos / f"train/{AWKWARD_NAMES[0]}/copy.png")
    before = {file.relative_to(work).as_posix(): file.read_bytes() for file in work.rglob("*.png")}
    expected = {file: [file.split("/")[2]] for file in before}
    issues = vitkit.review(photos, model=base, report=work / "review.html").label_issues
    tab.goto((work / "review.html").as_uri())
    assert "4 labels to check" in tab.inner_text("#summary") and tab.locator(".card").count() == 4
    assert ["Conflict" in text for text in tab.locator(".card").all_inner_texts()] == [True, True, False, False]

    del expected[marked_file(tab)]
    tab.keyboard.type("kk")
    assert tab.inner_text("#left") == "4 left" and tab.locator(".card .error").count() == 2  # Both cannot be right.
    tab.keyboard.type("uudk")
    assert tab.inner_text("#left") == "2 left" and tab.locator(".card .error").count() == 0
    expected[marked_file(tab)] = [issues[1]["suggested"]]
    tab.keyboard.type("duak")
    assert save(work / "reviewed.jsonl") == expected

    moved = work.rename(tmp_path / "moved")
    vitkit.review(moved / "photos", model=base, report=moved / "again.html")
    other = tab.context.new_page()
    for each, name in (tab, "again.html"), (other, "review.html"):
        each.goto((moved / name).as_uri())
        assert each.inner_text("#tally") == "1 changed, 1 dropped, 2 kept"
    other.click("text=All images (61)")
    del expected[marked_file(other)]
    other.keyboard.press("d")
    expect(tab.locator("#tally")).to_have_text("1 changed, 2 dropped, 2 kept")
    assert save(moved / "reviewed.jsonl") == expected
    assert list(load_data(moved / "reviewed.jsonl").splits) == ["train", "test"]
    assert vitkit.review(moved / "reviewed.jsonl", model=base).label_issues == []
    assert before == {file.relative_to(moved).as_posix(): file.read_bytes() for file in moved.rglob("*.png")}

    (moved / f"photos/train/{AWKWARD_NAMES[1]}/9.png").unlink()
    vitkit.review(moved / "photos", model=base, report=moved / "changed.html")
    tab.goto((moved / "changed.html").as_uri())
    assert tab.inner_text("#tally") == ""
    tab.click("text=Take them over")
    assert tab.inner_text("#tally") == "1 changed, 2 dropped, 2 kept"


def test_no_stray_key_decides(tab, photos, base, tmp_path):
    vitkit.review(photos, model=base, report=tmp_path / "review.html")
    tab.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto((tmp_path / "review.html").as_uri())
    assert tab.is_visible("#unstored") and tab.evaluate("document.documentElement.scrollWidth") <= 390
    first = marked_file(tab)
    tab.evaluate("scrollTo(0, 3000)")
    expect(tab.locator(MARKED)).to_be_in_viewport()
    tab.click("#save")
    tab.mouse.click(3, 400)
    expect(tab.locator(f"{MARKED} img")).to_be_in_viewport(ratio=0.7)
    seen = marked_file(tab)
    for key in "Control+k", "Alt+d", "Shift+D":
        tab.keyboard.press(key)
    for opening in "e", "c":
        tab.keyboard.press(opening)
        expect(tab.locator("dialog[open]")).to_have_count(1)
        for key in "d", "ArrowDown", "ArrowDown", "Escape":
            tab.keyboard.press(key)
        expect(tab.locator("dialog[open], dialog:focus-within")).to_have_count(0)
        assert tab.inner_text("#tally") == ""
    for _ in range(12):
        tab.keyboard.down("d")
    assert tab.inner_text("#tally") == "1 dropped" and tab.get_attribute(".dropped img", "alt") == seen != first
    tab.click("#undo")
    assert tab.inner_text("#tally") == "" and marked_file(tab) == seen
    tab.click("#save")


def test_keys_stay_with_the_screenful_and_out_of_the_filter(tab, photos, new_photos, base, tmp_path):
    vitkit.review(photos, unlabelled=new_photos, model=base, report=tmp_path / "review.html")
    tab.set_viewport_size({"width": 1280, "height": 1400})
    tab.goto((tmp_path / "review.html").as_uri())
    tab.locator(".card").last.focus()
    last = marked_file(tab)
    tab.keyboard.type("a1cred\nd")
    tab.keyboard.press("ArrowRight")
    assert (tab.inner_text("#place"), tab.inner_text("#left"), marked_file(tab)) == ("1 of 2", "29 left", last)
    expect(tab.locator("#accept-seen")).to_have_text("Accept the 19 that you have seen")
    tab.keyboard.type("xs")  # A selected photo is one whose suggestion is wrong.
    assert tab.inner_text("#tally") == "1 dropped"
    tab.keyboard.press("Escape")
    tab.locator(".card").first.focus()
    tab.keyboard.type("a" * 19 + "d")
    assert (tab.inner_text("#place"), tab.inner_text("#accept-seen")) == ("1 of 2", "Next screenful")
    tab.keyboard.press("s")
    assert (tab.inner_text("#place"), tab.inner_text("#left")) == ("2 of 2", "10 left")

    tab.click("text=All images")
    tab.focus("select")
    for key in "ArrowDown", "ArrowDown", "ArrowRight", "d":
        tab.keyboard.press(key)
    assert tab.input_value("select") == "green (14)"
    assert tab.get_attribute(".dropped img", "alt").endswith("green/1.png")
    tab.click("select")
    tab.select_option("select", "blue (14)")
    for key in "Escape", "ArrowDown", "g", "k":
        tab.keyboard.press(key)
    assert (tab.input_value("select"), tab.inner_text("#left")) == ("blue (14)", "13 left")


def test_several_photos_get_one_class_and_digits_keep_theirs(tab, save, new_photos, base, tmp_path):
    def digits():
        return tab.locator("#digits span").all_inner_texts()

    options = {"unlabelled": new_photos, "model": base, "report": tmp_path / "review.html", "overwrite": True}
    vitkit.review(make_photos(tmp_path / "photos", 3), **options)
    tab.goto((tmp_path / "review.html").as_uri())
    files, cards = [image.get_attribute("alt") for image in tab.locator(".card img").all()], tab.locator(".card")
    cards.nth(0).locator(".tick").click()
    cards.nth(3).locator(".tick").click(modifiers=["Shift"])
    cards.nth(1).locator(".photo").click()
    assert tab.inner_text("#selected") == "3 selected" and tab.locator("dialog[open]").count() == 0
    tab.keyboard.type("czebra\n\n")
    assert tab.is_hidden("#selection") and tab.inner_text("#left") == "27 left"
    tab.keyboard.type("uxcant\n\n")
    fixed = ["1 blue", "2 green", "3 red", "4 zebra", "5 ant"]
    assert tab.inner_text("#tally") == "1 labelled" and digits() == fixed

    tab.set_viewport_size({"width": 390, "height": 800})
    cards.nth(1).locator(".photo").click(modifiers=["Control"])
    cards.nth(2).locator(".photo").click()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    tab.dblclick("#selection .choices button:has-text('zebra')")
    tab.keyboard.press("Escape")
    alternative = cards.nth(3).locator("[data-action=alternative]")
    runner_up = alternative.inner_text().removeprefix("or ")
    alternative.click()
    assert runner_up != "blue" and alternative.inner_text() == "or blue"
    given = {file: labels for file, labels in save(tmp_path / "reviewed.jsonl").items() if file in files}
    assert given == dict(zip(files, [["ant"], ["zebra"], ["zebra"], [runner_up]], strict=False))

    vitkit.review(tmp_path / "reviewed.jsonl", **options)
    tab.reload()
    assert digits() == fixed
    tab.evaluate("localStorage.clear()")
    tab.reload()
    assert digits()[:3] == fixed[:3]  # as in another browser


def test_one_of_several_labels_is_changed_alone_and_groups_stay(tab, save, new_photos, base, tmp_path):
    files = sorted(make_photos(tmp_path / "photos", 5).glob("*/*"))
    rows = {file.relative_to(tmp_path).as_posix(): [file.parent.name, "a;b", "=1"] for file in files}
    lines = (json.dumps({"file": file, "label": rows[file], "farmer": Path(file).stem}) for file in rows)
    (tags := tmp_path / "tags.jsonl").write_text("\n".join(lines))
    vitkit.review(tags, unlabelled=new_photos, group_column="farmer", model=base, report=tmp_path / "review.html")
    tab.goto((tmp_path / "review.html").as_uri())
    rows[marked_file(tab)] = ["=1", "a;b", Path(marked_file(tab)).stem.split("-")[0]]
    tab.keyboard.press("a")
    tab.click("text=All images")
    rows[marked_file(tab)] = ["blue", "=1", "red"]
    tab.click(f"{MARKED} [data-action=choose]")
    for name in "red", "a;b", "Close":
        tab.locator("#chooser").get_by_text(name, exact=True).click()
    for box in tab.locator(".tick").all()[:2]:
        box.click()
    tab.click("#selection .choices button:has-text('red')")  # One has it, so both get it.
    tab.click("#selection .choices button:has-text('=1')")  # Both have it, so both lose it.
    rows |= {"photos/blue/0.png": ["blue", "red"], "photos/blue/1.png": ["blue", "a;b", "red"]}
    assert save(tmp_path / "reviewed.jsonl") == rows
    groups = load_data(tmp_path / "reviewed.jsonl", ReadOptions(group_column="farmer")).splits["train"].groups
    assert sorted(Counter(groups.tolist()).values()) == [1, 3, 3, 3, 3, 3]


def test_from_no_labels_to_a_model_in_two_rounds(cli, tab, save, new_photos, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = cli("review", "new", "--classes", "red,green", "--model", base, "--report", "review.html", text=True)
    tab.goto((tmp_path / "review.html").as_uri())
    assert tab.is_hidden("#accept-seen") and tab.locator(".card").count() == 20
    given = {}
    for _ in range(6):
        colour = Path(file := marked_file(tab)).stem.split("-")[0]
        keys = {"red": "1", "green": "2", "blue": "3" if ["blue"] in given.values() else "cblue\n\n"}
        tab.keyboard.type(keys[colour])
        given[file] = [colour]
    dropped = marked_file(tab)
    tab.keyboard.type("sad")
    assert save(tmp_path / "reviewed.jsonl") == given

    again = shlex.split(said.splitlines()[-1])
    assert len(cli(*again[again.index("review") :])["unlabelled"]) == 23
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.reload()
    assert tab.locator("#cards h2").all_inner_texts() == list(COLOURS)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    tab.evaluate("document.querySelector('.card').scrollIntoView({block: 'center'})")
    tab.click("#accept-seen")
    assert 0 < tab.locator(".card.labelled").count() < 12  # Only those that were on the screen
    tab.reload()
    tab.click("#undo")
    assert tab.inner_text("#tally") == ""

    tab.set_viewport_size({"width": 1280, "height": 1400})
    shown = [image.get_attribute("alt") for image in tab.locator(".card img").all()]
    tab.locator(".card [data-action=drop]").first.click()
    tab.dblclick("text=Accept the 19 that you have seen")
    assert tab.inner_text("#place") == "2 of 2" and dropped not in shown
    given |= {file: [Path(file).stem.split("-")[0]] for file in shown[1:]}
    assert save(tmp_path / "reviewed.jsonl") == given
    assert len(cli(*again[again.index("review") :])["unlabelled"]) == 3
    assert cli("train", "reviewed.jsonl", "--model", base, "--output", "model")["accuracy"] == 1
