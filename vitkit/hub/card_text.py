"""A card as text: filled in from a template, or taken apart to be edited."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from ..architecture import FITTED_OPTIONS, ProblemType
from ..repository import find_file, read_config
from ..support.ownership import CARD
from ..support.text import markdown, printable

LOCAL_MODEL, LOCAL_DATA = "a local model", "Local images"  # in place of their names
TRAINING_SET_NOTE = (
    "  `vitkit predict --abstain` flags such pictures, by the statistics of whole classes in training_set.safetensors. "
    "A push sends nothing else of that file."
)
ANY_TRAINING_SET_NOTE = re.compile(r"(?m)^  `vitkit predict --abstain` flags such pictures.*\n")  # of any release
_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)", re.DOTALL)
_LOCATION = re.compile(r'^repo = ("(?:[^"\\\n]|\\["\\bfnrt]|\\u[0-9a-f]{4}|\\x60)*")$', re.MULTILINE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vitkit.hub", "."), trim_blocks=True, keep_trailing_newline=True
)
_TEMPLATES.filters.update(text=markdown, percent="{:.1%}".format)


def read_card(source: str | Path) -> str | None:
    """That of a folder or Hub id, if it has one."""
    file = find_file(source, CARD)
    try:
        return file.read_text("utf-8") if file else None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not in UTF-8; save it again in that encoding") from None


def card_metadata(source: str | Path) -> dict[str, Any]:
    return _metadata(read_card(source) or "", Path(source, CARD))


def fill_in(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def use_section(library: str, name: str, config: Mapping[str, Any] | None = None) -> str:
    """`config` is as in config.json."""
    config = config or {}
    repo = literal(f"local-dir:{name}" if library == "timm" else name)
    multi_label = config.get("problem_type") == ProblemType.MULTI_LABEL.value
    is_fitted = any(map(config.get, FITTED_OPTIONS))
    return fill_in("use.md.jinja", library=library, repo=repo, multi_label=multi_label, is_fitted=is_fitted)


def use_section_of(source: str | Path, name: str) -> str:
    """For a saved vitkit model, under another name."""
    return use_section("vitkit", name, read_config(source))


def literal(text: str) -> str:
    """As Python, inside a block of code."""
    return json.dumps(text, ensure_ascii=False).replace("`", r"\x60")


@dataclass
class Card:
    metadata: dict[str, Any]
    text: str
    header: str = ""  # the metadata as it was typed, which is kept for as long as it is true

    @classmethod
    def parse(cls, content: str) -> "Card":
        header = _HEADER.match(content)
        return cls(_metadata(header[0]), content[header.end() :], header[0]) if header else cls({}, content)

    def __str__(self) -> str:
        if self.metadata == _metadata(self.header):
            return self.header + self.text
        return f"---\n{yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)}---\n{self.text}"

    @property
    def models(self) -> list[dict[str, Any]]:
        """The entries of its model-index."""
        return _records(self.metadata.get("model-index"))

    @property
    def results(self) -> list[dict[str, Any]]:
        return [result for model in self.models for result in _records(model.get("results"))]

    @property
    def location(self) -> str | None:
        """What its first example loads."""
        found = _LOCATION.search(self.text)
        return json.loads(found[1].replace(r"\x60", "`"), strict=False) if found else None

    def replace(self, pattern: str, new: str) -> bool:
        """The first match in the text, if there is one. `^` and `$` match at each line."""
        self.text, count = re.subn(pattern, lambda _: new, self.text, count=1, flags=re.MULTILINE)
        return count > 0

    def replace_section(self, title: str, new: str) -> bool:
        return self.replace(rf"^## {title}\n(?s:.*?)(?=^## |\Z)", new)

    def rename(self, name: str) -> None:
        """A title or index entry is still the folder's name if the examples, or the other of the two, agree with it."""
        title = re.search(r"(?m)^# (.*)$", self.text)
        indexed = [str(model.get("name")) for model in self.models]
        names = {each for each in indexed if title and markdown(each) == title[1]}
        if self.location:
            names.add(printable(self.location.removeprefix("local-dir:").rpartition("/")[2]))
        if title and title[1] in map(markdown, names):
            self.replace(r"^# .*$", f"# {markdown(name)}")
        for model in self.models:
            if str(model.get("name")) in names:
                model["name"] = printable(name)


def _metadata(header: str, file: str | Path = f"the model's {CARD}") -> dict[str, Any]:
    found = _HEADER.match(header)
    try:
        metadata = (yaml.safe_load(found[1]) if found else None) or {}
    except yaml.YAMLError:
        metadata = None
    if not isinstance(metadata, dict):
        raise ValueError(f"the metadata at the top of {file} is not valid YAML; mend it")
    return metadata


def _records(listed: Any) -> list[dict[str, Any]]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
