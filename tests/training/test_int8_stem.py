"""Folding the first layer's stride into its channels changes no output."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from training.graphs import Graph
from training.int8.convolutions import fold_stride_into_channels


@pytest.mark.parametrize(
    ("side", "size", "channels"), [(3, 8, 12), (5, 8, 12), (7, 10, 12), (7, 9, 3)]
)
def test_the_folded_layer_gives_the_same(side, size, channels):
    rng = np.random.default_rng(0)
    weight = numpy_helper.from_array(rng.standard_normal((4, 3, side, side), np.float32), "w")
    layer = helper.make_node("Conv", ["x", "w"], ["y"], strides=[2, 2], pads=[side // 2] * 4)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    source = helper.make_graph([layer], "stem", [x], [y], [weight])
    graph = Graph(
        helper.make_model(source, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    )
    images = rng.standard_normal((1, 3, size, size), np.float32)
    before = next(graph.watch(["y"], images))["y"]
    fold_stride_into_channels(graph, images)
    assert graph.weight(graph.layers("Conv")[0], 1).shape[1] == channels
    np.testing.assert_allclose(next(graph.watch(["y"], images))["y"], before, atol=1e-4)
