"""A folder that answers without torch. Its code is the package's own, so the two cannot drift apart."""

import re
import shutil
from pathlib import Path

from ..formats.exporting import export_draft, write_graph
from ..formats.onnx_format import open_session
from ..formats.opening import int8_graph, open_model, optimized_precision
from ..hub.exported_card import write_exported_card
from ..support.ownership import CARD, INT8_GRAPH
from .status_graph import STATUS_GRAPH, write_status_graph

_SOURCES = {
    "predict.py": "deploying/standalone_script.py",
    "answers.py": "support/answers.py",
    "files.py": "data/files.py",
    "preprocessor.py": "preprocessor.py",
    "image_files.py": "support/image_files.py",
    "image_reading.py": "image_reading.py",
    "predictions.py": "heads/predictions.py",
    "quantity.py": "quantity.py",
    "runtime.py": "formats/runtime.py",
    "tasks.py": "heads/tasks.py",
    "architecture.py": "architecture.py",
}
_REQUIREMENTS = "natsort>=8", "numpy>=2", "onnxruntime>=1.22", "pillow>=11.3", "pillow-heif>=1"
_FILES = INT8_GRAPH, STATUS_GRAPH, CARD, *_SOURCES, "requirements.txt"


def export_standalone(source: str | Path, output: Path, overwrite: bool = False) -> float:
    """Return the largest difference between its logits and ours."""
    with export_draft(source, "standalone", output, overwrite, _FILES) as draft:
        model = open_model(source, as_transformers=True)
        write_code(draft)
        write_exported_card(source, draft, "standalone", output.resolve().name)
        if optimized_precision(source) == "int8":
            open_session(int8_graph(source))  # Refuses a damaged one.
            shutil.copyfile(int8_graph(source), draft / INT8_GRAPH)
            difference = 0.0  # It is the very graph that `predict` runs.
        else:
            difference = write_graph(model, draft / INT8_GRAPH, with_pooled=True)
        write_status_graph(source, model, draft)
        return difference


def write_code(folder: Path) -> None:
    """The files become siblings, so each relative import becomes a plain one."""
    for name, source in _SOURCES.items():
        code = Path(__file__).parents[1].joinpath(source).read_text("utf-8")
        (folder / name).write_text(re.sub(r"(?m)^from \.+(?:\w+\.)*", "from ", code), "utf-8")
    (folder / "requirements.txt").write_text("\n".join(_REQUIREMENTS) + "\n")
