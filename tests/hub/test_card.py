"""What a card says, on disk, in an export and on the Hub. release_card.md is as the last release wrote it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import marked
from huggingface_hub import ModelCard

import vitkit
from vitkit.hub import card_text, earlier_cards, lineage
from vitkit.hub.card import for_repository
from vitkit.hub.card_text import use_section
from vitkit.hub.scores import StoredScores
from vitkit.support.ownership import SCORES_FILE

RELEASE = Path(__file__).with_name("release_card.md").read_text()
HOME = Path(__file__).parents[1] / "format_2/model"  # of the same release


def folder_with_card(folder, metadata):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "README.md").write_text(f"---\n{json.dumps(metadata)}\n---\n")


def test_a_card_names_nothing_local(base, photos, headed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Each of these paths could be a Hub id.
    shutil.copytree(photos, "secret/secret-photos")
    shutil.copytree(headed, "secret/secret-teacher")
    shutil.copytree(base, "secret/secret-base")
    folder_with_card("secret/secret-base", {"base_model": "secret/secret-older", "license": "mit"})
    folder_with_card("secret/secret-older", {"base_model": "maker/gated"})
    vitkit.train("secret/secret-photos", "hush", model="secret/secret-base", teacher="secret/secret-teacher")
    card = Path("hush/README.md").read_text()
    assert "secret" not in card and "sends nothing else of that file" in card
    pushed = for_repository(card, "me/leaves", Path("hush"))
    assert "hush" not in pushed and "\n# leaves\n" in pushed and 'repo = "me/leaves"' in pushed
    metadata = ModelCard(pushed).data
    assert (metadata.base_model, metadata.license, metadata.model_name) == ("maker/gated", "mit", "leaves")
    assert for_repository(pushed, "me/leaves", Path("hush")) == pushed


@pytest.mark.parametrize(
    ("stated", "kept"),
    [
        ("maker/vit", ["maker/vit"]),
        (["maker/vit", "/home/ann/gone", "./gone", "gone", "C:\\gone", "~/gone", "a/b/c"], ["maker/vit"]),
        ("models/bare", []),
        ("models/self", []),
        ("hf/models--maker--vit/snapshots/abc", ["maker/vit"]),
    ],
)
def test_only_hub_models_are_bases(tmp_path, stated, kept):
    for name in "models/bare", "models/self/checkpoint-5", "hf/models--maker--vit/snapshots/abc":
        (tmp_path / name).mkdir(parents=True)
    folder_with_card(tmp_path / "models/self", {"base_model": stated})
    for source in "models/self", "models/self/checkpoint-5":
        assert lineage.lineage_of(str(tmp_path / source), tmp_path).base_models == kept


@pytest.mark.parametrize("saved", ["\ufeff---\r\nbase_model: a/b\r\n---\r\n# Title\r\n", "---\nbase_model: a/b\n---"])
def test_metadata_is_read_as_editors_save_it(tmp_path, saved):
    (tmp_path / "README.md").write_bytes(saved.encode())
    assert card_text.card_metadata(tmp_path) == {"base_model": "a/b"}
    for content, says in (saved.encode("utf-16"), "is not in UTF-8"), (b"---\n[\n---\n", "is not valid YAML"):
        (tmp_path / "README.md").write_bytes(content)
        with pytest.raises(ValueError, match=f"README.md {says}"):
            card_text.card_metadata(tmp_path)


def test_an_outage_costs_neither_the_run_nor_word_of_the_licence(base, photos, tmp_path, monkeypatch, caplog):
    def unavailable(source, name):
        raise OSError(f"the Hub answered 503 for {name} of {source}")

    monkeypatch.setattr(card_text, "find_file", unavailable)
    assert lineage.lineage_of("maker/vit", tmp_path).base_models == ["maker/vit"]
    assert "503" in caplog.text and "licence is missing" in caplog.text
    card = (vitkit.train(photos, tmp_path, model=base).output / "README.md").read_text()
    assert "card could not be read" in card


def test_the_releases_card_is_pushed_without_local_names_or_its_example():
    pushed = for_repository(RELEASE, "me/leaves", HOME)
    assert "coffee" not in pushed and "starting from facebook/dinov2-small." in pushed
    assert (
        use_section("vitkit", "me/leaves").partition("```\n\n")[2] in pushed
        and "sends nothing else of that file" in pushed
    )
    assert [each.metric_value for each in ModelCard(pushed).data.eval_results] == [0.76, 0.7534]

    local = RELEASE.replace("base_model: facebook/dinov2-small", "base_model: /home/ann/secret")
    local = local.replace("facebook/dinov2-small", r"secret\_v1.2 b").replace("| seed", "| teacher | secret |\n| seed")
    local = local.replace("name: coffee-few.csv", "name: a_secret (2)").replace("coffee-few.csv", r"a\_secret \(2\)")
    assert "secret" not in for_repository(local, "me/leaves", HOME)
    optimized = '# secret, optimised\n\n`vitkit optimize` chose **int8**\n\n```python\nrepo = "hush"\n```\n'
    assert not re.search("secret|hush", for_repository(optimized, "me/leaves", HOME))


def test_the_releases_example_is_replaced_unless_it_was_edited(monkeypatch):
    monkeypatch.setattr(earlier_cards, "use_section_of", lambda *_: "```python\nclassify()\n```\n\nA better example.\n")
    pushed = for_repository(RELEASE, "me/leaves", HOME)
    assert "```\n\nA better example.\n\n## Results" in pushed and not re.search("Trainer|To fine-tune", pushed)
    assert "A better" not in for_repository(RELEASE.replace("epochs=1", "epochs=9"), "me/leaves", HOME)


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("# coffee\n", "# Diseases of coffee\n"),
        ("- name: coffee\n", "- name: Leaf doctor\n"),
        ("name: coffee-few.csv", "name: Leaves from Brazil"),
        ("images of coffee-few.csv.", "images of leaves in my garden."),
        ("## Limits", 'I like coffee.\n\n```python\nrepo = "other/model"\n```\n\n## Limits'),
        ("license: apache-2.0\n", "license: apache-2.0\nlanguage: pt\n"),
    ],
)
def test_what_a_person_typed_stays(written, typed):
    pushed = for_repository(RELEASE.replace(written, typed), "me/leaves", HOME)
    assert typed in pushed and "coffee" not in pushed.replace(typed, "")


@pytest.fixture(scope="module")
def summarising(tmp_path_factory, base):
    return vitkit.train(marked(80), tmp_path_factory.mktemp("models") / "marks", model=base)


@pytest.mark.parametrize(
    ("library", "lacking"), [("transformers", SCORES_FILE), ("timm", "run.json")], ids=["of 0.3", "pushed"]
)
def test_a_lost_head_needs_a_flag_and_leaves_only_its_own_score(summarising, cli, tmp_path, library, lacking):
    source, out = shutil.copytree(summarising.output, tmp_path / "model"), tmp_path / "out"
    (source / lacking).unlink()
    whole, plain = (summarising.metrics[key] for key in ("accuracy", "plain_head_accuracy"))
    refusal = cli("export", source, "--format", library, "--output", out, fails=True)
    assert all(part in refusal for part in (f"{whole:.1%}", f"{plain:.1%}", "--plain-head", "standalone"))
    assert not out.exists()
    cli("export", source, "--format", library, "--output", out, "--plain-head")
    card = ModelCard.load(out / "README.md")
    assert re.findall(r"\d+\.\d%", card.text) == [f"{plain:.1%}"] and "| marked | 40 | 40 |\n" in card.text
    assert [each.metric_value for each in card.data.eval_results] == [pytest.approx(plain, abs=1e-3)]
    assert not list(out.glob("*.png")) and "abstain" not in card.text
    assert StoredScores.of_model(out).accuracy == pytest.approx(plain, abs=1e-3)


def test_a_slight_loss_needs_no_flag_and_an_unknown_one_does(summarising, cli, tmp_path):
    source = shutil.copytree(summarising.output, tmp_path / "model")
    StoredScores(accuracy=0.9, plain_head_accuracy=0.89).save(source)
    cli("export", source, "--format", "transformers", "--output", tmp_path / "slight")
    for name in "run.json", SCORES_FILE:
        (source / name).unlink()
    command = "export", source, "--format", "transformers", "--output", tmp_path / "out", "--overwrite"
    for text in RELEASE, RELEASE.partition("# coffee")[0] + "My model gets 76.0% right.\n":
        (source / "README.md").write_text(text)
        assert "has no score of its own" in cli(*command, fails=True)
        cli(*command, "--plain-head")
        card = (tmp_path / "out/README.md").read_text()
        assert "not been scored" in card and "apache-2.0" in card and not re.search(r"76|\d%|coffee", card)
