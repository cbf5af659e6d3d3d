"""What the methods that change the backbone share: the images held out, the head to start from, and calibration."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...data.holdout import hold_out
from ...data.splits import Split
from ...features.probing import Probe, class_means_of, divide_logits, fit_starting_head, set_head
from ...heads.calibration import fit_temperature
from ...heads.features import LogitsAndPooled, unit_length
from ...inference.engines import EngineOutputs
from ...inference.engines.function import FunctionEngine
from ...inference.streaming import outputs_for
from ...modeling import ViTForImageClassification
from ...support.presets import PRESETS
from ..knowledge import Knowledge
from .base import Fitted, Job, Predictions, head_data, teacher_caveat

_MOST_STARTING_IMAGES, _MOST_EXAMPLES = 4000, 2000
logger = logging.getLogger("vitkit")


def train_and_validation(job: Job) -> tuple[Split, Split]:
    splits = job.data.splits
    if "validation" in splits:
        return splits["train"], splits["validation"]
    assert splits["train"].groups is not None
    train, validation = hold_out(splits["train"], splits["train"].groups, job.settings.seed)
    logger.info(f"holding out {len(validation)} of the images, class by class, until they have given a score")
    teacher = job.teacher
    if teacher is not None and teacher.knowledge_of(validation) is Knowledge.IN_HEAD:
        knows_no_more = np.isin(np.asarray(teacher.has_learnt), np.asarray(splits["train"].digests)).all()
        if knows_no_more:  # so that another head is nearly as good
            teacher.forget_head()
    return train, validation


def start_from_fitted_head(job: Job, train: Split, validation: Split) -> np.ndarray | None:
    """Returns the default head's logits for the validation images, which tuning has to match.

    A head that does not learn is set to the default one.
    """
    model, is_frozen = job.model, not job.recipe.head_boost
    is_new = model.was_given_new_head and model.config.head_hidden_size is None
    is_one_group = len(np.unique(np.asarray(train.groups))) < 2
    if job.settings.model in PRESETS or (is_one_group and not (is_frozen or is_new)):
        return None
    encoder, images = job.encoder(), train.even_sample(_MOST_STARTING_IMAGES, job.settings.seed)
    data = head_data(job, images)
    probe = Probe.fit(encoder, data)
    logits = probe.answers(validation, "encoding validation").logits
    if is_frozen:
        set_head(model, probe.head)
    elif is_new:
        fit_starting_head(encoder, data)
    return logits


@dataclass(frozen=True)
class Responses:
    """A model's answers to some training images, and to those that it has not seen."""

    examples: Split
    seen: LogitsAndPooled
    unseen: LogitsAndPooled

    @classmethod
    def of(cls, model: ViTForImageClassification, train: Split, validation: Split, device: torch.device) -> "Responses":
        examples = train.even_sample(_MOST_EXAMPLES, 0)
        return cls(examples, answers_of(model, examples, device), answers_of(model, validation, device))

    def carried_to(self, later: ViTForImageClassification, device: torch.device) -> "Responses":
        """For a model that has since learnt the unseen images. Each keeps its place beside the nearest example."""
        seen = answers_of(later, self.examples, device)
        nearest = (self.unseen.pooled @ unit_length(self.seen.pooled).T).argmax(1)
        logits = self.unseen.logits + (seen.logits - self.seen.logits)[nearest]
        pooled = self.unseen.pooled + (seen.pooled - self.seen.pooled)[nearest]
        return Responses(self.examples, seen, LogitsAndPooled(logits, pooled))


def calibrated(
    job: Job, model: ViTForImageClassification, validation: Split, logits: np.ndarray, responses: Responses
) -> Fitted:
    """`logits` are for the validation images, from before the model learnt any of them."""
    temperature = fit_temperature(
        logits, job.data.classification.labels(validation, job.data.classes).toarray(), job.data.classification
    )
    divide_logits(model, temperature)
    means = class_means_of(responses.examples, responses.seen.pooled, model.config)
    region = means.region() if means else None
    how = "validation" if "validation" in job.data.splits else "held out"
    own = LogitsAndPooled(responses.unseen.logits / temperature, responses.unseen.pooled)
    scored = Predictions.of_new(how, validation, own, model, region, teacher_caveat(job, validation))
    return Fitted(model, job.data.splits["train"], replace(scored, logits=logits / temperature), temperature, region)


def answers_of(model: ViTForImageClassification, split: Split, device: torch.device) -> LogitsAndPooled:
    """By the model as it stands, with any adapters in it."""

    def respond(pixel_values: Tensor) -> EngineOutputs:
        outputs = model.outputs(pixel_values)
        return EngineOutputs.of_tensors(logits=outputs.logits, pooled=outputs.pooled)

    engine = FunctionEngine(respond, model.to(device).eval().image_processor, device)
    return outputs_for(split, engine, model.image_processor, "encoding")
