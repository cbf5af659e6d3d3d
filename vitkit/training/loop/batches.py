"""The order of training examples, and their way into the model.

An update's images and random numbers depend only on the seed and the update's number. That is why a resumed run,
several processes and accumulation all give the updates of one uninterrupted process with the whole batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...configuration import ViTConfig
from ...heads.tasks import classification_if_any
from ...image_processing import VitkitImageProcessor
from ...support.machine import batched, map_ahead, send
from ..objective import label_rows
from ..recipe import Recipe
from .augment import DRAWS, Mix, augment, erase, to_device
from .examples import Examples, Images, Item, Loaded


@dataclass(frozen=True)
class Batch:
    """One process's share of one accumulation step, plus any mixing partner that lies just outside it."""

    items: list[Item]
    own: slice
    draws: np.ndarray
    mix: Mix | None
    seed: int
    starts_update: bool
    loaded: Loaded | None = None


@dataclass(eq=False)
class TrainingBatches(IterableDataset[dict[str, Batch]]):
    examples: Examples
    recipe: Recipe
    config: ViTConfig
    processor: VitkitImageProcessor
    seed: int
    batch_size: int
    accumulation: int = 1
    rank: int = 0
    processes: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009  (immutable)
    step: int = 0  # updates already made; the trainer sets it before each epoch
    stopped: bool = False

    @property
    def update_size(self) -> int:
        return self.batch_size * self.accumulation * self.processes

    @property
    def updates(self) -> int:
        """Per epoch. The last is filled up from the first, so that every update has the same weight and shape."""
        return math.ceil(len(self.examples.split) / self.update_size)

    def __len__(self) -> int:
        return self.updates * self.accumulation

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        if self.stopped:
            return iter(())
        epoch, done = divmod(self.step, self.updates)
        # On resuming, Trainer discards the batches already trained on; they need not be loaded.
        batches = chain([None] * (done * self.accumulation), self._batches(epoch, done))
        worker = get_worker_info()
        if worker:
            batches = islice(batches, worker.id, None, worker.num_workers)  # type: ignore[assignment]
        if isinstance(self.examples, Images):
            return map_ahead(self._load, batches, threads=1 if self.device.type == "cpu" else None)
        return map(self._load, batches)  # The user's transform may draw on global random state, so no threads.

    def _load(self, batch: Batch | None) -> dict[str, Batch]:
        if batch is None:
            return {}
        loaded = self.examples.load(batch.items)
        if self.device.type == "cuda" and not get_worker_info():
            loaded = loaded._replace(pixels=loaded.pixels.pin_memory())
        return {"batch": replace(batch, items=[], loaded=loaded)}

    def _order(self, epoch: int) -> Iterator[Item]:
        items = self.examples.split.visit(np.random.default_rng([self.seed, 0, epoch]))
        repeats = self.recipe.repeats
        if repeats > 1:  # Copies share an update, but are never neighbours, who get mixed.
            groups = batched(items, max(2, self.update_size // repeats))
            items = islice((item for group in groups for item in group * repeats), len(self.examples.split))
        return items

    def _batches(self, epoch: int, done: int) -> Iterator[Batch]:
        size = self.update_size
        first: list[Item] = []
        previous: list[Item] = []
        for update, items in enumerate(batched(self._order(epoch), size)):
            first = first or items
            if len(items) < size:
                items = (items + first * math.ceil(size / len(first)))[:size]
            spare = previous[-1] if previous else items[0]  # the partner of an odd one out
            previous = items
            items = [*items, spare]
            if update < done:
                continue
            rng = np.random.default_rng([self.seed, 1, epoch, update])
            mix = Mix.draw(rng, self.examples.size, self.recipe) if classification_if_any(self.config) else None
            seed = int(rng.integers(2**62))
            draws = rng.random((size + 1, DRAWS + 2 * self.config.num_hidden_layers))
            for part in range(self.accumulation):
                start = (part * self.processes + self.rank) * self.batch_size
                stop = start + self.batch_size
                low, high = (start - start % 2, stop + stop % 2) if mix else (start, stop)
                yield Batch(items[low:high], slice(start - low, stop - low), draws[low:high], mix, seed, part == 0)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """Move a batch to the device and augment it there, giving the model's arguments."""
        assert batch.loaded is not None
        x, labels, aspects = batch.loaded
        if labels is None:
            raise ValueError("the training rows have no labels; add a 'label' or 'labels' column")
        x, labels = send(x, self.device), send(labels, self.device)
        if isinstance(self.examples, Images):
            x = self.processor.standardize(augment(x, aspects, batch.draws, self.processor.output_size, self.recipe))
        if self.recipe.erase:
            x = erase(x, batch.draws, self.recipe.erase, batch.seed)
        labelled = None
        if task := classification_if_any(self.config):
            labels, labelled = label_rows(labels, self.config.num_labels, task)
            if batch.mix:
                x = batch.mix.pixels(x)
                labels, labelled = batch.mix.labels(labels), batch.mix.labels(labelled)
        noise = to_device(batch.draws[:, DRAWS:], x).unflatten(1, (-1, 2))
        inputs = {"pixel_values": x, "labels": labels, "labelled": labelled, "drop_path_noise": noise}
        return {name: value[batch.own] for name, value in inputs.items() if value is not None}
