import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from vitkit.cli.parser import build_parser
from vitkit.repository import SHIPPED

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.S)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, trained, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "my-model")
    shutil.copytree(photos, "photos")
    shutil.copy(photos / "red/0.png", "image.jpg")
    exec("\n".join(blocks(name, "python")), {})


@pytest.mark.parametrize("name", PAGES)
def test_commands_parse_and_links_lead_somewhere(name):
    for block in blocks(name, "bash"):
        for command in re.findall(r"(?m)(?:^|-m )vitkit (.*)", block.replace("\\\n", "")):
            build_parser().parse_args(shlex.split(re.sub(r"[\[\]]", "", command), comments=True))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / (target or name)
        assert file.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in file.read_text().lower()


def test_architecture_card_has_metadata():
    assert ModelCard.load(ROOT / "model_card.md").data.license == "apache-2.0"


def test_imports_run_one_way():
    layers = ["data", "checkpoints", "inference", "training", "cli"]
    for file in ROOT.glob("vitkit/**/*.py"):
        imports = [
            node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom) and node.level
        ]
        if file.parent.name in layers:
            above = layers[layers.index(file.parent.name) + 1 :]
            assert not [
                node.module for node in imports if node.level == 2 and str(node.module).split(".")[0] in above
            ], file
        elif file.name in SHIPPED:
            assert {f"{node.module}.py" for node in imports} <= set(SHIPPED), file
