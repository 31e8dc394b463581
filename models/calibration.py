"""Scores to probabilities: a softmax over a few weighted terms, fitted on held-out scores."""

from collections.abc import Sequence

import numpy as np

from models.arrays import Array

USUAL_LINK = (4.0, 20.0)
LINK_SPREAD = (8.0, 12.0)
SMALLEST_WEIGHT = 0.01  # above zero, so that the link never reorders or ties the scores


def softmax(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def link_terms(scores: Array) -> list[Array]:
    """Both rise with the score. The second levels off: one temperature alone is overconfident."""
    return [scores, np.tanh(3 * scores) / 3]


def combine(terms: Sequence[Array], weights: Sequence[float]) -> Array:
    logits = weights[0] * terms[0]
    for weight, term in zip(weights[1:], terms[1:], strict=True):
        logits += weight * term
    return softmax(logits)


def log_losses(probabilities: Array, labels: Array) -> Array:
    return -np.log(probabilities[np.arange(len(labels)), labels] + 1e-30)


def fit_weights(
    terms: Sequence[Array],
    labels: Array,
    importance: Array,
    usual: Sequence[float],
    spread: Sequence[float],
) -> tuple[float, ...]:
    """The likeliest positive weights under a normal prior, by projected Newton steps."""
    stacked = np.stack(np.broadcast_arrays(*terms), dtype=np.float32)
    flat = stacked.reshape(len(stacked), -1)
    importance = importance.astype(np.float32)
    observed = stacked[:, np.arange(len(labels)), labels] @ importance
    precision = np.array(spread) ** -2.0

    def evaluate(weights: Array) -> tuple[float, Array]:
        probabilities = combine(list(stacked), weights.tolist())
        prior = precision @ (weights - usual) ** 2 / 2
        return log_losses(probabilities, labels) @ importance + prior, probabilities

    weights = np.array(usual)
    loss, probabilities = evaluate(weights)
    for _ in range(30):
        weighted = stacked * (probabilities * importance[:, None])
        means = weighted.sum(axis=2)
        gradient = means.sum(axis=1) - observed + precision * (weights - usual)
        hessian = weighted.reshape(flat.shape) @ flat.T - (means / importance) @ means.T
        free = (weights > SMALLEST_WEIGHT) | (gradient < 0)
        step = np.zeros_like(weights)
        step[free] = np.linalg.lstsq((hessian + np.diag(precision))[free][:, free], gradient[free])[
            0
        ]
        if step @ gradient < 0.05:
            break
        for halving in range(12):
            trial = np.maximum(weights - step / 2**halving, SMALLEST_WEIGHT)
            trial_loss, trial_probabilities = evaluate(trial)
            if trial_loss < loss:
                break
        else:
            break
        weights, loss, probabilities = trial, trial_loss, trial_probabilities
    return tuple(weights.tolist())
