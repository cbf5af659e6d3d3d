"""One vector per image, written to Parquet as they come."""

import logging
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tqdm.auto import tqdm

from ..data.files import expand_folders
from ..formats.registration import ViTModel
from ..image_reading import ImageError
from ..machine import batched, pick_device
from ..outputs import staged_file
from .engines.pytorch import TorchEngine
from .streaming import stream_outputs

logger = logging.getLogger("vitkit")


def write_embeddings(
    source: str, paths: list[str], output: Path, device: str | None = None, gpu_decode: bool = False, **running: Any
) -> dict[str, Any]:
    """The columns are `path` and `embedding`, which is ViTModel's `pooler_output`."""
    model = ViTModel.from_pretrained(source, dtype=torch.float32, merge_adapter=True)
    model.resize(model.image_processor.output_size)
    engine, width = TorchEngine(model, pick_device(device), **running), model.config.hidden_size
    schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    outputs = stream_outputs(engine, model.image_processor, expand_folders(paths, {}), gpu_decode)
    count, unreadable = 0, []
    with staged_file(output) as draft, pq.ParquetWriter(draft, schema) as writer:
        for group in batched(tqdm(outputs, "encoding", unit="img", leave=False, delay=2), 4096):
            names, vectors = [], []
            for path, vector in group:
                if isinstance(vector, ImageError):
                    logger.warning(str(vector))
                    unreadable.append(path)
                else:
                    names.append(path.encode(errors="backslashreplace").decode())
                    vectors.append(vector.numpy())
            writer.write_table(pa.table([names, vectors], schema=schema))
            count += len(names)
    return {"count": count, "width": width, "output": str(output), "unreadable": unreadable}
