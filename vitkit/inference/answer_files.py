"""Answers as rows of a table: in a CSV file, a Parquet file or the parts of a job.

pyarrow is slow to import, and printing answers does without it.
"""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.inputs.sources import Inputs
from ..formats.opening import read_architecture
from ..support.outputs import output_file, require_worth_keeping
from ..support.ownership import model_files
from ..support.text import csv_cell, valid_unicode
from .drivers import Answered, Driver

if TYPE_CHECKING:
    import pyarrow as pa

Write = Callable[[list[Answered]], None]
Writer = Callable[[Path, Driver, bool], AbstractContextManager[Write]]
_CSV_COLUMNS, _CSV_EXTRAS = ("path", "rank", "label", "score", "error"), ("status", "id", "applies")
_ROW_GROUP = 4096


@contextmanager
def answer_file(
    writer: Writer, path: Path, overwrite: bool, driver: Driver, inputs: Inputs, has_ids: bool
) -> Iterator[Write]:
    """It is claimed before the model is opened, and appears only once it is whole."""
    were_read = Counter[bool]()

    def add(batch: list[Answered]) -> None:
        write(batch)
        were_read.update(each.error is None for each in batch)

    with output_file(path, overwrite, inputs=chain(model_files(driver.model), inputs.files())) as draft:
        with writer(draft, driver, has_ids) as write:
            yield add
        require_worth_keeping(path, inputs.paths, were_read[True], were_read[False])


@contextmanager
def csv_writer(path: Path, driver: Driver, has_ids: bool) -> Iterator[Write]:
    """A row for each prediction or error."""
    columns = [*_CSV_COLUMNS, *(name for name in _CSV_EXTRAS if name in driver.keys or (name == "id" and has_ids))]
    columns += ["value", "low", "high"] if "value" in driver.keys else []
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        yield lambda batch: writer.writerows(row for each in batch for row in _csv_rows(each))


def _csv_rows(answered: Answered) -> list[dict[str, Any]]:
    def as_text(cells: Any) -> dict[str, Any]:
        return {name: csv_cell(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}

    record = answered.record()
    ranks = enumerate(record.get("predictions", ()), 1)
    rows = [as_text({**record, **each}) | {"rank": rank, "score": f"{each['score']:.6g}"} for rank, each in ranks]
    if "interval" in record:
        rows[0] |= dict(zip(("low", "high"), record["interval"], strict=True))
    return rows or [as_text(record)]


@contextmanager
def embeddings_writer(path: Path, driver: Driver, has_ids: bool) -> Iterator[Write]:
    """A row for each image that has a vector."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"path": pa.string(), "embedding": pa.list_(pa.float32(), read_architecture(driver.model).hidden_size)}
    schema = pa.schema(columns | {"id": pa.string()} if has_ids else columns)
    group: list[pa.Table] = []

    def write(batch: list[Answered]) -> None:
        if sum(map(len, group)) >= _ROW_GROUP:
            writer.write_table(pa.concat_tables(group))
            group.clear()
        if read := [each for each in batch if each.error is None]:
            group.append(arrow_table(read, schema))

    with pq.ParquetWriter(path.absolute(), schema) as writer:  # pyarrow takes 12:30.parquet for a URL.
        yield write
        if group:
            writer.write_table(pa.concat_tables(group))


def job_schema(keys: list[str], has_integer_ids: bool) -> "pa.Schema":
    """A row for each image, with its answer or its error."""
    import pyarrow as pa

    if "embedding" in keys:
        answer = {"embedding": pa.list_(pa.float32())}  # Parquet's readers stumble on a null among lists of fixed size.
    elif "features" in keys:
        answer = {"features": pa.large_binary()}
    else:
        best = {"label": pa.string(), "score": pa.float32()} | ({"applies": pa.bool_()} if "applies" in keys else {})
        best |= {"value": pa.float64(), "interval": pa.list_(pa.float64())} if "value" in keys else {}
        answer = best | {"predictions": pa.list_(pa.struct(best)), "status": pa.string()}
    key = pa.int64() if has_integer_ids else pa.string()
    return pa.schema({"id": key, **answer, "error": pa.string(), "source": pa.string(), "row": pa.int64()})


def arrow_table(batch: list[Answered], schema: "pa.Schema") -> "pa.Table":
    import pyarrow as pa

    texts = {field.name for field in schema if field.type == pa.string()}

    def row(answered: Answered) -> dict[str, Any]:
        record = answered.record()
        cells = {"id": answered.input.id, **record}
        if "predictions" in record:
            cells |= record["predictions"][0]
        return {name: valid_unicode(cell) if name in texts else cell for name, cell in cells.items()}

    return pa.Table.from_pylist(list(map(row, batch)), schema)
