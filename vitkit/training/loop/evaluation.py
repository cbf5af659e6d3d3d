"""A Trainer whose evaluation streams: each image counted once over all processes, and no logits kept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ...evaluation.metrics import Tally
from ...inference.memory import MemoryGuard
from ...losses import task_loss
from ...machine import batched, map_ahead
from .examples import Examples, Item, Loaded


@dataclass
class EvaluationBatches:
    """This process's part of each batch, padded to one length for all processes, and the true size of the batch."""

    examples: Examples
    batch_size: int
    rank: int
    processes: int
    keep_logits: bool

    def __len__(self) -> int:
        return math.ceil(len(self.examples.split) / self.batch_size / self.processes)

    def __iter__(self) -> Iterator[tuple[Loaded, int]]:
        return map_ahead(self._load, batched(self.examples.split.visit(), self.batch_size * self.processes))

    def _load(self, items: list[Item]) -> tuple[Loaded, int]:
        each = math.ceil(len(items) / self.processes)
        padded = items + items[-1:] * self.processes
        return self.examples.load(padded[self.rank * each : (self.rank + 1) * each]), len(items)


class EvaluatingTrainer(Trainer):
    control: Any

    @cached_property
    def _memory(self) -> MemoryGuard:
        return MemoryGuard(may_retry=self.args.world_size == 1)  # Other processes would be left waiting.

    def _examples(self, dataset: Any, training: bool = False) -> Examples:
        raise NotImplementedError

    def _batches(self, dataset: Any, keep_logits: bool) -> EvaluationBatches:
        args = self.args
        return EvaluationBatches(
            self._examples(dataset), args.eval_batch_size, args.process_index, args.world_size, keep_logits
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> EvaluationBatches:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if dataset is None and self.eval_dataset is None:
            raise ValueError("there is nothing to evaluate on; pass eval_dataset")
        return self._batches(self.eval_dataset if dataset is None else dataset, self.compute_metrics is not None)

    def get_test_dataloader(self, test_dataset: Any) -> EvaluationBatches:
        return self._batches(test_dataset, keep_logits=True)

    @torch.no_grad()
    def evaluation_loop(
        self, dataloader: EvaluationBatches, description: str, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        model, config, device = self.model.eval(), self.model.config, self.args.device
        self.callback_handler.eval_dataloader = dataloader
        tally, total_loss, count, kept = Tally(config.labels), 0.0, 0, list[tuple[Tensor, Any]]()

        def forward(pixels: Tensor) -> Tensor:
            pixels = pixels.to(device, non_blocking=True)
            pixels = pixels if pixels.is_floating_point() else self.processing_class.standardize(pixels)
            parts = pixels.chunk(self._memory.pieces)
            with self.accelerator.autocast():
                return torch.cat([model(pixel_values=part, return_dict=True).logits for part in parts]).float()

        for (pixels, labels, _aspects), size in dataloader:
            logits = self._memory.run(partial(forward, pixels), len(pixels))
            logits = self.accelerator.gather(logits)[:size].cpu()
            count += size
            if labels is not None:
                labels = self.accelerator.gather(labels.to(device))[:size].cpu()
                total_loss += size * task_loss(logits, labels, config).item()
                if config.problem_type != "regression":
                    soft = labels.ndim == 2 and config.problem_type != "multi_label_classification"
                    tally.add(logits, labels.argmax(1) if soft else labels)
            if dataloader.keep_logits:
                kept.append((logits, labels))
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)

        metrics: dict[str, Any] = {} if labels is None else {"loss": total_loss / count, "count": count}
        if tally.count:
            metrics |= {name: value for name, value in tally.summary().items() if isinstance(value, float)}
            # What picks the best checkpoint: accuracy (F1 for multi-label), with the loss to break ties.
            metrics["score"] = metrics["f1" if tally.multi_label else "accuracy"] - 1e-7 * metrics["loss"]
        predictions = torch.cat([logits for logits, _ in kept]).numpy() if kept else None
        label_ids = torch.cat([labels for _, labels in kept]).numpy() if kept and labels is not None else None
        if self.compute_metrics is not None and label_ids is not None:
            last = {"compute_result": True} if self.args.batch_eval_metrics else {}
            metrics |= self.compute_metrics(EvalPrediction(predictions, label_ids), **last)
        prefixed = {
            f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}": v for name, v in metrics.items()
        }
        return EvalLoopOutput(predictions, label_ids, prefixed, count)
