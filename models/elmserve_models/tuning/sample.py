"""Labeled rows, as features, that a head holds out to tune itself."""

import math
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Self

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.head.lesson import Lesson
from elmserve_models.packing import Tensors

SAMPLE_SIZE = 2048
UNJUDGED = -1
CUSUM_LIMIT = 5.0  # a log likelihood ratio

# An item is in up to two rows of K: its own, and under SLI its partner's.
RECORD = np.dtype(
    [
        ("serial", np.int64),
        ("key", np.int64),  # equal for equal features
        ("labels", np.int64, 2),  # the class ids of the item and its partner
        ("weights", np.float64, 2),
        ("targets", np.float64, (2, 2)),  # each row's share of each of the two labels
        ("group", np.int64),  # records of one group are held out together; 0 for none
        ("was_right", np.int8),  # 1 or 0 for the prediction before learning, or UNJUDGED
        ("suspect", np.bool_),  # a correction, so no fair sample of anything
        ("halvings", np.int8),  # how often forgetting has halved its weight
    ]
)


def folds_of(records: Array) -> Array:
    """Equal for records that are held out together: those of a group, or else of one item."""
    return np.where(records["group"], records["group"], records["key"])


@dataclass(frozen=True, eq=False)
class Sample:
    records: Array = field(default_factory=lambda: np.empty(0, RECORD))
    # For each record, its features, then under SLI those of the two mixtures.
    vectors: tuple[Array, ...] = ()

    @classmethod
    def of(cls, lesson: Lesson, items: Array | None = None) -> Self:
        """The lesson's true labels, or only these among them."""
        own = np.flatnonzero(~lesson.pseudo) if items is None else items
        partner = lesson.mixing.partners[own] if lesson.mixing else own
        pairs, mixed = np.stack([own, partner], axis=1), partner != own
        shares = lesson.mixing.shares[pairs] if lesson.mixing else np.ones(pairs.shape)
        records = np.zeros(len(own), RECORD)
        records["key"] = [vector_key(lesson.features[row]) for row in own]
        records["labels"] = lesson.label_ids[pairs]
        records["weights"] = lesson.weights[pairs] * ~lesson.pseudo[pairs]
        mixture = np.where(np.eye(2, dtype=bool), shares[:, :, None], 1 - shares[:, :, None])
        peaks = lesson.targets.max(axis=1)[pairs]
        records["targets"] = mixture * peaks[:, None, :]
        records["was_right"] = UNJUDGED
        views = lesson.features if lesson.second_view is None else lesson.second_view
        vectors = tuple(
            np.vstack([lesson.features[pair[0]], views[pair]]) if mix else lesson.features[pair[:1]]
            for pair, mix in zip(pairs, mixed, strict=True)
        )
        return cls(records, vectors)

    def __len__(self) -> int:
        return len(self.records)

    def __add__(self, other: Sample) -> Self:
        records = np.concatenate([self.records, other.records], dtype=RECORD)
        return type(self)(records, self.vectors + other.vectors)

    def take(self, chosen: Array) -> Self:
        indices = np.arange(len(self))[chosen]
        return type(self)(self.records[indices], tuple(self.vectors[i] for i in indices.tolist()))

    @property
    def features(self) -> Array:
        return np.concatenate([vector[:1] for vector in self.vectors])

    @property
    def labels(self) -> Array:
        return self.records["labels"][:, 0]

    def to_tensors(self) -> Tensors:
        return {
            **{name: self.records[name] for name in RECORD.names or ()},
            "views": np.array([len(vector) for vector in self.vectors], np.int64),
            "vectors": np.concatenate(self.vectors or [np.empty(0, np.float32)]),
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        records = np.zeros(len(tensors["views"]), RECORD)
        for name in tensors.keys() & (RECORD.names or ()):
            records[name] = tensors[name]
        return cls(records, tuple(np.split(tensors["vectors"], tensors["views"].cumsum())[:-1]))


def vector_key(vector: Array) -> int:
    return int.from_bytes(blake2b(vector.tobytes(), digest_size=8).digest(), signed=True)


def runs_of_errors(
    was_right: Array, usual: float, in_corrections: float, level: float = 0.0
) -> tuple[Array, Array]:
    """Which verdicts lie in runs of corrections, and the level of evidence after each.

    It is a CUSUM test between two chances of being right: the usual one, and that in such a run.
    """
    evidence = {
        0: math.log((1 - in_corrections) / (1 - usual)),
        1: math.log(in_corrections / usual),
    }
    in_run, levels, start = np.zeros(len(was_right), bool), np.zeros(len(was_right)), 0
    for row, right in enumerate(was_right.tolist()):
        levels[row] = level = min(max(level + evidence.get(right, 0.0), 0.0), CUSUM_LIMIT)
        if level == CUSUM_LIMIT:
            in_run[start : row + 1] = True
        if level in (0.0, CUSUM_LIMIT):
            start = row + 1
    return in_run & (was_right != UNJUDGED), levels
