"""One declaration gives the keyword, the flag, the help and the check."""

import inspect
import json
import pydoc
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import python

import vitkit
from vitkit.api.arguments import COMMANDS
from vitkit.api.learning import TrainArgs
from vitkit.cli.parser import build_parser
from vitkit.training.recipe import get_recipe


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_a_keyword(command):
    actions = build_parser()._subparsers._group_actions[0].choices[command]._actions
    flags = {flag[2:].replace("-", "_") for action in actions for flag in action.option_strings if flag[1] == "-"}
    arguments = [action.dest for action in actions if not action.option_strings]
    function = getattr(vitkit, command)
    names = list(inspect.signature(function).parameters)
    assert names[: len(arguments)] == arguments
    assert set(names[len(arguments) :]) == flags - {
        "help",
        "json",
        "public",
        "no_abstain",
        "no_compile",
        "no_flip",
        "no_pad",
    }
    assert all(f"    {name}: " in pydoc.render_doc(function) for name in names)


def test_there_are_sixteen_commands():
    names = "cache calibrate demo embed evaluate explain export inspect optimize predict push refresh review serve"
    assert sorted(COMMANDS) == [*names.split(), "tokens", "train"]


def test_a_misspelt_or_missing_keyword_is_a_type_error():
    for name in "epochz", "lr", "no_flip", "unlabeled", "given", "started":
        with pytest.raises(TypeError, match=name):
            vitkit.train("photos", **{name: 1})
    with pytest.raises(TypeError, match="output"):
        vitkit.export("model", format="onnx")


def test_mypy_sees_the_keywords(tmp_path):
    program = """import vitkit
from pathlib import Path
print(vitkit.train(data=Path("a"), output="b", model=Path("m"), classes="a,b", label_column="c").method.upper())
vitkit.train("a", epochz=3)
vitkit.evaluate("m", "a", batch_size="many")
vitkit.export("m", format="onnx", output="o").difference
"""
    (tmp_path / "program.py").write_text(program)
    # Only the light modules are followed, which takes a second where torch would take a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\nignore_missing_imports = True\n"
        "[mypy-vitkit,vitkit.api.*,vitkit.results.*,vitkit.*.options,vitkit.*.common_options,vitkit.training.settings]\n"
        "follow_imports = silent\n"
    )
    env = {"MYPYPATH": str(Path(vitkit.__file__).parents[1])}
    said = python("-m", "mypy", "--no-site-packages", "program.py", cwd=tmp_path, env=env, check=False).stdout
    errors = re.findall(r"program.py:(\d): error.*\[(.*)\]", said)
    assert errors == [("4", "call-arg"), ("5", "arg-type"), ("6", "attr-defined")], said


@pytest.mark.parametrize(
    ("command", "arguments", "name", "value"),
    [
        ("train", ["photos"], "epochs", 0),
        ("train", ["photos"], "epochs", 1.5),
        ("train", ["photos"], "learning_rate", float("nan")),
        ("train", ["photos"], "cache_gib", float("inf")),
        ("train", ["photos"], "bit_depth", 17),
        ("train", ["photos"], "target_accuracy", 95.0),
        ("train", ["photos"], "method", "best"),
        ("train", ["photos"], "model", ""),
        ("predict", ["model", "photos"], "top_k", "few"),
        ("evaluate", ["model", "photos"], "precision", "fp4"),
        ("serve", ["model"], "port", 65536),
    ],
)
def test_python_and_the_command_refuse_a_value_in_the_same_words(cli, command, arguments, name, value):
    flag = f"--{name.replace('_', '-')}"
    with pytest.raises(ValueError, match=f"{flag} is .*; it must be") as refusal:
        getattr(vitkit, command)(*arguments, **{name: value})
    output = ["--output", "unused"] if command == "train" else []
    assert cli(command, *arguments, *output, flag, value, fails=True) == f"vitkit: error: {refusal.value}"


def test_values_take_one_form():
    for size in 32, "32", (32, 32), np.int64(32), ["32x32"]:
        assert TrainArgs.of({"image_size": size}).image_size == [32, 32]
    given = TrainArgs.of({"seed": np.int64(3), "flip": np.False_, "data": (Path("a"), "b"), "method": None}).given
    assert json.loads(json.dumps(given)) == {"seed": 3, "flip": False, "data": ["a", "b"]}
    for values in {"overwrite": "no"}, {"epochs": True}, {"image_size": 22.4}, {"data": ["a", ""]}:
        with pytest.raises(ValueError, match="it must be"):
            TrainArgs.of(values)


@pytest.mark.parametrize("change", [{"warmup": 1}, {"crop": 0}, {"epochs": "3"}, {"muon": None}, {"flip": "yes"}])
def test_a_recipe_is_checked(change):
    with pytest.raises(ValueError, match=f"the setting {next(iter(change))} is"):
        get_recipe(change)


def test_a_default_that_is_given_changes_an_earlier_run(photos, base, tmp_path):
    def settings(name, *data, **options):
        vitkit.train(*data, output=tmp_path / name, **options)
        return json.loads((tmp_path / name / "run.json").read_text())["settings"]

    first = settings("first", photos, model=base, seed=5, target_accuracy=0.9, exact_labels=True)
    assert settings("second", settings=tmp_path / "first/run.json", seed=0) == first | {"seed": 0}
