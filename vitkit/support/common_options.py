"""The options that several commands have."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

from .options import Option, number, path, switch, whole
from .text import clean_label


def _sides(size: Any) -> list[int] | None:
    """224, "224x320" or (224, 320), as [height, width]."""
    words = [size] if isinstance(size, str | Real) else size
    match = re.fullmatch(r"([1-9]\d*)(?:[x, ]([1-9]\d*))?", " ".join(map(str, words)).lower())
    return [int(match[1]), int(match[2] or match[1])] if match else None


def _shares(given: Any) -> dict[str, float] | None:
    """{"defect": 0.95}, "defect=0.95" or "defect=95%", or a list of such texts."""
    texts = [f"{name}={share}" for name, share in given.items()] if isinstance(given, Mapping) else given
    pairs = [str(text).rpartition("=") for text in ([texts] if isinstance(texts, str) else texts)]
    shares = {
        clean_label(name): float(share.removesuffix("%").replace(",", ".")) / (100 if share.endswith("%") else 1)
        for name, _, share in pairs
    }
    is_sound = len(shares) == len(pairs) and all(name and 0 < share < 1 for name, share in shares.items())
    return shares if is_sound else None


_RECALL = Option(
    "find at least this share of a class, such as defect=0.95, at the cost of false alarms; once for each class",
    "a class and a share above 0 and below 1, such as defect=0.95, with no class twice",
    _shares,
    {"metavar": "CLASS=SHARE", "action": "append"},
)
_SIZE = "a side such as 224, or a height and width such as 224x320"
_PUBLIC = "--public", "push in public, even on a private or gated base"

Model = Annotated[str | Path, path("a model's folder or Hub id", "MODEL")]
Overwrite = Annotated[bool, switch("replace what vitkit wrote there before")]
SkipUnreadable = Annotated[bool, switch("go on without unreadable files, and list them")]
Device = Annotated[str | None, Option("cpu, cuda or mps (default: the best here)", "a device", str)]
Seed = Annotated[int, whole("of every random choice", least=0)]
TargetAccuracy = Annotated[float, number("of the answers that --abstain calls sure", above=0, below=1)]
Recall = Annotated[Mapping[str, float] | None, _RECALL]
ImageSize = Annotated[int | Sequence[int] | None, Option(_SIZE, _SIZE, _sides, {"metavar": "SIZE", "nargs": "+"})]
Private = Annotated[bool | None, switch("push to a repository that only you can see", opposite=_PUBLIC)]
