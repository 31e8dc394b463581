"""Leave-one-out scores in closed form: what the head would say of a row it had not learned."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.head.classes import RETIRED, Classes
from elmserve_models.head.hidden import HiddenLayer
from elmserve_models.head.scores import familiarity
from elmserve_models.ridge.inverse import Inverse
from elmserve_models.ridge.solver import Ridge
from elmserve_models.tuning.sample import Sample, folds_of

BATCH_ROWS = 256  # they stay in the cache


class _Batch(NamedTuple):
    """m folds, each held out whole: q items that left r rows in K."""

    items: Array  # (m, q)
    queries: Array  # (m, q): rows of h
    rows: Array  # (m, r): rows of h
    roots: Array  # (m, r): of the weights
    y: Array  # (m, r, C), weighted


@dataclass(frozen=True, eq=False)
class HeldOut:
    outputs: Array  # (n, C): hβ, with β solved without the item
    energy: Array  # (n, C): diag(Rᵀβ), likewise
    served_energy: Array  # (C,): with every item


class Holdout:
    """The rows of a sample, made ready once to be held out under any ridge.

    Records with equal features are one item. A fold is a group, or else one item.
    """

    def __init__(self, sample: Sample, layer: HiddenLayer, classes: Classes) -> None:
        records = sample.records
        self.h = layer(np.concatenate(sample.vectors, dtype=layer.weights.dtype))
        views = np.array([len(vector) for vector in sample.vectors])
        first = np.cumsum(views) - views
        columns = classes.columns(records["labels"].ravel().tolist()).reshape(-1, 2)
        y = np.zeros((len(records), 2, len(classes.ids) + 1), self.h.dtype)
        for side in range(2):
            y[np.arange(len(records)), :, columns[:, side]] += records["targets"][:, :, side]

        _, self.item_of_record = np.unique(records["key"], return_inverse=True)
        self.latest = np.zeros(self.item_of_record.max() + 1, np.int64)
        self.latest[self.item_of_record] = np.arange(len(records))
        self.labels = columns[self.latest, 0]
        self.queries = first[self.latest]
        self.folds = folds_of(records)[self.latest]
        members: dict[int, list[int]] = defaultdict(list)
        places: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for item, fold in enumerate(self.folds.tolist()):
            members[fold].append(item)
        for record, fold in enumerate(self.folds[self.item_of_record].tolist()):
            places[fold] += [(record, side) for side in range(1 if views[record] == 1 else 2)]
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for fold, own in members.items():
            alike[len(own), len(places[fold])].append(fold)

        self.batches = []
        for (_, size), folds in alike.items():
            items = np.array([members[fold] for fold in folds])
            record_of, side_of = np.array([places[fold] for fold in folds]).transpose(2, 0, 1)
            rows = first[record_of] + (views[record_of] > 1) + side_of
            roots = np.sqrt(records["weights"][record_of, side_of]).astype(self.h.dtype)
            weighted = roots[:, :, None] * y[record_of, side_of, :RETIRED]
            whole, step = (
                (items, self.queries[items], rows, roots, weighted),
                BATCH_ROWS // size + 1,
            )
            for start in range(0, len(items), step):
                self.batches.append(_Batch(*(part[start : start + step] for part in whole)))

    def under(self, cross: Array, beta: Array, inverse: Inverse) -> HeldOut:
        fitted, whitened = self.h @ beta, inverse.whiten(self.h)
        corrected = inverse.correct(whitened)
        outputs = fitted[self.queries]
        served_energy = (cross * beta).sum(axis=0)
        energy = np.tile(served_energy, (len(outputs), 1))
        for items, queries, rows, roots, y in self.batches:
            own = whitened[rows]
            products = (own if corrected is whitened else corrected[rows]) @ own.mT
            leverage = products * roots[:, :, None] * roots[:, None, :]
            reach = products if np.array_equal(queries, rows) else corrected[queries] @ own.mT
            residuals = y - roots[:, :, None] * fitted[rows]
            remainder = (
                np.eye(rows.shape[1], dtype=y.dtype) * (1 + np.finfo(y.dtype).eps) - leverage
            )
            errors = np.linalg.pinv(remainder, hermitian=True) @ residuals
            outputs[items] -= (reach * roots[:, None, :]) @ errors
            energy[items] += (residuals * errors - y * y).sum(axis=1, keepdims=True)
        return HeldOut(outputs, energy, served_energy)

    def familiarity(self, ridge: Ridge, scores: Array) -> Array:
        """Of each item, with its best class's column of R as it would be without the item."""
        class_sums = ridge.cross.T.astype(self.h.dtype, order="C")
        columns, familiar = scores.argmax(axis=1), np.empty(len(scores))
        for items, queries, rows, roots, y in self.batches:
            sums = class_sums[columns[items]] - _shares(roots, y, columns[items]) @ self.h[rows]
            flat, h = items.ravel(), self.h[queries.ravel()]
            familiar[flat] = familiarity(h, sums.reshape(h.shape), scores[flat])
        return familiar

    def leave_their_class(self, ridge: Ridge) -> Array:
        """False where a fold has all of an item's class: held out, it could never be right."""
        removed = np.zeros(len(self.labels))
        for items, _, _, roots, y in self.batches:
            removed[items] = _shares(roots, y, self.labels[items]).sum(axis=2)
        return (self.labels != RETIRED) & (ridge.labeled.mass[self.labels] > 1.001 * removed)


def _shares(roots: Array, y: Array, columns: Array) -> Array:
    """(m, q, r): how much of each row went to each item's column of R."""
    return roots[:, None, :] * np.take_along_axis(y, columns[:, None, :], axis=2).mT
