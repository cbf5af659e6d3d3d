"""A Trainer whose checkpoints and saved models are whole or absent, whenever the process dies."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from safetensors import SafetensorError, safe_open
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ...outputs import STAGING, move, remove, staged_model, writing
from ...repository import read_json, ship_code

logger = logging.getLogger("vitkit")


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((p for p in found if (p / TRAINER_STATE_NAME).is_file()), key=lambda p: int(p.name.partition("-")[2]))


def last_whole_checkpoint(folder: Path) -> Path | None:
    """We never leave half of one, but an interrupted copy of the folder can."""
    for checkpoint in reversed(list_checkpoints(folder)):
        try:
            read_json(checkpoint / TRAINER_STATE_NAME)
            safe_open(next(checkpoint.glob("*model.safetensors"), checkpoint / "model.safetensors"), "pt")
            for archive in {checkpoint / "scheduler.pt", *checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")}:
                ZipFile(archive).close()
            return checkpoint
        except (OSError, ValueError, SafetensorError, BadZipFile) as error:
            logger.warning(f"passing over {checkpoint}, which is damaged ({error})")
    return None


class AtomicTrainer(Trainer):
    _draft: Path | None = None  # where Trainer is told that the run lives, while it writes a checkpoint

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._draft or super()._get_output_dir(trial))

    def _best_checkpoint(self, run: Path) -> Path:
        return run / f"checkpoint-{self.state.best_global_step}"

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        draft, final = run / STAGING, run / f"checkpoint-{self.state.global_step}"
        push, self.args.push_to_hub, self._draft = self.args.push_to_hub, False, draft
        try:
            with writing(final):
                self._clear(draft)
                super()._save_checkpoint(model, trial)
                best = self._best_checkpoint(run)
                self.state.best_model_checkpoint = str(best) if best == final or best.is_dir() else None
                self.accelerator.wait_for_everyone()
                if self.args.should_save:
                    self.state.save_to_json(str(draft / final.name / TRAINER_STATE_NAME))
                    move(draft / final.name, final)
                    limit = self.args.save_total_limit
                    for old in list_checkpoints(run)[:-limit] if limit else ():
                        if old not in (best, final):
                            remove(old)
        finally:
            self.args.push_to_hub, self._draft = push, None
            if self.args.should_save:
                shutil.rmtree(draft, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        if push and self.args.should_save:
            ship_code(run)
            self._push_from_checkpoint(str(final))

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        best = self._best_checkpoint(Path(self._get_output_dir(trial)))
        if best.is_dir():  # The saved path is stale if the folder has moved since.
            self.state.best_model_checkpoint = str(best)
        # Trainer would now delete the last checkpoint, file by file, before the model has been saved.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(trial, *args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _clear(self, draft: Path) -> None:
        if self.args.should_save:
            shutil.rmtree(draft, ignore_errors=True)
        self.accelerator.wait_for_everyone()

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self._draft or not self.args.should_save:
            super()._save(output_dir, state_dict)
            return
        with staged_model(Path(output_dir or self.args.output_dir)) as draft:
            super()._save(str(draft), state_dict)
            (draft / TRAINING_ARGS_NAME).unlink()  # A pickle has no place in a model that is to be shared.
