"""A saved model as a stranger meets it. scripts/check_transformers.sh repeats this on older transformers."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import WITHOUT_VITKIT, perturb, picture, python, tiny_model, weights
from safetensors.torch import save_file

from vitkit import Classifier, ViTForImageClassification, VitkitImageProcessor, ViTModel

OLDER_LIBRARIES = os.environ.get("OLDER_LIBRARIES")  # a folder to put ahead of the installed ones
FIRST_MODELING = (
    "The transformers classes: ViTModel, ViTForImageClassification and ViTBackbone, all on the blocks of vit.py."
)
NAMES = {0: "cat", 1: "dog", 2: "fox"}


def case(name, *arguments, **options):
    return name, [str(argument) for argument in arguments], options


@pytest.fixture
def hub(forked):
    return forked.hub


@pytest.fixture
def stranger(forked, hub, tmp_path):
    """Runs cases of loading_cases.py in a folder with the models `first` and `second`, which the Hub has too."""
    picture((200, 90, 30), 0).save(tmp_path / "image.png")
    first = tiny_model(id2label=NAMES)
    first.image_processor = VitkitImageProcessor({"shortest_edge": 18}, 16, image_mean=[0.3] * 3)
    first.save_pretrained(tmp_path / "first")
    tiny_model(0.3, id2label=NAMES).save_pretrained(tmp_path / "second", max_shard_size="20KB")
    hub.put("me/model", tmp_path / "second", tag="old")
    hub.put("me/model", tmp_path / "first")

    def run(cases, vitkit="no", **env):
        program = "-c", Path(__file__).with_name("loading_cases.py").read_text(), json.dumps(cases), vitkit
        if OLDER_LIBRARIES:
            env["PYTHONPATH"] = OLDER_LIBRARIES
        if env:  # The libraries must load anew.
            python(*program, env=hub.env | env, cwd=tmp_path)
        else:
            forked(*program)
        return json.loads((tmp_path / "outcomes.json").read_text())

    def expect(answers, **options):
        """`answers` pairs each case with the folder whose `vitkit predict` it must equal."""
        outcomes = run([each for each, _ in answers], **options)
        for (each, folder), outcome in zip(answers, outcomes, strict=True):
            assert "error" not in outcome, f"{each}\n{outcome['error']}"
            (expected,) = Classifier(tmp_path / folder).predict(tmp_path / "image.png")
            assert outcome["scores"] == pytest.approx({e["label"]: e["score"] for e in expected}, abs=1e-5), each

    run.expect = expect
    return run


@pytest.mark.parametrize("vitkit", ["no"] if OLDER_LIBRARIES else ["no", "imported"])
def test_every_way_of_loading_gives_predicts_answer(stranger, hub, tmp_path, vitkit):
    shutil.copytree(tmp_path / "second", shutil.copytree(tmp_path / "first", tmp_path / "nested") / "inner")
    hub.put("me/nested", tmp_path / "nested")
    ways = "classify", "auto", "encoders", "backbone", "with_config"
    answers = [(case(way, source), "first") for source in ("first", tmp_path / "first", "me/model") for way in ways]
    answers += [
        (case("classify", "./first/"), "first"),
        (case("classify", "first", device_map="cpu"), "first"),
        (case("auto", "first", dtype="auto", device_map="auto", local_files_only=True, revision="main"), "first"),
        (case("auto", "me/model", revision="old"), "second"),
        (case("classify", "me/model", revision="old"), "second"),
        (case("auto", "nested", subfolder="inner"), "second"),
        (case("auto", "me/nested", subfolder="inner"), "second"),
        (case("with_config", "second", "first"), "second"),
        (case("with_config_and_no_trust", "first"), "first"),
        (case("after", "first", "second"), "second"),
        (case("after", "second", "me/model"), "first"),
        (case("by_class_name", "first"), "first"),
        (case("saved_again", "first"), "first"),
    ]
    stranger.expect(answers, vitkit=vitkit)
    hub.repos.clear()
    cached = [case("classify", "me/model"), case("auto", "me/model", local_files_only=True)]
    stranger.expect([(each, "first") for each in cached], vitkit=vitkit, HF_HUB_OFFLINE="1")


def edit_config(folder, drop=None, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config.pop(drop, None)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, change):
    state = {key: change(key, value.clone()) for key, value in weights(folder).items()}
    save_file({key: value for key, value in state.items() if value is not None}, folder / "model.safetensors")


DAMAGE = {  # what the error must say: how to cause it
    "1 missing": lambda folder: edit_weights(folder, lambda key, value: None if "1.fc1.bias" in key else value),
    "2 missing": lambda folder: edit_weights(folder, lambda key, value: None if "classifier" in key else value),
    "not finite": lambda folder: edit_weights(folder, lambda key, value: value * torch.nan),
    "no head": lambda folder: ViTModel.from_pretrained(folder).save_pretrained(folder),
    "no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "modeling.py": lambda folder: (folder / "modeling.py").unlink(),
    "network.py": lambda folder: (folder / "network.py").unlink(),
    "lost num_attention_heads": lambda folder: edit_config(folder, drop="num_attention_heads"),
    "pooling='max'": lambda folder: edit_config(folder, pooling="max"),
    "wrongly shaped": lambda folder: edit_config(folder, intermediate_size=48),
    "JSON": lambda folder: (folder / "config.json").write_text("{"),
}


def test_no_failure_ends_in_an_answer(stranger, tmp_path):
    for i, damage in enumerate(DAMAGE.values()):
        damage(shutil.copytree(tmp_path / "first", tmp_path / f"damaged{i}"))
    outcomes = stranger([case("classify", f"damaged{i}") for i in range(len(DAMAGE))])
    for says, outcome in zip(DAMAGE, outcomes, strict=True):
        assert says in outcome.get("error", ""), outcome


def test_transformers_own_classes_refuse_it(stranger, cli, tmp_path):
    cli("refresh", shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "old"))
    names = "ViTForImageClassification", "ViTModel", "SiglipForImageClassification"
    for outcome in stranger(
        [case("built_in", source, name) for source in ("first", "me/model", "old") for name in names]
    ):
        assert "this is a vitkit model" in outcome["error"]


def test_a_config_that_leads_to_transformers_own_vit_still_gets_ours(stranger, tmp_path):
    folder = shutil.copytree(tmp_path / "first", tmp_path / "misled")
    edit_config(folder, auto_map={"AutoConfig": "modeling.ViTConfig"}, architectures=["ViTForImageClassification"])
    stranger.expect([(case("classify", "misled"), "first")])


def test_an_adapter_is_applied(stranger, hub, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["qkv", "fc1"], modules_to_save=["classifier"])
    adapted = peft.get_peft_model(ViTForImageClassification.from_pretrained(tmp_path / "first"), lora)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            perturb(torch.nn.ParameterList([parameter]))
    adapted.save_pretrained(tmp_path / "alone")
    adapted.save_pretrained(shutil.copytree(tmp_path / "first", tmp_path / "beside"))
    adapted.peft_config["default"].base_model_name_or_path = "me/model"
    adapted.save_pretrained(tmp_path / "for-hub", save_embedding_layers=False)
    hub.put("me/adapter", tmp_path / "for-hub")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    sources = "alone", "beside", "me/adapter"
    stranger.expect([(case(way, source), "merged") for source in sources for way in ("classify", "adapted")])


def test_a_models_own_code_does_not_save_over_a_project(stranger, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/configuration.py").write_text("mine")
    parts = "model", "config", "processor"
    for outcome in stranger([case("saved_in", "first", part, "project") for part in parts]):
        assert "holds configuration.py, which vitkit did not write" in outcome["error"]
    assert {file.name: file.read_text() for file in (tmp_path / "project").iterdir()} == {"configuration.py": "mine"}


def test_too_old_a_transformers_gets_one_line(stranger, tmp_path):
    code = "import transformers as hf; hf.AutoConfig; hf.__version__ = '4.56.2'\n"
    code += "hf.AutoConfig.from_pretrained('first', trust_remote_code=True)"
    done = python("-c", WITHOUT_VITKIT + code, cwd=tmp_path, check=False, env={"HF_HOME": str(tmp_path / "home")})
    assert 'pip install --upgrade "transformers>=4.57"' in done.stderr.splitlines()[-1]


def test_refresh_mends_a_folder_of_the_first_release(stranger, cli, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "old")
    edit_config(folder, optimized_precision="fp32")
    (folder / "modeling.py").write_text(f'"""{FIRST_MODELING}"""\nraise ImportError("the old code")')
    (folder / "notes.py").write_text("mine")
    shutil.copytree(folder, tmp_path / "before")
    shutil.copytree(tmp_path / "before", folder / "checkpoint-3")
    assert len(cli("refresh", folder)["refreshed"]) == 2
    stranger.expect([(case("classify", source), "before") for source in ("old", "old/checkpoint-3")])
    for name in "model.safetensors", "notes.py":
        assert (folder / name).read_bytes() == (tmp_path / "before" / name).read_bytes()
    assert json.loads((folder / "config.json").read_text())["optimized_precision"] == "fp32"

    (tmp_path / "before/weights.py").write_text("mine")
    assert "weights.py, which vitkit did not write" in cli("refresh", tmp_path / "before", fails=True)
    edit_config(folder, format_version=99)
    assert "upgrade vitkit" in cli("refresh", folder, fails=True)
    edit_config(folder, model_type="vit")
    assert "not saved by vitkit" in cli("refresh", folder, fails=True)
