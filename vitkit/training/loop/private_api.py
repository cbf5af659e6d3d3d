"""All that vitkit uses of Trainer's private API. tests/training/test_private_api.py fails if transformers changes it.

Trainer writes a checkpoint in place, file by file, and has no public hook around that. So `_save_checkpoint` is
overridden, to make a checkpoint whole or absent whenever the process dies.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ...image_processing import PROCESSOR_FILE
from ...repository import ship_code
from ...support.outputs import UNFINISHED, OutputFolder, move, remove, writing
from ...support.ownership import owned_in_folder
from .checkpoints import list_checkpoints


def use_one_gpu(args: TrainingArguments) -> None:
    """Several GPUs are for torchrun; Trainer would fall back on DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)


def unwrapped(trainer: Trainer) -> Any:
    """Its model as it was given. Another Trainer would take one that is marked as prepared, and run it in fp32."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(model).pop("_is_accelerate_prepared", None)
    return model


class AtomicTrainer(Trainer):
    """A Trainer whose checkpoints and saved models are never half written."""

    _checkpoint_limit: int | None = None
    _writes_checkpoint = False

    @property
    def device_batch_size(self) -> int:
        """`auto_find_batch_size` may have lowered it from that of the arguments."""
        return self._train_batch_size

    def before_weights_are_kept(self) -> None:
        """Called ahead of each checkpoint."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Trainer deletes checkpoints file by file, and the last one before the model is saved. We do it instead.
        self._checkpoint_limit = self.args.save_total_limit
        with _changed(self.args, save_total_limit=None):
            return super().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._writes_checkpoint or not self.args.should_save:
            self._save_model_in(folder)
        else:
            with OutputFolder(folder).replacing(self._files_that_stay(folder), protect=False) as draft:
                self._save_model_in(draft)
                (draft / TRAINING_ARGS_NAME).unlink(missing_ok=True)  # A pickle has no place in a shared model.
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _files_that_stay(self, folder: Path) -> set[str]:
        if hasattr(self.model, "peft_config"):  # An adapter joins the model that is there.
            return owned_in_folder(folder)
        return {checkpoint.name for checkpoint in list_checkpoints(folder)}

    def _save_model_in(self, folder: Path) -> None:
        super().save_model(str(folder), _internal_call=True)
        if self.args.should_save and (folder / PROCESSOR_FILE).exists():
            # It belongs to this model, and must not outlive it as one that was saved on purpose would.
            (folder / PROCESSOR_FILE).unlink()
            self.processing_class.save_with_model(folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.before_weights_are_kept()
        run = Path(self._get_output_dir(trial))
        final = run / f"checkpoint-{self.state.global_step}"
        with writing(final), self._empty_staging(run) as staging:
            with (
                _changed(self.args, output_dir=str(staging), push_to_hub=False),
                _changed(self, _writes_checkpoint=True),
            ):
                super()._save_checkpoint(model, None)
            best = run / f"checkpoint-{self.state.best_global_step}"
            self.state.best_model_checkpoint = str(best) if best == final or best.is_dir() else None
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                self._publish(staging / final.name, final, best)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and self.args.should_save:
            ship_code(run)
            self._push_from_checkpoint(str(final))

    def _publish(self, draft: Path, final: Path, best: Path) -> None:
        self.state.save_to_json(str(draft / TRAINER_STATE_NAME))
        with _changed(self.args, save_total_limit=self._checkpoint_limit):
            torch.save(self.args, draft / TRAINING_ARGS_NAME)  # As the user gave them.
        move(draft, final)
        if self._checkpoint_limit:
            for old in list_checkpoints(final.parent)[: -self._checkpoint_limit]:
                if old not in (best, final):
                    remove(old)

    @contextmanager
    def _empty_staging(self, run: Path) -> Iterator[Path]:
        staging = run / UNFINISHED
        if self.args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        try:
            yield staging
        finally:
            if self.args.should_save:
                shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _changed(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
