"""The form of an answer, in JSON and as a line of text. A standalone export copies this file."""

from typing import NotRequired, TypedDict

SOME_UNREADABLE = "{} of the files could not be read; each is reported on its own line"
USUAL_TOP_K = 5
STATUSES = "sure", "unsure", "unknown"


class Prediction(TypedDict):
    label: str
    score: float
    applies: NotRequired[bool]  # from a multi-label model


class Answer(TypedDict):
    """A line of `vitkit predict --json`. It has either predictions, the best first, or an error."""

    path: str  # "image 3" for the third, if that is in memory
    id: NotRequired[str | int | None]  # These three are for an image from a table.
    source: NotRequired[str]
    row: NotRequired[int]
    predictions: NotRequired[list[Prediction]]
    status: NotRequired[str]
    sorted_to: NotRequired[list[str]]
    error: NotRequired[str]


def answer_text(answer: Answer) -> str:
    if "error" in answer:
        return f"error: {answer['error']}"
    said = _listed([each for each in answer["predictions"] if each.get("applies", True)]) or "no label"
    if others := _listed([each for each in answer["predictions"] if not each.get("applies", True)]):
        said += f" | not: {others}"
    return f"{said} ({answer['status']})" if "status" in answer else said


def _listed(predictions: list[Prediction]) -> str:
    return "; ".join(f"{each['label']} {each['score']:.3f}" for each in predictions)
