"""Integer matrix products, which NumPy lacks and ONNX Runtime has. Each runs on one core."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np

from models.arrays import Array
from models.hidden import HiddenLayer, unit_length
from models.int8_weights import round_weight
from models.runtime import int8_overflows, onnx_session

HEADER = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> kernel '
ROUND = """(float[N, F] x) => (uint8[N, F] q, float step, uint8 zero) {
    q, step, zero = DynamicQuantizeLinear(x)
}"""
PROJECT = """(uint8[N, F] q, float step, uint8 zero, float[D] offsets) => (float[N, D] z) {
    z = com.microsoft.MatMulIntegerToFloat(q, weights, step, steps, zero, "", offsets)
}"""
TRANSPOSE = "(uint8[N, A] q) => (uint8[A, N] transposed) { transposed = Transpose(q) }"
MULTIPLY = """(uint8[A, N] transposed, int8[N, B] q) => (int32[A, B] product) {
    product = MatMulInteger(transposed, q, middle)
}"""


def has_int8_kernels() -> bool:
    """Fitting on vectors needs no extra, so ONNX Runtime may be missing."""
    return all(map(find_spec, ("onnx", "onnxruntime")))


class Inputs(NamedTuple):
    units: Array
    # The units less a centre, rounded: a feature that is always large would use up the bits.
    q: Array
    step: Array
    zero: Array
    offsets: Array  # the centre's projection

    def take(self, rows: slice) -> Self:
        return self._replace(units=self.units[rows], q=self.q[rows])


class Int8Kernels:
    def __init__(self, layer: HiddenLayer, spans: Sequence[slice]) -> None:
        # The range of `multiply`'s inputs is this many steps. Two products of 180·90 fit 16 bits.
        self.levels = 180 if int8_overflows() else 255
        self.middle = (self.levels + 1) // 2
        self._round, self._transpose = _session(ROUND), _session(TRANSPOSE)
        self._multiply = _session(MULTIPLY, middle=np.array(self.middle, np.uint8))
        self._nodes = {span.start: _Nodes.within(span, layer) for span in spans}

    def inputs(self, x: Array, centre: Array, offsets: Array) -> Inputs:
        units = unit_length(x)
        q, step, zero = self._round.run(None, {"x": units - centre})
        return Inputs(units, q, step, zero, offsets)

    def hidden(self, inputs: Inputs, span: slice) -> Array:
        """These columns of the default hidden layer."""
        features, nodes = inputs.units[:, span], self._nodes[span.start]
        if nodes is None:
            return features
        h = nodes.scaled_nodes(inputs)
        return np.concatenate([features, h], axis=1) if features.size else h

    def transposed(self, q: Array) -> Array:
        """As the left side of `multiply`, which is fast only if that side is unsigned."""
        return self._transpose.run(None, {"q": q.view(np.uint8) + self.middle})[0]

    def multiply(self, transposed: Array, q: Array) -> Array:
        return self._multiply.run(None, {"transposed": transposed, "q": q})[0]


@dataclass(frozen=True, eq=False)
class _Nodes(HiddenLayer):
    which: slice
    session: Any

    @classmethod
    def within(cls, span: slice, layer: HiddenLayer) -> Self | None:
        if span.stop <= layer.features:
            return None
        which = slice(max(span.start - layer.features, 0), span.stop - layer.features)
        exact = layer.weights[:, which]
        levels, steps = round_weight(exact.T)
        session = _session(PROJECT, weights=levels.T, steps=steps)
        return cls(layer.settings, exact, layer.biases[which], which, session)

    def project(self, x: Inputs) -> Array:
        feed = {"q": x.q, "step": x.step, "zero": x.zero, "offsets": x.offsets[self.which]}
        return self.session.run(None, feed)[0]


def _session(graph: str, **constants: Array) -> Any:
    from onnx import numpy_helper, parser

    model = parser.parse_model(HEADER + graph)
    model.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    return onnx_session(model.SerializeToString(), overflow_free=True)
