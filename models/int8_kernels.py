"""Integer matrix products, which NumPy lacks and ONNX Runtime has. Each runs on one core."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from models.arrays import Array
from models.hidden import HiddenLayer
from models.runtime import int8_overflows, onnx_session

HEADER = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> kernel '
PROJECT = """(float[N, F] x) => (float[N, D] z) {
    z = com.microsoft.DynamicQuantizeMatMul(x, weights, steps)
}"""
# The fast product takes one unsigned matrix and one signed.
TO_BYTES = """(float[N, D] h) => (int8[N, D] q, uint8[D, N] transposed)
    <float one = {1}, int8 zero = {0}, uint8 middle = {128}> {
    q = QuantizeLinear(h, one, zero)
    shifted = QuantizeLinear(h, one, middle)
    transposed = Transpose(shifted)
}"""
MULTIPLY = """(uint8[A, N] transposed, int8[N, B] q) => (int32[A, B] product)
    <uint8 middle = {128}> {
    product = MatMulInteger(transposed, q, middle)
}"""


def int8_is_fast() -> bool:
    """Fitting on vectors needs no extra, so ONNX Runtime may be missing."""
    return all(map(find_spec, ("onnx", "onnxruntime"))) and not int8_overflows()


class Int8Kernels:
    def __init__(self, layer: HiddenLayer) -> None:
        self._exact = layer
        steps = abs(layer.weights).max(axis=0) / 127
        weights = np.rint(layer.weights / steps).astype(np.int8)
        self._project = _session(PROJECT, weights=weights, steps=steps)
        self._to_bytes, self._multiply = _session(TO_BYTES), _session(MULTIPLY)

    def layer(self, centre: Array) -> HiddenLayer:
        """It rounds inputs less `centre`: a feature that is always large would use up the bits."""
        exact = self._exact
        offsets = exact.project(centre)
        return _Layer(exact.settings, exact.weights, exact.biases, self._project, centre, offsets)

    def to_bytes(self, h: Array) -> tuple[Array, Array]:
        """Whole numbers from -128 to 127, as the right and the left side of `multiply`."""
        return tuple(self._to_bytes.run(None, {"h": h}))

    def multiply(self, transposed: Array, q: Array) -> Array:
        return self._multiply.run(None, {"transposed": transposed, "q": q})[0]


@dataclass(frozen=True, eq=False)
class _Layer(HiddenLayer):
    session: Any
    centre: Array
    offsets: Array

    def project(self, x: Array) -> Array:
        (z,) = self.session.run(None, {"x": x - self.centre})
        z += self.offsets
        return z


def _session(graph: str, **constants: Array) -> Any:
    from onnx import numpy_helper, parser

    model = parser.parse_model(HEADER + graph)
    model.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    return onnx_session(model.SerializeToString())
