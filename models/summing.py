"""Sums up an offline fit's lessons, many rows at a time, in the fastest precision that is sound."""

import math
from functools import cached_property

import numpy as np
from array_api_compat import to_device

from models.arrays import Array, DeviceArray, library_of
from models.classes import Classes
from models.hidden import HiddenLayer, unit_length
from models.int8_kernels import has_int8_kernels
from models.int8_sums import Int8Summer
from models.lesson import CHUNK_ROWS, Lesson, Part, in_groups
from models.rows import Rows
from models.sums import Sums

# A smaller fit is quick anyway, and has fewer rows to average the rounding out.
FEWEST_FOR_INT8 = 16_384
NARROWEST_FOR_INT8 = 1024
LEAST_RIDGE_FOR_INT8 = 0.03  # below this, the rounding would be a fair part of the ridge
INT8_ITEMS = 8192


class Summer:
    def __init__(self, layer: HiddenLayer, first_features: Array, device: str) -> None:
        self._like = like = _working_precision(first_features, layer.settings.paper, device)
        self._layer = layer.like(like)
        self._xp = xp = library_of(like)
        self._sums = Sums.empty(layer.width).with_columns(
            lambda part: xp.asarray(part, device=like.device)
        )
        self._may_round = (
            like.dtype == np.float32
            and layer.width >= NARROWEST_FOR_INT8
            and (layer.settings.ridge or math.inf) >= LEAST_RIDGE_FOR_INT8
        )
        self._waiting: list[Part] = []
        self._items = self._items_summed = 0
        self.precision = "float32" if like.dtype == np.float32 else "float64"

    def add(self, lesson: Lesson, classes: Classes) -> None:
        self._waiting += lesson.parts()
        self._items += len(lesson.features)
        if self._may_round and self._items < FEWEST_FOR_INT8:
            return
        if self._items - self._items_summed >= self._group_size:
            self._flush(classes, keep_rest=True)

    def total(self, classes: Classes) -> list[Array]:
        """R, the labels' mass and K's panels, on the CPU."""
        self._may_round &= self._items >= FEWEST_FOR_INT8
        self._flush(classes, keep_rest=False)
        if not self._sums.gram:
            # A row of zeros changes nothing, but gives K its shape on a process with no examples.
            h, y = (self._zeros(1, width) for width in self._sums.cross.shape)
            self._sums = self._sums.plus(Rows(h, y, y[0])).folded()
        parts = self._sums.cross, self._sums.mass, *self._sums.gram
        return [np.asarray(to_device(part, "cpu")) for part in parts]

    @property
    def _group_size(self) -> int:
        return INT8_ITEMS if self._may_round else CHUNK_ROWS

    @cached_property
    def _int8(self) -> Int8Summer | None:
        return Int8Summer(self._layer) if has_int8_kernels() else None

    def _flush(self, classes: Classes, keep_rest: bool) -> None:
        xp, extra = self._xp, len(classes.ids) - len(self._sums.mass)
        self._sums = self._sums.with_columns(
            lambda part: xp.concat([part, self._zeros(*part.shape[:-1], extra)], axis=-1)
        )
        waiting, self._waiting, size = self._waiting, [], self._group_size
        for group in in_groups(waiting, size):
            items = sum(len(part.items) for part in group)
            if keep_rest and items < size:
                self._waiting = group
                return
            self._items_summed += items
            int8 = self._may_round and self._int8
            if sums := int8 and int8.plus(self._sums, group, classes):
                self._sums, self.precision = sums, "int8"
            else:
                self._may_round = False
                h, y, mass = zip(*(part.rows(self._layer, classes) for part in group), strict=True)
                self._sums = self._sums.plus(Rows(xp.concat(h), xp.concat(y), sum(mass))).folded()

    def _zeros(self, *shape: int) -> DeviceArray:
        return self._xp.zeros(shape, dtype=self._like.dtype, device=self._like.device)


def _working_precision(features: Array, paper: bool, device: str) -> DeviceArray:
    """An empty array of the type that rows are multiplied in. The sums are always float64."""
    if device != "cpu":
        import torch

        return torch.empty(0, dtype=torch.float64, device=device)
    # Float32 is twice as fast, and its error is far below the ridge unless rows nearly coincide.
    distinct = not paper and unit_length(features[:CHUNK_ROWS]).var(axis=0).sum() > 0.1
    return np.empty(0, np.float32 if distinct else np.float64)
