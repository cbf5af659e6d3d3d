"""The card of a model's copy in another library's format."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..repository import find_file, read_json
from ..support.ownership import CARD, CONFUSION_CHART, CURVES_CHART, LICENCE, RUN_FILE, is_our_card
from ..support.text import markdown
from .card_text import TRAINING_SET_NOTE, Card, use_section
from .earlier_cards import bring_up_to_date

_LIBRARIES = {"standalone": "onnx", "web": "transformers.js"}
_HOW_SCORED = r"(?m)^(?:By cross-validation on|On) \d+ (?:training|validation) images.*:$"


@dataclass(frozen=True)
class HeadScores:
    """Accuracy with the summary head and without it, on the same images. None where it is not known."""

    whole: float | None = None
    plain: float | None = None

    @classmethod
    def of_model(cls, source: str | Path) -> "HeadScores":
        """run.json is never pushed, so the card carries them too."""
        record = find_file(source, RUN_FILE)
        results = read_json(record).get("results", {}) if record else {}
        if "plain_head_accuracy" in results:
            return cls(results["accuracy"], results["plain_head_accuracy"])
        text = _read_card(source) or ""
        whole = re.search(r"(?m)^\| Accuracy(?: \(every label right\))? \| (\d+\.\d)%", text)
        plain = re.search(r"(?m)^\| Accuracy without the summary head \| (\d+\.\d)%", text)
        return cls(float(whole[1]) / 100, float(plain[1]) / 100) if whole and plain else cls()


def exported_card(
    source: str | Path, library: str, name: str, lost_head: HeadScores | None = None, needs_timm: bool = False
) -> str | None:
    """The model's card, if it has one. In one of ours, the instructions become those for the other library."""
    content = _read_card(source)
    if content is None:
        return None
    is_ours = is_our_card(content.encode())
    if not is_ours and lost_head is None:
        return content
    card = Card.parse(content)
    bring_up_to_date(card, Path(source))
    card.rename(name)
    card.metadata["library_name"] = _LIBRARIES.get(library, library)
    card.text = card.text.replace(f"{TRAINING_SET_NOTE}\n", "")  # No export has that file.
    use = f"{use_section(library, name)}\n"
    if needs_timm:
        use += "transformers runs it through timm, so first `pip install timm`.\n\n"
    card.replace_section("Use", use)
    if lost_head is not None:
        if not (is_ours and "\n## Results\n" in card.text):  # The original's scores could be anywhere in it.
            card.text = f"\n# {markdown(name)}\n\n{use}## Results\n"
        _score_plain_head(card, lost_head.plain)
    return str(card)


def copy_card(
    source: str | Path,
    folder: Path,
    library: str,
    name: str,
    lost_head: HeadScores | None = None,
    needs_timm: bool = False,
) -> None:
    """With the charts and the licence that it links to."""
    card = exported_card(source, library, name, lost_head, needs_timm)
    if card is None:
        return
    (folder / CARD).write_text(card, "utf-8")
    for linked in CONFUSION_CHART, CURVES_CHART, LICENCE:
        file = find_file(source, linked) if linked in card else None
        if file:
            shutil.copyfile(file, folder / linked)


def _read_card(source: str | Path) -> str | None:
    file = find_file(source, CARD)
    return file.read_text("utf-8", "replace") if file else None


def _score_plain_head(card: Card, accuracy: float | None) -> None:
    """Every other score and chart is the summary head's."""
    how = re.search(_HOW_SCORED, card.text)
    said = "This copy has only the plain head, and not the summary head of the model that it was made from."
    if accuracy is None:
        score = "It has not been scored."
    else:
        table = f"| Metric | Value |\n|---|---|\n| Accuracy | {accuracy:.1%} |"
        score = f"{how[0]}\n\n{table}" if how else table
    card.replace_section("Results", f"## Results\n\n{said}\n\n{score}\n\n")
    card.replace(r"(?<=^\| the head reads \| the pooled vector) and a summary of every block", "")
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
