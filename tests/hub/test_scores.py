"""A model's scores are data, wherever the model goes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import tiny_model

from vitkit.hub.exported_card import copy_card
from vitkit.hub.scores import StoredScores
from vitkit.pages.rendering import render
from vitkit.pages.trying import describe_model
from vitkit.results.scores import Scores
from vitkit.support.ownership import SCORES_FILE

RELEASED = Path(__file__).parents[1] / "format_2/model"


def said(source):
    html = render("pages/trying.html.jinja", describe_model(source, "name"))
    return " ".join(html.partition('id="score">')[2].partition("</p>")[0].split())


@pytest.fixture
def model(headed, tmp_path):
    return shutil.copytree(headed, tmp_path / "model")


def test_a_pushed_model_has_its_scores_whatever_its_card_says(cli, hub, model):
    results = json.loads((model / "run.json").read_text())["results"]
    (model / "README.md").write_text("# Mine\n")
    with hub.in_this_process():
        cli("push", model, "me/x")
        assert StoredScores.of_model("me/x") == StoredScores.of(Scores.of_record(results))
        assert said("me/x") == said(model) and f"interval {results['accuracy_interval'][0]:.1%} to" in said(model)


def test_a_push_sends_only_what_the_card_says(cli, hub, model):
    stored = json.loads((model / SCORES_FILE).read_text())
    (model / SCORES_FILE).write_text(json.dumps(stored | {"output": str(model)}))
    with hub.in_this_process():
        cli("push", model, "me/x")
    assert json.loads(hub.repos["me/x"][SCORES_FILE]) == stored
    assert stored.keys() == {"accuracy", "accuracy_interval", "plain_head_accuracy", "scored_on", "notes"}


def test_other_weights_are_not_sent_with_the_scores(cli, hub, model):
    tiny_model().save_pretrained(model)
    with hub.in_this_process():
        assert SCORES_FILE not in cli("push", model, "me/x")["files"]


def test_a_releases_model_has_its_score_at_home_in_a_copy_and_on_the_hub(tmp_path):
    assert "<b>96.7%</b> of 60 training photos" in said(RELEASED) and "88.6% to 99.1%)." in said(RELEASED)
    copy_card(RELEASED, tmp_path)
    assert StoredScores.of_model(tmp_path) == StoredScores.of_model(RELEASED)
    pushed = shutil.copytree(RELEASED, tmp_path / "pushed", ignore=shutil.ignore_patterns("run.json"))
    assert "<b>96.7%</b> of the photos that it was scored on. Its card says" in said(pushed)


@pytest.mark.parametrize(
    ("written", "typed"), [("- vitkit\n", ""), ("0.9667", "96.67"), ("0.9667", "high"), ("tags:", "[")]
)
def test_other_metadata_is_no_score(tmp_path, written, typed):
    (tmp_path / "README.md").write_text((RELEASED / "README.md").read_text().replace(written, typed))
    assert StoredScores.of_model(tmp_path) is None


def test_damaged_scores_are_named(tmp_path):
    (tmp_path / SCORES_FILE).write_text('{"accuracy": "high"}')
    with pytest.raises(ValueError, match=f"{SCORES_FILE} is damaged"):
        StoredScores.of_model(tmp_path)
