"""K and R for a large offline fit, from rows that are rounded to 8 bits.

Integer products are some three times as fast as float32's, and exact. So the result is the true K
and R of slightly jittered rows, and the jitter acts as a trace of extra ridge.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from models.arrays import Array
from models.classes import Classes
from models.hidden import HiddenLayer, unit_length
from models.int8_kernels import Int8Kernels
from models.lesson import Part
from models.panels import PANEL_ROWS
from models.sums import Sums
from models.threads import available_cores

MAX_ERROR = 1e-3  # a row's squared error, as a share of its squared distance from the mean row
BLOCK_ITEMS = 512  # their hidden layer stays in the cache
CHECKED_ITEMS = 32


class _Columns(NamedTuple):
    """One panel's columns of the rows, rounded: h = q·steps + centres."""

    q: Array
    transposed: Array
    steps: Array
    centres: Array
    totals: Array  # of q·steps
    cross: Array  # hᵀy


class Int8Summer:
    """Its threads share out blocks and panels, so their number does not change the result."""

    def __init__(self, layer: HiddenLayer) -> None:
        self._exact = layer
        self._kernels = Int8Kernels(layer)
        self._blas = ThreadpoolController().select(user_api="blas")
        self._spans = [
            slice(start, min(start + PANEL_ROWS, layer.width))
            for start in range(0, layer.width, PANEL_ROWS)
        ]
        # The rows, a panel's columns apiece. Kept, since fresh memory costs as much as filling it.
        self._buffers = [np.empty(0)]

    def plus(self, sums: Sums, parts: Sequence[Part], classes: Classes) -> Sums | None:
        """Changes K in place. None, with nothing changed, if int8 disagrees with float32 here."""
        blocks = [block for part in parts for block in part.split(BLOCK_ITEMS)]
        tops = np.cumsum([0, *(block.height for block in blocks)])
        h = self._room_for(tops[-1])
        checked = _spread_over(parts)
        with ThreadPoolExecutor(available_cores()) as pool, self._blas.limit(limits=1):
            features = np.concatenate([part.lesson.features[part.items] for part in checked])
            layer = self._kernels.layer(centre=unit_length(features).mean(axis=0))
            filling = pool.map(partial(self._fill, h, layer, classes), blocks, tops)
            exact, rough = (_rows(checked, each, classes) for each in (self._exact, layer))
            y, mass, lows, highs = zip(*filling, strict=True)
            low = np.min(lows, axis=0)
            steps = np.maximum(np.max(highs, axis=0) - low, 1e-6) / 255
            error = np.square(rough - exact).sum(axis=1).mean() + steps @ steps / 12
            if not error <= MAX_ERROR * exact.var(axis=0).sum():
                return None
            rounded = partial(self._rounded, np.concatenate(y), steps, low + 128 * steps)
            columns = list(pool.map(rounded, h, self._spans))
            gram = sums.gram or tuple(np.zeros((s.stop - s.start, s.stop)) for s in self._spans)
            # The longest first, so that the threads end together.
            list(pool.map(partial(self._add_panel, columns), gram[::-1]))
        cross = sums.cross + np.concatenate([part.cross for part in columns])
        return Sums(gram, sums.recent, cross, sums.mass + sum(mass))

    def _room_for(self, rows: int) -> list[Array]:
        if len(self._buffers[0]) < rows:
            self._buffers = [np.empty((rows, s.stop - s.start), np.float32) for s in self._spans]
        return [buffer[:rows] for buffer in self._buffers]

    def _fill(
        self, h: Sequence[Array], layer: HiddenLayer, classes: Classes, block: Part, top: int
    ) -> tuple[Array, ...]:
        rows = block.rows(layer, classes)
        for columns, span in zip(h, self._spans, strict=True):
            columns[top : top + len(rows.h)] = rows.h[:, span]
        return rows.y, rows.mass, rows.h.min(axis=0), rows.h.max(axis=0)

    def _rounded(self, y: Array, steps: Array, centres: Array, h: Array, span: slice) -> _Columns:
        h -= centres[span]
        h *= 1 / steps[span]
        np.rint(h, out=h)
        steps, centres = steps[span].astype(np.float64), centres[span].astype(np.float64)
        # Whole numbers below 2²⁴, so float32 sums them exactly.
        totals = steps * (np.ones(len(h), h.dtype) @ h)
        cross = steps[:, None] * (h.T @ y) + np.outer(centres, y.sum(axis=0, dtype=np.float64))
        return _Columns(*self._kernels.to_bytes(h), steps, centres, totals, cross)

    def _add_panel(self, columns: Sequence[_Columns], panel: Array) -> None:
        spans = [span for span in self._spans if span.stop <= panel.shape[1]]
        own = columns[len(spans) - 1]
        left = np.stack([own.totals + len(own.q) * own.centres, own.centres], axis=1)
        for span, other in zip(spans, columns, strict=False):
            tile = self._kernels.multiply(own.transposed, other.q) * other.steps
            tile *= own.steps[:, None]
            tile += left @ np.stack([other.centres, other.totals])
            panel[:, span] += tile


def _spread_over(parts: Sequence[Part]) -> list[Part]:
    """About CHECKED_ITEMS of their items."""
    stride = max(1, sum(len(part.items) for part in parts) // CHECKED_ITEMS)
    spread, start = [], 0
    for part in parts:
        if len(items := part.items[-start % stride :: stride]):
            spread.append(part._replace(items=items))
        start += len(part.items)
    return spread


def _rows(parts: Sequence[Part], layer: HiddenLayer, classes: Classes) -> Array:
    return np.concatenate([part.rows(layer, classes).h for part in parts])
