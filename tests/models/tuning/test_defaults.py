"""Each mechanism behind the accuracy table, against the trap that it is there for."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from elmserve_models.head.head import Head
from elmserve_models.head.recall import Recall
from elmserve_models.head.settings import HeadSettings
from elmserve_models.inputs.examples import Examples
from elmserve_models.offline.fitting import Fit
from elmserve_models.offline.pseudo import learn_unlabeled
from elmserve_models.online.samples import tuning_sample
from elmserve_models.ridge.rows import draw_mixing
from tests.models.vectors import SMALL, accuracy, clusters, digits, labels_of, taught

X, Y = clusters(8000)
TEST = X[4000:], Y[4000:]


def unlabeled(head, x):
    return taught(x, [None] * len(x), head)


def test_streaming_matches_logistic_regression_shuffled_or_by_class():
    x, y = digits()
    peer = LogisticRegression(max_iter=2000).fit(x[:1200] / 16, y[:1200])
    for order in (np.arange(1200), np.argsort(y[:1200])):
        ours = accuracy(taught(x[order], y[order], Head.create(64)), x[1200:], y[1200:])
        assert ours >= peer.score(x[1200:] / 16, y[1200:]) - 0.005


@pytest.mark.parametrize("repeats", [0, 40])
def test_no_collapse_when_rows_number_as_many_as_nodes(repeats):
    rows = np.r_[np.arange(192), np.arange(repeats)]
    paper = Head.create(64, HeadSettings(hidden=192, paper=True, ridge=0.01))
    assert accuracy(taught(X[rows], Y[rows], paper), *TEST) < 0.3
    assert accuracy(taught(X[rows], Y[rows]), *TEST) > accuracy(taught(X[:100], Y[:100]), *TEST)


@pytest.mark.parametrize("rows", [200, 2000])
def test_confidence_matches_accuracy(rows):
    head = taught(X[:rows], Y[:rows])
    confidence = head.predict(TEST[0]).probabilities.max(axis=1).mean()
    assert confidence == pytest.approx(accuracy(head, *TEST), abs=0.05)


def test_a_late_class_competes_and_a_typo_does_not():
    old = np.flatnonzero(Y[:4000] != "0")
    head = taught(X[old], Y[old])
    tested_old = TEST[0][TEST[1] != "0"], TEST[1][TEST[1] != "0"]
    later = taught(X[:200:20], Y[:200:20], head)
    assert np.mean(labels_of(later, TEST[0][TEST[1] == "0"]) == "0") > 0.55
    assert accuracy(later, *tested_old) > accuracy(head, *tested_old) - 0.015
    assert np.mean(labels_of(taught(X[1:2], ["typo"], later), TEST[0]) == "typo") < 0.002


def offline(_, x):
    fit = Fit(Head.create(64, SMALL))
    fit.add(Examples(X[:80], Y[:80]))
    return learn_unlabeled(fit.finish(), x)


@pytest.mark.parametrize("learn", [unlabeled, offline])
def test_unlabeled_rows_help_and_skewed_ones_do_no_harm(learn):
    head, pool = taught(X[:80], Y[:80]), np.arange(80, 3000)
    alone = accuracy(head, *TEST)
    helped = learn(head, X[pool])
    assert accuracy(helped, *TEST) > alone + 0.06
    assert (helped.counts, helped.accuracy) == (head.counts, pytest.approx(head.accuracy, 0.01))
    assert accuracy(learn(head, X[pool[pool % 20 < 2]]), *TEST) > alone - 0.01


def test_even_labels_do_not_force_an_uneven_pool_to_be_even(monkeypatch):
    # On photos, a mildly uneven pool passes this check.
    monkeypatch.setattr("elmserve_models.tuning.pseudo_labels._has_the_labels_mix", lambda *_: True)
    x, y = clusters(4000, classes=4)
    pool = [row for row in range(80, 4000) if row % 4 < 2 or row % 16 < 4]
    head = taught(x[:80], y[:80])
    assert accuracy(unlabeled(head, x[pool]), x[pool], y[pool]) >= accuracy(head, x[pool], y[pool])


def test_foreign_rows_do_not_change_what_an_uneven_pool_teaches():
    x, y = clusters(2000, classes=4, noise=1.2)
    pool = x[[row for row in range(40, 2000) if row % 4 == 0 or row % 64 < 4]]
    fit = Fit(Head.create(64, SMALL))
    fit.add(Examples(x[:40], y[:40]))
    head = fit.finish()
    noise = np.random.default_rng(1).standard_normal((500, 64), np.float32)
    foreign = noise[head.predict(noise).novelty > 0.5]
    clean, mixed = (learn_unlabeled(head, rows).predict(x) for rows in (pool, np.r_[pool, foreign]))
    assert len(foreign) > 300
    np.testing.assert_allclose(mixed.probabilities, clean.probabilities, atol=1e-4)


def test_true_labels_outvote_earlier_pseudo_labels():
    swapped = np.where(Y == "0", "1", np.where(Y == "1", "0", Y))
    head = taught(X[:40], Y[:40]).teach(Examples(X[40:3000], swapped[40:3000], pseudo=True))
    later = taught(X[3000:3600], Y[3000:3600], head)
    assert accuracy(later, *TEST) > accuracy(taught(X[3000:3600], Y[3000:3600]), *TEST) - 0.01


def test_noisy_labels_get_a_larger_ridge():
    x, y = digits()
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(1200) < 0.6, rng.choice(y, 1200), y[:1200])
    clean_head, noisy_head = taught(x[:1200], y[:1200]), taught(x[:1200], noisy)
    assert noisy_head.ridge > 4 * clean_head.ridge
    assert accuracy(noisy_head, x[1200:], y[1200:]) > 0.85


def test_sli_mixes_only_across_classes():
    rng = np.random.default_rng(0)
    assert draw_mixing(["rose", " Rose", "ROSE", None], rng, SMALL) is None
    mixing = draw_mixing(list(Y[:200]), rng, SMALL)
    mixed = mixing.partners != np.arange(200)
    assert mixed.mean() > 0.8
    assert (Y[mixing.partners] != Y[:200])[mixed].all()
    assert (mixing.partners[mixing.partners] == np.arange(200)).all()


def test_corrections_hold_at_once_and_leave_the_estimate_near_the_truth():
    head = taught(X[:600], Y[:600])
    mistakes = 600 + np.flatnonzero(labels_of(head, X[600:4000]) != Y[600:4000])[:400]
    for rows in np.array_split(mistakes, 40):
        head = taught(X[rows], Y[rows], head, correction=True)
    assert accuracy(head, X[mistakes], Y[mistakes]) > 0.9
    assert accuracy(head, X[rows], Y[rows]) == 1
    assert head.accuracy == pytest.approx(accuracy(head, *TEST), abs=0.07)


def test_the_latest_correction_wins_and_touches_no_other_row():
    head = taught(X[:2000], Y[:2000])
    for name in ("3", "7", "3"):
        head = taught(X[:1], [name], head, ids=["1-0"])
        assert labels_of(head, X[:1]) == [name]
    forgetful = replace(head.model.head, recall=Recall())
    assert (labels_of(head, TEST[0]) == labels_of(forgetful, TEST[0])).all()


def test_unfamiliar_rows_are_novel_and_get_no_pseudo_label():
    x, y = clusters(1200, classes=6, noise=1)
    known = y < "4"
    head = taught(x[:600][known[:600]], y[:600][known[:600]])
    assert roc_auc_score(~known[600:], head.predict(x[600:]).novelty) > 0.95
    strange, usual = x[600:][~known[600:]], x[600:][known[600:]]
    assert unlabeled(head, strange).pseudo_labeled < 0.1 * len(strange)
    assert unlabeled(head, usual).pseudo_labeled > 0.7 * len(usual)


def test_the_sample_stays_bounded_and_keeps_every_class():
    order = np.argsort(Y, kind="stable")
    head = taught(X[order], Y[order], batch=500)
    sample = tuning_sample(head.model, head.read)
    assert len(sample) == 2048
    assert np.bincount(sample.labels).min() > 90


@pytest.mark.parametrize("rows", [4, 32, 300])
def test_nearly_identical_rows_are_familiar(rows):
    x, y = clusters(400, classes=2, noise=0.001)
    assert taught(x[:rows], y[:rows], batch=7).predict(x).novelty.max() < 0.5
