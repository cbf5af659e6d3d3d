"""Tune the last few blocks on the stored output of the others, then fit the heads anew.

The frozen blocks run once for each image, and the rest see half of its patches at a time. So an epoch costs an eighth
of a full fine-tuning's, which leaves time to cross-validate and then to train on every image.
"""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import get_cosine_schedule_with_warmup

from ...data.holdout import assign_folds
from ...data.splits import Split
from ...features.probing import ProbeData, answers_for, fit_starting_head, refit_tuned_heads
from ...features.reader import FeatureReader
from ...features.selection import OutOfFold
from ...inference.decisions import as_tensor
from ...inference.engines import EngineOutputs
from ...inference.training_set import class_means_of
from ...support.machine import fast_half_precision
from ..loop.optimiser import parameter_groups
from ..objective import class_weights, label_rows, training_loss
from ..recipe import Recipe
from .base import Fitted, Job, Method, Predictions
from .tuning import divide_logits

TUNED_BLOCKS, FOLDS = 3, 4
KEPT_PATCHES = 0.5
_ENOUGH_SCORED = 150  # images; more folds would cost much and tell little
logger = logging.getLogger("vitkit")


class Blocks(Method):
    follows_schedule = True

    def default_recipe(self, from_scratch: bool, device: torch.device) -> Recipe:
        rates = {"learning_rate": 1e-4, "head_boost": 10.0, "warmup": 0.15, "clip": 1.0}
        return Recipe().changed(epochs=6, batch_size=8, label_smoothing=0.1, **rates)

    def fit(self, job: Job) -> Fitted:
        tuner = Tuner(job)
        for _ in range(job.settings.effort.folds or tuner.useful_folds):
            tuner.score_next_fold()
        return tuner.finish()


class Tuner:
    """Scores tuning on folds of the training images, one at a time, and then tunes on them all."""

    def __init__(self, job: Job, on_step: Callable[[], None] = lambda: None) -> None:
        self.job, self.on_step = job, on_step
        self.train = job.data.splits["train"]
        assert self.train.groups is not None
        self.fold_of = assign_folds(self.train, self.train.groups, FOLDS, job.settings.seed)
        self.folds_done = 0
        self._outputs = torch.zeros(len(self.train), len(job.data.classes))  # uncalibrated, where they are scored
        self._distances = torch.full((len(self.train),), torch.nan)  # to the nearest class mean of the other folds
        self.store = _Store(job, on_step)

    @property
    def useful_folds(self) -> int:
        """Groups count, not images: one fold of a few large ones may lack whole classes."""
        groups = np.unique(np.asarray(self.train.groups))
        count = len(groups) if self.job.settings.finds_occasions else len(self.train)
        return min(FOLDS, math.ceil(_ENOUGH_SCORED * FOLDS / count))

    @property
    def scored(self) -> np.ndarray:
        return np.flatnonzero(self.fold_of < self.folds_done)

    def score_next_fold(self) -> None:
        inside = self.fold_of == self.folds_done
        self.folds_done += 1
        if inside.any():
            others = self.train.select(np.flatnonzero(~inside))
            reader, pooled = self._tuned(others, f"tuning, fold {self.folds_done}")
            answers = answers_for(reader, self.train.select(np.flatnonzero(inside)), "scoring")
            self._outputs[inside] = answers.logits
            if means := class_means_of(others, pooled):
                self._distances[inside] = means.distances(answers.pooled)

    def out_of_fold(self) -> tuple[OutOfFold, float, Tensor]:
        """The calibrated answers for the `scored` images; the temperature; and each class's shift."""
        data = self.job.data
        problem = ProbeData(self.train, balance=self.job.recipe.balance_classes).problem(data.classes, data.task)
        problem = replace(problem, scored=self.scored)
        temperature, shift = problem.calibrate(self._outputs[self.scored])
        logits = self._outputs[self.scored] / temperature + shift
        return OutOfFold(logits, problem.losses(logits)), temperature, shift

    def finish(self) -> Fitted:
        candidate, temperature, shift = self.out_of_fold()
        reader, pooled = self._tuned(self.train, "tuning on every image")
        model = reader.model.cpu()
        divide_logits(model, temperature, shift)
        validation = self.job.data.splits.get("validation")
        if validation is None:
            split, logits, distances = self.train.select(self.scored), candidate.logits, self._distances[self.scored]
            known = None if distances.isnan().any() else distances
            scored = Predictions("cross-validation", split, logits, distances=known, own_logits=logits)
        else:
            answers = answers_for(FeatureReader(model, self.job.device), validation, "encoding validation")
            scored = Predictions("validation", validation, *answers)
        return Fitted(model, self.train, scored, temperature, examples=(self.train, pooled))

    def _tuned(self, train: Split, title: str) -> tuple["_Store", Tensor]:
        """A reader whose model is tuned on these images, with uncalibrated heads; and their pooled vectors."""
        job = self.job
        reader = self.store.for_copy()
        data = ProbeData(train, job.settings.effort.views, job.recipe.balance_classes)
        fit_starting_head(reader, data)
        _tune(reader, train, job, title, self.on_step)
        reader.is_tuned = True
        return reader, refit_tuned_heads(reader, data)


class _Store(FeatureReader):
    """Keeps each image's tokens as they enter the tuned blocks, in a temporary file, and reads features from those."""

    def __init__(self, job: Job, on_step: Callable[[], None]) -> None:
        config, train, views = job.model.config, job.data.splits["train"], job.settings.effort.views
        self.start = max(config.num_hidden_layers - TUNED_BLOCKS, 0)  # the first block that is tuned
        super().__init__(job.model.eval(), job.device, tokens_before=self.start)
        self.views, self.is_tuned = views, False
        shape = config.num_prefix_tokens + config.patch_count, config.hidden_size
        kinds = np.dtype([*self.layout.descr, ("tokens", np.float16, shape)])
        needed, folder = len(views) * len(train) * kinds.itemsize, tempfile.gettempdir()
        if needed > shutil.disk_usage(folder).free:
            raise OSError(f"tuning needs {needed / 2**30:.1f} GiB in {folder}; free some, or set TMPDIR to another")
        with tempfile.TemporaryFile() as file:  # The mapping outlives it, and then frees its space.
            self.records = np.memmap(file, kinds, "w+", shape=(len(views), len(train)))
        self.row_of = {digest: row for row, digest in enumerate(np.asarray(train.digests).tolist())}
        for view, records in zip(views, self.records, strict=True):
            rows = tqdm(self.encode(train, view), "encoding", len(train), unit="img", mininterval=1)
            for index, row in enumerate(rows):
                records[index] = row.pooled.numpy(), row.summaries.numpy(), row.tokens.numpy()
                on_step()

    def for_copy(self) -> "_Store":
        """The same tokens, for a model whose last blocks are its own."""
        twin = copy.copy(self)
        frozen = self.model.vit.encoder.blocks[: self.start].parameters()
        twin.model = copy.deepcopy(self.model, {id(p): torch.nn.Parameter(p.detach(), False) for p in frozen})
        twin.model.drop_summary_head()
        return twin

    def rows(self, split: Split) -> np.ndarray:
        return np.array([self.row_of[digest] for digest in np.asarray(split.digests).tolist()])

    @torch.no_grad()
    def features(self, split: Split, view: str = "whole", title: str = "") -> Iterator[EngineOutputs]:
        records, rows = self.records[self.views.index(view)], self.rows(split)
        for part in np.array_split(rows, math.ceil(len(rows) / 4)):
            pooled, summaries = (torch.from_numpy(records[name][part]) for name in ("pooled", "summaries"))
            if self.is_tuned:
                self.model.vit.to(self.device)
                with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bf16"):
                    tuned, fresh = self.last_blocks(records["tokens"][part], with_summaries=True)
                pooled[:], summaries[:, self.start :] = tuned.cpu(), fresh.cpu()
            yield from EngineOutputs(pooled=pooled, summaries=summaries).rows()

    def last_blocks(self, tokens: np.ndarray, **options: Any) -> tuple[Tensor, Any]:
        """The pooled vectors, and any summaries."""
        encoding = self.model.vit.encode(torch.from_numpy(tokens).to(self.device).float(), start=self.start, **options)
        return self.model.vit.pool(encoding).flatten(1), encoding.summaries


def _tune(store: _Store, train: Split, job: Job, title: str, on_step: Callable[[], None]) -> None:
    model, recipe, config, device = store.model, job.recipe, store.model.config, job.device
    model.to(device).requires_grad_(False)
    for module in *model.vit.encoder.blocks[store.start :], *model.heads:
        module.requires_grad_(True)
    groups = parameter_groups(model, config.num_hidden_layers, recipe.learning_rate, recipe.weight_decay, recipe)
    optimiser = torch.optim.AdamW(groups, fused=True)
    batches = list(_batches(len(train), recipe, job.settings.seed))
    schedule = get_cosine_schedule_with_warmup(optimiser, math.ceil(recipe.warmup * len(batches)), len(batches))
    targets = train.targets(job.data.classes, job.data.task)
    weights = class_weights(targets, config.num_labels, config.task).to(device) if recipe.balance_classes else None
    rows, rng = store.rows(train), np.random.default_rng([job.settings.seed, 1])

    for batch in tqdm(batches, title, unit="step", mininterval=1):
        tokens = store.records["tokens"][rng.integers(len(store.views), size=len(batch)), rows[batch]]
        patches = rng.permutation(config.patch_count)[: math.ceil(KEPT_PATCHES * config.patch_count)]
        kept = np.concatenate([np.arange(config.num_prefix_tokens), config.num_prefix_tokens + patches])
        with torch.autocast(device.type, torch.bfloat16, enabled=fast_half_precision(device)):
            pooled, _ = store.last_blocks(tokens, subset=torch.from_numpy(kept).to(device))
        logits = model.answer(pooled.float()).logits
        labels, labelled = label_rows(as_tensor(targets[batch]).to(device), config.num_labels, config.task)
        training_loss((logits, None), labels, labelled, None, recipe, weights, config.task).backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        on_step()
    model.cpu()
    if not all(parameter.isfinite().all() for group in groups for parameter in group["params"]):
        raise FloatingPointError("the weights became non-finite (NaN or infinite); lower the learning rate")


def _batches(images: int, recipe: Recipe, seed: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng([seed, 0])
    for _ in range(recipe.epochs):
        yield from np.array_split(rng.permutation(images), math.ceil(images / recipe.batch_size))


method = Blocks()
