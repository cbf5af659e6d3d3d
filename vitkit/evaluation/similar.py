"""The training photos that a model finds most like a given one, by the cosine of its own pooled vectors."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..data.audit import audit, require_readable
from ..data.splits import LabelledData, Labels, Split
from ..features.encoder import Encoder
from ..formats.opening import open_model
from ..heads.features import unit_length
from ..inference.classifier import Classifier
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from ..modeling import ViTForImageClassification
from ..support.machine import batched
from .scoring import Scored

NEAREST = 3
MOST_ENCODED = 2000  # besides those in the cache
_QUERIES_AT_ONCE = 256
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
    if learnt := photos.among(digests):
        return Photos(learnt, True)
    if digests is not None:
        logger.warning("the model was trained on none of the photos in --train-data; give the data that it learnt from")
    return Photos(photos, False)


def similar_to_mistakes(
    source: str, classifier: Classifier, scored: Scored, split: str, train_data: LabelledData | None
) -> Similar | None:
    """For each of `scored.mistakes`, if there are training photos to be had. `split` names the scored images."""
    train = scored.sample.train
    if not scored.mistakes:
        return None
    if train_data:
        photos = given_photos(train_data, source, classifier.training_set)
    elif train and (learnt := train.among(scored.sample.learnt)):
        photos = Photos(learnt, True)
    elif train and split != "train":  # Data with no splits is read as a train split, whatever it is for.
        photos = Photos(train, False)
    else:
        return None
    model = open_model(source, as_transformers=True)
    pooled = np.stack([each.pooled for each in scored.mistakes])
    labels = [scored.split.labels[each.place] or () for each in scored.mistakes]
    return find_similar(model, torch.device(classifier.engine.device), photos, pooled, labels)


def find_similar(
    model: ViTForImageClassification, device: torch.device, given: Photos, pooled: np.ndarray, labels: list[Labels]
) -> Similar:
    """The NEAREST photos to each of the `pooled` vectors. If none has its `labels`, also the nearest that does."""
    encoder = Encoder(model, device)
    if encoder.missing(given.split):  # Then `train` may have stored them in int8.
        encoder = encoder.suited_to(given.split)
    photos = _affordable(given.split, encoder)
    batches = encoder.batches(photos, title="encoding training photos")
    vectors = np.concatenate([unit_length(features.pooled) for features in batches])
    kinds: dict[frozenset[str], int] = {}
    theirs, ours = (
        np.array([kinds.setdefault(frozenset(names or ()), len(kinds)) for names in each])
        for each in (photos.labels, labels)
    )
    rows = (row for queries in batched(unit_length(pooled), _QUERIES_AT_ONCE) for row in np.stack(queries) @ vectors.T)
    nearest = [_nearest(cosines, is_alike=theirs == kind) for cosines, kind in zip(rows, ours, strict=True)]
    return Similar(photos, nearest, given.are_learnt)


def _nearest(cosines: np.ndarray, is_alike: np.ndarray) -> list[Neighbour]:
    order = np.argsort(-cosines, kind="stable")
    places = dict.fromkeys([*order[:NEAREST].tolist(), *order[is_alike[order]][:1].tolist()])
    return [Neighbour(place, float(cosines[place])) for place in places]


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
