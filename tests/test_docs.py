"""Every example runs as a reader would run it: in a process of its own, from a folder of theirs."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import COLOURS, WITHOUT_VITKIT, free_port, picture, python
from huggingface_hub import ModelCard

from vitkit import Classifier
from vitkit.cli.parser import build_parser

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TAKES_MINUTES = "--model deit-", "--time-limit", "--classes", "vitkit serve"  # or never ends; only parsed
# After an example, the answer of the classifier that it has left in memory.
EPILOGUE = """
left = getattr(globals().get("trainer"), "model", None) or globals().get("model")
if type(left).__name__ == "ViTForImageClassification":
    left.eval().save_pretrained("left")
    scores = left(**left.image_processor("image.jpg", return_tensors="pt")).logits.softmax(1)[0].tolist()
    print("left", dict(zip(left.config.labels, scores)))
"""


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def commands(name):
    text = "\n".join(blocks(PAGES[name].read_text(), "bash")).replace("\\\n", "")
    return re.sub(r"[\[\]]", "", text).splitlines() + re.findall(r"(?m)^\$ vitkit .*", PAGES[name].read_text())


EXAMPLES = {
    f"{name}-{number}": code
    for name, page in PAGES.items()
    for number, code in enumerate(blocks(page.read_text(), "python"), 1)
}


@pytest.fixture
def desk(trained, photos, base, hub, tmp_path):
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
    published = folder / "lara2018/classification/dataset"
    (published / "leaf").mkdir(parents=True)
    for i in range(200):
        picture([*COLOURS.values(), (220, 220, 40), (30, 30, 30)][i % 5], i).save(published / f"leaf/{i}.jpg")
    (published / "dataset.csv").write_text("id,predominant_stress\n" + "".join(f"{i},{i % 5}\n" for i in range(200)))
    hub.put("facebook/dinov2-small", base)
    return folder


def predicted(model, desk):
    return {each["label"]: each["score"] for each in Classifier(desk / model).predict(desk / "image.jpg", 99)[0]}


def run_example(code, desk, env, model="my-model"):
    """Returns how many answers were compared with `vitkit predict`'s."""
    guard = "" if "vitkit" in code else WITHOUT_VITKIT
    lines = python("-c", guard + code + EPILOGUE, cwd=desk, env=env).stdout.splitlines()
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
def test_python_example(name, desk, hub):
    compared = run_example(EXAMPLES[name], desk, hub.env)
    assert compared or not re.search(r"pipeline\(|Classifier\(|Trainer\(", EXAMPLES[name])


def test_examples_of_a_card(desk, trained, hub):
    (desk / "my-model").rename(desk / trained.name)
    examples = blocks((trained / "README.md").read_text(), "python")
    assert [run_example(code, desk, hub.env, trained.name) for code in examples] == [1, 1]


def test_examples_of_an_exports_card(cli, desk, hub):
    for library in "transformers", "timm":
        cli("export", desk / "my-model", "--format", library, "--output", desk / library)
    (code,) = blocks((desk / "transformers/README.md").read_text(), "python")
    answer = ast.literal_eval(python("-c", WITHOUT_VITKIT + code, cwd=desk).stdout)
    # transformers resizes with torchvision, which rounds otherwise than Pillow.
    assert {each["label"]: each["score"] for each in answer} == pytest.approx(predicted("my-model", desk), abs=0.01)
    (code,) = blocks((desk / "timm/README.md").read_text(), "python")
    assert python("-c", WITHOUT_VITKIT + code, cwd=desk).stdout == "red\n"


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_commands(name, desk, hub):
    for line in commands(name):
        found = re.search(r"(?:^|-m |^\$ )vitkit (.*)", line)
        if not found:
            continue
        words = shlex.split(found[1].replace("NAME", "red"), comments=True)
        args = build_parser().parse_args(words)
        needs_more = not line.startswith("vitkit") or name == "benchmarks.md"  # a launcher, or other data
        if needs_more or any(sign in line for sign in TAKES_MINUTES):
            continue
        if args.command == "train":
            shutil.rmtree(desk / args.output, ignore_errors=True)
        if args.command == "explain":  # Its optional flags exclude each other.
            words = words[: words.index("--method")]
        output = python("-m", "vitkit", *words, cwd=desk, env=hub.env).stdout
        if args.command == "predict":
            assert "red/0.png: red " in output


def test_the_notebook(desk, hub, monkeypatch):
    text = (ROOT / "docs/walkthrough.ipynb").read_text().replace('repo = \\"\\"', 'repo = \\"me/leaves\\"')
    notebook = nbformat.reads(text.replace('\\"--json\\"', f'\\"--json\\", \\"--port={free_port()}\\"'), 4)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    nbclient.execute(notebook, cwd=desk, timeout=240)
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert re.search(r"Left out [1-9].*accuracy +100.0%.*http://127.0.0.1", shown)
    assert list(desk.glob("sorted/rust/*.jpg")) and "app.py" in hub.repos["spaces/me/leaves"]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / (target or name)
        assert file.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in file.read_text().lower().replace("-", " ")


def test_architecture_card_has_metadata():
    assert ModelCard.load(ROOT / "model_card.md").data.license == "apache-2.0"
