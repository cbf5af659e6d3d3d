"""A dataset's labels, as the model's targets. The `data` package reads them."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse, vstack

from ...configuration import ViTConfig
from ...data.in_memory import images_and_cells
from ...data.sources import load_unlabelled
from ...data.splits import Split
from ...data.tables.cells import names_in
from ...heads.tasks import MULTI_LABEL, SINGLE_LABEL, classification_if_any, classification_of
from ...support.text import clean_label


def labelled_images(dataset: Any, config: ViTConfig) -> tuple[Split, np.ndarray | None]:
    """The images of a Split or of rows in memory, and their targets if any has a label.

    Numbers are taken as they are. Names are matched to the model's classes, and a model whose classes have no names
    yet takes the dataset's.
    """
    if isinstance(dataset, Split):
        return dataset, _named_targets(dataset, None, config)
    images, cells, classes = images_and_cells(dataset)
    if all(cell is None for cell in cells):
        return images, None
    if not any(map(_has_text, cells)):
        targets = _numeric_targets(cells, config)
        are_hidden = classification_if_any(config) and (targets == -1).all()  # as in a competition's test set
        return images, None if are_hidden else targets
    named = images.with_labels([names_in(cell) for cell in cells])
    return named, _named_targets(named, classes, config)


def with_unlabelled(split: Split, targets: Any, unlabelled: Any) -> tuple[Split, Any]:
    """More images, from a folder or a list, whose targets are -1."""
    if isinstance(unlabelled, str | Path):
        unlabelled = load_unlabelled(unlabelled)
    elif not isinstance(unlabelled, Split):
        unlabelled = Split.unlabelled(unlabelled)
    if issparse(targets):
        none = unlabelled.targets([""] * targets.shape[1], MULTI_LABEL)
        return split + unlabelled, vstack([targets, none], format="csr")
    blanks = np.full((len(unlabelled), *targets.shape[1:]), -1, targets.dtype)
    return split + unlabelled, np.concatenate([targets, blanks])


def _has_text(cell: Any) -> bool:
    return any(isinstance(value, str) for value in (cell if isinstance(cell, list | tuple) else [cell]))


def _named_targets(split: Split, stated_classes: list[str] | None, config: ViTConfig) -> np.ndarray:
    names = [clean_label(name) for name in stated_classes or split.counts()]
    if config.labels == [f"LABEL_{i}" for i in range(len(names))]:
        config.id2label = dict(enumerate(names))
        config.label2id = {name: i for i, name in enumerate(names)}
    if config.problem_type is None and split.task.is_multi_label:
        config.problem_type = split.task.problem_type.value
    return split.targets(config.labels, classification_of(config))


def _numeric_targets(cells: list[Any], config: ViTConfig) -> np.ndarray:
    first = next(cell for cell in cells if cell is not None)
    blank = np.full_like(first, -1).tolist()
    targets = np.array([blank if cell is None else cell for cell in cells])
    are_class_ids = targets.ndim == 1 and targets.dtype.kind == "i" and classification_if_any(config) is SINGLE_LABEL
    if are_class_ids and targets.max() >= config.num_labels:
        raise ValueError(
            f"row {targets.argmax() + 1} has class id {targets.max()}, but the model has {config.num_labels} classes; "
            "set num_labels"
        )
    return targets.astype(np.float32) if targets.dtype.kind == "f" else targets
