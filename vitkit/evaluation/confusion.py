"""Which class is taken for which."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .metrics import Scorecard, class_ids


class Confusion:
    """With several labels, a missed one is paired with each extra one. The id after the last class stands for none."""

    def __init__(self, scorecard: Scorecard) -> None:
        self.counts, nothing = Counter[tuple[int, int]](), {len(scorecard.classes)}  # by (true, predicted) class ids
        truth, predicted = (map(set, class_ids(rows)) for rows in (scorecard.truth, scorecard.predicted))
        for true, said in zip(truth, predicted, strict=True):
            self.counts.update((i, i) for i in true & said)
            if true != said:
                self.counts.update((i, j) for i in true - said or nothing for j in said - true or nothing)
        self.occurring = sorted({i for cell in self.counts for i in cell})

    def to_show(self, most: int) -> list[int]:
        """All classes that occur, or past `most`, those that are most often confused, with pairs side by side."""
        if len(self.occurring) <= most:
            return self.occurring
        worst = sorted(self.counts, key=lambda cell: (cell[0] == cell[1], -self.counts[cell]))
        return list(dict.fromkeys(i for cell in worst for i in cell))[:most]

    def matrix(self, ids: Sequence[int]) -> np.ndarray:
        """(true, predicted), of these classes."""
        places, matrix = {i: place for place, i in enumerate(ids)}, np.zeros((len(ids), len(ids)), int)
        for (true, said), count in self.counts.items():
            if true in places and said in places:
                matrix[places[true], places[said]] = count
        return matrix
