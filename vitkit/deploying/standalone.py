"""A folder that answers without torch. Its code is the package's own, so the two cannot drift apart."""

import logging
import re
import shutil
from pathlib import Path

from ..formats.exporting import export_draft, write_graph
from ..formats.network_graph import ACTIVATIONS
from ..formats.onnx_session import open_session, require_onnx
from ..formats.opening import int8_graph, open_model, optimized_precision
from ..hub.exported_card import write_exported_card
from ..support.ownership import CARD, INT8_GRAPH
from .small_graph import small_graph
from .status_graph import STATUS_GRAPH, write_status_graph

_SCRIPT = "predict.py"
_PREFIX = "vitkit_"  # It keeps the modules apart from those of a program that imports the script.
_MODULES = (
    *("architecture", "image_reading", "preprocessor", "quantity", "data/files", "formats/runtime"),
    *("heads/predictions", "heads/tasks", "support/answers", "support/image_files"),
)
_SOURCES = {_SCRIPT: "deploying/standalone_script.py"}
_SOURCES |= {f"{_PREFIX}{Path(module).name}.py": f"{module}.py" for module in _MODULES}
_FINDING_SIBLINGS = "sys.path.append(str(Path(__file__).parent))  # for a program in another folder\n\n"
_REQUIREMENTS = "natsort>=8", "numpy>=2", "onnxruntime>=1.22", "pillow>=11.3", "pillow-heif>=1"
_FILES = INT8_GRAPH, STATUS_GRAPH, CARD, *_SOURCES, "requirements.txt"
logger = logging.getLogger("vitkit")


def export_standalone(source: str | Path, output: Path, overwrite: bool = False, exact: bool = False) -> float:
    """Return the largest difference between its logits and ours."""
    with export_draft(source, "standalone", output, overwrite, _FILES) as draft:
        require_onnx()
        model = open_model(source, as_transformers=True)
        write_code(draft)
        write_exported_card(source, draft, "standalone", output.resolve().name)
        write_status_graph(source, model, draft)
        if not exact and model.config.hidden_act not in ACTIVATIONS:
            logger.info(f"the weights stay exact, since the 8-bit graph has no {model.config.hidden_act}")
            exact = True
        if exact:
            return write_graph(model, draft / INT8_GRAPH, with_pooled=True)
        if optimized_precision(source) == "int8":
            open_session(int8_graph(source))  # Refuses a damaged one.
            shutil.copyfile(int8_graph(source), draft / INT8_GRAPH)
            return 0.0  # It is the very graph that `predict` runs.
        graph, difference = small_graph(model, takes_rgb=False)
        (draft / INT8_GRAPH).write_bytes(graph)
        return difference


def write_code(folder: Path) -> None:
    """The files become siblings, so each relative import becomes a plain one."""
    for name, source in _SOURCES.items():
        code = Path(__file__).parents[1].joinpath(source).read_text("utf-8")
        if name == _SCRIPT:
            code = code.replace("from ..", f"{_FINDING_SIBLINGS}from ..", 1)
        (folder / name).write_text(re.sub(r"(?m)^from \.+(?:\w+\.)*", f"from {_PREFIX}", code), "utf-8")
    (folder / "requirements.txt").write_text("\n".join(_REQUIREMENTS) + "\n")
