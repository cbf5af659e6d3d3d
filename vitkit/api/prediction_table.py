"""`predict --csv`."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from ..data.inputs.sources import Inputs
from ..support.outputs import output_file, require_worth_keeping
from ..support.ownership import model_files
from ..support.text import csv_cell

_COLUMNS = "path", "rank", "label", "score", "error"


class PredictionTable:
    def __init__(self, file: IO[str]) -> None:
        self._writer, self._extras = csv.writer(file), list[str]()
        self.read = self.failed = 0

    def begin(self, with_status: bool, with_id: bool) -> None:
        self._extras = [name for name, is_wanted in {"status": with_status, "id": with_id}.items() if is_wanted]
        self._writer.writerow([*_COLUMNS, *self._extras])

    def add(self, record: dict[str, Any]) -> None:
        name, cells = csv_cell(record["path"]), map(record.get, self._extras)
        extras = [csv_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        if "error" in record:
            self.failed += 1
            self._writer.writerow([name, "", "", "", csv_cell(record["error"]), *extras])
        else:
            self.read += 1
            for rank, each in enumerate(record["predictions"], 1):
                self._writer.writerow([name, rank, csv_cell(each["label"]), f"{each['score']:.6g}", "", *extras])


@contextmanager
def prediction_table(path: Path, overwrite: bool, model: str, inputs: Inputs) -> Iterator[PredictionTable]:
    with output_file(path, overwrite, inputs=chain(model_files(model), inputs.files())) as draft:
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            yield (table := PredictionTable(file))
        require_worth_keeping(path, inputs.paths, table.read, table.failed)
