import numpy as np
import torch

from elmserve_training.cnn.head_labels import HeadLabeler
from elmserve_training.cnn.schedule import Epoch
from elmserve_training.data.datasets import UNLABELED
from tests.models.vectors import clusters
from tests.training.digit_runs import DIGITS, digit_set

FEATURES = torch.tensor(DIGITS.data, dtype=torch.float32)


def labeling(features):
    labels = np.r_[digit_set().labels, np.full(len(features) - 400, UNLABELED)]
    labeled, rows = np.flatnonzero(labels != UNLABELED), np.flatnonzero(labels == UNLABELED)
    labeler = HeadLabeler(labels, labeled, 10, neighbours=10)
    return labeler, rows, labeler.logits(features[np.r_[labeled, rows]], rows).argmax(1).numpy()


def test_the_pool_mends_the_answers_of_the_labels_alone():
    labeler, rows, guessed = labeling(FEATURES[:1000])
    used, truth = labeler.familiar(rows).numpy(), DIGITS.target[rows]
    alone = labeler.first[rows].numpy()
    assert np.mean((guessed == truth)[used]) > np.mean((alone == truth)[used]) + 0.02


def test_foreign_images_are_left_out():
    noise = torch.rand(200, 64, generator=torch.Generator().manual_seed(0)) ** 4
    labeler, rows, _ = labeling(torch.cat([FEATURES[:400], noise]))
    familiar = labeler.familiar(rows).numpy()
    assert familiar[rows < 400].mean() > 0.9
    assert familiar[rows >= 400].mean() < 0.05


def test_a_common_class_does_not_swamp_the_rare_ones():
    x, y = clusters(4000, classes=4, noise=3)
    rows = np.array([row for row in range(80, 4000) if row % 4 == 0 or row % 80 < 4])
    labeler = HeadLabeler(np.where(np.arange(4000) < 80, y.astype(int), -1), np.arange(80), 4, 10)
    guessed = labeler.logits(torch.tensor(x[np.r_[:80, rows]]), rows).argmax(1).numpy()
    used, truth = labeler.familiar(rows).numpy(), y[rows].astype(int)

    def precision_of_rare(answers):
        return np.mean((answers == truth)[used & (answers > 0)])

    assert precision_of_rare(labeler.first[rows].numpy()) < 0.6
    assert precision_of_rare(guessed) > 0.85
    assert np.mean((guessed == truth)[used & (truth > 0)]) > 0.5


def test_a_pool_of_only_foreign_images_gets_finite_answers():
    labels = np.r_[digit_set().labels, np.full(5, UNLABELED)]
    labeled, rows = np.flatnonzero(labels != UNLABELED), np.arange(400, 405)
    labeler = HeadLabeler(labels, labeled, 10, neighbours=10)
    assert labeler.logits(torch.cat([FEATURES[labeled], -FEATURES[:5]]), rows).isfinite().all()
    assert not labeler.familiar(rows).any()


def test_only_a_change_that_errors_cannot_explain_is_drift():
    labeler, rows, _ = labeling(FEATURES[:400])
    assert labeler.verdict(rows, DIGITS.target[rows])[0]
    assert not labeler.verdict(rows, DIGITS.target[rows] % 3)[0]


def test_trusted_images_take_the_places_of_the_others():
    epoch = Epoch(np.arange(2), np.arange(4), np.arange(6).reshape(2, 3), np.ones(2), [0, 1])
    batches = epoch.without(np.isin(np.arange(6), [2, 5])).batches
    assert np.bincount(batches.ravel()).tolist() == [1, 1, 0, 2, 2]
