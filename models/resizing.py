"""One resize that also crops.

At a CNN's usual sizes, Pillow's resize takes a tenth of a request. Its filters, applied as small
matrix products, give the same picture in under half the time.
"""

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from models.arrays import Array
from models.preprocessing import Preprocessing

TILE = 8  # output lines that share one window of input lines
SMALLEST_SIZE = 96  # below it, NumPy's overhead outweighs the gain
# BLAS would share out a larger product among its threads, which would fight ours.
MAX_PRODUCT = 2**17
RADII = {"bilinear": 1, "bicubic": 2}

_THREAD = threading.local()


class _Taps(NamedTuple):
    first: int  # of the input lines that are used
    stop: int
    lines: Array  # (tiles, window): each tile's input lines, counted from `first`
    weights: Array  # (tiles, TILE, window)


def fit(image: Image.Image, extent: tuple[float, float], preprocessing: Preprocessing) -> Array:
    """(size, size, channels). The crop is centred, so the image may be turned afterwards."""
    size, interpolation = preprocessing.size, preprocessing.interpolation
    kept = extent if preprocessing.squash else (min(extent), min(extent))
    width, height = (part * preprocessing.crop_fraction for part in kept)
    left, top = (extent[0] - width) / 2, (extent[1] - height) / 2
    radius, longest = RADII.get(interpolation), max(width, height, size)
    if (
        radius
        and size >= SMALLEST_SIZE
        and (width, height) != (size, size)
        and TILE * _window(longest / size, radius) * longest <= MAX_PRODUCT
    ):
        rows = _taps(image.height, top, height, size, radius)
        columns = _taps(image.width, left, width, size, radius)
        used = image.crop((columns.first, rows.first, columns.stop, rows.stop))
        return _filtered(_pixels(used), rows, columns)[:size, :size]
    resampling = Image.Resampling[interpolation.upper()]
    box = left, top, extent[0] - left, extent[1] - top
    return _pixels(image.resize((size, size), resampling, box, reducing_gap=3))


def _pixels(image: Image.Image) -> Array:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def _window(scale: float, radius: int) -> int:
    return math.ceil((TILE - 1) * scale + 2 * radius * max(scale, 1)) + 1


@lru_cache(maxsize=256)
def _taps(lines: int, start: float, length: float, size: int, radius: int) -> _Taps:
    scale = length / size
    stretch = max(scale, 1)  # a filter that widens as it shrinks leaves no aliasing
    outputs = np.minimum(np.arange(math.ceil(size / TILE) * TILE), size - 1)
    centres = (start + (outputs + 0.5) * scale - 0.5).reshape(-1, TILE, 1)
    firsts = np.ceil(centres[:, 0] - radius * stretch).astype(int)
    window = firsts + np.arange(_window(scale, radius))
    x = np.minimum(abs(window[:, None] - centres) / stretch, radius).astype(np.float32)
    weights = 1 - x if radius == 1 else _keys_cubic(x)
    weights *= ((window >= 0) & (window < lines))[:, None]
    weights /= weights.sum(axis=2, keepdims=True)
    window = window.clip(0, lines - 1)
    return _Taps(int(window[0, 0]), int(window[-1, -1]) + 1, window - window[0, 0], weights)


def _scratch(name: str, *shape: int) -> Array:
    """This thread's own. Fresh memory of this size can cost more than all the work."""
    buffers, count = vars(_THREAD), math.prod(shape)
    if len(buffers.get(name, ())) < count:
        buffers[name] = np.empty(count, np.float32)
    return buffers[name][:count].reshape(shape)


def _keys_cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (1 - x) * (2 - x) ** 2 / 2)


def _filtered(pixels: Array, rows: _Taps, columns: _Taps) -> Array:
    """Each pass works on whole lines, so the picture lies on its side between the two.

    A line is cut into as many pieces as there are channels, to keep each product small.
    """
    _, width, pieces = pixels.shape
    tiles, size = len(rows.lines), len(rows.lines) * TILE
    windows = _scratch("windows", *rows.lines.shape, pieces, width)
    windows[:] = pixels[rows.lines].reshape(windows.shape)
    turned = _scratch("lines", pieces, width, tiles, TILE)
    np.matmul(windows.transpose(0, 2, 3, 1), rows.weights.mT[:, None], turned.transpose(2, 0, 1, 3))
    windows = _scratch("windows", *columns.lines.shape, pieces, size)
    turned.reshape(width, pieces, size).take(columns.lines, 0, windows, "clip")
    result = _scratch("lines", tiles, TILE, pieces, size)
    np.matmul(columns.weights[:, None], windows.swapaxes(1, 2), result.swapaxes(1, 2))
    result += 0.5
    levels = result.clip(0, 255, out=result).astype(np.uint8)
    return levels.reshape(-1, size).T.copy().reshape(size, size, -1)
