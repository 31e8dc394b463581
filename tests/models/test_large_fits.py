"""What an offline fit does differently once it is large: int8 products, and a drawn sample."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from models import summing
from models.examples import Examples
from models.fitting import Fit
from models.head import Head
from models.holdout import Holdout
from models.int8_kernels import Int8Kernels
from models.memory import SAMPLE_SIZE
from models.panels import product_panels
from models.rows import Mixing
from models.settings import HeadSettings
from models.tuner import FLOAT32_CONDITION

FEATURES, CLASSES, ROWS = 96, 8, 6000
WIDE = HeadSettings(hidden=1000, ridge=0.3)


@pytest.fixture(autouse=True)
def smaller_limits(monkeypatch):
    monkeypatch.setattr(summing, "FEWEST_FOR_INT8", 3000)
    monkeypatch.setattr(summing, "INT8_ITEMS", 2000)


def draw(rows, seed=0):
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(99).standard_normal((CLASSES, FEATURES))
    kinds = rng.integers(CLASSES, size=rows)
    # The last class comes late, and one feature is always large.
    kinds[: rows * 3 // 4] %= CLASSES - 1
    x = centres[kinds] + 2 * rng.standard_normal((rows, FEATURES)) + 20 * np.eye(FEATURES)[0]
    return x.astype(np.float32), kinds.astype(str).tolist()


def fitted(x, labels, settings=WIDE, batch=500, method="plain", weights=None):
    fit, rng = Fit(Head.create(FEATURES, settings)), np.random.default_rng(1)
    methods = cycle(method.split())
    for start in range(0, len(x), batch):
        part = slice(start, start + batch)
        size, view, mixing = len(x[part]), None, None
        own_method = next(methods)
        if own_method == "cr":
            view = x[part] + rng.standard_normal(x[part].shape)
        elif own_method == "sli":
            mixing = Mixing(np.arange(size) ^ 1, rng.uniform(0.5, 1, size))
            view = mixing.apply(x[part])
        own_weights = None if weights is None else weights[part]
        fit.add(Examples(x[part], labels[part], own_weights, False, view, mixing))
    return fit.finish(), fit.precision


def scores(head, x):
    return head.layer(x) @ head.solver.solution.beta


@pytest.mark.parametrize("method", ["plain", "cr", "sli", "plain cr sli"])
def test_int8_gives_the_float32_head_and_goes_on_learning(monkeypatch, method):
    (x, labels), (unseen, more_labels) = draw(ROWS), draw(500, seed=1)
    weights = np.random.default_rng(0).uniform(0.2, 3, ROWS)
    rough, precision = fitted(x, labels, method=method, weights=weights)
    assert precision == "int8"
    monkeypatch.setattr(summing, "has_int8_kernels", lambda: False)
    exact, precision = fitted(x, labels, method=method, weights=weights)
    assert precision == "float32"
    assert rough.counts == exact.counts
    assert_allclose(rough.solver.mass, exact.solver.mass, rtol=1e-5)
    assert_allclose(scores(rough, unseen), scores(exact, unseen), atol=0.015)
    rough, exact = (h.retire("0").teach(Examples(unseen, more_labels)) for h in (rough, exact))
    assert_allclose(scores(rough, x[:500]), scores(exact, x[:500]), atol=0.015)


@pytest.mark.parametrize("cpu", ["this one", "without VNNI"])
@pytest.mark.parametrize("activation", ["leaky_relu", "sigmoid", "rbf"])
@pytest.mark.parametrize(("features", "hidden"), [(256, 800), (600, 500), (1100, 0)])
def test_int8_sums_match_wherever_the_features_end_among_the_panels(
    monkeypatch, features, hidden, activation, cpu
):
    if cpu == "without VNNI":
        monkeypatch.setattr("models.int8_kernels.int8_overflows", lambda: True)
    rng = np.random.default_rng(0)
    x, kinds = rng.standard_normal((3000, features), np.float32), rng.integers(3, size=3000)
    fit = Fit(Head.create(features, HeadSettings(hidden=hidden, activation=activation)))
    fit.add(Examples(x, kinds.astype(str).tolist()), calibrate=False)
    head = fit.finish()
    assert fit.precision == "int8"
    h, sums = head.layer.precise(x), head.solver.labeled
    spread = h.var(axis=0).max() * len(h)
    for panel, exact in zip(sums.gram, product_panels(h, h), strict=True):
        assert_allclose(panel, exact, atol=0.01 * spread, rtol=2e-3)
    y = kinds[:, None] == np.array(head.classes, int)
    assert_allclose(sums.cross, h.T @ y, atol=0.05 * spread**0.5, rtol=2e-3)


def test_the_largest_products_are_exact_on_this_cpu():
    kernels = Int8Kernels(Head.create(FEATURES, WIDE).layer, [])
    ends = np.array([0, kernels.levels]) - kernels.middle
    q = np.tile(ends, (64, 8)).astype(np.int8)
    assert_array_equal(kernels.multiply(kernels.transposed(q), q), q.T.astype(int) @ q)


def test_the_number_of_cores_does_not_change_the_sums(monkeypatch):
    sums = []
    for cores in (1, 3):
        monkeypatch.setattr("models.int8_sums.available_cores", lambda cores=cores: cores)
        sums.append(fitted(*draw(ROWS))[0].solver.labeled.to_tensors())
    for name, tensor in sums[0].items():
        assert_array_equal(tensor, sums[1][name])


@pytest.mark.parametrize(
    ("rows", "settings", "precision"),
    [
        (2999, WIDE, "float32"),
        (ROWS, HeadSettings(hidden=100), "float32"),
        (ROWS, HeadSettings(hidden=1000, ridge=0.001), "float32"),
        (ROWS, HeadSettings(hidden=1100, paper=True), "float64"),
    ],
)
def test_small_fits_small_ridges_and_the_papers_head_are_not_rounded(rows, settings, precision):
    assert fitted(*draw(rows), settings)[1] == precision


@pytest.mark.parametrize(("first", "precision"), [(0, "float32"), (4000, "int8")])
def test_rows_that_round_badly_are_summed_in_float32(monkeypatch, first, precision):
    x, labels = draw(ROWS)
    weights = np.ones(ROWS)
    weights[first:] = 0.001
    weights[first + 7 :: 1000] = 100
    head, used = fitted(x, labels, weights=weights)
    assert used == precision
    assert head.solver.mass.sum() == pytest.approx(weights.sum(), rel=1e-5)
    monkeypatch.setattr(summing, "has_int8_kernels", lambda: False)
    exact, _ = fitted(x, labels, weights=weights)
    assert_allclose(scores(head, x[:500]), scores(exact, x[:500]), atol=0.015 if first else 1e-3)


def test_one_spike_that_coarsens_its_neighbours_rounding_is_noticed():
    rng = np.random.default_rng(0)
    x = (2 + rng.standard_normal((3000, 2048))).astype(np.float32)
    precisions = []
    for height in (0, 1e4):
        x[5::200, 0] += height
        fit = Fit(Head.create(2048, HeadSettings(hidden=1024)))
        fit.add(Examples(x, ["a"] * len(x)), calibrate=False)
        precisions.append(fit.precision)
    assert precisions == ["int8", "float32"]


def test_the_sample_is_the_same_in_any_order_and_joins_an_items_views():
    x, labels = draw(ROWS)
    twice, small = np.tile(np.arange(ROWS), 2), HeadSettings(hidden=8)
    samples = [
        fitted(x[order], [labels[i] for i in order], small, batch)[0].sample
        for order, batch in ((twice, 2 * ROWS), (np.random.default_rng(0).permutation(twice), 100))
    ]
    assert_array_equal(*(np.concatenate(sample.vectors) for sample in samples))
    for sample in samples:
        assert len(set(sample.records["key"])) == len(sample) == SAMPLE_SIZE
        assert (sample.records["weights"][:, 0] == 2).all()


@pytest.mark.parametrize("rows", ["distinct", "repeated", "close"])
def test_float32_holds_rows_out_soundly_at_the_least_ridge_that_it_is_used_for(rows):
    x, labels = draw(2500)
    x = {"distinct": x, "repeated": x[np.arange(len(x)) % 30], "close": x + 100}[rows]
    head, _ = fitted(x, labels)
    ridge = replace(head.solver, penalty=head.solver.labeled.rounding_scale() / FLOAT32_CONDITION)
    single, double = (
        Holdout(head.sample, head.layer.like(np.empty(0, dtype)), head.class_table)
        .under(ridge, ridge.fresh_inverse(dtype))
        .outputs
        for dtype in (np.float32, np.float64)
    )
    assert (single - double).std() < 0.01


def test_torch_sums_what_numpy_does():
    """Any device but "cpu" is torch's, so this runs the GPU's code."""
    (x, labels), heads = draw(ROWS), []
    for device in ("cpu", "cpu:0"):
        fit = Fit(Head.create(FEATURES, HeadSettings(hidden=300, ridge=0.3)), device)
        for start in range(0, ROWS, 500):
            fit.add(Examples(x[start : start + 500], labels[start : start + 500]))
        heads.append(fit.finish())
    assert fit.precision == "float64"
    assert_allclose(*(scores(head, x) for head in heads), atol=1e-3)
