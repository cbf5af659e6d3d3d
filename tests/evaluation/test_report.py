"""The report, used in a browser."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import AWKWARD_NAMES, COLOURS, make_photos, picture, tiny_model
from PIL import Image

import vitkit
from vitkit.evaluation import report, scoring

LETTER_TOPS = """({ firstChild: text }) => [...text.data].map((_, place) => {
    const letter = new Range();
    letter.setStart(text, place);
    letter.setEnd(text, place + 1);
    return letter.getBoundingClientRect().top;
})"""


@pytest.fixture
def visit(page):
    def open_report(file, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(file.as_uri())
        return page

    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield open_report
    assert not page.outside and not errors


def shown(page):
    return set(page.locator("#mistakes small").all_text_contents())


def wrong(result, **wanted):
    mistakes = (each for each in result.answers if each["label"] != each["predicted"])
    return {"/".join(Path(each["file"]).parts[-2:]) for each in mistakes if wanted.items() <= each.items()}


def content_of(file):
    return json.loads(re.search(r'id="content">(.*?)</script>', file.read_text())[1])


def test_from_the_worst_class_to_its_photos_and_their_neighbours(visit, base, tmp_path):
    first, second, third = names = AWKWARD_NAMES
    model = vitkit.train(make_photos(tmp_path / "data/train", 6, names), tmp_path / "model", model=base).output
    # By label, how many photos have the colour of each class
    for row, (name, counts) in enumerate({first: (9, 1, 0), second: (0, 9, 0), third: (27, 3, 2)}.items()):
        (tmp_path / "data/test" / name).mkdir(parents=True)
        for i, colour in enumerate(np.repeat(list(COLOURS.values()), counts, axis=0)):
            picture(colour, 5000 + 100 * row + i).save(tmp_path / "data/test" / name / f"{i}.png")
    (tmp_path / "data/test" / first / "cut.png").write_bytes(b"cut")
    result = vitkit.evaluate(model, tmp_path / "data", report=tmp_path / "report.html", skip_unreadable=True)
    assert tmp_path.name not in result.output.read_text() and "cut.png" in result.output.read_text()

    page = visit(result.output)
    assert f"{result.accuracy:.1%}" in page.inner_text("#headlines")
    assert page.locator("#classes tbody th").all_inner_texts() == [third, first, second]
    assert shown(page) == wrong(result) and len(shown(page)) == 31
    page.get_by_role("button", name=third, exact=True).click()
    assert shown(page) == wrong(result, label=third)
    page.click("#within button >> nth=1")
    assert shown(page) == wrong(result, label=third, predicted=second)
    assert page.locator(".similar >> nth=0 >> figcaption").all_inner_texts() == [second] * 3 + [f"✓ {third}"]
    page.click(".similar img >> nth=0")
    assert f"Similar photo of {second}" in page.inner_text(".enlarged")
    page.keyboard.press("Escape")
    page.select_option("#tools select", label=f"{first} (28)")
    assert shown(page) == wrong(result, label=first) | wrong(result, predicted=first)

    page.get_by_role("button", name=second, exact=True).click()  # It has only extras.
    assert shown(page) == wrong(result, predicted=second) and "(4 photos)" in page.inner_text("#chosen")
    buttons = [f"{third} taken for {second} (3)", f"{first} taken for {second} (1)"]
    for opener in f"{second} extra: 4", buttons[1]:
        page.get_by_role("button", name=opener).last.click()
        assert page.locator("#within button").all_inner_texts() == buttons
    assert shown(page) == wrong(result, label=first, predicted=second)
    page.get_by_role("button", name=f"{first} extra: 27").click()
    assert page.locator("#within button").all_text_contents() == [f"{third} taken for {first} (27)"]
    tops = page.locator("#matrix thead span", has_text=third).evaluate(LETTER_TOPS)
    assert tops == sorted(set(tops))  # Vertical Chinese reads downwards.

    page = visit(result.output, width=390)
    for key in "Tab", "ArrowDown", "ArrowRight", "ArrowRight", "Enter":
        page.keyboard.press(key)
    assert shown(page) == wrong(result, predicted=first)
    page.press("#back", "Enter")
    for key in *["Tab"] * 4, "ArrowDown", "Enter":  # Past the three commonest cells, into the matrix
        page.keyboard.press(key)
    assert shown(page) == wrong(result, label=third, predicted=second)
    page.press("#mistakes .photo >> nth=0", "Enter")
    page.wait_for_function("() => document.querySelector('.enlarged img').naturalWidth === 24")


def test_a_thousand_classes_with_long_names_on_a_phone(visit, tmp_path):
    names = [f"Semi-skimmed-organic-milk-number-{i}" for i in range(1000)]
    tiny_model(id2label=dict(enumerate(names))).save_pretrained(tmp_path / "model")
    pairs = [(picture(COLOURS["red"], i, (4, 4)), names[i % 73]) for i in range(520)]
    result = vitkit.evaluate(tmp_path / "model", pairs, report=tmp_path / "report.html")
    page = visit(result.output, width=390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    is_cut = "(each) => each.scrollWidth > each.clientWidth + 1"
    assert not page.evaluate(f"[...document.querySelectorAll('td, th, .scroll:has(#classes)')].some({is_cut})")
    assert page.locator("#matrix tbody tr").count() == 40
    mistakes = Counter(each["label"] for each in result.answers if each["label"] != each["predicted"])
    page.click("#more")
    assert len(shown(page)) == mistakes.total() and page.is_hidden("#more")
    page.get_by_role("button", name=names[72], exact=True).click()
    assert len(shown(page)) == mistakes[names[72]]
    assert page.locator("#classes tr").last.locator("td").all_text_contents()[-1] == "\N{EN DASH}"  # No photos, no F1


def test_several_labels_are_missed_or_extra_and_mended_or_broke(visit, base, headed, tmp_path):
    colours = {("red",): COLOURS["red"], ("blue",): COLOURS["blue"], ("blue", "red"): (200, 0, 200)}
    pairs = [(picture(colours[names], 9000 + i), list(names)) for i, names in enumerate(list(colours) * 10)]
    model = vitkit.train(pairs[:24], tmp_path / "model", model=base).output
    red, blue, both, _, _, other_both = (image for image, _ in pairs[24:])
    (old_answer,) = vitkit.predict(headed, [other_both]).labels
    test = [(red, ["blue", "red"]), (blue, ["red"]), (both, ["blue", "red"]), (other_both, [old_answer])]
    result = vitkit.evaluate(model, test, report=tmp_path / "report.html", against=headed, train_data=pairs[:24])

    page = visit(result.output)
    assert "no label" not in page.inner_text("body") and "may be chance" in page.inner_text("#against")
    page.click("#matrix [title='blue missed: 1']")
    assert "Missed blue" in page.inner_text("#mistakes") and "Extra" not in page.inner_text("#mistakes")
    page.click("#matrix [title='red missed, blue extra: 1']")
    assert "Missed red\nExtra blue" in page.inner_text("#mistakes") and page.locator(".similar img").count() == 4
    for kind in "mended", "broke":
        page.click(f"#against [data-kind={kind}]")
        assert shown(page) == {each["file"] for each in result.against[kind]} and len(shown(page)) == 1


def test_the_pictures_of_a_page_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_PIXELS", 20 * 100**2)
    for module in report, scoring:
        monkeypatch.setattr(module, "MOST_MISTAKES", 20)
    tiny_model(id2label=dict(enumerate("abc"))).save_pretrained(tmp_path / "model")
    rng = np.random.default_rng(0)
    pairs = [(Image.fromarray(rng.integers(0, 256, (101, 101, 3), np.uint8)), "abc"[i % 3]) for i in range(45)]
    result = vitkit.evaluate(tmp_path / "model", pairs, report=tmp_path / "report.html")
    pictures = [each["picture"] for each in content_of(result.output)["photos"]]
    assert len(pictures) == round(45 * (1 - result.accuracy)) > 20
    assert all(pictures[:20]) and not any(pictures[20:])
    assert sum(map(len, pictures[:20])) < 4 / 3 * report._PIXELS


def test_unsplit_test_photos_are_not_shown_as_training_photos(cli, headed, photos, tmp_path):
    (tmp_path / "test-photos/red").mkdir(parents=True)
    picture(COLOURS["blue"], 77).save(tmp_path / "test-photos/red/77.png")
    command = "evaluate", headed, tmp_path / "test-photos", "--report", tmp_path / "report.html", "--overwrite"
    assert "holds thumbnails" in cli(*command, text=True)
    assert not content_of(tmp_path / "report.html")["training"]
    shutil.copytree(photos / "blue", tmp_path / "test-photos/blue")
    cli(*command)
    assert [each["labels"] for each in content_of(tmp_path / "report.html")["training"].values()] == [["blue"]] * 3
