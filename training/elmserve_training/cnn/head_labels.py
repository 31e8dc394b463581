"""Pseudo labels from the closed-form head on the network's features, and a check on their drift."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from elmserve_models.head.classes import LABELED
from elmserve_models.head.head import Head
from elmserve_models.head.settings import HeadSettings
from elmserve_models.inputs.examples import Examples
from elmserve_models.offline.fitting import Fit
from elmserve_models.tuning.pseudo_labels import NO_LABEL, predicted_columns, trust_in_answers
from elmserve_training.cnn.pseudo_labels import nearest
from elmserve_training.data.datasets import UNLABELED

FOREIGN = UNLABELED - 1
LINEAR = HeadSettings(method="plain", hidden=0)
SHARE_ROUNDS = 10
NEIGHBOURS_SHARE = 0.75
SPREADING_STEPS = 20


class HeadLabeler:
    """Its first labeling, on the untrained network, is what later ones are checked against."""

    def __init__(self, labels: np.ndarray, labeled: np.ndarray, classes: int, neighbours: int):
        self.labeled, self.classes, self.neighbours = labeled, classes, neighbours
        self.labels = labels[labeled]
        self.first = torch.full((len(labels),), UNLABELED)  # a class or FOREIGN, once seen
        self.first_accuracy = torch.tensor(math.nan)

    def logits(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """`features` are those of the labeled images, and then of `rows`."""
        labeled, unlabeled = np.split(features.cpu().numpy(), [len(self.labeled)])
        fit = Fit(Head.create(features.shape[1], LINEAR))
        fit.add(Examples(labeled, self.labels.tolist()))
        head = fit.finish()
        classes = np.array(head.classes, np.int64)
        if self.first_accuracy.isnan():
            columns = predicted_columns(head, unlabeled)
            self.first[rows] = torch.tensor(
                np.where(columns == NO_LABEL, FOREIGN, classes[columns])
            )
            # By Laplace's rule, so that a few right answers do not make it certain.
            right = (head.accuracy or 0) * head.tuning.samples
            self.first_accuracy = torch.tensor((right + 1) / (head.tuning.samples + 2))
        answers = head.predict(unlabeled, with_novelty=False).probabilities
        guesses, familiar = torch.zeros(len(rows), self.classes), self.familiar(rows).numpy()
        if familiar.any():
            answers[familiar] = _with_their_own_shares(head, answers[familiar])
        guesses[:, classes.tolist()] = torch.tensor(answers, dtype=torch.float32)
        guesses, linked = guesses.to(features.device), np.r_[[True] * len(labeled), familiar]
        guesses[familiar] = self._spread(guesses[familiar], normalize(features[linked]))
        return guesses.clamp(min=1e-12).log()

    def familiar(self, rows: np.ndarray) -> Tensor:
        return self.first[rows] != FOREIGN

    def verdict(self, rows: np.ndarray, last: np.ndarray) -> tuple[bool, str]:
        """Two classifiers differ only where one errs. So a network that differs from the frozen
        one on more than twice that one's errors is the worse, and no label is needed to see it."""
        first = self.first[rows].numpy()
        changed = np.mean((first != last)[first >= 0]) if (first >= 0).any() else 1.0
        error = 1 - float(self.first_accuracy)
        sound = changed <= 2 * (error + math.sqrt(error * (1 - error) / len(self.labeled)))
        return bool(sound), (
            f"Kept the {'self-trained network' if sound else 'frozen backbone'}: training changed "
            f"the answer for {changed:.0%} of the unlabeled images, and the frozen backbone errs "
            f"on about {error:.0%}. {(first == FOREIGN).sum()} looked unlike any labeled image, "
            "and were left out."
        )

    def _spread(self, guesses: Tensor, points: Tensor) -> Tensor:
        """Both ways along each link to a nearest neighbour. True labels stay as they are."""
        truth = one_hot(torch.from_numpy(self.labels), self.classes).to(guesses)
        cosines, positions = nearest(normalize(points - points.mean(0)), self.neighbours + 1)
        others = np.s_[:, 1:]  # An image is its own nearest.
        weights, positions = cosines[others].clamp(min=0)[..., None] ** 3, positions[others]
        spread = guesses
        for _ in range(SPREADING_STEPS):
            votes = torch.cat([truth, spread])
            given = (weights * votes[:, None]).flatten(0, 1)
            theirs = (weights * votes[positions]).sum(1).index_add(0, positions.flatten(), given)
            spread = guesses.lerp(normalize(theirs[len(truth) :], p=1), NEIGHBOURS_SHARE)
        return normalize(spread, p=1)


def _with_their_own_shares(head: Head, answers: np.ndarray) -> np.ndarray:
    """Saerens et al.'s EM. Without it, a common class's errors swamp a rare class's own images."""

    def scaled(ratios: np.ndarray) -> np.ndarray:
        return answers * ratios / (answers @ ratios)[:, None]

    ratios = np.ones(len(head.classes))
    for _ in range(SHARE_ROUNDS):
        ratios = scaled(ratios).mean(axis=0) / np.exp(head.class_bias)
    return scaled(ratios ** trust_in_answers(head.class_table.tally[LABELED]))
