"""Find the checkpoints in a run's folder."""

import logging
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from safetensors import SafetensorError, safe_open

from ...repository import read_json
from ...support.ownership import CHECKPOINT

TRAINER_STATE_NAME = "trainer_state.json"  # Trainer's module, which names it too, takes a second to import.
logger = logging.getLogger("vitkit")


def list_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest first."""
    named = [path for path in Path(folder).glob("checkpoint-*") if CHECKPOINT.fullmatch(path.name)]
    found = [path for path in named if (path / TRAINER_STATE_NAME).is_file()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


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
