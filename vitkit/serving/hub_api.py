"""The requests and replies of the Hub's image-classification API."""

import base64
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..heads.tasks import MULTI_LABEL, SINGLE_LABEL
from .admission import MOST_BYTES, TOO_LARGE

SCORE_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": SINGLE_LABEL.chances,
    "sigmoid": MULTI_LABEL.chances,
    "none": np.asarray,
}


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int | None = Field(default=None, ge=1, description="As in the query.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        default=None, description="How logits become scores. The default is the model's own way."
    )


class JsonBody(BaseModel):
    inputs: str = Field(description="The image's bytes in base64. No URL is fetched, and no path is opened.")
    parameters: Parameters | None = None


class HubPrediction(BaseModel):
    label: str = Field(description="The name of a class.")
    score: float = Field(description="Its probability, or for a regression model its value.")
    applies: bool | None = Field(None, description="From a multi-label model: whether the score is above 0.5.")
    value: float | None = Field(None, description="From a regression model: the same as its score.")
    interval: list[float] | None = Field(None, description="Where the true value lies, nine times in ten.")
    status: Literal["sure", "unsure", "unknown"] | None = Field(
        None, description="Of the whole answer, if the model can abstain. Scores mean nothing when it is unknown."
    )


class Error(BaseModel):
    error: str = Field(description="The cause and the cure.")


def image_and_parameters(body: bytes) -> tuple[bytes, Parameters]:
    """The body tells its own form, since clients state any content type or none. No image file starts with `{`."""
    if re.match(rb"--.{1,70}\r\ncontent-", body, re.IGNORECASE):
        raise HTTPException(400, "this is a form; send the image's bytes alone, as `curl --data-binary @FILE` does")
    image, parameters = _from_json(body) if re.match(rb"\s*\{", body) else (body, Parameters())
    if len(image) > MOST_BYTES:
        raise HTTPException(413, TOO_LARGE)
    return image, parameters


def _from_json(body: bytes) -> tuple[bytes, Parameters]:
    try:
        request = JsonBody.model_validate_json(body)
        encoded = re.sub(r"^data:[^,]*,|\r?\n", "", request.inputs)
        return base64.b64decode(encoded, validate=True), request.parameters or Parameters()
    except ValidationError as error:
        raise HTTPException(400, first_fault(error.errors())) from None
    except ValueError:
        message = "inputs is not base64; send the image itself, since this server fetches no URL and opens no path"
        raise HTTPException(400, message) from None


def first_fault(faults: Sequence[Any]) -> str:
    """Of those that pydantic found."""
    place = ".".join(map(str, faults[0]["loc"])) or "the body"
    return f"{place}: {faults[0]['msg']}; /docs describes the request"
