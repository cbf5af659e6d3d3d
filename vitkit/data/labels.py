"""From labels as they are written to classes: merge what is plainly one, leave out what is unlabelled, or stop."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ..architecture import ANOMALY
from ..support.text import first_few
from .spellings import placeholders, preferred_spellings
from .splits import LabelledData, Labels, Split

_STRAY_SHARE = 0.05  # Up to this share of the rows, an oddity is a slip; past it, it may be meant.
logger = logging.getLogger("vitkit")


def merge_spellings(data: LabelledData, classes: Collection[str]) -> None:
    learned = label_counts(data.learned_splits)
    chosen = preferred_spellings({name: learned[name] for name in data.classes}, classes)
    changes = [f"{name!r} as {spelling!r}" for name, spelling in chosen.items() if name != spelling]
    if changes:
        logger.warning(f"reading the label {first_few(changes)}; --exact-labels keeps each as it is written")
        _rename(data, chosen)


def clear_placeholders(data: LabelledData, classes: Collection[str]) -> None:
    """An image whose only label is such as "unlabelled" then has None."""
    learned = label_counts(data.learned_splits).keys()
    found = placeholders(data.classes, learned, classes)
    if not found:
        return
    listed = first_few(map(repr, sorted(found)))
    if len({*learned, *classes} - found) < 2 and learned & found:
        raise ValueError(
            f"without {listed}, which is taken to mean unlabelled, there are fewer than two classes; "
            "label more images, or pass --exact-labels to keep it as a class"
        )
    logger.warning(f"taking {listed} to mean unlabelled; --exact-labels makes a class of it")
    _rename(data, {name: name for name in data.classes if name not in found})


def _rename(data: LabelledData, new_names: Mapping[str, str]) -> None:
    """A name that has no new one is dropped."""

    def renamed(names: Labels | None) -> Labels | None:
        if not names:
            return names
        return tuple(dict.fromkeys(new_names[name] for name in names if name in new_names)) or None

    for name, split in data.splits.items():
        new = {names: renamed(names) for names in set(split.labels)}
        data.splits[name] = replace(split, labels=[new[names] for names in split.labels])


def join_repeated_files(data: LabelledData, multi_label: bool) -> None:
    """Some tables give a file a row for each of its labels, or for each person who labelled it."""
    rows = {name: _rows_by_file(split) for name, split in data.splits.items()}
    disputed = {
        file: labels
        for name, by_file in rows.items()
        for file, indices in by_file.items()
        if len(indices) > 1 and len(labels := _label_sets(data.splits[name], indices)) > 1
    }
    if disputed:
        file, labels = next(iter(disputed.items()))
        is_common = len(disputed) >= max(2, _STRAY_SHARE * sum(map(len, rows.values())))
        if data.has_annotators or not (is_common or multi_label):
            names = first_few(repr(";".join(sorted(each))) for each in sorted(labels, key=sorted))
            raise ValueError(
                f"{first_few(disputed, 1)}: one file is on several rows with different labels ({names}); "
                "keep one row for it, with the right label, or with all of them joined by ;"
            )
        logger.warning(f"{len(disputed)} files, such as {file}, have a row for each label, so the data is multi-label")
    if disputed or data.has_annotators:
        for name, by_file in rows.items():
            data.splits[name] = _joined(data.splits[name], by_file.values())


def _rows_by_file(split: Split) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for index, file in enumerate(split.file_names()):
        if file and split.labels[index] is not None:
            rows[file].append(index)
    return rows


def _label_sets(split: Split, indices: list[int]) -> set[frozenset[str]]:
    return {frozenset(split.labels[index] or ()) for index in indices}


def _joined(split: Split, repeats: Iterable[list[int]]) -> Split:
    labels, kept = list(split.labels), set(range(len(split)))
    for first, *others in repeats:
        labels[first] = tuple(dict.fromkeys(name for index in (first, *others) for name in labels[index] or ()))
        kept.difference_update(others)
    return replace(split, labels=labels).select(kept)


def clear_empty_rows(data: LabelledData) -> None:
    """Among rows of one label each, a few with none were overlooked. They must not make the model multi-label."""
    sizes = Counter(len(names) for split in data.learned_splits for names in split.labels if names is not None)
    if max(sizes, default=0) > 1:
        return
    if sizes[0] > max(1, _STRAY_SHARE * sizes.total()):
        first = next(split.describe(split.labels.index(())) for split in data.learned_splits if () in split.labels)
        raise ValueError(
            f"{sizes[0]} of {sizes.total()} images, such as {first}, have no label, and none has several; remove "
            "them or give them a class, or pass --exact-labels for a multi-label model that may answer with no class"
        )
    for name, split in data.splits.items():
        data.splits[name] = replace(split, labels=[names or None for names in split.labels])


def leave_out_unlabelled_images(data: LabelledData) -> None:
    left_out = []
    for name, split in list(data.splits.items()):
        if None in split.labels:
            left_out += [split.describe(index) for index, names in enumerate(split.labels) if names is None]
            data.splits[name] = split.select(index for index, names in enumerate(split.labels) if names is not None)
    data.splits = {name: split for name, split in data.splits.items() if len(split)}
    if left_out:
        logger.warning(f"images with no label are left out ({len(left_out)}): {first_few(left_out, 2)}")
        data.ignored |= dict.fromkeys(left_out, "no label")


def pool_as_anomaly(data: LabelledData, classes: Collection[str]) -> None:
    """For a model that has learnt only what is normal, whatever else an image is called is its other class."""
    if others := [name for name in data.classes if name not in classes]:
        logger.warning(f"counting {first_few(others)} as {ANOMALY}")
        _rename(data, {name: ANOMALY if name in others else name for name in data.classes})


def label_counts(splits: Iterable[Split]) -> Counter[str]:
    return Counter(name for split in splits for names in split.labels for name in names or ())
