"""Of the commands that prepare a model for other people."""

from dataclasses import dataclass, field

from ..support.text import first_few
from .base import Result

_AUDIENCES = {
    "private": "only you, or your organisation, can see it",
    "gated": "anyone can see it, and those who are granted access can download it",
    "protected": "anyone can use its page, and download the model from there",
    "public": "anyone can see and download it",
}


@dataclass(repr=False, eq=False)
class Push(Result):
    url: str
    visibility: str
    files: list[str]
    deleted: list[str]
    space: "Push | None" = field(default=None, metadata={"prefix": "space_"})

    def lines(self) -> list[str]:
        """What was sent, and who can see it."""
        lines = [f"Pushed to {self.url}, which is {self.visibility}: {_AUDIENCES[self.visibility]}"]
        lines.append(f"  Files: {', '.join(self.files)}")
        if self.deleted:
            lines.append(f"  Deleted: {first_few(self.deleted, 30)}")
        return lines + (self.space.lines() if self.space else [])

    def _shown(self) -> dict[str, object]:
        return super()._shown() | {"space url": self.space and self.space.url}


@dataclass(repr=False, eq=False)
class Export(Result):
    format: str
    max_logit_difference: float


@dataclass(repr=False, eq=False)
class Refresh(Result):
    refreshed: list[str]
