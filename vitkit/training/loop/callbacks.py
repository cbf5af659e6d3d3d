"""What happens between VitkitTrainer's steps."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import TrainerCallback

from ...results.scores import wilson_interval
from .batches import TrainingBatches
from .optimiser import MovingAverage


class EarlyStopping(TrainerCallback):
    """It reads only Trainer's saved state, so that it holds for a resumed run too."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.was_over = False  # before this epoch began

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.was_over = self._is_over(state)
        control.should_training_stop |= self.was_over

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.was_over:
            control.should_evaluate = control.should_save = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._is_over(state)

    def _is_over(self, state: Any) -> bool:
        scores = [entry["eval_score"] for entry in state.log_history if "eval_score" in entry]
        return bool(scores) and len(scores) - 1 - scores.index(max(scores)) >= self.patience


class PreferLastEpoch(TrainerCallback):
    """On few images an early epoch often leads by luck, so it must be clearly better than the finished schedule."""

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        if state.global_step < state.max_steps or state.best_metric is None:
            return
        count = metrics["eval_count"]
        lowest, _highest = wilson_interval(max(state.best_metric, 0) * count, count)
        if metrics["eval_score"] >= lowest:
            state.best_metric = -math.inf  # Trainer compares this epoch with it next.


class Position(TrainerCallback):
    """Tells the batches where the run stands, and Trainer where its best checkpoint is if the folder has moved."""

    batches: TrainingBatches

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        best = Path(args.output_dir, f"checkpoint-{state.best_global_step}")
        if best.is_dir():
            state.best_model_checkpoint = str(best)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.batches.step = state.global_step
        self.batches.stopped = control.should_training_stop  # Trainer looks only after a step.


class AveragedWeights(TrainerCallback):
    """Evaluation, checkpoints and the final model get the moving average; the weights wait in the optimiser's state."""

    def __init__(self, trainer: Any, decay: float) -> None:
        self.trainer, self.decay = trainer, decay
        self.in_model = False

    def hold(self, averaged: bool) -> None:
        if self.decay and averaged != self.in_model:
            for module in self.trainer.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
            MovingAverage(self.trainer.optimizer).swap()
            self.in_model = averaged

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.in_model = state.global_step > 0  # A checkpoint holds the average.

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.hold(False)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.decay and not self.trainer.accelerator.optimizer_step_was_skipped:
            MovingAverage(self.trainer.optimizer).update(self.decay, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        has_best_checkpoint = args.load_best_model_at_end and state.best_model_checkpoint
        if not has_best_checkpoint:
            self.hold(True)


class FiniteLoss(TrainerCallback):
    """Stops a run that has diverged, before anything of it is kept."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.loss_sum = torch.zeros(())

    def note(self, loss: Tensor) -> Tensor:
        self.loss_sum = self.loss_sum + loss
        return loss

    def check(self, with_weights: bool) -> None:
        trainer = self.trainer
        total = self.loss_sum.to(trainer.args.device)
        for weight in trainer.model.parameters() if with_weights else ():
            part = weight.detach().sum()
            total = total + (part.to_local() if hasattr(part, "to_local") else part.float())  # FSDP shards it.
        if not trainer.accelerator.reduce(total).isfinite():
            raise FloatingPointError(
                f"the loss became non-finite (NaN or infinite) by step {trainer.state.global_step}, so nothing more "
                f"was saved; any checkpoint in {trainer.args.output_dir} is still good. Lower the learning rate"
            )

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.loss_sum = torch.zeros(())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        looking_is_free = args.device.type == "cpu" and args.world_size == 1  # It makes a GPU wait.
        if looking_is_free or state.global_step % 32 == 0 or control.should_training_stop:
            self.check(with_weights=control.should_training_stop)
