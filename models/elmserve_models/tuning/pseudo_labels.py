"""Which class each unlabeled row is learned as, online and offline alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from elmserve_models.arrays import Array
from elmserve_models.head.classes import LABELED
from elmserve_models.head.head import Head
from elmserve_models.head.hidden import unit_length
from elmserve_models.head.lesson import CHUNK_ROWS
from elmserve_models.head.recall import Recall
from elmserve_models.ridge.rows import Rows
from elmserve_models.ridge.solver import Ridge, Solution
from elmserve_models.ridge.sums import Sums
from elmserve_models.tuning.result import Tuning
from elmserve_models.tuning.sample import Sample
from elmserve_models.tuning.search import with_pseudo_labels

NO_LABEL = -1
MAX_NOVELTY = 0.5  # a row more novel than this gets no pseudo label
ROUNDS = 8
COMPARED_ROWS = 6000
# About 0.53 for rows of one kind, since the loneliest unlabeled ones have been left out as novel.
MOST_LONELIER = 0.6
TRUSTED_LABELS = (4, 16)  # a class
# Pseudo labels confirm each other, so only about this share of the confidence they add is earned.
EARNED_SHARE = 0.5


class PseudoLabels(NamedTuple):
    columns: Array  # or NO_LABEL
    link: tuple[float, ...] | None = None  # for the head that has learned them

    def tuning(self, tuning: Tuning, head: Head, mass: float) -> Tuning:
        """Completes what `tune` gave. `mass` is the weight of all pseudo labels, these included."""
        tuning = with_pseudo_labels(tuning, head, mass)
        return tuning.model_copy(update={"link": self.link}) if self.link else tuning


def predicted_columns(head: Head, inputs: Array) -> Array:
    """The head's own answer for each row, or NO_LABEL for a novel one."""
    if len(head.classes) < 2:
        return np.full(len(inputs), NO_LABEL)
    probabilities, novelty = head.predict_inputs(inputs)
    assert novelty is not None
    familiar = (novelty <= MAX_NOVELTY) | head.settings.paper
    return np.where(familiar, probabilities.argmax(axis=1), NO_LABEL)


def pseudo_labels(head: Head, tuning: Tuning, sample: Sample, inputs: Array) -> PseudoLabels:
    """A label for each row, from rounds that each mend the last one's labels.

    They start from the true labels alone, so earlier pseudo labels leave no trace. `tuning` is
    what `tune` gave for the `sample`.
    """
    if not head.class_table.tally[LABELED].any():
        return PseudoLabels(np.full(len(inputs), NO_LABEL))
    solver = Ridge(head.solver.labeled, Sums.empty(head.width, len(head.classes)))
    head = replace(head, solver=solver, recall=Recall()).with_tuning(tuning)
    columns, link = predicted_columns(head, inputs), None
    if len(familiar := np.flatnonzero(columns != NO_LABEL)) and not head.settings.paper:
        # Foreign rows lie far from each other too, and would make any mix look like the labels'.
        balance = _has_the_labels_mix(len(head.classes), sample, inputs[familiar])
        columns[familiar], link = _refined(head, inputs[familiar], balance)
    return PseudoLabels(columns, link)


def _refined(head: Head, inputs: Array, balance: bool) -> PseudoLabels:
    """The rows enter K once. From then on only their labels change, and with them R."""
    parts = np.split(inputs, range(CHUNK_ROWS, len(inputs), CHUNK_ROWS))
    hidden, sums = [head.layer(part) for part in parts], head.solver.pseudo
    for h in hidden:
        sums = sums.plus(Rows(h.astype(np.float64), np.zeros((len(h), 1)), sums.mass))
    tuning = with_pseudo_labels(head.tuning, head, len(inputs))
    solver = Ridge(head.solver.labeled, sums, tuning.ridge, tuning.pseudo_weight)
    inverse, counts = solver.fresh_inverse(), head.class_table.tally[LABELED]

    def scores(head: Head) -> Array:
        return np.concatenate([h @ head.scoring[0] for h in hidden])

    mix = _likely_mix(counts, head.probabilities(head.tuning, inputs, scores(head)))

    def targets(head: Head) -> Array:
        labels = head.probabilities(head.tuning, inputs, scores(head))
        if not balance:  # soft labels would feed the classes that have no rows here
            labels = (labels == labels.max(axis=1, keepdims=True)).astype(labels.dtype)
        for _ in range(20 if balance else 0):
            labels *= mix / np.maximum(labels.mean(axis=0), 1e-12)
            labels /= np.maximum(labels.sum(axis=1, keepdims=True), 1e-30)
        return labels

    alone = head
    for turn in range(ROUNDS + 1):
        labels = targets(head)
        if turn == ROUNDS:  # as they will be learned
            labels = (labels.argmax(axis=1)[:, None] == np.arange(len(counts))).astype(labels.dtype)
        chunks = np.split(labels, range(CHUNK_ROWS, len(labels), CHUNK_ROWS))
        cross = sum(h.T @ y for h, y in zip(hidden, chunks, strict=True))
        solver = solver.with_sums(replace(sums, cross=cross, mass=labels.sum(axis=0)), pseudo=True)
        solution = Solution(inverse.times(solver.cross.T).T, inverse)
        head = replace(head, solver=replace(solver, earlier=solution), tuning=tuning)
    return PseudoLabels(
        labels.argmax(axis=1), _tempered(alone, inputs, scores(alone), scores(head))
    )


def trust_in_answers(counts: Array) -> float:
    """People label classes evenly even where they are not even. So the more labels there are, the
    more the head's own answers are trusted for the mix, and the less the labels' counts."""
    return float(np.interp(counts.mean(), TRUSTED_LABELS, (0, 1)))


def _likely_mix(counts: Array, probabilities: Array) -> Array:
    answered = np.bincount(probabilities.argmax(axis=1), minlength=len(counts)) + 1
    trust = trust_in_answers(counts)
    mix = counts ** (1 - trust) * answered**trust
    return mix / mix.sum()


def _tempered(head: Head, inputs: Array, before: Array, after: Array) -> tuple[float, ...]:
    """The head's link, softened until the scores `after` keep only the earned confidence."""

    def confidence(scores: Array, factor: float = 1.0) -> float:
        tuning, rows = head.tuning.softened(factor), np.s_[:: len(scores) // COMPARED_ROWS + 1]
        return head.probabilities(tuning, inputs[rows], scores[rows]).max(axis=1).mean()

    factor = earned_factor(partial(confidence, after), np.linspace(0.5, 1, 6), confidence(before))
    return head.tuning.softened(factor).link


def earned_factor(confidence: Callable[[float], float], factors: Array, before: float) -> float:
    """For a link, so that it keeps only the earned rise from `before`. `factors` rise to 1."""
    reached = [confidence(factor) for factor in factors.tolist()]
    earned = EARNED_SHARE * reached[-1] + (1 - EARNED_SHARE) * before
    return float(np.interp(earned, reached, factors)) if earned < reached[-1] else 1.0


def _has_the_labels_mix(classes: int, sample: Sample, inputs: Array) -> bool:
    """Whether pseudo labels can safely be held to the true labels' proportions.

    If the unlabeled rows lack some classes, those classes' labeled rows lie far from all of them.
    So the distance from a labeled row to the unlabeled ones is compared with that between these.
    """
    rows = unit_length(inputs[np.random.default_rng(0).permutation(len(inputs))[:COMPARED_ROWS]])
    probes, crowd = np.split(rows, [len(rows) // 4])
    neighbours = len(crowd) // (4 * classes)
    if not neighbours or not len(sample):
        return False

    def closeness(queries: Array) -> Array:
        return np.partition(queries @ crowd.T, -neighbours, axis=1)[:, -neighbours]

    labeled = closeness(unit_length(sample.features))
    lonelier = np.mean(labeled[:, None] < closeness(probes))
    error = math.sqrt((1 / len(labeled) + 1 / len(probes)) / 12)
    return bool(lonelier + error < MOST_LONELIER)
