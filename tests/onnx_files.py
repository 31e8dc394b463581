"""Small ONNX files, as users bring them."""

import numpy as np
import onnx
from onnx import numpy_helper


def onnx_file(folder, signature, body, opset=17, **shapes):
    """A keyword gives a weight: an array as it is, or a shape to fill with random numbers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> mine {signature} {{ {body} }}'
    )
    for name, shape in shapes.items():
        value = random_weight(shape) if isinstance(shape, tuple) else shape
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    onnx.save(model, folder / "mine.onnx")
    return folder / "mine.onnx"


def random_weight(shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype(np.float32)
