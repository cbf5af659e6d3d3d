"""transformers' pipelines, except that files reach our reader as they are.

The stock ones convert a file to RGB first, which clips 16-bit images and drops transparency and colour profiles.
"""

import base64
import binascii
import os.path
from typing import Any

import huggingface_hub
from transformers import ImageClassificationPipeline, ImageFeatureExtractionPipeline


class _ReadsFilesItself:
    image_processor: Any
    dtype: Any

    def preprocess(self, image: Any, timeout: float | None = None, **options: Any) -> Any:
        if type(self.image_processor).__name__ != "VitkitImageProcessor":  # Other processors take no files.
            return super().preprocess(image, timeout=timeout, **options)  # type: ignore[misc]
        source = _fetch(image, timeout) if isinstance(image, str) else image
        return self.image_processor(source, return_tensors="pt", **options).to(self.dtype)


class VitkitClassificationPipeline(_ReadsFilesItself, ImageClassificationPipeline):
    """`pipeline("image-classification")`."""

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(model, "was_given_new_head", False):
            raise ValueError(f"{model.name_or_path} has no head for its labels; train one before use")
        super().__init__(model, *args, **kwargs)

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        if not model_outputs["logits"].isfinite().all():
            raise FloatingPointError("the model's outputs are not finite; load it in float32, or restore its weights")
        if quantity := getattr(self.model.config, "quantity", None):
            value = model_outputs["logits"].item()
            return [{"label": self.model.config.id2label[0], "score": value, **quantity.estimate(value)}]
        return super().postprocess(model_outputs, **options)


class VitkitFeaturePipeline(_ReadsFilesItself, ImageFeatureExtractionPipeline):
    """`pipeline("image-feature-extraction")`."""


def _fetch(text: str, timeout: float | None) -> str | bytes:
    """Pipelines also take a URL or base64 where a path is expected."""
    if text.startswith(("http://", "https://")):
        uses_requests = huggingface_hub.__version__.startswith("0.")  # httpx, since 1.0, must be told to follow.
        options: dict[str, Any] = {} if uses_requests else {"follow_redirects": True}
        response = huggingface_hub.get_session().get(text, timeout=timeout, **options)
        response.raise_for_status()
        return response.content
    if os.path.exists(text):  # noqa: PTH110  (Path.exists raises on text too long to be a name)
        return text
    try:
        return base64.b64decode("".join(text.rpartition("base64,")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        return text
