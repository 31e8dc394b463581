"""Rounding weights to 8 bits."""

import numpy as np

# Added to the covariance's diagonal, as a share of its mean, since it comes from a sample.
DAMPING = 0.01


def round_rows(
    weight: np.ndarray, covariance: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Int8 levels for a weight (outputs, inputs), and each output's step (outputs, 1)."""
    step = np.maximum(np.abs(weight).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    exact = weight / step
    levels = np.rint(exact) if covariance is None else _round_in_turn(exact, covariance)
    return levels.astype(np.int8), step


def _round_in_turn(exact: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Inputs still to be rounded make up for the errors of those they correlate with.

    This is GPTQ (Frantar et al.). Each row's largest weight stays put, since it defines the step.
    """
    damping = (DAMPING * covariance.diagonal().mean() + 1e-12) * np.eye(len(covariance))
    spread = np.linalg.cholesky(np.linalg.inv(covariance + damping), upper=True)
    levels, wanted = np.rint(exact.T), exact.T.astype(np.float64)
    errors = np.zeros_like(wanted)
    for index, level in enumerate(levels):
        target = wanted[index] - spread[:index, index] @ errors[:index]
        np.copyto(level, np.rint(target).clip(-127, 127), where=np.abs(level) < 127)
        errors[index] = (target - level) / spread[index, index]
    return levels.T
