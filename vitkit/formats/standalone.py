"""The code of a standalone export. It is the package's own, so the two cannot drift apart."""

import re
from pathlib import Path

_SOURCES = {
    "predict.py": "formats/standalone_script.py",
    "answers.py": "support/answers.py",
    "files.py": "data/files.py",
    "framing.py": "framing.py",
    "image_files.py": "support/image_files.py",
    "image_reading.py": "image_reading.py",
    "runtime.py": "formats/runtime.py",
    "architecture.py": "architecture.py",
}
_REQUIREMENTS = "natsort>=8", "numpy>=2", "onnxruntime>=1.22", "pillow>=11.3", "pillow-heif>=1"
FILES = *_SOURCES, "requirements.txt"


def write_code(folder: Path) -> None:
    """The files become siblings, so each relative import becomes a plain one."""
    for name, source in _SOURCES.items():
        code = Path(__file__).parents[1].joinpath(source).read_text("utf-8")
        (folder / name).write_text(re.sub(r"(?m)^from \.+(?:\w+\.)*", "from ", code), "utf-8")
    (folder / "requirements.txt").write_text("\n".join(_REQUIREMENTS) + "\n")
