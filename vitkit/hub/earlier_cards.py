"""Cards of earlier releases name local files, and show a fine-tuning example that ruins the model.

Only what vitkit wrote is changed, as far as that can be told from what a person has typed.
"""

import hashlib
import re
from pathlib import Path

from ..support.ownership import is_our_card
from ..support.text import markdown
from .card_text import ANY_TRAINING_SET_NOTE, LOCAL_DATA, LOCAL_MODEL, TRAINING_SET_NOTE, Card, use_section_of
from .lineage import hub_bases, one_or_many

# The last part of a path, escaped for Markdown. A Hub id has a slash, and so is never one.
_NAME = r"(?:[^/\\\n`*\[\]()|]|\\.)+?"
_DATA_SENTENCE = r"^(It learnt from \d+ images|\d+ training and \d+ validation images) (?:of|from) "
_EXAMPLE_INTRODUCTION = (
    "To fine-tune it on a folder `photos/` that has one subfolder per class, "
    "with `datasets` and `accelerate` installed:\n\n"
)
# SHA-256 of the example's block, without its `repo` line
_EXAMPLE_DIGEST = "52ac38e4166f8892bd80729ed6ce1dee70200dbed0a8a9dd9ca25496e79a246b"


def bring_up_to_date(card: Card, home: Path) -> None:
    """`home` is the model that the card belongs to."""
    _drop_local_models(card, home)
    _drop_local_data(card)
    _replace_example(card, home)
    card.text = ANY_TRAINING_SET_NOTE.sub(f"{TRAINING_SET_NOTE}\n", card.text)


def _drop_local_models(card: Card, home: Path) -> None:
    bases = one_or_many(hub_bases(card.metadata, home))
    if bases is None:
        card.metadata.pop("base_model", None)
    elif [bases] != card.metadata["base_model"]:
        card.metadata["base_model"] = bases
    card.replace(rf"(?<=^It was trained with vitkit, starting from ){_NAME}(?=\.( |$))", LOCAL_MODEL)
    card.replace(rf"(?<=^\| teacher \| ){_NAME}(?= \|$)", LOCAL_MODEL)
    if card.location:
        card.replace(rf"^# {_NAME}, optimised$", f"# {markdown(card.location)}")


def _drop_local_data(card: Card) -> None:
    """The name stood in a sentence and in the metadata. Where those differ, several words are a person's."""
    if card.metadata.get("datasets") or re.search(r"(?m)^It was trained on \d+ images", card.text):
        return  # The data is on the Hub, or the card is one of today's.
    stated = [result.get("dataset") for result in card.results]
    datasets = [each for each in stated if isinstance(each, dict) and each.get("type") == "imagefolder"]
    names = [re.escape(markdown(each.get("name"))) for each in datasets]
    name = "|".join([*names, r"[^\s/]+"]) if names else _NAME
    has_sentence = re.search(_DATA_SENTENCE, card.text, re.MULTILINE)
    found = re.search(rf"{_DATA_SENTENCE}({name})(?=\.( |$))", card.text, re.MULTILINE)
    if found:
        card.text = card.text.replace(found[0], found[1], 1)
    if not (has_sentence or is_our_card(card.text.encode())):
        return
    for dataset in datasets:
        is_typed = found and found[2] != markdown(dataset.get("name")) and " " in str(dataset.get("name"))
        if not is_typed:
            dataset["name"] = LOCAL_DATA


def _replace_example(card: Card, home: Path) -> None:
    for block in re.findall(r"(?ms)^```python\n.*?^```\n", card.text):
        code = re.sub(r"(?m)^repo = .*\n", "", block)
        if hashlib.sha256(code.encode()).hexdigest() == _EXAMPLE_DIGEST and card.location:
            _, _, fine_tuning = use_section_of(home, card.location).partition("```\n\n")  # after the first example
            card.text = card.text.replace(_EXAMPLE_INTRODUCTION, "").replace(block, fine_tuning)
