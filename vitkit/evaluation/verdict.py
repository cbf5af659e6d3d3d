"""A comparison of two models, in the same words for the terminal, a notebook and the report."""

from typing import Any

from ..support.text import first_few

_VERDICTS = {
    "better": "the new model is better, by more than chance",
    "worse": "the new model is worse, by more than chance",
    "unclear": "the difference may be chance",
}


def deciding_test(against: dict[str, Any]) -> dict[str, Any] | None:
    """The images of a class that the old model lacks are mended for free, so they make up for no loss on the others."""
    shared = against["shared_classes"]
    if not against["lacks"] or (shared and shared["difference"] >= 0):
        return against
    return shared


def comparison_notes(against: dict[str, Any]) -> list[str]:
    """The verdict comes first."""
    mended, broke, accuracy = len(against["mended"]), len(against["broke"]), against["accuracy"]
    change = (
        f"{mended} were mended and {broke} broke, so accuracy went from {accuracy:.1%} "
        f"to {accuracy + against['difference']:.1%}: {_difference(against)}."
    )
    overall = f"On these {against['count']} images, {_verdict(against)}."
    lacks = f"The old model lacks {first_few(against['lacks'])}, so it gets all such images wrong."
    if not against["lacks"]:
        notes = [overall, change]
    elif deciding_test(against) is against:
        notes = [overall, change, lacks, _on_shared_classes(against)]
    else:
        notes = [_on_shared_classes(against), lacks, f"Of all {against['count']} images, {change}"]
    return notes + [
        f"The {which} model keeps no hashes of its training images; any of them among these would flatter it."
        for which in against["unknown_training"]
    ]


def _on_shared_classes(against: dict[str, Any]) -> str:
    shared = against["shared_classes"]
    if shared is None:
        return "No image is of a class that both models know, so these cannot compare the two."
    return (
        f"On the {shared['count']} images of classes that both models know, {_verdict(shared)}: {_difference(shared)}."
    )


def _verdict(paired: dict[str, Any]) -> str:
    p_value = "p < 0.001" if paired["p_value"] < 0.001 else f"p = {paired['p_value']:.3f}"
    return f"{_VERDICTS[paired['verdict']]} ({p_value})"


def _difference(paired: dict[str, Any]) -> str:
    low, high = paired["difference_interval"]
    return f"{100 * paired['difference']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
