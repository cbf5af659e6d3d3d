"""Fit a linear head to the features of some images, and put it in the model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
from scipy.sparse import csr_array, vstack

from ..architecture import Architecture, split_heads
from ..data.holdout import assign_folds
from ..data.splits import Split
from ..formats.arrays import Arrays, NetworkArrays, trunk_of
from ..heads import patch_scorer
from ..heads.class_means import MOST_IN_ALL_MEANS, ClassMeans, unrelated_distance
from ..heads.features import MOST_WHOLE_ROWS, Features, LogitsAndPooled, ScaledFeatures, join_each
from ..heads.linear import LinearHead
from ..heads.ridge import Linear, Problem, rows_to_score, solve_unscaled
from ..heads.tasks import SINGLE_LABEL, Classification, Task
from ..heads.values import ValueHead
from .encoder import Encoder, Model

if TYPE_CHECKING:
    from ..network import Network

_BASIS_IMAGES = 1024
_STARTING_PENALTY = 1.0


@dataclass(frozen=True)
class HeadData:
    """What a head learns from: a row for each view of each labelled image, then one for each pseudo-labelled image."""

    images: Split
    classes: Sequence[str]
    task: Task
    views: Sequence[str] = ("whole",)
    balance: bool = False
    pseudo_labelled: tuple[Split, np.ndarray] | None = None  # with a teacher's chances
    scores_all: bool = False  # With many images and classes, only a sample is scored otherwise.
    unit: str = ""  # of any values

    @property
    def parts(self) -> list[tuple[Split, str]]:
        more = [(self.pseudo_labelled[0], "whole")] if self.pseudo_labelled else []
        return [(self.images, view) for view in self.views] + more

    @cached_property
    def groups(self) -> np.ndarray:
        return np.concatenate([np.asarray(images.groups) for images, _ in self.parts])

    @cached_property
    def scored(self) -> np.ndarray:
        return np.arange(len(self.images)) if self.scores_all else rows_to_score(len(self.images), len(self.classes))

    @cached_property
    def folds(self) -> np.ndarray:
        """Of the labelled images, for the patch scorer."""
        return assign_folds(self.images, np.asarray(self.images.groups), patch_scorer.FOLDS, seed=0)

    @cached_property
    def problem(self) -> Problem:
        assert isinstance(self.task, Classification)
        more = [csr_array(self.pseudo_labelled[1])] if self.pseudo_labelled else []
        labels = vstack([self.task.labels(self.images, self.classes)] * len(self.views) + more, format="csr")
        return Problem(self.task, labels, self.groups, self.scored, self.balance)


@dataclass(frozen=True)
class Probe(Generic[Model]):
    """A head on a frozen backbone."""

    encoder: Encoder[Model]
    data: HeadData
    head: LinearHead | ValueHead
    pooled: np.ndarray  # of the labelled images

    @classmethod
    def fit(
        cls,
        encoder: Encoder[Model],
        data: HeadData,
        prior: Callable[[np.ndarray], Linear] | None = None,
    ) -> "Probe[Model]":
        """`prior` makes a head to start from, given some pooled vectors."""
        views = views_for_scorer(encoder, data)
        features, patches = encode_for_head(encoder, data.parts, views)
        head: LinearHead | ValueHead
        if isinstance(data.task, Classification):
            start = prior(features.pooled) if prior else None
            head = LinearHead(data.task, data.balance, start, encoder.backbone.config.plain_width)
            in_folds = None if patches is None else (patches, np.tile(data.folds, views))
            head.fit(features, data.problem.labels, data.groups, data.scored, in_folds)
        else:
            values = np.tile(data.task.labels(data.images, data.classes), (len(data.views), 1))
            head = ValueHead(data.unit).fit(features, values, data.groups, data.scored)
        return cls(encoder, data, head, features.pooled[: len(data.images)])

    def answers(self, images: Split, title: str) -> LogitsAndPooled:
        return _answers(self.head.decision_function, self.encoder, images, title, self.head.scorer is not None)

    def model(self) -> Model:
        """With this head. It shares the backbone's memory."""
        model: Any = self.encoder.backbone
        if isinstance(model, NetworkArrays):
            config = copy.copy(model.config)
            model = replace(model, config=config, tensors=trunk_of(model.tensors) | _tensors_of(config, self.head))
        else:
            from ..inference.engines.layers import light_copy

            model = light_copy(model)
            set_head(model, self.head)
        return model


def set_head(model: "Network", head: LinearHead | ValueHead) -> None:
    model.replace_heads(_tensors_of(model.config, head))


def _tensors_of(config: Architecture, head: LinearHead | ValueHead) -> Arrays:
    """The config is changed to describe them."""
    config.plain_head = isinstance(head, LinearHead) and head.summary is not None
    if head.summary is None:
        assert isinstance(head, LinearHead)
        return _plain_head(config, head.plain)
    config.use_plain_head()
    scaling, linear = head.summary
    parts: dict[str, Any] = {"classifier": linear._asdict()}
    parts["summary_scaler"] = {"centre": scaling.centre, "gain": scaling.gain}
    if head.scorer:
        config.scored_blocks, config.patch_scorers = config.blocks_for_patches, head.scorer.bias.shape[1]
        parts["patch_scorer"] = {"weight": head.scorer.weight, "bias": head.scorer.bias}
    if isinstance(head, ValueHead):
        config.measured = asdict(head.quantity)
    else:
        parts["plain_head"] = head.plain._asdict()
    config.summary_head = True
    return _named(parts)


def _plain_head(config: Architecture, linear: Linear) -> Arrays:
    config.use_plain_head()
    weight, bias = (np.ascontiguousarray(each, np.float32) for each in linear)
    return split_heads(weight, bias, config.pooled_size)


def _named(layers: dict[str, Arrays]) -> Arrays:
    """Copies, under their names in a network's state."""
    named = ((f"{layer}.{name}", each) for layer, tensors in layers.items() for name, each in tensors.items())
    return {name: np.array(each, np.float32, order="C") for name, each in named}


def divide_logits(model: "Network | NetworkArrays", temperature: float, shift: np.ndarray | float = 0.0) -> None:
    """In the heads' weights, so that every loader and export gets calibrated scores."""
    config = model.config
    tensors: Any = model.tensors if isinstance(model, NetworkArrays) else model.state_dict()
    layers = [f"{head}.out" if config.head_hidden_size else head for head in config.head_names]
    for layer in layers + ["plain_head"] * config.keeps_plain_head:
        weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
        weight /= temperature
        bias /= temperature
        bias += shift if isinstance(bias, np.ndarray) else bias.new_tensor(shift)


def views_for_scorer(encoder: Encoder, data: HeadData) -> int:
    """How many a patch scorer learns from; 0 for no scorer. It would add little to all that a teacher gives."""
    count = len(data.images)
    if data.task is not SINGLE_LABEL or data.pseudo_labelled or not encoder.can_hold_patches(count):
        return 0
    if not patch_scorer.can_learn(data.problem.labels[:count].toarray(), data.folds):
        return 0
    views = min(len(data.views), patch_scorer.MOST_VIEWS)
    return views if encoder.can_hold_patches(views * count) else 1


def encode_for_head(
    encoder: Encoder, parts: Sequence[tuple[Split, str]], with_patches: int = 0
) -> tuple[Features | ScaledFeatures, np.ndarray | None]:
    """One after another, these views of these images; and the patches of the first `with_patches` of them."""
    count, (images, _) = sum(len(images) for images, _ in parts), parts[0]
    batches, patches = _batches(encoder, parts[with_patches:]), None
    if with_patches:
        first = Features.joined(_batches(encoder, parts[:with_patches], with_patches=True), with_patches * len(images))
        batches, patches = chain([replace(first, patches=None)], batches), first.patches
    if count <= MOST_WHOLE_ROWS:
        return Features.joined(batches, count), patches
    return ScaledFeatures.projected(batches, count, encoder.encode(images.sample(_BASIS_IMAGES))), patches


def fit_starting_head(encoder: Encoder["Network"], data: HeadData) -> None:
    """Give the backbone a plain head for tuning to start from. A random one's gradients would undo good features.

    It is held well short of fitting the images, so that they still have something to teach.
    """
    model, problem = encoder.backbone, replace(data.problem, penalty=_STARTING_PENALTY)
    (pooled,) = join_each(((batch.pooled,) for batch in _batches(encoder, data.parts)), len(problem.groups))
    linear = solve_unscaled(pooled[:, : model.config.plain_width], problem).linear
    model.replace_heads(_plain_head(model.config, linear))


def answers_for(model: "Network", encoder: Encoder, images: Split, title: str) -> LogitsAndPooled:
    """By the model's own head, on the encoder's features."""
    import torch

    @torch.no_grad()
    def logits_of(features: Features) -> np.ndarray:
        return model.answer(*map(torch.from_numpy, features.arrays)).logits.numpy()

    return _answers(logits_of, encoder, images, title, model.config.reads_patches)


def _answers(
    head: Callable[[Features], np.ndarray], encoder: Encoder, images: Split, title: str, with_patches: bool
) -> LogitsAndPooled:
    batches = encoder.batches(images, title=title, with_patches=with_patches)
    return LogitsAndPooled(*join_each(((head(each), each.pooled) for each in batches), len(images)))


def class_means_of(images: Split, pooled: np.ndarray, config: Architecture) -> ClassMeans | None:
    """With several labels an image, each set of them is a class."""
    kept = np.sort(images.even_order(seed=0)[:MOST_IN_ALL_MEANS])
    labels = [frozenset(images.labels[index] or ()) for index in kept]
    return ClassMeans.fit(pooled[kept], labels, np.asarray(images.groups)[kept], unrelated_distance(config))


def _batches(encoder: Encoder, parts: Sequence[tuple[Split, str]], with_patches: bool = False) -> Iterator[Features]:
    return chain.from_iterable(encoder.batches(images, view, with_patches=with_patches) for images, view in parts)
