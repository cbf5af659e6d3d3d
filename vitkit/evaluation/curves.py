"""What is found against false alarms, at every threshold that a class might have."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Curve:
    name: str  # of what is to be found
    is_sought: np.ndarray  # (images,), with some of each
    leads: np.ndarray  # (images,): above 0, the model says that it has found one

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The shares of false alarms and of finds, as the threshold falls."""
        order = np.argsort(-self.leads, kind="stable")
        ends_a_tie = np.append(np.diff(self.leads[order]) < 0, True)
        others, sought = (np.cumsum(each[order])[ends_a_tie] / each.sum() for each in (~self.is_sought, self.is_sought))
        return np.append(0, others), np.append(0, sought)

    @property
    def area(self) -> float:
        false_alarms, found = self.points()
        return float(np.trapezoid(found, false_alarms))

    @property
    def found(self) -> float:
        return float((self.leads[self.is_sought] > 0).mean())

    @property
    def false_alarms(self) -> float:
        return float((self.leads[~self.is_sought] > 0).mean())
