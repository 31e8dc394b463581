"""K and R for a large offline fit, from rows that are rounded to 8 bits.

Integer products are two to three times as fast as float32's, and exact. So the result is the true K
and R of slightly jittered rows, and the jitter acts as a trace of extra ridge.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from models.arrays import Array
from models.classes import Classes
from models.hidden import HiddenLayer, unit_length
from models.int8_kernels import Inputs, Int8Kernels
from models.lesson import Part, in_groups
from models.panels import PANEL_ROWS
from models.rows import weighted
from models.sums import Sums
from models.threads import available_cores

MAX_ERROR = 1e-3  # a row's squared error, as a share of its squared distance from the mean row
BLOCK_ITEMS = 512  # one panel's columns of their rows stay in a core's cache
SAMPLE = slice(None, None, 128)


class _Block(NamedTuple):
    views: list[Inputs]
    weights: Array
    y: Array  # and a column of ones, which brings the rows' totals out of the same product
    mass: Array


class _Columns(NamedTuple):
    """One panel's columns of the rows, rounded: h = q·steps + centres."""

    q: Array
    steps: Array
    centres: Array
    products: Array  # yᵀ(q·steps), and in the last row the totals of q·steps


class Int8Summer:
    """Its threads share out blocks and panels, so their number does not change the result."""

    def __init__(self, layer: HiddenLayer) -> None:
        self._exact, self._strength = layer, layer.settings.consistency
        self._spans = [
            slice(start, min(start + PANEL_ROWS, layer.width))
            for start in range(0, layer.width, PANEL_ROWS)
        ]
        self._kernels = Int8Kernels(layer, self._spans)
        self._blas = ThreadpoolController().select(user_api="blas")

    def plus(self, sums: Sums, parts: Sequence[Part], classes: Classes) -> Sums | None:
        """Changes K in place. None, with nothing changed, if int8 disagrees with float32 here."""
        with ThreadPoolExecutor(available_cores()) as pool, self._blas.limit(limits=1):
            features = np.concatenate([part.lesson.features[part.items[SAMPLE]] for part in parts])
            centre = unit_length(features).mean(axis=0)
            to_block = partial(self._block, classes, centre, self._exact.project(centre))
            blocks = list(pool.map(to_block, _in_blocks(parts)))
            # The longest tasks first, here and below, so that the threads end together.
            rounding = pool.map(partial(self._rounded, blocks), self._spans[::-1])
            exact, rough = (
                np.concatenate(h) for h in zip(*map(self._both_ways, blocks), strict=True)
            )
            columns = list(rounding)[::-1]
            error = np.square(rough - exact).sum(axis=1).mean()
            error += sum(part.steps @ part.steps for part in columns) / 12
            if not error <= MAX_ERROR * exact.var(axis=0).sum():
                return None
            gram = sums.gram or tuple(np.zeros((s.stop - s.start, s.stop)) for s in self._spans)
            list(pool.map(partial(self._add_panel, columns), gram[::-1]))
        y = sum(block.y[:, :-1].sum(axis=0, dtype=np.float64) for block in blocks)
        cross = np.concatenate([c.products[:-1].T + np.outer(c.centres, y) for c in columns])
        return Sums(gram, sums.recent, sums.cross + cross, sums.mass + sum(b.mass for b in blocks))

    def _block(self, classes: Classes, centre: Array, offsets: Array, parts: list[Part]) -> _Block:
        each_view = zip(*(part.views() for part in parts), strict=True)
        views = [self._kernels.inputs(np.concatenate(x), centre, offsets) for x in each_view]
        weights = np.concatenate([part.weights for part in parts], dtype=np.float32)
        targets = np.concatenate([part.targets(classes) for part in parts], dtype=np.float32)
        y = weighted([targets] * len(views), weights, self._strength)
        return _Block(views, weights, np.c_[y, np.ones(len(y), y.dtype)], weights @ targets)

    def _h(self, views: Sequence[Inputs], weights: Array, span: slice) -> Array:
        return weighted([self._kernels.hidden(x, span) for x in views], weights, self._strength)

    def _both_ways(self, block: _Block) -> tuple[Array, Array]:
        """A sample of its rows, in float32 and from the rounded inputs."""
        views, weights = [view.take(SAMPLE) for view in block.views], block.weights[SAMPLE]
        exact = weighted([self._exact(view.units) for view in views], weights, self._strength)
        return exact, np.hstack([self._h(views, weights, span) for span in self._spans])

    def _rounded(self, blocks: Sequence[_Block], span: slice) -> _Columns:
        strips, lows, highs = [], [], []
        for block in blocks:
            strips.append(h := self._h(block.views, block.weights, span))
            lows.append(h.min(axis=0))
            highs.append(h.max(axis=0))
        low = np.min(lows, axis=0)
        steps = np.maximum(np.max(highs, axis=0) - low, 1e-6) / self._kernels.levels
        centres = low + self._kernels.middle * steps
        products = np.zeros((blocks[0].y.shape[1], len(steps)))
        q, top = np.empty((sum(map(len, strips)), len(steps)), np.int8), 0
        for block, h in zip(blocks, strips, strict=True):
            h -= centres
            h *= 1 / steps
            q[top : (top := top + len(h))] = np.rint(h, out=h)
            # The totals are whole numbers below 2²⁴, so float32 sums them exactly.
            products += block.y.T @ h
        return _Columns(q, steps.astype(np.float64), centres.astype(np.float64), products * steps)

    def _add_panel(self, columns: Sequence[_Columns], panel: Array) -> None:
        spans = [span for span in self._spans if span.stop <= panel.shape[1]]
        own = columns[len(spans) - 1]
        left = np.stack([own.products[-1] + len(own.q) * own.centres, own.centres], axis=1)
        transposed = self._kernels.transposed(own.q)
        for span, other in zip(spans, columns, strict=False):
            tile = self._kernels.multiply(transposed, other.q) * other.steps
            tile *= own.steps[:, None]
            tile += left @ np.stack([other.centres, other.products[-1]])
            panel[:, span] += tile


def _in_blocks(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """In order, with large parts split and small ones joined."""
    for _, alike in groupby(parts, lambda part: part.lesson.method):
        pieces = (piece for part in alike for piece in part.split(BLOCK_ITEMS))
        yield from in_groups(pieces, BLOCK_ITEMS)
