"""Class and file names are the user's text: show them without letting them act as markup or control codes."""

import html
import re
import unicodedata
from collections.abc import Iterable


def printable(text: object) -> str:
    """For a terminal: control characters, line breaks and direction overrides are spelled out."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in str(text))


def valid_unicode(text: object) -> str | None:
    """For Parquet: the bytes of a file's name that are no UTF-8 are spelled out. None stays None."""
    return None if text is None else str(text).encode(errors="backslashreplace").decode()


def markdown(text: object) -> str:
    return re.sub(r"([\\`*_{}\[\]<>()#!|&~$:@])", r"\\\1", printable(text))


def html_table(rows: Iterable[Iterable[object]]) -> str:
    """For a notebook, which would read text between dollar signs as a formula but for these classes."""
    cells = ("".join(f"<td>{html.escape(printable(cell))}</td>" for cell in row) for row in rows)
    return f"<table class='tex2jax_ignore mathjax_ignore'>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def csv_cell(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe leads."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def clean_label(text: object) -> str:
    """One spelling for a name (macOS decomposes accents, and spreadsheets bring no-break spaces)."""
    return unicodedata.normalize("NFC", str(text)).replace("\xa0", " ").strip()


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    listed = [str(item) for item in items]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
