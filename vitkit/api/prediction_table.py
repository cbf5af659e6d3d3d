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

    def begin(self, with_status: bool, with_id: bool, is_multi_label: bool) -> None:
        wanted = {"status": with_status, "id": with_id, "applies": is_multi_label}
        self._extras = [name for name, is_wanted in wanted.items() if is_wanted]
        self._writer.writerow([*_COLUMNS, *self._extras])

    def add(self, record: dict[str, Any]) -> None:
        name = csv_cell(record["path"])
        if "error" in record:
            self.failed += 1
            self._writer.writerow([name, "", "", "", csv_cell(record["error"]), *self._extra_cells(record)])
        else:
            self.read += 1
            for rank, each in enumerate(record["predictions"], 1):
                extras = self._extra_cells(record | each)
                self._writer.writerow([name, rank, csv_cell(each["label"]), f"{each['score']:.6g}", "", *extras])

    def _extra_cells(self, values: dict[str, Any]) -> list[Any]:
        return [csv_cell(cell) if isinstance(cell, str) else cell for cell in map(values.get, self._extras)]


@contextmanager
def prediction_table(path: Path, overwrite: bool, model: str, inputs: Inputs) -> Iterator[PredictionTable]:
    with output_file(path, overwrite, inputs=chain(model_files(model), inputs.files())) as draft:
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            yield (table := PredictionTable(file))
        require_worth_keeping(path, inputs.paths, table.read, table.failed)
