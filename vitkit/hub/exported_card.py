"""The card of a model's copy, in vitkit's format or another library's."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..repository import find_file
from ..results.scores import Scores
from ..support.ownership import CARD, CONFUSION_CHART, CURVES_CHART, LICENCE, SEARCH_RECORD, is_our_card
from ..support.text import markdown
from .card_text import ANY_TRAINING_SET_NOTE, Card, read_card, use_section
from .earlier_cards import bring_up_to_date
from .scores import StoredScores, copy_scores

_LIBRARIES = {"standalone": "onnx", "web": "transformers.js"}
_LINKED = CONFUSION_CHART, CURVES_CHART, LICENCE


def copy_card(source: str | Path, folder: Path) -> None:
    """As it is, with all that goes with it, for a vitkit model that gives the same answers."""
    _copy_files(source, folder, [CARD, *_LINKED, SEARCH_RECORD])
    copy_scores(source, folder)


def restate_results(source: str | Path, folder: Path, scores: Scores, in_card: bool) -> None:
    """For a copy of the model with other operating points, and so with other answers."""
    stored = StoredScores.of(scores)
    stored.save(folder)
    if in_card and (content := read_card(source)):
        card = Card.parse(content)
        said = (
            f"Its operating points were fitted to {scores.count} images. Its accuracy on them is {scores.accuracy:.1%}."
        )
        _replace_results(card, [said, *map(markdown, stored.notes)], accuracy=None)
        (folder / CARD).write_text(str(card), "utf-8")


def write_exported_card(
    source: str | Path, folder: Path, library: str, name: str, loses_head: bool = False, needs_timm: bool = False
) -> None:
    """With the charts and the licence that it links to."""
    card = exported_card(source, library, name, loses_head, needs_timm)
    if card is not None:
        (folder / CARD).write_text(card, "utf-8")
        _copy_files(source, folder, (linked for linked in _LINKED if linked in card))


def exported_card(
    source: str | Path, library: str, name: str, loses_head: bool = False, needs_timm: bool = False
) -> str | None:
    """The model's card, if it has one. In one of ours, the instructions become those for the other library."""
    content = read_card(source)
    if content is None:
        return None
    is_ours = is_our_card(content.encode())
    if not is_ours and not loses_head:
        return content
    card = Card.parse(content)
    bring_up_to_date(card, Path(source))
    card.rename(name)
    card.metadata["library_name"] = _LIBRARIES.get(library, library)
    card.text = ANY_TRAINING_SET_NOTE.sub("", card.text)  # No export has that file.
    use = f"{use_section(library, name)}\n"
    if needs_timm:
        use += "transformers runs it through timm, so first `pip install timm`.\n\n"
    card.replace_section("Use", use)
    if loses_head:
        if not (is_ours and "\n## Results\n" in card.text):  # The original's scores could be anywhere in it.
            card.text = f"\n# {markdown(name)}\n\n{use}## Results\n"
        _score_plain_head(card, StoredScores.of_model(source))
    return str(card)


def _copy_files(source: str | Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if file := find_file(source, name):
            shutil.copyfile(file, folder / name)


def _score_plain_head(card: Card, scores: StoredScores | None) -> None:
    """Every other score and chart is the summary head's."""
    accuracy = scores.plain_head_accuracy if scores else None
    said = "This copy has only the plain head, and not the summary head of the model that it was made from."
    if scores is None or accuracy is None:
        score = "It has not been scored."
    else:
        score = f"Its accuracy was {accuracy:.1%}, on {markdown(scores.scored_on)}."
    card.replace(r"(?<=^\| the head reads \| the pooled vector) and a summary of every block", "")
    _replace_results(card, [said, score], accuracy)


def _replace_results(card: Card, paragraphs: list[str], accuracy: float | None) -> None:
    """Every score and chart gives way to these. An `accuracy` is on the same images as before."""
    card.replace_section("Results", "\n\n".join(["## Results", *paragraphs, ""]))
    card.replace(r"^\| calibration temperature .*\n", "")
    classes = re.search(r"(?m)^\| Class \|.* F1 \|\n(?:\|.*\n)+", card.text)
    if classes:
        card.text = card.text.replace(classes[0], re.sub(r"(?m)[^|\n]*\|$", "", classes[0]))

    if accuracy is None or not card.results:
        card.metadata.pop("model-index", None)
        card.metadata.pop("metrics", None)
    else:  # The first result is the run's own.
        metrics = [{"type": "accuracy", "value": round(accuracy, 4), "name": "Accuracy"}]
        model = card.models[0] | {"results": [card.results[0] | {"metrics": metrics}]}
        card.metadata |= {"metrics": ["accuracy"], "model-index": [model]}
