"""Class names as the first teacher, on a backbone that puts images and texts into one space.

The names change none of K, R or β. With x an image's unit features and T the names' vectors:

    by_name   = share · softmax(sharpness · x·T)          share is 1 for a class with no example
    by_labels = softmax(the head's logits + say · (x − centre)·T)          over the taught classes
    p         = by_name + (1 − Σ by_name) · by_labels

So a class's share passes from its name to its labels as they come, and the labels of one class
take nothing from a class that has none yet.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.cnn.spec import BackboneSpec
from elmserve_models.head.classes import Classes
from elmserve_models.head.hidden import unit_length
from elmserve_models.head.scores import PRIOR_LABELS
from elmserve_models.head.settings import HeadSettings
from elmserve_models.packing import Packed, Tensors
from elmserve_models.tuning.calibration import (
    LINK_SPREAD,
    USUAL_LINK,
    combine,
    fit_weights,
    link_terms,
    softmax,
)
from elmserve_models.tuning.result import Tuning, Validation
from elmserve_models.tuning.sample import Sample, folds_of

TRUSTED = 0.5  # names that keep this much of the backbone's own sharpness are believed in full
LINK_BESIDE_NAMES = 0.3  # what is left of the usual link beside such names
CORRECTION_WEIGHT = 0.1  # corrections were picked for being wrong, so it takes many to convince


def reads_text(spec: BackboneSpec | None, settings: HeadSettings | None) -> bool:
    """The papers' head stays as they have it, without names."""
    return bool(spec and spec.text and settings and not settings.paper)


@dataclass(frozen=True, eq=False)
class Names:
    """Empty on a backbone that reads no text."""

    # By text. Each is as long as the backbone's logit scale.
    vectors: Mapping[str, Array] = field(default_factory=dict)
    # By id, the classes that stay without examples. An empty description stands for the name.
    descriptions: Mapping[int, str] = field(default_factory=dict)
    # A `NamePrior`'s, in a head that only predicts and so has no sums to take it from.
    centre: Array | None = None

    def texts(self, classes: Classes) -> list[str]:
        pairs = zip(classes.ids, classes.names, strict=True)
        return [self.descriptions.get(class_id) or name for class_id, name in pairs]

    def described(self, classes: Classes) -> dict[str, str]:
        pairs = zip(classes.ids, classes.names, strict=True)
        return {name: text for i, name in pairs if (text := self.descriptions.get(i))}

    def matrix(self, classes: Classes) -> Array | None:
        """(F, C), if every class's text has been read."""
        texts = self.texts(classes) if self.vectors else []
        if not texts or not self.vectors.keys() >= set(texts):
            return None
        return np.stack([self.vectors[text] for text in texts], axis=1)

    def after(self, new: Mapping[str, bytes], in_use: Collection[str]) -> Self:
        vectors = {**self.vectors, **{t: np.frombuffer(v, np.float32) for t, v in new.items()}}
        return replace(self, vectors={t: v for t, v in vectors.items() if t in in_use})

    def to_tensors(self) -> Packed:
        header = {"texts": list(self.vectors), "descriptions": list(self.descriptions.items())}
        tensors = {"vectors": np.stack(list(self.vectors.values()))} if self.vectors else {}
        return Packed(header, tensors | ({} if self.centre is None else {"centre": self.centre}))

    @classmethod
    def from_tensors(cls, header: Mapping[str, Any], tensors: Tensors) -> Self:
        vectors = zip(header.get("texts", ()), tensors.get("vectors", ()), strict=True)
        return cls(dict(vectors), dict(header.get("descriptions", ())), tensors.get("centre"))


@dataclass(frozen=True, eq=False)
class NamePrior:
    """What the names say of an image, and how that joins what the labels say."""

    texts: Array  # (F, C)
    # (F,): the mean of the taught classes' means. A name may suit all of a data set's images
    # better than the other names do, and measuring from here takes that out.
    centre: Array
    counts: Array  # (C,) of true labels
    taught: Array  # (C,) bool
    class_bias: Array  # (C,)
    name_bias: Array | float  # the part of that which a user stated

    def probabilities(self, tuning: Tuning, features: Array, scores: Array) -> Array:
        logits = unit_length(features) @ self.texts
        by_name = softmax(tuning.name_sharpness * logits + self.name_bias)
        if not self.taught.any():
            return by_name
        share = tuning.name_belief * PRIOR_LABELS / (PRIOR_LABELS + self.counts)
        by_name *= np.where(self.taught, share, 1).astype(np.float32)
        bias = np.where(self.taught, self.class_bias, -np.inf).astype(np.float32)
        by_labels = combine(self._terms(logits, scores), (*tuning.link, tuning.name_say), bias)
        return by_name + np.maximum(1 - by_name.sum(axis=1, keepdims=True), 0) * by_labels

    def untaught_answers(self, probabilities: Array) -> Array:
        """(n,): whether the best class has no example, so that nothing taught vouches for it."""
        return probabilities.max(axis=1) > (probabilities * self.taught).max(axis=1)

    def believed(self, tuning: Tuning, sample: Sample, classes: Classes) -> Tuning:
        """The names have seen no label, so every label is a test of them, even a class's first."""
        records, features = sample.records, sample.features
        columns, corrections = classes.columns(sample.labels.tolist()), records["suspect"]
        _, fold, sizes = np.unique(folds_of(records), return_inverse=True, return_counts=True)
        weights = 0.5 ** records["halvings"] / sizes[fold]
        logits = unit_length(features) @ self.texts

        def sharpness(weights: Array) -> float:
            return fit_weights([logits], columns, weights, [1.0], [1.0], self.name_bias)[0]

        say = sharpness(weights * np.where(corrections, CORRECTION_WEIGHT, 1))
        belief = min(1.0, say / TRUSTED)
        left = 1 - (1 - LINK_BESIDE_NAMES) * belief
        believed = {
            # A class with no example has nothing else, and first labels are often unmarked
            # corrections. So while there is such a class, every label counts as one here.
            "name_sharpness": say if self.taught.all() else sharpness(weights * CORRECTION_WEIGHT),
            "name_belief": belief,
            "name_say": say,
            "link": tuple(left * weight for weight in USUAL_LINK),
        }
        return tuning.model_copy(update=believed)

    def calibrated(self, tuning: Tuning, held: Validation) -> Tuning:
        """Weighs the names against the labels. What `believed` gave is the prior."""
        logits, taught = unit_length(held.features) @ self.texts, self.taught
        *link, say = fit_weights(
            [term[:, taught] for term in self._terms(logits, held.scores)],
            (np.cumsum(taught) - 1)[held.labels],
            held.importance,
            (*tuning.link, tuning.name_say),
            (*LINK_SPREAD, tuning.name_say / 2),
            self.class_bias[taught],
        )
        return tuning.model_copy(update={"link": tuple(link), "name_say": say})

    def _terms(self, logits: Array, scores: Array) -> Sequence[Array]:
        return [*link_terms(scores), logits - self.centre @ self.texts]
