"""A backbone as arrays, for a run that only fits a head. The next such run takes it from the model that this saved.

That spares it torch and transformers, which take longer to import than all its work does.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from ..architecture import ANSWERING_HEADS
from ..formats.arrays import Arrays, NetworkArrays, trunk_digest, trunk_of
from ..formats.opening import SavedArchitecture
from ..repository import expanded, find_file, read_tensors, ship_code
from ..support.digests import digest
from ..support.notes import read_note, version_of, write_note

_PACKAGE = Path(__file__).parents[1]
_OPENING_CODE = "*.py", "formats/*.py", "training/building.py", "training/frozen.py"


class Origin(NamedTuple):
    """All that opening a pretrained model gave, but for the tensors."""

    subject: Any  # of its note. None, if it must not have one.
    config: dict[str, Any]  # as in config.json
    preprocessing: dict[str, Any]
    labels: list[str]  # its own
    trunk_digest: str
    folder: str = ""  # where a model with this trunk was last saved

    @classmethod
    def noted(cls, subject: Any) -> "Origin | None":
        note = read_note(subject)
        return note and cls(subject, *note)

    def with_trunk(self) -> "tuple[Origin, Arrays] | None":
        """None unless that very trunk still lies there."""
        try:
            trunk = trunk_of(read_tensors(Path(self.folder, "model.safetensors"), as_arrays=True))
        except (OSError, TypeError):  # It is gone, or numpy lacks the type of what has taken its place.
            return None
        return (self, trunk) if trunk_digest(trunk) == self.trunk_digest else None


@dataclass(frozen=True)
class FrozenModel(NetworkArrays):
    """It is saved as transformers would save it."""

    config: SavedArchitecture
    origin: Origin = field(kw_only=True)

    def trunk_digest(self) -> str:
        return self.origin.trunk_digest

    def num_parameters(self) -> int:
        return sum(each.size for name, each in self.tensors.items() if name.startswith(("vit.", *ANSWERING_HEADS)))

    def save_pretrained(self, folder: Path) -> None:
        tensors = {name: np.ascontiguousarray(each) for name, each in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config.to_dict(), indent=2, sort_keys=True) + "\n")
        self.image_processor.save_with_model(folder)
        ship_code(folder)


def note_saved_in(model: FrozenModel, folder: Path) -> None:
    subject, *note = model.origin._replace(folder=str(folder.resolve()))
    if subject:
        write_note(subject, note)


def subject_for(source: str, options: dict[str, Any]) -> Any:
    """All that decides what opening it gives: its files, the options, and the code."""
    folder = Path(expanded(source))
    if folder.is_dir():
        files: Any = [[file.name, version_of(file.stat())] for file in sorted(folder.iterdir()) if file.is_file()]
    else:
        files = str(find_file(source, "config.json"))  # Its path names the commit.
    code = [digest(file) for pattern in _OPENING_CODE for file in sorted(_PACKAGE.glob(pattern))]
    return ["backbone", source, files, options, code]
