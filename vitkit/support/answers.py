"""The form of an answer, in JSON and as a line of text. A standalone export copies this file."""

from typing import NotRequired, TypedDict

SOME_UNREADABLE = "{} of the files could not be read; each is reported on its own line"
USUAL_TOP_K = 5
STATUSES = "sure", "unsure", "unknown"


class Prediction(TypedDict):
    label: str
    score: float
    applies: NotRequired[bool]  # from a multi-label model
    value: NotRequired[float]  # These two are from a regression, whose label is the name of what it measures.
    interval: NotRequired[list[float]]


class Answer(TypedDict):
    """A line of `vitkit predict --json`. It has either predictions, the best first, or an error."""

    path: str  # "image 3" for the third, if that is in memory
    id: NotRequired[str | int | None]  # These three are for an image from a table.
    source: NotRequired[str]
    row: NotRequired[int]
    predictions: NotRequired[list[Prediction]]
    value: NotRequired[float]
    interval: NotRequired[list[float]]
    status: NotRequired[str]
    sorted_to: NotRequired[list[str]]
    error: NotRequired[str]


def answer_text(answer: Answer) -> str:
    if "error" in answer:
        return f"error: {answer['error']}"
    if "value" in answer:
        value, low, high = map(figure, [answer["value"], *answer["interval"]])
        return f"{answer['predictions'][0]['label']} {value} (90% interval {low} to {high})"
    said = _listed([each for each in answer["predictions"] if each.get("applies", True)]) or "no label"
    if others := _listed([each for each in answer["predictions"] if not each.get("applies", True)]):
        said += f" | not: {others}"
    return f"{said} ({answer['status']})" if "status" in answer else said


def figure(value: float) -> str:
    """Four significant digits, or all of a large number's whole part."""
    return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"


def _listed(predictions: list[Prediction]) -> str:
    return "; ".join(f"{each['label']} {each['score']:.3f}" for each in predictions)
