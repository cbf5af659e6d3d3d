"""The principal directions of weighted vectors, from the smaller of their two Gram matrices."""

import numpy as np

ROWS_AT_ONCE = 8192


class Wide:
    """Of vectors that are fewer than their width. `root` is a column with the root of each one's weight."""

    def __init__(self, vectors: np.ndarray, centre: np.ndarray, root: np.ndarray) -> None:
        self._x = _weighted(vectors, centre, root)
        self.values, self._axes = _eigen(self._x @ self._x.T)

    def places(self, rows: np.ndarray) -> np.ndarray:
        """(rows, directions). Over all the rows, its columns are orthonormal."""
        return self._axes[rows]

    def parts(self, targets: np.ndarray) -> np.ndarray:
        """(directions, outputs)"""
        return (targets.T @ self._axes).T

    def weight(self, parts: np.ndarray) -> np.ndarray:
        """(outputs, width): the sum of the vectors, with these parts in each direction."""
        return (self._axes @ parts).T.astype(np.float32) @ self._x


class Tall:
    """The same for many vectors, of which it makes no whole copy."""

    def __init__(self, vectors: np.ndarray, centre: np.ndarray, root: np.ndarray) -> None:
        self._x = lambda rows: _weighted(vectors[rows], centre, root[rows])
        self._pieces = in_pieces(np.arange(len(vectors)))
        self.values, axes = _eigen(sum(((x.T @ x).astype(float) for x in map(self._x, self._pieces)), np.zeros(())))
        self._whitening = (axes / np.sqrt(self.values)).astype(np.float32)

    def places(self, rows: np.ndarray) -> np.ndarray:
        return self._x(rows) @ self._whitening

    def parts(self, targets: np.ndarray) -> np.ndarray:
        return (sum(targets[rows].T @ self._x(rows) for rows in self._pieces) @ self._whitening).T

    def weight(self, parts: np.ndarray) -> np.ndarray:
        return (parts.T * self.values).astype(np.float32) @ self._whitening.T


def _weighted(vectors: np.ndarray, centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    x = vectors - centre
    x *= root.astype(np.float32)
    return x


def _eigen(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, axes = np.linalg.eigh(gram.astype(float))
    kept = values > 1e-6 * values.max()
    return values[kept], axes[:, kept]


def in_pieces(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE))
