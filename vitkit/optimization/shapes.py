"""A model in fp32, and how it answers the judging images when it has not learnt from them."""

from dataclasses import dataclass

import numpy as np

from ..data.splits import Split
from ..features.encoder import Encoder
from ..features.probing import HeadData, Probe, answers_for
from ..features.variant import Variant
from ..heads.features import LogitsAndPooled
from ..heads.tasks import classification_of
from ..inference.training_set import TrainingSet
from ..modeling import ViTForImageClassification
from .budget import Reference
from .judges import JudgedOn, Judges, has_labels


@dataclass(frozen=True)
class Shape:
    name: str  # "" for the model as it came
    model: ViTForImageClassification
    known: TrainingSet | None
    answers: LogitsAndPooled
    left_out: np.ndarray  # the logits, but for a training image those of a head that was fitted without it
    student: str | None = None  # the backbone, if it is not the model's own


@dataclass(frozen=True)
class Original:
    """What every candidate is measured against."""

    shape: Shape
    variant: Variant
    encoder: Encoder
    judges: Judges
    reference: Reference
    data: HeadData | None  # what the model's head was fitted to, if that can be done again

    @classmethod
    def of(cls, variant: Variant, encoder: Encoder, known: TrainingSet | None, judges: Judges) -> "Original":
        model, images, task = encoder.backbone, judges.images, classification_of(variant.config)
        labels = task.labels(images, model.config.labels).toarray() if has_labels(images) else None
        answers = answers_for(model, encoder, images, "the exact model")
        logits, data = answers.logits, None
        if settings := known and known.head_settings:
            classes = model.config.labels
            data = HeadData(judges.train or images, classes, task, settings.views, settings.balance, scores_all=True)
            if judges.kind is JudgedOn.LEFT_OUT:
                logits = left_out_logits(Probe.fit(encoder, data), images, logits)
        reference = Reference(task, logits, labels, np.asarray(images.groups))
        shape = Shape("", model, known, answers, logits)
        return cls(shape, variant, encoder, judges, reference, data if judges.train else None)


def left_out_logits(probe: Probe, images: Split, logits: np.ndarray) -> np.ndarray:
    """The `logits` of the images, but for those that the probe has learnt from."""
    row_of = {digest: row for row, digest in enumerate(np.asarray(probe.data.images.digests).tolist())}
    rows = np.array([row_of.get(digest, -1) for digest in np.asarray(images.digests).tolist()])
    return np.where(rows[:, None] >= 0, probe.head.out_of_fold.logits[rows], logits)
