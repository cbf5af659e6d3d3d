"""Look at a labelled set through a frozen backbone, with the features that `train` has cached."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..architecture import Task
from ..data.duplicates.finding import members
from ..data.preparation import prepare
from ..data.sources import pick_split
from ..data.splits import LabelledData, Labels, Split
from ..features.backbones import default_backbone
from ..features.probing import ProbeData, read_features
from ..features.reader import FeatureReader
from ..repository import find_file
from ..support.machine import pick_device
from ..support.ownership import TRAINING_SET
from ..support.presets import PRESETS
from ..support.text import first_few
from ..training.building import build_model
from ..training.doubts import DOUBTFUL
from ..training.proportions import needs_padding
from ..training.settings import Settings
from .labels import confused_classes, judge_labels, suggestions
from .outliers import find_outliers

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Findings:
    """Images are numbered through the reviewed splits, one after another."""

    reviewed: LabelledData
    set_aside: dict[str, Split]  # the splits that were not reviewed
    images: Split
    suggested: list[Labels]
    chance_wrong: list[float]
    near_duplicates: list[list[int]]
    outliers: dict[int, float]
    skipped: list[str]

    @property
    def labels(self) -> list[Labels]:
        return [names or () for names in self.images.labels]

    @property
    def suspects(self) -> list[int]:
        """The images that look like another class than their own, the likeliest mistakes first."""
        disputed = [index for index, names in enumerate(self.labels) if set(names) != set(self.suggested[index])]
        return sorted(disputed, key=lambda index: -self.chance_wrong[index])

    def record(self) -> dict[str, Any]:
        path, labels, is_multi_label = self.images.describe, self.labels, self.reviewed.task is Task.MULTI_LABEL

        def shown(names: Labels) -> str | list[str]:
            return list(names) if is_multi_label else names[0]

        issues = [
            {
                "path": path(i),
                "label": shown(labels[i]),
                "suggested": shown(self.suggested[i]),
                "score": self.chance_wrong[i],
            }
            for i in self.suspects
        ]
        return {
            "label_issues": issues,
            "near_duplicates": [list(map(path, group)) for group in self.near_duplicates],
            "outliers": [{"path": path(index), "score": score} for index, score in self.outliers.items()],
            "confused_classes": confused_classes(labels, self.suggested),
            "doubtful_labels": sum(self.chance_wrong[index] > DOUBTFUL for index in self.suspects),
            "count": len(self.images),
            "splits": list(self.reviewed.splits),
            "skipped": self.skipped,
        }


@torch.no_grad()
def examine(
    data: LabelledData, source: str, split: str | None, model: str | None, device: str | None, skip_unreadable: bool
) -> Findings:
    chosen = _splits_to_review(data, split, source)
    reviewed = LabelledData({name: data.splits[name] for name in chosen}, group_column=data.group_column)
    set_aside = {name: each for name, each in data.splits.items() if name not in chosen}
    if set_aside and split is None:
        logger.info("the test split is not reviewed; --split all includes it")
    if len(reviewed.classes) < 2:
        raise ValueError(f"{source} has one class, {first_few(reviewed.classes)}; give data that holds two or more")
    prepared = prepare(reviewed, skip_unreadable)
    images, found = prepared.grouped(*chosen), prepared.audit
    alike = np.concatenate(list(prepared.copies.values())) if prepared.copies else np.asarray(images.digests)

    pads = needs_padding(images, found.aspects_of(images))
    reader = feature_reader(model or default_backbone(), reviewed, device, found.bit_depth, pads)
    probe_data = ProbeData(images, scores_all=True)
    pooled, features = read_features(reader, probe_data, len(images))[:2]
    verdicts = judge_labels(features, probe_data.problem(reviewed.classes, reviewed.task))
    return Findings(
        reviewed,
        set_aside,
        images,
        suggestions(verdicts.logits, reviewed.classes, reviewed.task),
        verdicts.chance_wrong.tolist(),
        members(alike),
        find_outliers(images, pooled),
        list(found.unreadable),
    )


def _splits_to_review(data: LabelledData, asked: str | None, source: str) -> list[str]:
    """Dropping the test images that a model finds hard would flatter every later score."""
    if asked is None:
        return [name for name in data.splits if name != "test"] or ["test"]
    return list(data.splits) if asked == "all" else [pick_split(data, asked, source)]


def feature_reader(
    model: str, data: LabelledData, device: str | None, bit_depth: int | None = None, pads: bool = False
) -> FeatureReader:
    """Built as `train` builds it, so that the cache serves both. A trained model keeps its own framing."""
    if model in PRESETS:
        raise ValueError(f"review needs pretrained weights, and {model} has none; drop --model")
    was_trained = find_file(model, TRAINING_SET) is not None
    settings = Settings(None, model=model, method="head", centre_crop=was_trained, pad=pads and not was_trained)
    built = build_model(settings, data, allow_pickle=False, found_depth=bit_depth)
    return FeatureReader(built.eval(), pick_device(device))
