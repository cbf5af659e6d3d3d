"""Tune the last few blocks on the stored output of the others, then fit the heads anew.

The frozen blocks run once for each image, and the rest see half of its patches at a time. So an epoch costs an eighth
of a full fine-tuning's, which leaves time to cross-validate and then to train on every image.
"""

import copy
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import get_cosine_schedule_with_warmup

from ...data.holdout import assign_folds
from ...data.splits import Split
from ...features.encoder import Encoder
from ...features.probing import HeadData, Probe, answers_for, class_means_of, fit_starting_head
from ...heads.features import Features
from ...heads.selection import OutOfFold
from ...heads.tasks import dense
from ...support.machine import fast_half_precision
from ..loop.optimiser import parameter_groups
from ..objective import class_weights, label_rows, training_loss
from ..recipe import Recipe
from .base import Fitted, Job, Method, Predictions
from .tuning import divide_logits

TUNED_BLOCKS, FOLDS = 3, 4
KEPT_PATCHES = 0.5
_TUNED_PENALTY = 0.05  # The backbone has seen the images, so leaving one out could choose none.
_ENOUGH_SCORED = 150  # images; more folds would cost much and tell little
logger = logging.getLogger("vitkit")


class Blocks(Method):
    follows_schedule = True

    def default_recipe(self, from_scratch: bool, device: torch.device) -> Recipe:
        rates = {"learning_rate": 1e-4, "head_boost": 10.0, "warmup": 0.15, "clip": 1.0}
        return Recipe().changed(epochs=6, batch_size=8, label_smoothing=0.1, **rates)

    def fit(self, job: Job) -> Fitted:
        tuner = Tuner(job)
        for _ in range(job.settings.folds or tuner.useful_folds):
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
        self._outputs = np.zeros((len(self.train), len(job.data.classes)), np.float32)  # uncalibrated
        self._distances = np.full(len(self.train), np.nan)  # to the nearest class mean of the other folds
        self.encoder = _TokenEncoder(job, on_step)

    @property
    def useful_folds(self) -> int:
        """Groups count, not images: one fold of a few large ones may lack whole classes."""
        groups = np.unique(np.asarray(self.train.groups))
        count = len(groups) if self.job.settings.finds_groups else len(self.train)
        return min(FOLDS, math.ceil(_ENOUGH_SCORED * FOLDS / count))

    @property
    def scored(self) -> np.ndarray:
        return np.flatnonzero(self.fold_of < self.folds_done)

    def score_next_fold(self) -> None:
        inside = self.fold_of == self.folds_done
        self.folds_done += 1
        if inside.any():
            others = self.train.select(np.flatnonzero(~inside))
            probe = self._tuned(others, f"tuning, fold {self.folds_done}")
            features = probe.encoder.encode(self.train.select(np.flatnonzero(inside)))
            self._outputs[inside] = probe.head.decision_function(features)
            if means := class_means_of(others, probe.pooled, self.job.model.config):
                self._distances[inside] = means.region().distances(features.pooled)

    def out_of_fold(self) -> tuple[OutOfFold, float, np.ndarray]:
        """The calibrated answers for the `scored` images; the temperature; and each class's shift."""
        problem = replace(self._data(self.train, ["whole"]).problem, scored=self.scored)
        temperature, shift = problem.calibrate(self._outputs[self.scored])
        return problem.out_of_fold(self._outputs[self.scored] / temperature + shift), temperature, shift

    def finish(self) -> Fitted:
        out_of_fold, temperature, shift = self.out_of_fold()
        probe = self._tuned(self.train, "tuning on every image")
        model, means = probe.model().cpu(), class_means_of(self.train, probe.pooled, self.job.model.config)
        region = means.region() if means else None
        divide_logits(model, temperature, shift)
        if (validation := self.job.data.splits.get("validation")) is not None:
            answers = answers_for(model, Encoder(model, self.job.device), validation, "encoding validation")
            scored = Predictions.of_new("validation", validation, answers, model, region)
        else:
            split, logits, distances = self.train.select(self.scored), out_of_fold.logits, self._distances[self.scored]
            scored = Predictions(
                "cross-validation", split, logits, logits, None if np.isnan(distances).any() else distances
            )
        return Fitted(model, self.train, scored, temperature, region)

    def _data(self, images: Split, views: Sequence[str]) -> HeadData:
        return HeadData(images, self.job.data.classes, self.job.data.task, views, self.job.recipe.balance_classes)

    def _tuned(self, train: Split, title: str) -> Probe:
        """A backbone that is tuned on these images, with an uncalibrated head."""
        encoder, data = self.encoder.for_copy(), self._data(train, self.job.settings.views)
        fit_starting_head(encoder, data)
        _tune(encoder, train, self.job, title, self.on_step)
        encoder.is_tuned = True
        return Probe.fit(encoder, data, penalty=_TUNED_PENALTY)


class _TokenEncoder(Encoder):
    """Keeps each image's tokens as they enter the tuned blocks, in a temporary file, and reads features from those."""

    def __init__(self, job: Job, on_step: Callable[[], None]) -> None:
        config, train, views = job.model.config, job.data.splits["train"], job.settings.views
        self.start = max(config.num_hidden_layers - TUNED_BLOCKS, 0)  # the first block that is tuned
        super().__init__(job.model.eval(), job.device, tokens_before=self.start)
        self.views, self.is_tuned = views, False
        shape = config.num_prefix_tokens + config.patch_count, config.hidden_size
        kinds = np.dtype([*self.record.descr, ("tokens", np.float16, shape)])
        needed, folder = len(views) * len(train) * kinds.itemsize, tempfile.gettempdir()
        if needed > shutil.disk_usage(folder).free:
            raise OSError(f"tuning needs {needed / 2**30:.1f} GiB in {folder}; free some, or set TMPDIR to another")
        with tempfile.TemporaryFile() as file:  # The mapping outlives it, and then frees its space.
            self.records = np.memmap(file, kinds, "w+", shape=(len(views), len(train)))
        self.row_of = {digest: row for row, digest in enumerate(np.asarray(train.digests).tolist())}
        for view, records in zip(views, self.records, strict=True):
            rows = tqdm(self.run(train, view), "encoding", len(train), unit="img", mininterval=1)
            for index, row in enumerate(rows):
                records[index] = row.pooled.numpy(), row.summaries.numpy(), row.tokens.numpy()
                on_step()

    def for_copy(self) -> "_TokenEncoder":
        """The same tokens, for a model whose last blocks are its own."""
        twin = copy.copy(self)
        frozen = self.backbone.vit.encoder.blocks[: self.start].parameters()
        twin.backbone = copy.deepcopy(self.backbone, {id(p): torch.nn.Parameter(p.detach(), False) for p in frozen})
        twin.backbone.drop_summary_head()
        return twin

    def rows(self, split: Split) -> np.ndarray:
        return np.array([self.row_of[digest] for digest in np.asarray(split.digests).tolist()])

    def can_hold_patches(self, images: int) -> bool:
        return False

    @torch.no_grad()
    def batches(
        self, images: Split, view: str = "whole", title: str = "", with_patches: bool = False
    ) -> Iterator[Features]:
        records, rows = self.records[self.views.index(view)], self.rows(images)
        for part in np.array_split(rows, math.ceil(len(rows) / 4)):
            pooled, summaries = (torch.from_numpy(records[name][part]) for name in ("pooled", "summaries"))
            if self.is_tuned:
                self.backbone.vit.to(self.device)
                with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bf16"):
                    tuned, fresh = self.last_blocks(records["tokens"][part], with_summaries=True)
                pooled[:], summaries[:, self.start :] = tuned.cpu(), fresh.cpu()
            yield Features(pooled.numpy(), summaries.numpy())

    def last_blocks(self, tokens: np.ndarray, **options: Any) -> tuple[Tensor, Any]:
        """The pooled vectors, and any summaries."""
        encoding = self.backbone.vit.encode(
            torch.from_numpy(tokens).to(self.device).float(), start=self.start, **options
        )
        return self.backbone.vit.pool(encoding).flatten(1), encoding.summaries


def _tune(encoder: _TokenEncoder, train: Split, job: Job, title: str, on_step: Callable[[], None]) -> None:
    model, recipe, config, device = encoder.backbone, job.recipe, encoder.backbone.config, job.device
    model.to(device).requires_grad_(False)
    for module in *model.vit.encoder.blocks[encoder.start :], *model.heads:
        module.requires_grad_(True)
    groups = parameter_groups(model, config.num_hidden_layers, recipe.learning_rate, recipe.weight_decay, recipe)
    optimiser = torch.optim.AdamW(groups, fused=True)
    batches = list(_batches(len(train), recipe, job.settings.seed))
    schedule = get_cosine_schedule_with_warmup(optimiser, math.ceil(recipe.warmup * len(batches)), len(batches))
    task = job.data.classification
    targets = train.targets(job.data.classes, task)
    weights = class_weights(targets, config.num_labels, task).to(device) if recipe.balance_classes else None
    rows, rng = encoder.rows(train), np.random.default_rng([job.settings.seed, 1])

    for batch in tqdm(batches, title, unit="step", mininterval=1):
        tokens = encoder.records["tokens"][rng.integers(len(encoder.views), size=len(batch)), rows[batch]]
        patches = rng.permutation(config.patch_count)[: math.ceil(KEPT_PATCHES * config.patch_count)]
        kept = np.concatenate([np.arange(config.num_prefix_tokens), config.num_prefix_tokens + patches])
        with torch.autocast(device.type, torch.bfloat16, enabled=fast_half_precision(device)):
            pooled, _ = encoder.last_blocks(tokens, subset=torch.from_numpy(kept).to(device))
        logits = model.answer(pooled.float()).logits
        labels, labelled = label_rows(torch.from_numpy(dense(targets[batch])).to(device), config.num_labels, task)
        training_loss((logits, None), labels, labelled, None, recipe, weights, task).backward()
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
