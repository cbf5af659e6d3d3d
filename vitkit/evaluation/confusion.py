"""Which class is taken for which. A cell is a pair (true, predicted) of class ids."""

from collections import Counter

from .metrics import Scorecard

Cell = tuple[int, int]


def confusions(scorecard: Scorecard) -> Counter[Cell]:
    """With several labels, a missed one is paired with each extra one. The id after the last class stands for none."""
    counts, nothing = Counter[Cell](), {len(scorecard.classes)}
    for true, said in zip(*(map(set, scorecard.class_ids(name)) for name in ("truth", "predicted")), strict=True):
        counts.update((i, i) for i in true & said)
        if true != said:
            counts.update((i, j) for i in true - said or nothing for j in said - true or nothing)
    return counts


def classes_to_show(counts: Counter[Cell], most: int) -> list[int]:
    """All that occur, or past `most`, those that are most often confused, with pairs side by side."""
    occurring = sorted({i for cell in counts for i in cell})
    if len(occurring) <= most:
        return occurring
    worst = sorted(counts, key=lambda cell: (cell[0] == cell[1], -counts[cell]))
    return list(dict.fromkeys(i for cell in worst for i in cell))[:most]
