"""The shared parts, in a browser."""

import csv
import io

import pytest
from helpers import AWKWARD_NAMES, picture

from vitkit.pages.rendering import render, thumbnail


@pytest.fixture
def blank(page):
    content = {"picture": thumbnail(picture((9, 9, 9), 0)), "names": [*AWKWARD_NAMES, "</script>"]}
    page.set_content(render("pages/base.html.jinja", content))
    yield page
    assert not page.outside


def test_a_photo_enlarges_and_a_class_is_chosen_by_keyboard(blank):
    blank.evaluate("""() => {
        const filter = new ClassFilter((name) => (window.chosen = name));
        filter.show(new Map(content.names.map((name) => [name, 2])));
        document.body.append(photo(content.picture, content.names[0]), filter.node);
    }""")
    for key in "Tab", "Enter":
        blank.keyboard.press(key)
    assert blank.inner_text(".enlarged span") == AWKWARD_NAMES[0]
    for key in "Escape", "Tab", "End":
        blank.keyboard.press(key)
    assert blank.evaluate("[isEnlarged(), window.chosen]") == [False, "</script>"]


def test_answers_and_tables(blank):
    def shown(record, multi_label=False):
        blank.evaluate(
            "([record, multi]) => document.body.replaceChildren(answer(record, multi))", [record, multi_label]
        )
        return blank.inner_text("body")

    predictions = [{"label": f"<b>{i}", "score": 0.995 - i / 12} for i in range(8)]
    assert shown({"predictions": predictions}, multi_label=True).count("✓ <b>") == 6
    assert "0.995" in shown({"predictions": predictions, "status": "unsure"})
    assert "0.995" not in shown({"predictions": predictions, "status": "unknown"})
    table = blank.evaluate("rows => csvText(rows)", [["=1+1", 'a,"b"\nc', -0.5, None]])
    assert list(csv.reader(io.StringIO(table))) == [["'=1+1", 'a,"b"\nc', "-0.5", ""]]
