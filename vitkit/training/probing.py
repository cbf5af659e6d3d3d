"""Fit a model's heads to the features of its frozen backbone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from ..data.splits import Split
from ..evaluation.metrics import is_right
from ..inference.features import FeatureReader
from ..modeling import ViTForImageClassification
from ..task import Task
from .heads import Problem, Solution, solve, unit_gain
from .objective import label_rows
from .selection import Contender

MOST_WHOLE_ROWS = 4000  # Past this the cost would grow with its square, so vectors are projected as they come.
_BASIS_IMAGES = 1024
_STARTING_PENALTY, _TUNED_PENALTY = 1.0, 0.05
_PLAIN_HANDICAP = 1.2  # The summary head is better on nearly every set and draw, so it wins near ties.


@dataclass(frozen=True)
class Lesson:
    """The images that a head learns from."""

    train: Split
    views: Sequence[str] = ("whole",)
    balance: bool = False
    taught: tuple[Split, Tensor] | None = None  # more images, with a teacher's probabilities
    prior: nn.Linear | None = None  # from the pooled vector to logits that the images refine

    def parts(self) -> list[tuple[Split, str]]:
        return [(self.train, view) for view in self.views] + ([(self.taught[0], "whole")] if self.taught else [])

    def problem(self, classes: list[str], task: Task) -> Problem:
        rows, _ = label_rows(torch.from_numpy(self.train.targets(classes, task)), len(classes), task)
        rows = torch.cat([rows] * len(self.views) + ([self.taught[1]] if self.taught else []))
        groups = np.concatenate([np.asarray(split.digests) for split, _ in self.parts()])
        return Problem(rows, groups, len(self.train), task, self.balance)


@dataclass(frozen=True)
class Probe:
    """How a model's heads did on images that they had not seen."""

    contenders: list[Contender]  # the plain head, and the summary head if one was tried
    temperature: float

    @property
    def best(self) -> Contender:
        return min(self.contenders, key=lambda contender: contender.loss)


@dataclass(frozen=True)
class _Space:
    """Centres and scales a vector so that the pooled part, and each kind of summary, count alike."""

    centre: Tensor
    gain: Tensor
    basis: Tensor | None  # (width, fewer), with orthonormal columns

    @classmethod
    def of(cls, vectors: Tensor, reader: FeatureReader, project: bool) -> "_Space":
        blocks, kinds, width = reader.summary_shape
        pooled, summaries = vectors.tensor_split([reader.pooled_width], dim=1)
        pooled_gain = unit_gain(pooled).expand(reader.pooled_width)
        summary_gain = unit_gain(summaries.unflatten(1, (-1, width))).expand(-1, width).flatten() / blocks**0.5
        centre, gain = vectors.mean(0), torch.cat([pooled_gain, summary_gain]) / (kinds + 1) ** 0.5
        basis = torch.linalg.qr(((vectors - centre) * gain).T).Q if project else None
        return cls(centre, gain, basis)

    def place(self, vectors: Tensor) -> Tensor:
        standard = (vectors - self.centre) * self.gain
        return standard if self.basis is None else standard @ self.basis


@torch.no_grad()
def fit_heads(reader: FeatureReader, lesson: Lesson) -> Probe:
    """Fit the plain head of the reader's model, and give it a summary head too if that does better."""
    model, config = reader.model, reader.model.config
    problem = lesson.problem(config.labels, config.task)
    pooled, placed, space = _read(reader, lesson, len(problem.rows))
    if lesson.prior is not None:
        problem = replace(problem, prior=lesson.prior(pooled))
    model.set_summary_head(False)
    plain = _fit_plain(model, pooled, problem, lesson.prior)
    contenders = [Contender(plain.logits, plain.losses)]
    targets = torch.from_numpy(lesson.train.targets(config.labels, config.task))
    has_mistakes = not is_right(plain.logits, targets, config.task)[problem.judges].all()
    if not has_mistakes:
        return Probe(contenders, plain.temperature)

    summary = solve(placed, problem)
    probe = Probe(
        [contenders[0].with_handicap(_PLAIN_HANDICAP), Contender(summary.logits, summary.losses)], summary.temperature
    )
    if probe.best is probe.contenders[0]:
        return replace(probe, temperature=plain.temperature)
    _set_summary_head(model, summary, space, lesson.prior)
    return probe


@torch.no_grad()
def fit_starting_head(reader: FeatureReader, lesson: Lesson) -> None:
    """A plain head for tuning to start from. A random one's gradients would undo good features.

    It is held well short of fitting the images, so that they still have something to teach.
    """
    model = reader.model
    problem = replace(lesson.problem(model.config.labels, model.config.task), penalty=_STARTING_PENALTY)
    vectors = chain.from_iterable(reader.vectors(split, view) for split, view in lesson.parts())
    _fit_plain(model, _stack((vector[: reader.pooled_width] for vector in vectors), len(problem.rows)), problem, None)


@torch.no_grad()
def refit_tuned_heads(reader: FeatureReader, lesson: Lesson) -> None:
    """Both heads, uncalibrated. The backbone has seen these images, so leaving one out would prove nothing."""
    model = reader.model
    problem = replace(lesson.problem(model.config.labels, model.config.task), penalty=_TUNED_PENALTY)
    pooled, placed, space = _read(reader, lesson, len(problem.rows))
    _fit_plain(model, pooled, problem, None)
    _set_summary_head(model, solve(placed, problem), space, None)


@torch.no_grad()
def logits_for(reader: FeatureReader, split: Split, title: str) -> tuple[Tensor, Tensor]:
    """The model's logits from cached features, and those of its plain head."""
    model, answers, plain = reader.model, [], []
    for vector in reader.vectors(split, title=title):
        pooled, summaries = vector[None].tensor_split([reader.pooled_width], dim=1)
        features = pooled.unflatten(1, (-1, model.config.pooled_size))
        answers.append(torch.cat(model.head_logits(features, summaries)).mean(0))
        plain.append(torch.cat(model.head_logits(features)).mean(0))
    return torch.stack(answers), torch.stack(plain)


def _read(reader: FeatureReader, lesson: Lesson, count: int) -> tuple[Tensor, Tensor, _Space]:
    """Every row's pooled vector, and its whole vector in the space that is returned."""
    vectors = chain.from_iterable(reader.vectors(split, view) for split, view in lesson.parts())
    if count <= MOST_WHOLE_ROWS:
        whole = _stack(vectors, count)
        space = _Space.of(whole, reader, project=False)
        return whole[:, : reader.pooled_width].clone(), whole.sub_(space.centre).mul_(space.gain), space
    sample = lesson.train.sample(_BASIS_IMAGES)
    space = _Space.of(_stack(reader.vectors(sample), len(sample)), reader, project=True)
    both = _stack((torch.cat([vector[: reader.pooled_width], space.place(vector)]) for vector in vectors), count)
    pooled, placed = both.tensor_split([reader.pooled_width], dim=1)
    return pooled, placed, space


def _stack(vectors: Iterable[Tensor], count: int) -> Tensor:
    """Without holding them twice."""
    rows = torch.empty(0)
    for index, vector in enumerate(vectors):
        if index == 0:
            rows = torch.empty(count, len(vector))
        rows[index] = vector
    return rows


def _fit_plain(model: ViTForImageClassification, pooled: Tensor, problem: Problem, prior: nn.Linear | None) -> Solution:
    gain = unit_gain(pooled)
    solution = solve(pooled * gain, problem)
    weight, bias = solution.weight * gain, solution.bias
    if prior is not None:
        weight, bias = weight + solution.prior_share * prior.weight, bias + solution.prior_share * prior.bias
    # DeiT answers with the mean of two heads, so each takes its part of the weight twice over.
    for head, part in zip(model.heads, weight.split(model.config.pooled_size, dim=1), strict=False):
        head.load_state_dict({"weight": part * len(model.heads), "bias": bias})
    return solution


def _set_summary_head(
    model: ViTForImageClassification, solution: Solution, space: _Space, prior: nn.Linear | None
) -> None:
    weight = solution.weight if space.basis is None else solution.weight @ space.basis.T
    bias = solution.bias
    if prior is not None:
        width = prior.in_features
        weight[:, :width] += solution.prior_share * prior.weight / space.gain[:width]
        bias = bias + solution.prior_share * prior(space.centre[:width])
    model.set_summary_head(True)
    assert model.summary_classifier is not None
    state = {"weight": weight, "bias": bias, "centre": space.centre, "gain": space.gain}
    model.summary_classifier.load_state_dict(state)
