"""How to read DATA."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..support.options import choice, path, switch, text


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """For when a dataset does not speak for itself. Every command that reads DATA has these options."""

    heading = "reading DATA (found out by default)"

    image_column: Annotated[str | None, text()] = None
    task: Annotated[str | None, choice(("classification", "regression"), "whether labels are classes or numbers")] = (
        None
    )
    label_column: Annotated[str | None, text("or one-hot, for a column of 0 and 1 per class")] = None
    split_column: Annotated[str | None, text("or none")] = None
    label_separator: Annotated[str | None, text("between several labels in a cell, or none", "TEXT")] = None
    group_column: Annotated[str | None, text("a patient or site, whose images are never split up; or none")] = None
    layout: Annotated[str | None, text("how to read a folder, such as class-folders or split-folders")] = None
    encoding: Annotated[str | None, text("of a manifest, or of the names in a zip")] = None
    image_folder: Annotated[str | Path | None, path("where a manifest's images are now", "DIR")] = None
    exact_labels: Annotated[bool, switch("make a class of every label as written, and keep rows with none")] = False
    labels_checked: Annotated[bool, switch("trust the labels that --sort-into gave")] = False
    stream: Annotated[bool, switch("read Parquet or a Hub dataset without copying it to disk")] = False

    @property
    def named_group(self) -> str | None:
        return None if self.group_column == "none" else self.group_column


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Those of `predict` and `embed`, which read no labels."""

    heading = ReadOptions.heading

    split: Annotated[str | None, text("only this one (default: all)")] = None
    image_column: Annotated[str | None, text()] = None
    id_column: Annotated[str | None, text("what names each row in the output, or none")] = None
    split_column: Annotated[str | None, text("or none")] = None
    encoding: Annotated[str | None, text("of a manifest, or of the names in a zip")] = None
    image_folder: Annotated[str | Path | None, path("where a manifest's images are now", "DIR")] = None

    @property
    def names_table(self) -> bool:
        return bool(self.image_column or self.id_column not in (None, "none") or self.image_folder)

    @property
    def chooses_rows(self) -> bool:
        return self.names_table or bool(self.split)

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(
            image_column=self.image_column,
            split_column=self.split_column,
            encoding=self.encoding,
            image_folder=self.image_folder,
        )
