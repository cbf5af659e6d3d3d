"""Labelled images by split. Only references are held, never pixels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..heads.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Classification, Task, dense
from ..image_reading import ImageError
from ..support.text import clean_label, first_few
from .files import natural_order

SPLITS = "train", "validation", "test"
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = "set", "data", "dataset", "images", "split", "seg", "v"
_QUALIFIERS = re.compile(
    r"aug(mented)?|orig(inal)?|final|clean(ed)?|raw|resized|cropped|balanced|new|full|small|mini|public|private"
    r"|(un)?label+ed|(folder|photo|image|img|file|sample|set)s?"
)
_OPEN_SHARDS, _SHUFFLE_BUFFER = 8, 2048

Labels = tuple[str, ...]


def split_named(name: str) -> str | None:
    """Which split a whole name stands for: Valid, test_set and Train_2023 do, "test tube" does not."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def split_mentioned(name: str) -> str | None:
    """The one split that a file name such as pets-train-00001.parquet mentions."""
    found = {_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def split_in_path(path: Path) -> str | None:
    """That of the innermost name that mentions one."""
    return next(filter(None, map(split_mentioned, reversed(path.parts))), None)


def subject_of(name: str) -> str:
    """What a name says besides a split: "pets" for pets_train_aug, and "tube" for "test tube"."""
    words = (word for word in words_of(name) if word not in _SPLIT_WORDS and word not in _FILLERS)
    return " ".join(word for word in words if not _QUALIFIERS.fullmatch(word))


def words_of(name: str) -> list[str]:
    spaced = re.sub("([a-z])([A-Z])", r"\1 \2", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.lower())


def has_label(targets: Any) -> np.ndarray:
    return (targets if targets.ndim == 1 else dense(targets[:, [0]])[:, 0]) >= 0


class GroupKey(NamedTuple):
    """Something that tells which images are of one patient, video or sitting."""

    name: str  # a column's, "subfolder" or "EXIF time"
    scale: int = 0  # the subfolder's depth, or the gap in time


@dataclass(frozen=True)
class Split:
    """Images and their labels. A part is a sequence of whatever `read_image` takes, or an iterable if it streams."""

    parts: list[Any]
    places: np.ndarray  # (images, 2): the part, and the row in it; ascending
    labels: Sequence[Labels | None]  # None marks an unlabelled image
    digests: np.ndarray | None = None  # of each image's content, once it has been checked
    groups: np.ndarray | None = None  # images of one group stay on one side of any split that we make
    group_keys: dict[GroupKey, np.ndarray] = field(default_factory=dict)  # A group shares a number other than 0.
    values: np.ndarray | None = None  # For regression. Each image's one label then names what was measured.

    @classmethod
    def of(cls, images: Any, labels: Sequence[Labels | None]) -> "Split":
        return cls.of_streams([images], [len(labels)]).with_labels(labels)

    @classmethod
    def of_streams(cls, parts: list[Any], counts: Sequence[int]) -> "Split":
        """With no labels yet."""
        places = [np.stack([np.full(count, part), np.arange(count)], axis=1) for part, count in enumerate(counts)]
        return cls(parts, np.concatenate(places), [None] * sum(counts))

    @classmethod
    def unlabelled(cls, images: Any) -> "Split":
        """A stream is read to its end, to count it."""
        count = len(images) if hasattr(images, "__len__") else sum(1 for _ in images)
        return cls.of(images, [None] * count)

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: "Split") -> "Split":
        places = np.concatenate([self.places, other.places + np.array([len(self.parts), 0])])
        digests, groups, values = (
            None if ours is None or theirs is None else np.concatenate([ours, theirs])
            for ours, theirs in (
                (self.digests, other.digests),
                (self.groups, other.groups),
                (self.values, other.values),
            )
        )
        keys = self.group_keys | other.group_keys
        keys = {key: np.concatenate([self.numbers(key), other.numbers(key)]) for key in keys}
        return Split(self.parts + other.parts, places, [*self.labels, *other.labels], digests, groups, keys, values)

    def numbers(self, key: GroupKey) -> np.ndarray:
        return self.group_keys.get(key, np.zeros(len(self), np.uint64))

    def select(self, indices: Iterable[int]) -> "Split":
        chosen = sorted(indices)
        columns = self.digests, self.groups, self.values
        digests, groups, values = (None if each is None else each[chosen] for each in columns)
        keys = {key: numbers[chosen] for key, numbers in self.group_keys.items()}
        return Split(self.parts, self.places[chosen], [self.labels[i] for i in chosen], digests, groups, keys, values)

    def among(self, digests: np.ndarray | None) -> "Split":
        """The images that have one of these digests."""
        return self.select([] if digests is None else np.flatnonzero(np.isin(np.asarray(self.digests), digests)))

    def distinct(self, but: Iterable[int]) -> "Split":
        """Without the images of those digests. Of identical ones, the first stays."""
        digests, first = np.unique(np.asarray(self.digests), return_index=True)
        return self.select(first[~np.isin(digests, np.fromiter(but, digests.dtype))])

    def with_labels(self, labels: Sequence[Labels | None]) -> "Split":
        return Split(self.parts, self.places, labels)

    def sample(self, limit: int) -> "Split":
        """At most `limit` images, the same ones every time."""
        return self.select(np.random.default_rng(0).permutation(len(self))[:limit])

    def even_sample(self, limit: int, seed: int) -> "Split":
        """At most `limit` images, taken from each class in turn."""
        return self.select(self.even_order(seed)[:limit])

    def even_order(self, seed: int) -> np.ndarray:
        order = np.random.default_rng(seed).permutation(len(self))
        turns, taken = [], Counter[Labels | None]()
        for index in order:
            turns.append(taken[self.labels[index]])
            taken[self.labels[index]] += 1
        return order[np.argsort(turns, kind="stable")]

    def peek(self, limit: int) -> "Split":
        """A few images that are cheap to reach: a sample, or the start of a stream."""
        return self.select(range(min(limit, len(self)))) if self.streams else self.sample(limit)

    @cached_property
    def streams(self) -> bool:
        return not all(hasattr(part, "__len__") for part in self.parts)

    def image(self, index: int) -> Any:
        part, row = self.places[index].tolist()
        return self.parts[part][row]

    def __iter__(self) -> Iterator[Any]:
        return (image for shard in self._shards() for _, image in shard)

    def visit(self, rng: np.random.Generator | None = None) -> Iterator[tuple[int, Any]]:
        """Each (index, image) once, shuffled if `rng` is given. The image is None where `image(index)` can fetch it."""
        if not self.streams:
            return ((i, None) for i in (range(len(self)) if rng is None else rng.permutation(len(self)).tolist()))
        return enumerate(self) if rng is None else self._shuffled_stream(rng)

    def _shards(self) -> list[Iterator[tuple[int, Any]]]:
        groups = groupby(range(len(self)), key=self.places[:, 0].tolist().__getitem__)
        return [self._read_part(self.parts[part], list(indices)) for part, indices in groups]

    def _read_part(self, part: Any, indices: list[int]) -> Iterator[tuple[int, Any]]:
        wanted = dict(zip(self.places[indices, 1].tolist(), indices, strict=True))
        if hasattr(part, "__len__"):
            yield from ((index, part[row]) for row, index in wanted.items())
        else:
            yield from (
                (wanted[row], image) for row, image in enumerate(islice(part, max(wanted) + 1)) if row in wanted
            )

    def _shuffled_stream(self, rng: np.random.Generator) -> Iterator[tuple[int, Any]]:
        """Read several shards at a time, in random order, through a buffer of still encoded images."""
        shards = self._shards()
        shards, buffer = [shards[i] for i in rng.permutation(len(shards))], list[tuple[int, Any]]()
        while shards or buffer:
            if shards and len(buffer) < _SHUFFLE_BUFFER:
                i = rng.integers(min(len(shards), _OPEN_SHARDS))
                item = next(shards[i], None)
                if item is None:
                    del shards[i]
                else:
                    buffer.append(item)
            else:
                yield buffer.pop(rng.integers(len(buffer)))

    @cached_property
    def task(self) -> Classification:
        several = any(names is not None and len(names) != 1 for names in self.labels)
        return MULTI_LABEL if several else SINGLE_LABEL

    @cached_property
    def label_texts(self) -> list[Labels]:
        """To show: each image's labels, or its value."""
        if self.values is None:
            return [names or () for names in self.labels]
        return [(f"{value:.12g}",) for value in self.values]

    def files(self) -> Iterator[str]:
        """The images that are files."""
        return (image for part in self.parts if isinstance(part, list) for image in part if isinstance(image, str))

    def file_names(self) -> list[str | None]:
        """Each image's, if it is a file."""
        listed = ((self.parts[part], row) for part, row in self.places.tolist())
        return [part[row] if isinstance(part, list) and isinstance(part[row], str) else None for part, row in listed]

    def counts(self) -> dict[str, int]:
        counts = Counter(name for names in self.labels for name in names or ())
        return {name: counts[name] for name in natural_order(counts)}

    def targets(self, classes: Sequence[str], task: Classification) -> Any:
        """Class ids, or sparse multi-hot rows, matched by name. An unlabelled image is -1, or a row that starts so."""
        multi_label = task.is_multi_label
        ids = {clean_label(name): i for i, name in reversed(list(enumerate(classes)))}
        for index, names in enumerate(self.labels):
            unknown = [name for name in names or () if name not in ids]
            if unknown or (names is not None and len(names) != 1 and not multi_label):
                fault = f"the label {unknown[0]!r}, which the model lacks" if unknown else f"{len(names or ())} labels"
                raise ValueError(
                    f"{self.describe(index)} has {fault}; relabel it with {'some' if multi_label else 'one'} of "
                    f"the model's classes ({first_few(classes)}), or train a model on these labels"
                )
        if not multi_label:
            return np.array([ids[names[0]] if names else -1 for names in self.labels], dtype=np.int64)
        from scipy.sparse import csr_array  # Slow to import, and `inspect` does without.

        columns = [ids[name] for names in self.labels for name in names or ()]
        counts = [len(names or ()) for names in self.labels]
        blank = [row for row, names in enumerate(self.labels) if names is None]
        rows = np.repeat(np.arange(len(self)), counts).tolist()
        values = np.array([1] * len(columns) + [-1] * len(blank), np.int8)
        return csr_array((values, (rows + blank, columns + [0] * len(blank))), shape=(len(self), len(classes)))

    def located(self, error: ImageError, index: int) -> ImageError:
        """The reader's error, with the image's row if it had no name to give."""
        where = self.describe(index)
        return error if where in str(error) else ImageError(f"{where}: {error}")

    def describe(self, index: int) -> str:
        """The file or row, for a message."""
        part, row = self.places[index].tolist()
        source = self.parts[part]
        if isinstance(source, list) and isinstance(source[row], str):
            return str(source[row])
        return f"row {getattr(source, 'first_row', 0) + row + 1} of {getattr(source, 'name', 'the dataset')}"


class Claim(NamedTuple):
    """What a table wrote for a file."""

    address: str
    is_partial: bool  # Only its end is the file's path.


@dataclass
class LabelledData:
    splits: dict[str, Split] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)  # path -> why
    tables: list[Path] = field(default_factory=list)  # the manifests and Parquet files that were read
    named_classes: Sequence[str] | None = None  # by the user, who may name more than have images
    unit: str = ""  # of the values, if they were written with one
    hub_id: str | None = None
    published_names: dict[str, str] = field(default_factory=dict)  # a split's name in a dataset, such as "dev"
    layout: str = ""  # its name in the table of layouts
    columns: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # table -> role -> the columns used
    claims: dict[str, Claim] = field(default_factory=dict)  # by file
    guessed_names: dict[str, list[str]] = field(default_factory=dict)  # a guess at an encoding -> labels read by it
    has_annotators: bool = False  # A table says who gave each label.
    group_column: str | None = None  # as the user gave it; then no other group key counts
    unchecked: dict[str, Split] = field(default_factory=dict)  # by split: left out, since a model guessed their labels
    checked: set[str] = field(default_factory=set)  # the files whose labels a person kept or gave in a review
    dropped: list[str] = field(default_factory=list)  # and those that they left out
    unlabelled: list[str] = field(default_factory=list)  # and the new photos that they did not get to
    archives: dict[Path, Path] = field(default_factory=dict)  # the folder that one was unpacked into -> the archive
    sources: list["LabelledData"] = field(default_factory=list)  # those that were joined to make it

    @property
    def learned_splits(self) -> list[Split]:
        """Those that decide the classes. A test split has no say, since training never reads it, unless it is alone."""
        return [split for name, split in self.splits.items() if name != "test"] or list(self.splits.values())

    @property
    def task(self) -> Task:
        if any(split.values is not None for split in self.splits.values()):
            return REGRESSION
        several = any(split.task.is_multi_label for split in self.learned_splits)
        return MULTI_LABEL if several else SINGLE_LABEL

    @property
    def classification(self) -> Classification:
        """The task, for whatever needs classes."""
        if isinstance(self.task, Classification):
            return self.task
        raise ValueError("these labels are read as numbers, and that needs classes; pass --task classification")

    def files(self) -> Iterator[str | Path]:
        yield from self.tables
        for split in self.splits.values():
            yield from split.files()

    @property
    def classes(self) -> list[str]:
        if self.named_classes:
            return list(self.named_classes)
        return natural_order({name for split in self.splits.values() for name in split.counts()})

    def add(self, name: str, split: Split) -> None:
        if len(split):
            self.splits[name] = self.splits[name] + split if name in self.splits else split
            self.splits = {key: self.splits[key] for key in SPLITS if key in self.splits}

    def join(self, other: "LabelledData") -> None:
        """The result is no one dataset of the Hub."""
        for name, split in other.splits.items():
            self.add(name, split)
        self.layout = " + ".join(dict.fromkeys(filter(None, [*self.layout.split(" + "), other.layout])))
        self.ignored |= other.ignored
        self.tables += other.tables
        self.columns |= other.columns
        self.claims |= other.claims
        self.guessed_names |= other.guessed_names
        self.has_annotators |= other.has_annotators
        self.checked |= other.checked
        self.dropped += other.dropped
        self.unlabelled = sorted({*self.unlabelled, *other.unlabelled} - set(self.dropped))
        self.archives |= other.archives
        self.sources += other.sources or [other]

    def add_rows(self, rows: Split, split_names: Sequence[str]) -> None:
        for name in SPLITS:
            self.add(name, rows.select(i for i, its in enumerate(split_names) if its == name))
