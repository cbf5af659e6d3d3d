"""What the page says about uploaded files."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex

from ..evaluation.explanation import COLOURS, explained
from ..formats.opening import open_model
from ..image_reading import ImageError, read_image
from ..inference.classifier import Classifier
from ..support.answers import as_record
from ..support.machine import pick_device
from ..support.text import printable

_PICTURE_SIDE = 448


class Answerer:
    def __init__(self, source: str | Path, device: str | None) -> None:
        self._classifier = Classifier(source, device=device)
        self._can_abstain = self._classifier.training_set is not None
        # A heat map needs gradients, which the engines do not give.
        self._model = open_model(source, as_transformers=True).to(pick_device(device))
        templates = jinja2.Environment(loader=jinja2.PackageLoader("vitkit.serving", "."), autoescape=True)
        templates.filters.update(text=printable)
        self._template = templates.get_template("answers.html.jinja")

    def records(self, files: list[str]) -> list[dict[str, Any]]:
        """As `predict --json` gives them, with each file's name for its path."""
        answers = self._classifier.stream(files, abstain=self._can_abstain)
        return [as_record(file, answer) | {"path": Path(file).name} for file, answer in answers]

    def card(self, file: str) -> dict[str, Any]:
        """The record, with a heat map for its first label."""
        (record,) = self.records([file])
        if "error" in record:
            return record
        try:
            image = read_image(file, min_side=_PICTURE_SIDE, bit_depth=None)
        except ImageError as error:
            return as_record(file, error) | {"path": record["path"]}
        image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        target = self._classifier.labels.index(record["predictions"][0]["label"])
        picture, _, _ = explained(self._model, file, image, target=target)
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=85)
        return record | {"picture": f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"}

    def html(self, cards: list[dict[str, Any]]) -> str:
        legend = [to_hex(COLOURS(level)) for level in np.linspace(0, 1, 9)]
        return self._template.render(cards=cards, legend=legend, can_abstain=self._can_abstain)
