"""Look at a labelled set through a frozen backbone, with the features that `train` has cached."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ..data.duplicates.links import members
from ..data.preparation import prepare
from ..data.sources import pick_split
from ..data.splits import LabelledData, Labels, Split
from ..evaluation.estimates import Estimates
from ..features.encoder import Encoder
from ..features.probing import HeadData, encode_for_head, views_for_scorer
from ..heads.features import Features, ScaledFeatures
from ..heads.label_noise import DOUBTFUL, judge_labels
from ..heads.tasks import REGRESSION
from ..heads.values import FEWEST_VALUES, ValueHead, chance_of_slip
from ..repository import find_file
from ..results.learning import Review
from ..results.scores import Basis
from ..support.answers import figure
from ..support.machine import pick_device
from ..support.ownership import TRAINING_SET
from ..support.presets import PRESETS
from ..support.text import first_few
from ..training.building import build_model
from ..training.proportions import needs_padding
from ..training.settings import Settings
from .outliers import find_outliers

_LEAST_CONFUSED_SHARE, _FEWEST_CONFUSED = 0.2, 3
_WORTH_A_LOOK = 0.2  # the chance that a value is wrong

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Findings:
    """Images are numbered through the reviewed splits, one after another.

    What a person has checked is not raised, unless it is in a conflict: those labels cannot all be right.
    """

    reviewed: LabelledData = field(default_factory=LabelledData)
    set_aside: dict[str, Split] = field(default_factory=dict)  # the splits that were not reviewed
    images: Split = field(default_factory=lambda: Split.of([], []))
    suggested: list[Labels] = field(default_factory=list)
    chance_wrong: list[float] = field(default_factory=list)
    copies: list[list[int]] = field(default_factory=list)  # groups of near-duplicates
    outliers: dict[int, float] = field(default_factory=dict)
    checked: frozenset[int] = frozenset()
    skipped: list[str] = field(default_factory=list)
    encoder: Encoder | None = None  # None if there are no labelled images
    estimates: Estimates | None = None  # of any values, each by a fit without its image

    @property
    def labels(self) -> list[Labels]:
        return self.images.label_texts

    @cached_property
    def conflicts(self) -> list[list[int]]:
        """Copies of one photo under different labels."""
        return list(filter(self._is_conflict, self.copies))

    @property
    def near_duplicates(self) -> list[list[int]]:
        others = (group for group in self.copies if not (self._is_conflict(group) or self.checked.issuperset(group)))
        return [*self.conflicts, *others]

    @cached_property
    def suspects(self) -> list[int]:
        """The images that look like another class than their own: those in a conflict, then the likeliest mistakes."""
        disputed = {index for index, names in enumerate(self.labels) if set(names) != set(self.suggested[index])}
        in_conflict = set(chain(*self.conflicts))
        return sorted(disputed - self.checked, key=lambda i: (i not in in_conflict, -self.chance_wrong[i], i))

    @property
    def to_check(self) -> list[int]:
        """The suspects, and the images that they conflict with."""
        return list(dict.fromkeys(chain(*self.conflicts, self.suspects)))

    def _is_conflict(self, group: list[int]) -> bool:
        return len({frozenset(self.labels[index]) for index in group}) > 1

    def result(self) -> Review:
        path, labels, task = self.images.describe, self.labels, self.reviewed.task
        in_conflict = set(chain(*self.conflicts))
        issues = [
            {
                "path": path(i),
                "label": task.as_json(labels[i]),
                "suggested": task.as_json(self.suggested[i]),
                "score": self.chance_wrong[i],
                "conflict": i in in_conflict,
            }
            for i in self.suspects
        ]
        return Review(
            conflicts=[[{"path": path(i), "label": task.as_json(labels[i])} for i in each] for each in self.conflicts],
            label_issues=issues,
            near_duplicates=[list(map(path, group)) for group in self.near_duplicates],
            outliers=[{"path": path(index), "score": score} for index, score in self.outliers.items()],
            confused_classes=[] if self.estimates else confused_classes(labels, self.suggested),
            labels_to_check=len(self.to_check),
            doubtful_labels=sum(self.chance_wrong[index] > DOUBTFUL for index in self.suspects),
            checked_labels=len(self.checked),
            count=len(self.images),
            splits=list(self.reviewed.splits),
            skipped=self.skipped,
            manifest=None,
        )


def examine(
    data: LabelledData, source: str, split: str | None, model: str, device: str | None, skip_unreadable: bool
) -> Findings:
    """`data` may name more classes than have images."""
    chosen = _splits_to_review(data, split, source)
    reviewed = LabelledData({name: data.splits[name] for name in chosen}, group_column=data.group_column)
    are_values = reviewed.task is REGRESSION
    set_aside = {name: each for name, each in data.splits.items() if name not in chosen}
    if set_aside and split is None:
        logger.info("the test split is not reviewed; --split all includes it")
    if len(reviewed.classes) < 2 and not (data.named_classes or are_values):
        raise ValueError(
            f"{source} has one class, {first_few(reviewed.classes)}; give data that holds two or more, "
            "or name the others with --classes to label --unlabelled photos"
        )
    prepared = prepare(reviewed, skip_unreadable)
    images, found = prepared.grouped(*chosen), prepared.audit
    alike = np.concatenate(list(prepared.copies.values())) if prepared.copies else np.asarray(images.digests)
    checked = frozenset(index for index, file in enumerate(images.file_names()) if file in data.checked)

    pads = needs_padding(images, found.aspects_of(images))
    encoder = encoder_for(model, replace(reviewed, named_classes=data.named_classes), device, found.bit_depth, pads)
    encoder = encoder if are_values else encoder.suited_to(images)
    head_data = HeadData(images, reviewed.classes, reviewed.task, scores_all=True)
    features, _ = encode_for_head(encoder, head_data.parts, views_for_scorer(encoder, head_data))  # as `train` will
    suggested, chance_wrong, estimates = images.label_texts, [0.0] * len(images), None
    if are_values:
        estimates, chance_wrong = _judge_values(features, images, data.unit, source)
        rows = zip(suggested, estimates.predicted.tolist(), chance_wrong, strict=True)
        suggested = [(figure(said),) if chance > _WORTH_A_LOOK else given for given, said, chance in rows]
    elif len(reviewed.classes) > 1:
        features = features.scaled()
        logits, doubts = judge_labels(features.vectors, head_data.problem)
        suggested, chance_wrong = reviewed.classification.answers(logits, reviewed.classes), doubts.tolist()
    return Findings(
        reviewed,
        set_aside,
        images,
        suggested,
        chance_wrong,
        list(members(alike)),
        {index: score for index, score in find_outliers(images, features.pooled).items() if index not in checked},
        checked,
        list(found.unreadable),
        encoder,
        estimates,
    )


def _judge_values(
    features: Features | ScaledFeatures, images: Split, unit: str, source: str
) -> tuple[Estimates, list[float]]:
    """Their left-out estimates, and the chance that each is wrong.

    A slip of the decimal point would mislead the head about every other image. So the first fit reins in the most
    extreme values, and the second those that the first finds wrong.
    """
    values, groups, rows = REGRESSION.labels(images, ()), np.asarray(images.groups), np.arange(len(images))
    if len(values) < FEWEST_VALUES or not np.ptp(values):
        raise ValueError(f"{source} has too few values to compare; give {FEWEST_VALUES} or more, not all the same")
    spared = 1 + len(values) // 50
    trusted = values.clip(*np.sort(values, axis=0)[[spared, -1 - spared]])
    for _ in range(2):
        head = ValueHead(unit).fit(features, trusted if np.ptp(trusted) else values, groups, rows)
        left_out = head.out_of_fold.logits
        chances = chance_of_slip(head.quantity, left_out, values)
        trusted = np.where(chances[:, None] > DOUBTFUL, left_out, values)
    return Estimates(images, left_out[:, 0], head.quantity, Basis()), chances.tolist()


def _splits_to_review(data: LabelledData, asked: str | None, source: str) -> list[str]:
    """Dropping the test images that a model finds hard would flatter every later score."""
    if asked is None:
        return [name for name in data.splits if name != "test"] or ["test"]
    return list(data.splits) if asked == "all" else [pick_split(data, asked, source)]


def encoder_for(
    model: str, data: LabelledData, device: str | None, bit_depth: int | None = None, pads: bool = False
) -> Encoder:
    """Built as `train` builds it, so that the cache serves both. A trained model keeps its own preprocessing."""
    if model in PRESETS:
        raise ValueError(f"review needs pretrained weights, and {model} has none; drop --model")
    was_trained = find_file(model, TRAINING_SET) is not None
    settings = Settings(None, model=model, method="head", centre_crop=was_trained, pad=pads and not was_trained)
    built = build_model(settings, data, allow_pickle=False, found_depth=bit_depth)
    return Encoder(built.eval(), pick_device(device))


def confused_classes(labels: list[Labels], suggested: list[Labels]) -> list[dict[str, Any]]:
    """Pairs whose images are often taken for each other. At a share of one half, nothing tells them apart."""
    sizes = Counter(name for names in labels for name in names)
    mistakes = Counter[Labels]()
    for true, said in zip(map(set, labels), map(set, suggested), strict=True):
        mistakes.update(tuple(sorted((missed, added))) for missed in true - said for added in said - true)
    shares = {pair: count / sum(sizes[name] for name in pair) for pair, count in mistakes.items()}
    return [
        {"classes": list(pair), "share": shares[pair], "count": mistakes[pair]}
        for pair in sorted(shares, key=lambda pair: (-shares[pair], pair))
        if shares[pair] >= _LEAST_CONFUSED_SHARE and mistakes[pair] >= _FEWEST_CONFUSED
    ]
