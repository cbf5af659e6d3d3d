"""A comparison of two models, in the same words for the terminal, a notebook and the report."""

from typing import Any

from ..support.text import first_few

_VERDICTS = {
    "better": "the new model is better, by more than chance",
    "worse": "the new model is worse, by more than chance",
    "unclear": "the difference may be chance",
}


def comparison_notes(against: dict[str, Any]) -> list[str]:
    """The verdict comes first."""
    mended, broke, accuracy = len(against["mended"]), len(against["broke"]), against["accuracy"]
    notes = [
        f"On these {against['count']} images, {_verdict(against)}.",
        f"{mended} were mended and {broke} broke, so accuracy went from {accuracy:.1%} "
        f"to {accuracy + against['difference']:.1%}: {_difference(against)}.",
    ]
    if shared := against["shared_classes"]:
        notes.append(
            f"The old model lacks {first_few(against['lacks'])}, so it gets {against['count'] - shared['count']} "
            f"images wrong for that alone. On the other {shared['count']}, {_verdict(shared)}: {_difference(shared)}."
        )
    return notes + [
        f"The {which} model keeps no hashes of its training images; any of them among these would flatter it."
        for which in against["unknown_training"]
    ]


def _verdict(paired: dict[str, Any]) -> str:
    p_value = "p < 0.001" if paired["p_value"] < 0.001 else f"p = {paired['p_value']:.3f}"
    return f"{_VERDICTS[paired['verdict']]} ({p_value})"


def _difference(paired: dict[str, Any]) -> str:
    low, high = paired["difference_interval"]
    return f"{100 * paired['difference']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
