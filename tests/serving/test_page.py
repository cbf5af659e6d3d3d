"""Whole tasks on the page, in a browser."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import AWKWARD_NAMES, COLOURS, free_port, make_photos, picture, tiny_model
from playwright.sync_api import expect

import vitkit
from vitkit.optimization import search
from vitkit.pages.rendering import render
from vitkit.pages.trying import describe_model
from vitkit.serving.admission import MOST_BYTES
from vitkit.serving.server import serving

# Fires a drop or a paste, of a picture that is drawn on the spot.
GIVE = """async (kind) => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 20, height: 20 });
    const transfer = new DataTransfer();
    transfer.items.add(new File([await new Promise((resolve) => canvas.toBlob(resolve))], `${kind}.png`));
    const event = kind === "drop"
        ? new DragEvent(kind, { dataTransfer: transfer })
        : new ClipboardEvent(kind, { clipboardData: transfer });
    document.dispatchEvent(event);
}"""
# It starts when `allow` is called.
PRETEND_CAMERA = """window.streams = [];
const allowed = new Promise((resolve) => (window.allow = resolve));
navigator.mediaDevices.getUserMedia = async () => {
    await allowed;
    const canvas = document.createElement("canvas");
    setInterval(() => canvas.getContext("2d").fillRect(0, 0, 300, 150), 20);
    streams.push(canvas.captureStream());
    return streams.at(-1);
}"""
WOULD_WARN = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"


def table(file, number=float):
    assert Path(file).read_bytes().startswith(b"\xef\xbb\xbf")
    with Path(file).open(encoding="utf-8-sig", newline="") as text:
        header, *rows = csv.reader(text)
    return [header, *([*row[:3], row[3] and number(row[3]), *row[4:]] for row in rows)]


def saved(page):
    with page.expect_download() as download:
        page.press("#save", "Enter")
    return table(download.value.path())


def predicted(cli, model, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    cli("predict", model, folder.name, "--csv", "answers.csv", fails=True)
    return table("answers.csv", lambda score: pytest.approx(float(score), abs=1e-4))


def until(page, count):
    expect(page.locator("#count")).to_have_text(count, timeout=60_000)


def card(page, name):
    return page.locator(".card", has_text=name)


def test_from_a_folder_to_predicts_table(cli, desk, url, page, tmp_path, monkeypatch):
    folder = shutil.copytree(desk / "files", tmp_path / "=new")
    shutil.copytree(desk / "photos", folder / "sorted")
    shutil.copytree(desk / "photos" / AWKWARD_NAMES[2], folder / "more")
    shutil.copy(folder / "turned.jpg", folder / "no suffix")
    shutil.copy(folder / "turned.jpg", folder / "._turned.jpg")
    (folder / "notes.txt").write_text("notes")
    expected = predicted(cli, desk / "<b>model", folder, monkeypatch)
    records = [json.loads(line) for line in cli.out.splitlines()]

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(url)
    results = json.loads((desk / "<b>model/run.json").read_text())["results"]
    assert page.inner_text("h1") == "<b>model" and str(desk) not in page.content()
    assert sorted(page.locator("#classes li").all_inner_texts()) == sorted(AWKWARD_NAMES)
    assert all(f"{each:.1%}" in page.inner_text("#score") for each in results["accuracy_interval"])

    with page.expect_file_chooser() as chooser:
        page.press("#choose-folder", "Enter")
    chooser.value.set_files(folder)
    until(page, "61 photos done; 1 could not be read")
    assert "Passed over 2 files" in page.inner_text("#passed-over")
    assert page.locator(".card").count() == 48 and page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(WOULD_WARN)
    assert sorted(saved(page), key=lambda row: row[0]) == sorted(expected, key=lambda row: row[0])
    assert not page.evaluate(WOULD_WARN)

    page.click("#later")
    assert page.locator(".card").count() == 13
    known = [record for record in records if record.get("status") in ("sure", "unsure")]
    wanted = {record["path"] for record in known if record["predictions"][0]["label"] == AWKWARD_NAMES[2]}
    page.get_by_label("Class").select_option(label=f"{AWKWARD_NAMES[2]} ({len(wanted)})")
    assert set(page.locator("figcaption").all_inner_texts()) == wanted
    page.get_by_role("button", name="Why").first.press("Enter")
    page.wait_for_selector(".enlarged[open] img")
    expect(page.locator(".enlarged[open] img")).to_have_js_property("naturalWidth", 448)
    page.keyboard.press("Escape")
    page.get_by_label("Class").select_option(index=0)
    page.get_by_label("Status").select_option("error")
    assert "truncated or damaged" in page.locator(".card").inner_text()
    assert page.outside == []


def test_no_photo_is_lost(desk, url, page, tmp_path):
    """To a second batch, a file that is too large, a full queue, or a server that is away."""
    large, unknown = tmp_path / "large.jpg", tmp_path / "unknown.png"
    large.write_bytes(bytes(MOST_BYTES + 1))
    picture(COLOURS["red"], 0).point(lambda value: 255 - value).save(unknown)
    page.add_init_script(PRETEND_CAMERA)
    page.goto(url)
    held = []
    page.route("**/predict*", lambda route: held.append(route))
    page.set_input_files("#files", [desk / "files/turned.jpg", large])
    until(page, "1 of 2 photos done; 1 could not be read")
    assert "larger than the limit of 50 MB" in card(page, "large.jpg").inner_text()
    page.set_input_files("#files", [desk / "files/phone.heic", unknown])
    while len(held) < 3:
        page.wait_for_timeout(20)
    held[0].fulfill(status=429, headers={"Retry-After": "0.01"})
    held[1].abort()
    held[2].continue_()
    while len(held) < 4:
        page.wait_for_timeout(20)
    held[3].continue_()
    until(page, "3 of 4 photos done; 1 could not be read")
    assert "The server does not answer" in page.inner_text("#fault")
    page.unroute("**/predict*")
    page.click("#resume")
    until(page, "4 photos done; 1 could not be read")
    expect(card(page, "phone.heic").locator("img")).to_have_js_property("naturalWidth", 48)
    assert "Unknown" in card(page, "unknown.png").inner_text() and "0." not in card(page, "unknown.png").inner_text()

    page.evaluate(GIVE, "drop")
    page.evaluate(GIVE, "paste")
    page.dblclick("#use-camera")
    page.evaluate("allow()")
    page.click("#shoot")
    until(page, "7 photos done; 1 could not be read")
    page.click("#use-camera")
    page.click("#close-camera")
    page.wait_for_function("() => !streams.at(-1).active")
    assert page.evaluate("streams.map((each) => each.active)") == [False, False]
    names = list(dict.fromkeys(row[0][:7] for row in saved(page)[1:]))
    assert names == ["large.j", "turned.", "phone.h", "unknown", "drop.pn", "paste.p", "camera-"]


def test_an_answer_lands_on_a_phones_screen(desk, url, page):
    page.goto(url)
    for width, height, name in (390, 660, "turned.jpg"), (844, 390, "phone.heic"), (320, 500, "broken.jpg"):
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("scrollTo(0, 0)")
        page.set_input_files("#capture", desk / "files" / name)
        expect(card(page, name).locator(".answer")).to_be_in_viewport(ratio=1, timeout=60_000)


def test_an_open_page_takes_no_answer_from_another_model(desk, page, tmp_path):
    """The other one has the same name and classes."""
    model, port = tmp_path / "model", free_port()
    tiny_model().save_pretrained(model)
    with serving(model, "127.0.0.1", port) as url:
        page.goto(url)
    tiny_model(noise=0.2).save_pretrained(model)
    with serving(model, "127.0.0.1", port):
        page.set_input_files("#files", desk / "files/turned.jpg")
        expect(page.locator("#fault")).to_contain_text("Another model now answers", timeout=60_000)
        until(page, "0 of 1 photo done")
    tiny_model().save_pretrained(model)
    with serving(model, "127.0.0.1", port):
        page.click("#resume")
        until(page, "1 photo done")


def test_several_labels(cli, desk, tagger, tagger_url, page, tmp_path, monkeypatch):
    folder = shutil.copytree(desk / "files", tmp_path / "files")
    page.goto(tagger_url)
    assert "No score came" in page.inner_text("header") and "cannot say when it is unsure" in page.inner_text("header")
    page.set_input_files("#folder", folder)
    until(page, "4 photos done; 1 could not be read")
    assert card(page, "turned.jpg").locator(".guess.applies:visible").count() == 7
    assert saved(page) == predicted(cli, tagger, folder, monkeypatch)


def test_the_page_about_the_api(url, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{url}docs")
    text = page.inner_text("body")
    assert all(each in text for each in ("POST /predict", "GET /health", "top_k", "413", "429", f"{url}predict"))
    assert asked == [f"{url}docs"]


def test_other_weights_do_not_inherit_the_score(headed, tmp_path):
    model = shutil.copytree(headed, tmp_path / "model")
    assert describe_model(model, "name")["can_abstain"]
    tiny_model().save_pretrained(model)
    described = describe_model(model, "name")
    assert described["score"] is None and not described["can_abstain"]


def test_an_optimized_model_says_what_its_score_was_measured_on(cli, hub, headed, photos, tmp_path, monkeypatch):
    def optimized(data):
        return vitkit.optimize(headed, data, max_drop=1, output=tmp_path / "fast", overwrite=True).output

    def said(source):
        html = render("pages/trying.html.jinja", describe_model(source, "name"))
        return " ".join(html.partition('id="score">')[2].partition("</p>")[0].split())

    monkeypatch.setattr(search.BudgetSearch, "_try", lambda *_: None)
    model = optimized(photos)
    assert "of the 42 photos" in said(model) and "include training photos" in said(model)

    fresh = make_photos(tmp_path / "fresh", 38)
    for learnt in photos.glob("*/*"):
        (fresh / learnt.relative_to(photos)).unlink()
    (fresh / "red/37.png").rename(fresh / "blue/mislabelled.png")
    assert "<b>98.6%</b> of the 72 photos" in said(optimized(fresh)) and "had not learnt" in said(model)
    assert "92.5% to 99.8%" in said(model)
    with hub.in_this_process():
        cli("push", model, "me/fast")
        assert said("me/fast") == said(model)

    assert "accuracy was not measured" in said(optimized(fresh / "green")) and "of the 24 photos" in said(model)
    older = shutil.copytree(model, tmp_path / "older")
    (older / "optimized.json").write_text('{"chosen": "exact", "candidates": [{"name": "exact"}]}')
    assert "No score came" in said(older)
    (model / "training_set.safetensors").unlink()
    tiny_model().save_pretrained(model)
    assert "No score came" in said(model)
