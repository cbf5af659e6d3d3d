"""The training photos that a model finds most like a given one, by the cosine of its own pooled vectors."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.audit import audit, require_readable
from ..data.splits import LabelledData, Labels, Split
from ..features.encoder import Encoder
from ..formats.opening import open_model
from ..inference.classifier import Classifier
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from ..modeling import ViTForImageClassification
from .scoring import Scored

NEAREST = 3
MOST_ENCODED = 2000  # besides those in the cache
logger = logging.getLogger("vitkit")


class Neighbour(NamedTuple):
    place: int  # among the training photos
    similarity: float


@dataclass(frozen=True)
class Similar:
    photos: Split  # those that were searched
    nearest: list[list[Neighbour]]  # for each image that was asked about
    are_learnt: bool  # whether the model knows them as its training photos


class Photos(NamedTuple):
    split: Split
    are_learnt: bool


def given_photos(data: LabelledData, source: str, known: TrainingSet | None) -> Photos:
    """The model's training photos in `--train-data`. If it knows none of those, all of them, as mere photos."""
    name = next(iter(data.splits))
    train = LabelledData({name: data.splits[name]})
    found = audit(train, with_sketches=True)
    require_readable(train, found, skip=True)
    photos, digests = train.splits[name], learnt_digests(source, known, found.sketches)
    if learnt := _among(photos, digests):
        return Photos(learnt, True)
    if digests is not None:
        logger.warning("the model was trained on none of the photos in --train-data; give the data that it learnt from")
    return Photos(photos, False)


def _among(photos: Split, digests: np.ndarray | None) -> Split:
    return photos.select([] if digests is None else np.flatnonzero(np.isin(np.asarray(photos.digests), digests)))


def similar_to_mistakes(
    source: str, classifier: Classifier, scored: Scored, split: str, train_data: LabelledData | None
) -> Similar | None:
    """For each of `scored.mistakes`, if there are training photos to be had. `split` names the scored images."""
    train = scored.sample.train
    if not scored.mistakes:
        return None
    if train_data:
        photos = given_photos(train_data, source, classifier.training_set)
    elif train and (learnt := _among(train, scored.sample.learnt)):
        photos = Photos(learnt, True)
    elif train and split != "train":  # Data with no splits is read as a train split, whatever it is for.
        photos = Photos(train, False)
    else:
        return None
    model = open_model(source, as_transformers=True)
    pooled = torch.from_numpy(np.stack([each.pooled for each in scored.mistakes]))
    labels = [scored.split.labels[each.place] or () for each in scored.mistakes]
    return find_similar(model, classifier.engine.device, photos, pooled, labels)


@torch.no_grad()
def find_similar(
    model: ViTForImageClassification, device: torch.device, given: Photos, pooled: Tensor, labels: list[Labels]
) -> Similar:
    """The NEAREST photos to each of the `pooled` vectors. If none has its `labels`, also the nearest that does."""
    encoder = Encoder(model, device)
    photos = _affordable(given.split, encoder)
    kinds: dict[frozenset[str], int] = {}
    theirs, ours = (
        torch.tensor([kinds.setdefault(frozenset(names or ()), len(kinds)) for names in each])
        for each in (photos.labels, labels)
    )
    queries, start = F.normalize(pooled.float()), 0
    nearest, alike = _Best(len(queries), NEAREST), _Best(len(queries), 1)
    for rows in encoder.batches(photos, title="encoding training photos"):
        cosines = queries @ F.normalize(torch.from_numpy(rows.pooled)).T  # (queries, photos)
        nearest.add(cosines, start)
        alike.add(cosines.masked_fill(ours[:, None] != theirs[start : start + len(rows)], -torch.inf), start)
        start += len(rows)
    pairs = zip(nearest.neighbours(), alike.neighbours(), strict=True)
    return Similar(photos, [list(dict.fromkeys(first + more)) for first, more in pairs], given.are_learnt)


def _affordable(photos: Split, encoder: Encoder) -> Split:
    missing = np.array(encoder.missing(photos), int)
    if len(missing) <= MOST_ENCODED:
        return photos
    left_out = missing[photos.select(missing).even_order(seed=0)[MOST_ENCODED:]]
    logger.warning(
        f"similar photos are sought among {len(photos) - len(left_out):,} of the {len(photos):,} training photos, "
        f"since a run encodes at most {MOST_ENCODED:,} for the cache; the next run adds more"
    )
    return photos.select(np.setdiff1d(np.arange(len(photos)), left_out))


class _Best:
    """For each query, the photos with the highest cosines so far."""

    def __init__(self, queries: int, count: int) -> None:
        self._cosines = torch.full((queries, count), -torch.inf)
        self._places = torch.zeros(queries, count, dtype=torch.long)

    def add(self, cosines: Tensor, start: int) -> None:
        places = torch.arange(start, start + cosines.shape[1]).expand_as(cosines)
        cosines, order = torch.cat([self._cosines, cosines], 1).sort(descending=True, stable=True)
        count = self._cosines.shape[1]
        self._cosines = cosines[:, :count]
        self._places = torch.cat([self._places, places], 1).gather(1, order[:, :count])

    def neighbours(self) -> list[list[Neighbour]]:
        rows = zip(self._places.tolist(), self._cosines.tolist(), strict=True)
        return [[each for each in map(Neighbour, *row) if each.similarity > -np.inf] for row in rows]
