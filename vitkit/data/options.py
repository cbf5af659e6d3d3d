"""How to read DATA."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """For when a dataset does not speak for itself."""

    image_column: str | None = None
    label_column: str | None = None  # or several, joined by commas, or "one-hot" for all that hold 0 and 1
    split_column: str | None = None  # "none" for no split column
    label_separator: str | None = None  # "none" keeps each cell whole
    encoding: str | None = None
    stream: bool = False
    group_column: str | None = None
    layout: str | None = None
    image_folder: str | None = None  # where a manifest's images are now
    exact_labels: bool = False  # Every label is a class, exactly as it is written.
