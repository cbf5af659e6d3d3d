"""Tune the last quarter of the blocks under the default head, on the stored output of the others.

The head stays as it was fitted, so tuning starts as good as that, and learns only what crops of the images add. The
frozen blocks run once for each crop, which leaves time to cross-validate and then to train on every image.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from ...data.holdout import assign_folds
from ...features.encoder import Encoder
from ...features.probing import Probe, answers_for, class_means_of, divide_logits
from ...heads.selection import OutOfFold
from ...heads.tasks import dense
from ...modeling import ViTForImageClassification
from ..loop.optimiser import parameter_groups
from ..objective import class_weights, label_rows, training_loss
from ..recipe import RECIPES, Recipe
from .base import Fitted, Job, Method, Predictions, Start, head_data
from .stored_tokens import StoredTokens

FOLDS = 4
_ENOUGH_SCORED = 150  # images; more folds would cost much and tell little


class Blocks(Method):
    follows_schedule = True

    def default_recipe(self, start: Start, device: torch.device) -> Recipe:
        return RECIPES["gentle"].changed(learning_rate=1.5e-4, layer_decay=1.0, squash=True)

    def fit(self, job: Job) -> Fitted:
        tuner = Tuner(job)
        for _ in range(job.settings.folds or tuner.useful_folds):
            tuner.score_next_fold()
        return tuner.finish()


class Tuner:
    """Scores tuning on folds of the training images, one at a time, and then tunes on them all."""

    def __init__(self, job: Job, on_step: Callable[[], None] = lambda: None) -> None:
        self.job, self.on_step, self.encoder = job, on_step, job.encoder()
        self.train = job.data.splits["train"]
        assert self.train.groups is not None
        self.fold_of = assign_folds(self.train, self.train.groups, FOLDS, job.settings.seed)
        self.folds_done = 0
        self._outputs, self._untuned = np.zeros((2, len(self.train), len(job.data.classes)), np.float32)
        self._distances = np.full(len(self.train), np.nan)  # to the nearest class mean of the other folds
        self.tokens = StoredTokens(job, on_step)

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
        inside, others = (
            np.flatnonzero(self.fold_of == self.folds_done),
            np.flatnonzero(self.fold_of != self.folds_done),
        )
        self.folds_done += 1
        if len(inside):
            model = self._with_head(others)
            self._untuned[inside] = answers_for(model, self.encoder, self.train.select(inside), "encoding").logits
            self._tune(model, others, f"tuning, fold {self.folds_done}")
            self._outputs[inside], pooled = self.tokens.answers(model, inside)
            if means := class_means_of(
                self.train.select(others), self.tokens.answers(model, others).pooled, model.config
            ):
                self._distances[inside] = means.region().distances(pooled)

    def out_of_fold(self, is_tuned: bool = True) -> tuple[OutOfFold, float, np.ndarray]:
        """The calibrated answers for the `scored` images; the temperature; and each class's shift."""
        problem = replace(head_data(self.job, self.train).problem, scored=self.scored)
        outputs = (self._outputs if is_tuned else self._untuned)[self.scored]
        temperature, shift = problem.calibrate(outputs)
        return problem.out_of_fold(outputs / temperature + shift), temperature, shift

    def finish(self) -> Fitted:
        (out_of_fold, temperature, shift), rows = self.out_of_fold(), np.arange(len(self.train))
        model, validation = self._with_head(rows), self.job.data.splits.get("validation")
        untuned = self.out_of_fold(is_tuned=False)[0].logits
        if validation is not None:
            untuned = answers_for(model, self.encoder, validation, "encoding validation").logits
        self._tune(model, rows, "tuning on every image")
        means = class_means_of(self.train, self.tokens.answers(model, rows).pooled, model.config)
        region = means.region() if means else None
        divide_logits(model.cpu(), temperature, shift)
        if validation is not None:
            answers = answers_for(model, Encoder(model, self.job.device), validation, "encoding validation")
            scored = Predictions.of_new("validation", validation, answers, model, region)
        else:
            split, logits, distances = self.train.select(self.scored), out_of_fold.logits, self._distances[self.scored]
            scored = Predictions(
                "cross-validation", split, logits, logits, None if np.isnan(distances).any() else distances
            )
        return Fitted(
            model,
            self.train,
            scored,
            temperature,
            region,
            was_mirrored=self.tokens.are_mirrored,
            untuned_logits=untuned,
        )

    def _with_head(self, rows: np.ndarray) -> ViTForImageClassification:
        """The default model of these images. Its last blocks are its own, and only they learn."""
        data = head_data(self.job, self.train.select(rows))
        model = Probe.fit(self.encoder, data).model().requires_grad_(False)
        blocks = model.vit.encoder.blocks
        for index in range(self.tokens.start, len(blocks)):
            blocks[index] = copy.deepcopy(blocks[index]).requires_grad_(True)
        return model

    def _tune(self, model: ViTForImageClassification, rows: np.ndarray, title: str) -> None:
        job, recipe, config, task = self.job, self.job.recipe, model.config, self.job.data.classification
        model.to(job.device)
        groups = parameter_groups(model, config.num_hidden_layers, recipe.learning_rate, recipe.weight_decay, recipe)
        optimiser = torch.optim.AdamW(groups, fused=True)
        batches = list(_batches(len(rows), recipe, job.settings.seed))
        from transformers import get_cosine_schedule_with_warmup  # It imports peft, which a head does without.

        schedule = get_cosine_schedule_with_warmup(optimiser, math.ceil(recipe.warmup * len(batches)), len(batches))
        targets = self.train.select(rows).targets(job.data.classes, task)
        weights = class_weights(targets, config.num_labels, task).to(job.device) if recipe.balance_classes else None

        for epoch, batch in tqdm(batches, title, unit="step", mininterval=1):
            logits = self.tokens.outputs(model, rows[batch], crops=epoch + rows[batch]).logits
            given = torch.from_numpy(dense(targets[batch])).to(job.device)
            training_loss(
                (logits, None), *label_rows(given, config.num_labels, task), None, recipe, weights, task
            ).backward()
            if recipe.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
            self.on_step()
        if not all(parameter.isfinite().all() for group in groups for parameter in group["params"]):
            raise FloatingPointError("the weights became non-finite (NaN or infinite); lower the learning rate")


def _batches(images: int, recipe: Recipe, seed: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each with its epoch."""
    rng = np.random.default_rng([seed, 0])
    for epoch in range(recipe.epochs):
        for batch in np.array_split(rng.permutation(images), math.ceil(images / recipe.batch_size)):
            yield epoch, batch


method = Blocks()
