"""Rounding weights to 8 bits."""

import numpy as np


def round_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Int8 levels and a step for each output channel (axis 0), which broadcasts against them."""
    step = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True) / 127
    step = np.maximum(step, np.finfo(np.float32).tiny)
    return np.rint(weight / step).astype(np.int8), step
