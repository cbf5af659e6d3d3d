"""Fit a model's heads to the features of its frozen backbone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor, nn

from ..architecture import Task
from ..data.splits import Split
from ..inference.decisions import is_right
from ..inference.engines import EngineOutputs
from ..inference.streaming import stack_each
from ..modeling import ViTForImageClassification
from .reader import FeatureReader
from .ridge import Problem, Solution, solve, unit_gain
from .selection import FEW_MISTAKES, OutOfFold

MOST_WHOLE_ROWS = 4000  # Past this the cost would grow with its square, so vectors are projected as they come.
_BASIS_IMAGES, _TYPICAL_IMAGES = 1024, 32
_STARTING_PENALTY, _TUNED_PENALTY = 1.0, 0.05
_PLAIN_HANDICAP = 1.2  # The summary head is better on nearly every set and draw, so it wins near ties.


@dataclass(frozen=True)
class ProbeData:
    """The images that a head learns from."""

    train: Split
    views: Sequence[str] = ("whole",)
    balance: bool = False
    taught: tuple[Split, Tensor] | None = None  # more images, with a teacher's probabilities
    prior: Callable[[Tensor], nn.Linear] | None = None  # From typical pooled vectors, a head for the images to refine.
    scores_all: bool = False  # With many images and classes, only a sample is scored otherwise.

    def parts(self) -> list[tuple[Split, str]]:
        return [(self.train, view) for view in self.views] + ([(self.taught[0], "whole")] if self.taught else [])

    def features(self, reader: FeatureReader) -> Iterator[EngineOutputs]:
        return chain.from_iterable(reader.features(split, view) for split, view in self.parts())

    def problem(self, classes: list[str], task: Task) -> Problem:
        labelled = Problem.of(self.train.targets(classes, task), len(classes), task)
        more = [csr_array(self.taught[1].numpy())] if self.taught else []
        rows = vstack([labelled.rows] * len(self.views) + more, format="csr")
        groups = np.concatenate([np.asarray(split.groups) for split, _ in self.parts()])
        scored = np.arange(len(self.train)) if self.scores_all else labelled.scored
        return replace(labelled, rows=rows, groups=groups, scored=scored, balance=self.balance)


@dataclass(frozen=True)
class Probe:
    """How a model's heads did on images that they had not seen."""

    reader: FeatureReader  # Its model has those heads.
    candidates: list[OutOfFold]  # the plain head, and any summary heads that were tried
    temperature: float
    scored: np.ndarray  # which of the training images those answer for
    pooled: Tensor  # of every training image

    @property
    def best(self) -> OutOfFold:
        return min(self.candidates, key=lambda candidate: candidate.loss)


class Answers(NamedTuple):
    logits: Tensor
    pooled: Tensor


class _Table(NamedTuple):
    """Many images' features, held once: as whole vectors, and by name."""

    vectors: Tensor
    pooled: Tensor
    summaries: Tensor

    @classmethod
    def of(cls, rows: Iterable[EngineOutputs], count: int, layout: np.dtype) -> "_Table":
        records = np.empty(count, layout)
        for index, row in enumerate(rows):
            records[index] = row.pooled.numpy(), row.summaries.numpy()
        vectors = records.view(np.float32).reshape(count, -1)
        return cls(*map(torch.from_numpy, (vectors, records["pooled"], records["summaries"])))


@dataclass(frozen=True)
class _Space:
    """Centres and scales a vector so that its parts count as they should."""

    centre: Tensor
    gain: Tensor
    basis: Tensor | None  # (width, fewer), with orthonormal columns

    @classmethod
    def of(cls, table: _Table, project: bool = False, every_block: bool = False) -> "_Space":
        """The sturdy way gives half the weight to the pooled vector, and half to the later blocks.

        With `every_block`, the pooled vector and each kind of summary count alike. That sees more of texture and small
        marks, but also of the light and background, which new photos may not share.
        """
        vectors, pooled, summaries = table
        _, blocks, kinds, _ = summaries.shape
        counts = torch.arange(blocks)[:, None, None] >= (0 if every_block else blocks // 2)
        pooled_share = 1 / (kinds + 1) if every_block else 0.5
        shares = (1 - pooled_share) * counts / (kinds * counts.sum())
        pooled_gain = unit_gain(pooled).expand_as(pooled[0]) * pooled_share**0.5
        summary_gain = (unit_gain(summaries) * shares.sqrt()).expand_as(summaries[0]).flatten()
        centre, gain = vectors.mean(0), torch.cat([pooled_gain, summary_gain])
        basis = torch.linalg.qr(((vectors - centre) * gain).T).Q if project else None
        return cls(centre, gain, basis)

    def place_all(self, table: _Table) -> Tensor:
        return (table.vectors - self.centre).mul_(self.gain)

    def place(self, row: EngineOutputs) -> Tensor:
        standard = (torch.cat([row.pooled, row.summaries.flatten()]) - self.centre) * self.gain
        return standard if self.basis is None else standard @ self.basis


class Features(NamedTuple):
    """Of every row."""

    pooled: Tensor
    placed: Tensor  # the whole vector, in the `space`
    space: _Space
    table: _Table | None  # as they were read, if there are few enough to keep


@torch.no_grad()
def fit_heads(reader: FeatureReader, data: ProbeData) -> Probe:
    """Fit the plain head of the reader's model, and give it a summary head too if that does better."""
    model, config = reader.model, reader.model.config
    problem = data.problem(config.labels, config.task)
    pooled, placed, space, table = read_features(reader, data, len(problem.groups))
    prior = None
    if data.prior is not None:
        typical = reader.features(data.train.peek(_TYPICAL_IMAGES))
        prior = data.prior(torch.stack([row.pooled for row in typical]))
        problem = replace(problem, prior=prior(pooled))
    plain = _fit_plain(model, pooled, problem, prior)
    plain_answers = OutOfFold(plain.logits, plain.losses)
    probe = Probe(reader, [plain_answers], plain.temperature, problem.scored, pooled[: len(data.train)])
    targets = data.train.select(problem.scored).targets(config.labels, config.task)
    if is_right(plain.logits, targets, config.task)[problem.informative].all():
        return probe

    summary = solve(placed, problem)
    candidates = [plain_answers.with_handicap(_PLAIN_HANDICAP), OutOfFold(summary.logits, summary.losses)]
    del placed
    if table is not None and summary.losses.mean() > FEW_MISTAKES:
        wider = _Space.of(table, every_block=True)
        other = solve(wider.place_all(table), problem)
        candidates.append(OutOfFold(other.logits, other.losses))
        if candidates[2].loss < candidates[1].loss:
            summary, space = other, wider
    probe = replace(probe, candidates=candidates)
    if probe.best is candidates[0]:
        return probe
    _set_summary_head(model, summary, space, prior)
    return replace(probe, temperature=summary.temperature)


@torch.no_grad()
def fit_starting_head(reader: FeatureReader, data: ProbeData) -> None:
    """A plain head for tuning to start from. A random one's gradients would undo good features.

    It is held well short of fitting the images, so that they still have something to teach.
    """
    model = reader.model
    problem = replace(data.problem(model.config.labels, model.config.task), penalty=_STARTING_PENALTY)
    (pooled,) = stack_each(([row.pooled] for row in data.features(reader)), len(problem.groups))
    _fit_plain(model, pooled, problem, None)


@torch.no_grad()
def refit_tuned_heads(reader: FeatureReader, data: ProbeData) -> Tensor:
    """Both heads, uncalibrated. The backbone has seen these images, so leaving one out would prove nothing.

    Returns their pooled vectors.
    """
    model = reader.model
    problem = replace(data.problem(model.config.labels, model.config.task), penalty=_TUNED_PENALTY)
    pooled, placed, space = read_features(reader, data, len(problem.groups))[:3]  # This frees the table.
    _fit_plain(model, pooled, problem, None)
    _set_summary_head(model, solve(placed, problem), space, None)
    return pooled[: len(data.train)]


@torch.no_grad()
def answers_for(reader: FeatureReader, split: Split, title: str) -> Answers:
    """The model's, from cached features."""
    rows = reader.features(split, title=title)
    answers = ((reader.model.answer(row.pooled[None], row.summaries[None]).logits[0], row.pooled) for row in rows)
    return Answers(*stack_each(answers, len(split)))


def read_features(reader: FeatureReader, data: ProbeData, count: int) -> Features:
    if count <= MOST_WHOLE_ROWS:
        table = _Table.of(data.features(reader), count, reader.layout)
        space = _Space.of(table)
        return Features(table.pooled.clone(), space.place_all(table), space, table)
    sample = data.train.sample(_BASIS_IMAGES)
    space = _Space.of(_Table.of(reader.features(sample), len(sample), reader.layout), project=True)
    pooled, placed = stack_each(((row.pooled, space.place(row)) for row in data.features(reader)), count)
    return Features(pooled, placed, space, None)


def _fit_plain(model: ViTForImageClassification, pooled: Tensor, problem: Problem, prior: nn.Linear | None) -> Solution:
    pooled = pooled[:, : model.config.plain_width]
    gain = unit_gain(pooled)
    solution = solve(pooled * gain, problem)
    weight, bias = solution.weight * gain, solution.bias
    if prior is not None:
        weight, bias = weight + solution.prior_share * prior.weight, bias + solution.prior_share * prior.bias
    model.set_plain_head(weight, bias)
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
    model.set_summary_head(weight, bias, space.centre, space.gain)
