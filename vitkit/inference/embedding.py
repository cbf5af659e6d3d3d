"""One vector per image, written to Parquet as they come."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from ..data.files import expand_folders
from ..formats.opening import open_model
from ..image_reading import ImageError
from ..network import Network
from ..support.machine import batched, pick_device
from ..support.outputs import output_file, require_worth_keeping
from ..support.ownership import model_files
from .engines.pytorch import TorchEngine
from .streaming import stream_outputs

_ROW_GROUP = 4096
logger = logging.getLogger("vitkit")


def write_embeddings(source: str, paths: list[str], output: Path, overwrite: bool, **running: Any) -> dict[str, Any]:
    """The columns are `path` and `embedding`, which is ViTModel's `pooler_output`."""
    with output_file(output, overwrite, inputs=chain(model_files(source), expand_folders(paths, {}))) as draft:
        model = open_model(source, head="unused")
        width = model.config.hidden_size
        schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32(), width)})
        count, unreadable = 0, list[str]()
        with pq.ParquetWriter(draft, schema) as writer:
            for group in batched(_rows(model, paths, unreadable, **running), _ROW_GROUP):
                writer.write_table(pa.Table.from_pylist(group, schema))
                count += len(group)
        require_worth_keeping(output, paths, count, len(unreadable))
    return {"count": count, "width": width, "output": str(output), "unreadable": unreadable}


def _rows(
    model: Network,
    paths: list[str],
    unreadable: list[str],
    device: str | None = None,
    gpu_decode: bool = False,
    **running: Any,
) -> Iterator[dict[str, Any]]:
    engine = TorchEngine(model, pick_device(device), **running)
    outputs = stream_outputs(engine, model.image_processor, expand_folders(paths, {}), gpu_decode)
    for path, row in tqdm(outputs, "encoding", unit="img", leave=False, delay=2):
        if isinstance(row, ImageError):
            logger.warning(str(row))
            unreadable.append(path)
        else:
            vector = row.pooled[: model.config.hidden_size]
            yield {"path": path.encode(errors="backslashreplace").decode(), "embedding": vector.numpy()}
