"""Finds unit vectors again, to within rounding."""

import math

import numpy as np

from models.arrays import Array

NOTHING = np.empty(0, np.int64)


class Recall:
    def __init__(self, vectors: Array, labels: Array) -> None:
        self._vectors, self._labels = vectors, labels
        # Most rows match nothing, which their shadow on one line is enough to show.
        self._line = np.sin(np.arange(1, vectors.shape[1] + 1, dtype=np.float32) ** 2)
        self._shadows = np.sort(vectors @ self._line)

    def find(self, units: Array, tolerance: float) -> tuple[Array, Array]:
        """Which rows lie within `tolerance` of a stored vector, and the labels of those."""
        shadows, reach = units @ self._line, 2 * math.sqrt(2) * tolerance
        first = self._shadows.searchsorted(shadows - reach)
        rows = np.flatnonzero(self._shadows.searchsorted(shadows + reach, "right") > first)
        if not len(rows):
            return NOTHING, NOTHING
        nearest = (units[rows] @ self._vectors.T).argmax(axis=1)
        gap = units[rows] - self._vectors[nearest]
        found = np.vecdot(gap, gap) < tolerance**2
        return rows[found], self._labels[nearest[found]]
