"""What a score rests on, in the same words for the terminal, the report and the card."""

from typing import Any

from .text import first_few

_LEFT_OUT = {
    "copies": "{} copies of training images are not scored.",
    "same_occasion": "{} images from the same occasions as training images are not scored.",
    "unchecked": (
        "{} images that a model labelled, and nobody checked, are left out. "
        "If only its hard cases and mistakes were checked, the score is too low."
    ),
}


def score_notes(scores: dict[str, Any]) -> list[str]:
    """An older run.json has none of these keys."""
    notes = []
    if scores.get("validation_set_aside"):
        notes.append("The validation split is not used, since too little of it is unlike the training images.")
    if scores.get("grouped_by"):
        signs = ", ".join(scores["grouped_by"])
        notes.append(f"Grouped by {signs}, so the images of one occasion stay together, and widen the interval.")
    for sign, classes in scores.get("one_occasion", {}).items():
        notes.append(
            f"By {sign}, nearly all images of {first_few(classes)} are from one occasion each, "
            "so the score holds only for that occasion."
        )
    if scores.get("shared_with_training"):
        signs = ", ".join(scores["shared_with_training"])
        notes.append(f"By {signs}, these images share occasions with the training images, so new ones may score lower.")
    if scores.get("copies_scored"):
        notes.append("All of these are training images or copies of them, so the score is too high.")
    return notes + [_LEFT_OUT[why].format(count) for why, count in scores.get("left_out", {}).items() if count]
