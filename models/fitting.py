"""Offline fitting: sums up any number of examples on the training device, and solves once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from array_api_compat import array_namespace, to_device

from models.arrays import Array, DeviceArray
from models.examples import Examples
from models.head import Head
from models.hidden import unit_length
from models.lesson import CHUNK_ROWS, Lesson
from models.memory import SAMPLE_SIZE, Memory
from models.packing import pack, unpacking
from models.ridge import Ridge
from models.rows import Rows
from models.sums import Sums
from models.tuner import tune

HeadType = TypeVar("HeadType", bound=Head)

MIXED_VIEWS_KEPT = 4


class Peers(NamedTuple):
    """The processes that share one fit."""

    total: Callable[[Array], Array]  # sums an array over them
    rank: int
    size: int


class Fit(Generic[HeadType]):
    """An item's weight is also how much it counts: give each of E views the weight 1/E.

    Pseudo labels here come from a trained network, and have full weight as in DF-DAELM. They still
    stay out of the counts and the calibration.
    """

    def __init__(
        self,
        head: HeadType,
        device: str = "cpu",
        classes: Sequence[str] | None = None,
        peers: Peers | None = None,
    ) -> None:
        self._head, self._classes, self._peers = head, classes, peers
        self._device = device
        self._sums: Sums | None = None
        self._waiting: list[Rows] = []
        self._sample = Memory()

    def add(self, examples: Examples, *, calibrate: bool = True) -> None:
        """Do not calibrate on images that the CNN was trained on: it is too sure of them."""
        if self._sums is None:
            self._start(examples.features)
        lesson = self._head.resolve(examples, self._classes).without_unlabeled()
        if lesson.empty:
            return
        if lesson.new_classes:
            self._make_room(lesson)
        head = self._head
        table = head.class_table.counted(lesson.tally(head.class_table, lesson.weights))
        self._head = replace(head, class_table=table)
        self._waiting += (rows for rows, _ in lesson.rows(self._layer, table))
        if calibrate:
            self._sample += Memory.of(lesson)
        if sum(len(rows.h) for rows in self._waiting) >= CHUNK_ROWS:
            self._flush()

    def finish(self) -> HeadType:
        if self._sums is None:
            self._start(np.ones((1, self._head.features or len(self._classes or ())), np.float32))
        self._flush()
        assert self._sums
        head, sample, sums = self._head, self._sample, self._sums
        parts = [np.asarray(to_device(part, "cpu")) for part in (sums.cross, sums.mass, *sums.gram)]
        if self._peers:
            tally, *parts = _total([head.class_table.tally, *parts], self._peers)
            head = replace(head, class_table=replace(head.class_table, tally=tally))
            sample = _thinned(_gathered(sample, self._peers))
        cross, mass, *gram = parts
        solver = Ridge(Sums(tuple(gram), (), cross, mass), head.solver.pseudo)
        sample.records["serial"] = np.arange(len(sample))
        head = replace(head, solver=solver, sample=sample, serial=len(sample))
        head = head.without_empty_classes()
        return head.with_tuning(tune(head)).solved()

    def _start(self, features: Array) -> None:
        """Lays out the given classes, so that every process has the same columns."""
        names = list(self._classes or ())
        if names or not self._head.width:
            label = dict.fromkeys(names, 1 / len(names)) if names else "0"
            examples = Examples(features, [label] + [None] * (len(features) - 1))
            self._head = self._head.with_new_classes(self._head.resolve(examples, self._classes))
        self._like = _working_precision(features, self._head.settings.paper, self._device)
        self._layer = self._head.layer.like(self._like)
        empty = Sums.empty(self._head.width, len(self._head.classes))
        xp, device = array_namespace(self._like), self._like.device
        self._sums = empty.with_columns(lambda part: xp.asarray(part, device=device))
        # A row of zeros changes nothing, but gives K its shape on a process with no examples.
        h = xp.zeros((1, self._head.width), dtype=self._like.dtype, device=device)
        y = xp.zeros((1, len(self._head.classes)), dtype=self._like.dtype, device=device)
        self._waiting = [Rows(h, y, y[0])]

    def _make_room(self, lesson: Lesson) -> None:
        self._flush()
        assert self._sums
        self._head = self._head.with_new_classes(lesson)
        xp, extra = array_namespace(self._like), len(lesson.new_classes)

        def widen(part: DeviceArray) -> DeviceArray:
            zeros = xp.zeros((*part.shape[:-1], extra), dtype=part.dtype, device=part.device)
            return xp.concat([part, zeros], axis=-1)

        self._sums = self._sums.with_columns(widen)

    def _flush(self) -> None:
        assert self._sums
        if self._waiting:
            xp = array_namespace(self._like)
            h, y, mass = zip(*self._waiting, strict=True)
            self._sums = self._sums.plus(Rows(xp.concat(h), xp.concat(y), sum(mass))).folded()
            self._waiting = []
        self._sample = _thinned(self._sample)


def _working_precision(features: Array, paper: bool, device: str) -> DeviceArray:
    """An empty array of the type that rows are multiplied in. The sums are always float64."""
    if device != "cpu":
        import torch

        return torch.empty(0, dtype=torch.float64, device=device)
    # Float32 is twice as fast, and its error is far below the ridge unless rows nearly coincide.
    distinct = not paper and unit_length(features).var(axis=0).sum() > 0.1
    return np.empty(0, np.float32 if distinct else np.float64)


def _thinned(sample: Memory) -> Memory:
    """The items with the lowest keys: the same ones in any order and on any number of processes.

    Unmixed views of one item become one record.
    """
    records = sample.records
    if not len(records):
        return sample
    mixed = np.array([len(vector) > 1 for vector in sample.vectors])
    order = np.lexsort((records["targets"][:, 0, 0], mixed, sample.labels, records["key"]))
    sample, mixed = sample.take(order), mixed[order]
    records = sample.records
    same_item = (np.diff(records["key"]) == 0) & (np.diff(sample.labels) == 0)
    starts = np.flatnonzero(np.r_[True, ~same_item | mixed[1:] | mixed[:-1]])
    records["weights"][starts] = np.add.reduceat(records["weights"], starts)
    keys = records["key"][starts]
    view = np.arange(len(keys)) - np.searchsorted(keys, keys)
    return sample.take(starts[view < MIXED_VIEWS_KEPT][:SAMPLE_SIZE])


def _total(arrays: list[Array], peers: Peers) -> list[Array]:
    """One all-reduce for them all."""
    flat = peers.total(np.concatenate([array.ravel() for array in arrays]))
    pieces = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
    return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def _gathered(sample: Memory, peers: Peers) -> Memory:
    data = np.frombuffer(pack({}, sample.to_tensors()), np.uint8)
    ends = np.cumsum(peers.total(len(data) * (np.arange(peers.size) == peers.rank)))
    everyone = np.zeros(ends[-1], np.uint8)
    everyone[ends[peers.rank] - len(data) : ends[peers.rank]] = data
    gathered = Memory()
    for piece in np.split(peers.total(everyone), ends[:-1]):
        with unpacking(piece.tobytes(), "A process's sample") as (_, tensors):
            gathered += Memory.from_tensors(tensors)
    return gathered
