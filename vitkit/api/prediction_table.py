"""`predict --csv`."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.files import expand_folders
from ..support.outputs import output_file, require_worth_keeping
from ..support.ownership import model_files
from ..support.text import csv_cell

_COLUMNS = "path", "rank", "label", "score", "error"


@contextmanager
def prediction_table(
    path: Path | None, overwrite: bool, model: str, sources: list[str], with_status: bool
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that takes each of `predict`'s records. Without a path it drops them."""
    if path is None:
        yield lambda record: None
        return
    read = failed = 0

    def add(record: dict[str, Any]) -> None:
        nonlocal read, failed
        name = csv_cell(record["path"])
        status = [record.get("status", "")] if with_status else []
        if "error" in record:
            failed += 1
            table.writerow([name, "", "", "", csv_cell(record["error"]), *status])
        else:
            read += 1
            for rank, each in enumerate(record["predictions"], 1):
                table.writerow([name, rank, csv_cell(each["label"]), f"{each['score']:.6g}", "", *status])

    with output_file(path, overwrite, inputs=chain(model_files(model), expand_folders(sources, {}))) as draft:
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            table = csv.writer(file)
            table.writerow([*_COLUMNS, "status"] if with_status else _COLUMNS)
            yield add
        require_worth_keeping(path, sources, read, failed)
