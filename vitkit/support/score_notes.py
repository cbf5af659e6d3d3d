"""What a score rests on, in the same words for the terminal, the report and the card."""

from typing import Any

from .text import first_few

_LEFT_OUT = {
    "copies": "{} copies of training images are not scored.",
    "same_occasion": "{} images from the same groups as training images are not scored.",
    "unchecked": (
        "{} images that a model labelled, and nobody checked, are left out. "
        "If only its hard cases and mistakes were checked, the score is too low."
    ),
}
_TEACHER_CAVEATS = {
    "untaught": (
        "The teacher may have learnt these images, so this is the score without it; "
        "to see what it adds, evaluate on others."
    ),
    "known": "The teacher may have learnt the scored images, so the score may be too high; evaluate on others.",
}


def score_notes(scores: dict[str, Any]) -> list[str]:
    """An older run.json has none of these keys."""
    notes = _weakest_class(scores.get("per_class", {}))
    if scores.get("teacher_caveat"):
        notes.append(_TEACHER_CAVEATS[scores["teacher_caveat"]])
    if scores.get("validation_set_aside"):
        notes.append("The validation split is not used, since too little of it is unlike the training images.")
    if scores.get("grouped_by"):
        keys = ", ".join(scores["grouped_by"])
        notes.append(f"Grouped by {keys}, so the images of one group stay together, and widen the interval.")
    for key, classes in scores.get("one_occasion", {}).items():
        notes.append(
            f"By {key}, nearly all images of {first_few(classes)} are in one group each, "
            "so the score holds only for that group."
        )
    if scores.get("shared_with_training"):
        keys = ", ".join(scores["shared_with_training"])
        notes.append(f"By {keys}, these images share groups with the training images, so new ones may score lower.")
    if scores.get("copies_scored"):
        notes.append("All of these are training images or copies of them, so the score is too high.")
    return notes + [_LEFT_OUT[why].format(count) for why, count in scores.get("left_out", {}).items() if count]


def _weakest_class(per_class: dict[str, dict[str, Any]]) -> list[str]:
    """A rare class can be missed often under a high accuracy."""
    missed = {name: each for name, each in per_class.items() if each["count"] and each["recall"] < 1}
    if not missed:
        return []
    name = min(missed, key=lambda name: missed[name]["recall"])
    recall, count = missed[name]["recall"], missed[name]["count"]
    return [
        f"The weakest class is {name}, with a recall of {recall:.1%}: {round(recall * count)} of {count} are found."
    ]
