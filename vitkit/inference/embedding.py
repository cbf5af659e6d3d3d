"""One vector per image, written to Parquet as they come."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from ..data.inputs import Input, with_results
from ..data.inputs.sources import Inputs
from ..formats.opening import open_model
from ..image_reading import ImageError
from ..support.machine import batched, pick_device
from ..support.outputs import output_file, require_worth_keeping
from ..support.ownership import model_files
from ..support.text import valid_unicode
from .engines.choice import engine_for
from .streaming import stream_outputs

_ROW_GROUP = 4096
logger = logging.getLogger("vitkit")


class Embedder:
    """Gives ViTModel's `pooler_output`."""

    def __init__(self, source: str, device: str | None = None, gpu_decode: bool = False, **running: Any) -> None:
        model = open_model(source, head="unused")
        self.width, self._framing, self._gpu_decode = model.config.hidden_size, model.image_processor, gpu_decode
        self._engine = engine_for(model, pick_device(device), **running)

    def stream(self, images: Iterable[Any]) -> Iterator[tuple[Any, np.ndarray | ImageError]]:
        for image, row in stream_outputs(self._engine, self._framing, images, self._gpu_decode):
            yield image, row if isinstance(row, ImageError) else row.pooled[: self.width].numpy()


def write_embeddings(source: str, inputs: Inputs, output: Path, overwrite: bool, **running: Any) -> dict[str, Any]:
    """The columns are `path` and `embedding`, and `id` if the images come from a table."""
    with output_file(output, overwrite, inputs=chain(model_files(source), inputs.files())) as draft:
        images, has_ids = inputs.with_ids()
        embedder = Embedder(source, **running)
        columns = {"path": pa.string(), "embedding": pa.list_(pa.float32(), embedder.width)}
        schema = pa.schema(columns | {"id": pa.string()} if has_ids else columns)
        count, unreadable = 0, list[str]()
        with pq.ParquetWriter(draft.absolute(), schema) as writer:  # pyarrow takes 12:30.parquet for a URL.
            for group in batched(_rows(embedder, images, unreadable), _ROW_GROUP):
                writer.write_table(pa.Table.from_pylist(group, schema))
                count += len(group)
        require_worth_keeping(output, inputs.paths, count, len(unreadable))
    return {"count": count, "width": embedder.width, "output": str(output), "unreadable": unreadable}


def _rows(embedder: Embedder, inputs: Iterable[Input], unreadable: list[str]) -> Iterator[dict[str, Any]]:
    for each, vector in tqdm(with_results(inputs, embedder.stream), "encoding", unit="img", leave=False, delay=2):
        if isinstance(vector, ImageError):
            logger.warning(f"{each.name}: {vector}")
            unreadable.append(each.name)
        else:
            yield {"path": valid_unicode(each.name), "embedding": vector, "id": valid_unicode(each.id)}
