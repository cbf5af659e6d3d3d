"""Every example runs as a reader would run it: in a process of its own, from a folder of theirs."""

import ast
import json
import re
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
from datasets import Dataset, Image
from helpers import COLOURS, WITHOUT_VITKIT, free_port, picture, save_towers
from huggingface_hub import ModelCard

from vitkit import Classifier
from vitkit.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
STAND_INS = {
    "NAME": "red",
    "cat,dog": "red,green,blue",
    "--model deit-small": "--epochs 1 --model deit-pico-28",
    "--model deit-base": "--epochs 1 --model deit-pico-28",
    "/shared/": "",
    "PHOTOS": "photos",
    "SETS/coffee-few.csv": "leaves",
    "SETS/coffee": "leaves",
    "test-parts/": "other-photos/",
    "parts/": "photos/",
    "--normal good": "--normal red",
    "defect=": "blue=",
}
# Runs `vitkit serve`, fetches its page, and presses Ctrl+C.
VISIT = """
import os, signal, sys, threading, time, httpx
from vitkit.cli import main

def visit():
    while True:
        time.sleep(1)
        try:
            print("visited:", httpx.get(f"http://127.0.0.1:{sys.argv[-1]}", trust_env=False, timeout=60).status_code)
            time.sleep(2)
            return os.kill(os.getpid(), signal.SIGINT)
        except httpx.ConnectError:
            pass

threading.Thread(target=visit, daemon=True).start()
main(sys.argv[1:])
"""
# After an example, the answer of the classifier that it has left in memory.
EPILOGUE = """
left = getattr(globals().get("trainer"), "model", None) or globals().get("model")
if type(left).__name__ == "VitkitForImageClassification":
    left.eval().save_pretrained("left")
    scores = left(**left.image_processor("image.jpg", return_tensors="pt")).logits.softmax(1)[0].tolist()
    print("left", dict(zip(left.config.labels, scores)))
"""


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def commands(name):
    """What follows `vitkit` in each. A launcher is left out; tests/training/ starts several processes."""
    text = "\n".join(blocks(PAGES[name].read_text(), "(?:bash|console)")).replace("\\\n", "")
    return re.findall(r"(?m)(?:^|-m |^\$ )vitkit (.*)", re.sub(r"[\[\]]", "", text))


EXAMPLES = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, code in enumerate(blocks(page.read_text(), "python"), 1)
}


@pytest.fixture
def desk(trained, photos, base, forked, tmp_path):
    """What the examples speak of. Small models stand in for those that they would download."""
    folder = tmp_path / "desk"
    shutil.copytree(trained, folder / "my-model")
    for name in "photos", "new-photos", "test-photos":
        shutil.copytree(photos, folder / name)
    for name, colour in COLOURS.items():
        (folder / "other-photos" / name).mkdir(parents=True)
        for i in range(5):
            picture(colour, 500 + i).save(folder / f"other-photos/{name}/{i}.png")
    shutil.copy(photos / "red/0.png", folder / "image.jpg")
    grades = (f"{file},{list(COLOURS).index(file.parent.name)}" for file in folder.glob("photos/*/*"))
    (folder / "grades.csv").write_text("\n".join(["file,grade", *grades]))
    published = folder / "lara2018/classification/dataset"
    (published / "leaf").mkdir(parents=True)
    for i in range(200):
        picture([*COLOURS.values(), (220, 220, 40), (30, 30, 30)][i % 5], i).save(published / f"leaf/{i}.jpg")
    (published / "dataset.csv").write_text("id,predominant_stress\n" + "".join(f"{i},{i % 5}\n" for i in range(200)))
    forked.hub.put("facebook/dinov2-small", base)
    forked.hub.put("google/siglip2-base-patch16-224", save_towers(tmp_path / "towers", "siglip"))
    return folder


def predicted(model, desk):
    return {each["label"]: each["score"] for each in Classifier(desk / model).predict(desk / "image.jpg", 99)[0]}


def run_example(code, desk, forked, model="my-model"):
    """Returns how many answers were compared with `vitkit predict`'s."""
    guard = "" if "vitkit" in code else WITHOUT_VITKIT
    lines = forked("-c", guard + code + EPILOGUE, cwd=desk).stdout.splitlines()
    compared = 0
    for line in lines:
        printed = dict(re.findall(r"'label': '(.*?)', 'score': ([\d.e-]+)", line))
        if line.startswith("left "):
            assert ast.literal_eval(line[5:]) == pytest.approx(predicted("left", desk), abs=1e-5)
        elif printed:
            expected = {label: predicted(model, desk)[label] for label in printed}
            assert {label: float(score) for label, score in printed.items()} == pytest.approx(expected, abs=1e-4)
        compared += line.startswith("left ") or bool(printed)
    return compared


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_example(name, desk, forked):
    compared = run_example(EXAMPLES[name], desk, forked)
    assert compared or not re.search(r"pipeline\(|Classifier\(|Trainer\(", EXAMPLES[name])


def test_examples_of_a_card(desk, trained, forked):
    (desk / "my-model").rename(desk / trained.name)
    examples = blocks((trained / "README.md").read_text(), "python")
    assert [run_example(code, desk, forked, trained.name) for code in examples] == [1, 1]


def test_examples_of_an_exports_card(cli, desk, forked):
    for library in "transformers", "timm":
        cli("export", desk / "my-model", "--format", library, "--output", desk / library)
    (code,) = blocks((desk / "transformers/README.md").read_text(), "python")
    answer = ast.literal_eval(forked("-c", WITHOUT_VITKIT + code, cwd=desk).stdout)
    # transformers resizes with torchvision, which rounds otherwise than Pillow.
    assert {each["label"]: each["score"] for each in answer} == pytest.approx(predicted("my-model", desk), abs=0.01)
    (code,) = blocks((desk / "timm/README.md").read_text(), "python")
    assert forked("-c", WITHOUT_VITKIT + code, cwd=desk).stdout == "red\n"


def stock_the_hub(hub, desk):
    """With the other models and the dataset that the commands name."""
    for name in "microsoft/resnet-50", "timm/regnety_160.deit_in1k", "google/vit-base-patch16-224":
        hub.put(name, desk / "my-model")
    files = sorted(desk.glob("photos/*/*"))
    rows = {"image": [{"bytes": file.read_bytes()} for file in files], "label": [file.parent.name for file in files]}
    Dataset.from_dict(rows).cast_column("image", Image()).to_parquet(desk / "imagenet/train.parquet")
    hub.put("ILSVRC/imagenet-1k", desk / "imagenet")


def add_leaves(desk, forked):
    """What the walkthrough's reader has: its folders, a saved review, and new photos."""
    forked("-c", EXAMPLES["walkthrough.md-1"], cwd=desk)
    rows = [{"file": str(file.relative_to(desk)), "label": file.parent.name} for file in desk.glob("leaves/train/*/*")]
    (desk / "reviewed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copytree(desk / "leaves/test/rust", desk / "new")


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_commands(name, desk, forked):
    stock_the_hub(forked.hub, desk)
    if name in ("walkthrough.md", "benchmarks.md"):
        add_leaves(desk, forked)
    for line in commands(name):
        for shown, small in STAND_INS.items():
            line = line.replace(shown, small)
        words = shlex.split(line, comments=True)
        args = build_parser().parse_args(words)
        if args.command in ("train", "optimize") and "--overwrite" not in words:
            shutil.rmtree(desk / args.output, ignore_errors=True)
        if args.command == "explain":  # Its optional flags exclude each other.
            words = words[: words.index("--method")]
        if args.command == "serve":
            words = words[: words.index("--port")] if "--port" in words else words
            assert "visited: 200" in forked("-c", VISIT, *words, "--port", free_port(), cwd=desk).stdout
            continue
        output = forked("-m", "vitkit", *words, cwd=desk).stdout
        if args.command == "predict" and not args.output:
            assert re.search(r"red/0.png: red |\.jpg: rust ", output)


def test_the_notebook(desk, forked, monkeypatch):
    hub = forked.hub
    text = (ROOT / "docs/walkthrough.ipynb").read_text().replace('repo = \\"\\"', 'repo = \\"me/leaves\\"')
    notebook = nbformat.reads(text.replace("port=7860", f"port={free_port()}"), 4)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    nbclient.execute(notebook, cwd=desk, timeout=240)
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert re.search(r"Left out [1-9].*accuracy +100.0%.*http://127.0.0.1", shown)
    assert list(desk.glob("sorted/rust/*.jpg")) and "index.html" in hub.repos["spaces/me/leaves"]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / (target or name)
        assert file.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in file.read_text().lower().replace("-", " ")


def test_architecture_card_has_metadata():
    assert ModelCard.load(ROOT / "model_card.md").data.license == "apache-2.0"
