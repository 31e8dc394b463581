"""Offline use of unlabeled features: rounds of pseudo labels, each mending the last one's."""

import numpy as np

from models.arrays import Array
from models.examples import Examples
from models.head import Head
from models.lesson import Lesson
from models.tuner import tune

ROUNDS = 4
NONE = -1


def learn_unlabeled(head: Head, features: Array) -> Head:
    """Classes are not forced into balance: the unlabeled rows may come from only a few."""

    def lesson(labels: Array, among: Array) -> Lesson:
        rows = np.flatnonzero(among & (labels != NONE))
        names = [head.classes[label] for label in labels[rows]]
        return head.plan(Examples(features[rows], names, pseudo=True))

    labels = np.full(len(features), NONE)
    for _ in range(ROUNDS):
        prediction = head.predict(features)
        guesses = np.where(head.trusts(prediction), prediction.probabilities.argmax(axis=1), NONE)
        changed = guesses != labels
        if not changed.any():
            break
        head = head.unlearn(lesson(labels, changed)).learn(lesson(guesses, changed))
        head, labels = head.with_tuning(tune(head)), guesses
    return head.solved()
