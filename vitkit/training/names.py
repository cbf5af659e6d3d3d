"""A head from the names of the classes alone, by the text tower that SigLIP and CLIP were trained with."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from ..data.splits import Split
from ..heads.ridge import Linear
from ..heads.tasks import SINGLE_LABEL
from .settings import Settings

_PROMPTS = "a photo of a {}.", "this is a photo of {}.", "{}"
_TEXTS_AT_ONCE = 64
_TELLING = 0.4  # of the way from chance to no mistakes. Names that do less than this add nothing to the images.


def are_words(classes: list[str]) -> bool:
    """Whether most are more than numbers or codes."""
    return 2 * sum(bool(re.search(r"[^\W\d_]{3}", name)) for name in classes) > len(classes)


def names_for(settings: Settings, classes: list[str], allow_pickle: bool) -> "ClassNames | None":
    is_wanted = settings.classes or settings.uses_names
    return ClassNames(str(settings.model), classes, allow_pickle) if is_wanted else None


def open_tokenizer(source: str) -> Any:
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@dataclass
class ClassNames:
    """The text tower is loaded once, however many heads a search asks for."""

    source: str
    classes: list[str]
    allow_pickle: bool = False

    def head(self, pooled: np.ndarray) -> Linear:
        """From the pooled vector to logits.

        These models compare by cosine. A linear head cannot divide by each image's length, so it divides by that of
        the typical `pooled` vectors given. That leaves the ranking of the classes as it is.
        """
        directions, projection = self._read
        if projection is not None:  # CLIP's
            directions, pooled = directions @ projection, pooled @ projection.T
        weight = directions / np.linalg.norm(pooled, axis=1).mean()
        # What all classes share says nothing, and would only be more for the images to correct.
        return Linear(weight - weight.mean(0), np.zeros(len(weight), np.float32))

    def are_telling(self, pooled: np.ndarray, images: Split) -> bool:
        """Whether the names alone sort these images well, class for class."""
        ids = SINGLE_LABEL.labels(images, self.classes).argmax(1)
        right = self.head(pooled)(pooled).argmax(1) == ids
        chance = 1 / len(self.classes)
        return np.mean([right[ids == each].mean() for each in np.unique(ids)]) >= chance + _TELLING * (1 - chance)

    @cached_property
    @torch.no_grad()
    def _read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each name's direction, times the model's scale for logits; and any projection of the images."""
        options = {"use_safetensors": not self.allow_pickle, "dtype": torch.float32, "output_loading_info": True}
        towers, info = AutoModel.from_pretrained(self.source, trust_remote_code=False, **options)
        if info["missing_keys"]:
            raise ValueError(
                f"{self.source} lacks the tensor {min(info['missing_keys'])}; restore or download it again"
            )
        directions = _text_directions(towers, open_tokenizer(self.source), self.classes) * towers.logit_scale.exp()
        projection = towers.visual_projection.weight.detach().numpy() if hasattr(towers, "visual_projection") else None
        return directions.numpy(), projection


def as_words(name: str) -> str:
    """In lower case, which is all that SigLIP has seen. A hyphen between words is a space; a minus sign stays."""
    return re.sub(r"_+|(?<=[^\W\d_]{3})-+(?=[^\W\d_]{3})", " ", name).lower()


def _text_directions(towers: Any, tokenizer: Any, classes: list[str]) -> Tensor:
    """(classes, width): the mean over the prompts, at unit length."""
    words = list(map(as_words, classes))
    texts = [prompt.format(name) for name in words for prompt in _PROMPTS]
    is_siglip = towers.config.model_type == "siglip"  # It reads the last position, so must be padded as in training.
    length = towers.config.text_config.max_position_embeddings
    options = {"padding": "max_length" if is_siglip else True, "max_length": length, "truncation": True}
    vectors = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        ids = tokenizer(texts[start : start + _TEXTS_AT_ONCE], return_tensors="pt", **options).input_ids
        vectors.append(F.normalize(towers.get_text_features(input_ids=ids).pooler_output))
    return F.normalize(torch.cat(vectors).unflatten(0, (len(classes), -1)).mean(1))
