"""A static site that runs the model in its visitor's browser. transformers.js loads the same folder."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..formats.exporting import export_draft, naming_what_is_lacking
from ..formats.onnx_session import require_onnx
from ..formats.opening import open_model
from ..hub.exported_card import write_exported_card
from ..network import Network
from ..pages.rendering import render
from ..pages.trying import describe_model
from ..preprocessor import PROCESSOR_FILE, Preprocessor
from ..support.answers import STATUSES
from ..support.outputs import write_json
from ..support.ownership import CARD, GRAPH_FOLDER
from . import web_runtime
from .small_graph import small_graph
from .status_graph import STATUS_GRAPH, write_status_graph

PAGE, GRAPH = "index.html", f"{GRAPH_FOLDER}/model.onnx"
_FILES = PAGE, CARD, GRAPH_FOLDER, STATUS_GRAPH, "config.json", PROCESSOR_FILE, *web_runtime.FILES


def export_site(source: str | Path, output: Path, overwrite: bool = False) -> float:
    """Return the largest difference between the site's logits and ours."""
    with export_draft(source, "web", output, overwrite, _FILES) as draft:
        write_exported_card(source, draft, "web", output.resolve().name)
        return write_site(source, draft, output.resolve().name)


def write_site(source: str | Path, folder: Path, name: str, file_hosts: Sequence[str] = ()) -> float:
    """`file_hosts` are where the site's own host sends a browser on to for a large file."""
    require_onnx()
    model = open_model(source)
    with naming_what_is_lacking("web", source):
        if model.image_processor.resample > Image.Resampling.HAMMING:
            raise NotImplementedError("a resampling filter that is newer than Pillow's first six")
        graph, difference = small_graph(model, takes_rgb=True)
    (folder / GRAPH_FOLDER).mkdir()
    for file, content in (web_runtime.runtime_files() | {GRAPH: graph}).items():
        (folder / file).write_bytes(content)
    write_status_graph(source, model, folder)
    write_json(folder / "config.json", _config(model))
    write_json(folder / PROCESSOR_FILE, _preprocessing(model.image_processor))
    described = describe_model(source, name) | {"can_abstain": (folder / STATUS_GRAPH).exists()}
    page = render("deploying/site.html.jinja", described, plan=_plan(model, folder), file_hosts=file_hosts)
    (folder / PAGE).write_text(page, "utf-8")
    return difference


def _plan(model: Network, folder: Path) -> dict[str, Any]:
    """What worker.js needs to know."""
    files = {"script": web_runtime.SCRIPT, "runtime": web_runtime.BINARY, "model": GRAPH, "status": STATUS_GRAPH}
    return {
        "downloads": {part: _download(folder, file) for part, file in files.items() if (folder / file).exists()},
        "labels": model.config.labels,
        "problemType": model.config.problem_type,
        "quantity": model.config.measured,
        "statuses": STATUSES,
        "processor": processor_plan(model.image_processor),
    }


def _download(folder: Path, file: str) -> dict[str, Any]:
    content = (folder / file).read_bytes()
    return {"file": file, "bytes": len(content), "checksum": zlib.crc32(content)}


def processor_plan(processor: Preprocessor) -> dict[str, Any]:
    """What preprocessor.js needs to know."""
    offset, gain = processor.normalisation()
    return {
        "size": processor.size if processor.do_resize else None,
        "crops": processor.do_center_crop,
        "roundsCrop": processor.round_crop,
        "output": list(processor.output_size),
        "filter": Image.Resampling(processor.resample).name.lower(),
        "isGrey": processor.num_channels == 1,
        "bitDepth": processor.bit_depth,
        "offset": _for_rgb(offset.ravel().tolist()),
        "gain": _for_rgb(gain.ravel().tolist()),
    }


def _config(model: Network) -> dict[str, Any]:
    """To transformers.js a "vit" is any graph from `pixel_values` to `logits`.

    With the type stated, it looks for model.onnx in a browser as it does in Node.
    """
    return {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification"],
        "id2label": dict(enumerate(model.config.labels)),
        "problem_type": model.config.problem_type,
        "transformers.js_config": {"dtype": "fp32"},
    }


def _preprocessing(processor: Preprocessor) -> dict[str, Any]:
    """In the terms of transformers.js."""
    mean, std = processor.statistics()
    height, width = processor.output_size
    side = max(processor.resized_size)
    return {
        "image_processor_type": "ViTImageProcessor",
        "do_resize": processor.do_resize,
        "size": {"shortest_edge": side, "longest_edge": side} if processor.pads else processor.size,
        "resample": Image.Resampling.LANCZOS,  # Its other filters do not smooth a photo before they shrink it.
        "do_center_crop": processor.do_center_crop,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": _for_rgb(mean),
        "image_std": _for_rgb(std),
    }


def _for_rgb(values: list[float]) -> list[float]:
    return values * 3 if len(values) == 1 else values
