"""What the server says about an image, and the pictures that it draws of it."""

import hashlib
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastapi import HTTPException

from ..evaluation.explanation import explained
from ..formats.opening import int8_graph, open_model, optimized_precision
from ..inference.classifier import Classifier
from ..inference.streaming import require_finite
from ..modeling import ViTForImageClassification
from ..pages.rendering import as_jpeg, shrunk
from ..repository import TRAINING_SET, find_file
from ..support.digests import digest
from ..support.text import first_few
from .batching import Batcher
from .hub_api import SCORE_FUNCTIONS, image_and_parameters

_PICTURE_SIDE = 1024


class Answerer:
    def __init__(self, source: str | Path, device: str | None) -> None:
        self._classifier = Classifier(source, device=device)
        if self._classifier.channels not in (1, 3):
            raise ValueError(
                f"{source} takes {self._classifier.channels} channels, which no image file has; "
                "give arrays to vitkit.Classifier instead"
            )
        # A heat map needs gradients, which the engines do not give.
        model = open_model(source, as_transformers=True)
        self.fingerprint = _fingerprint(model, source)
        self._model = model.to(self._classifier.engine.device)
        self._model_lock = threading.Lock()  # Its hooks would see another map's tensors.
        self._abstainer = self._classifier.abstainer
        self._batcher = Batcher(self._classifier)

    async def predictions(self, body: bytes, top_k: int) -> list[dict[str, Any]]:
        image, parameters = image_and_parameters(body)
        outputs = (await self._batcher.outputs(image)).map(require_finite)
        (answer,) = self._classifier.answers(outputs, parameters.top_k or top_k, self._abstainer)
        predictions = [each | {"status": answer.get("status")} for each in answer["predictions"]]
        if parameters.function_to_apply is None:
            return predictions
        scores = SCORE_FUNCTIONS[parameters.function_to_apply](np.sort(outputs.logits[0])[::-1])
        return [each | {"score": score} for each, score in zip(predictions, scores.tolist(), strict=False)]

    async def preview(self, image: bytes) -> bytes:
        return await self._batcher.on_decoder(lambda: as_jpeg(shrunk(image, _PICTURE_SIDE, _PICTURE_SIDE)))

    async def heat_map(self, image: bytes, label: str) -> bytes:
        labels = self._classifier.labels
        if label not in labels:
            raise HTTPException(400, f"{label!r} is not a class of the model; choose among {first_few(labels)}")
        return await self._batcher.on_device(self._heat_map, image, labels.index(label))

    def _heat_map(self, image: bytes, target: int) -> bytes:
        with self._model_lock:
            return as_jpeg(explained(self._model, image, target=target).picture)

    def close(self) -> None:
        self._batcher.close()


def _fingerprint(model: ViTForImageClassification, source: str | Path) -> str:
    """Of all that decides an answer, so it is the same whenever the same model is served."""
    precision = optimized_precision(source)
    files = find_file(source, TRAINING_SET), int8_graph(source) if precision == "int8" else None
    settings = model.config.to_json_string(), model.image_processor.to_json_string(), precision
    fingerprint = hashlib.sha256("".join([*settings, *(digest(file) for file in files if file)]).encode())
    for weights in model.state_dict().values():
        fingerprint.update(weights.flatten().view(torch.uint8).numpy().data)
    return fingerprint.hexdigest()
