"""Rewriting the first layer changes no output, but for rounding the frame's colour."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from models.preprocessing import Preprocessing
from training.graphs import Graph
from training.int8.stem import rewrite_stem

WHOLE_LEVELS = (124 / 255, 116 / 255, 30 / 255)


def network(side, size, mean=WHOLE_LEVELS, first=("Identity", {}), opset=17, biased=True):
    rng = np.random.default_rng(0)
    shapes = {"w": (4, 3, side, side)} | ({"b": (4,)} if biased else {})
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node(first[0], ["x"], ["seen"], **first[1]),
        helper.make_node("Conv", ["seen", *shapes], ["y"], strides=[2, 2], pads=[side // 2] * 4),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    source = helper.make_graph(nodes, "stem", [x], [y], weights)
    graph = Graph(
        helper.make_model(source, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    )
    graph.take_pixels(Preprocessing(size=size, mean=mean))
    return graph


def rewritten(graph, size):
    """The first layer's input channels afterwards, and how far each output moved."""
    other, *images = np.random.default_rng(1).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    before = [values["y"] for values in graph.watch(["y"], images)]
    rewrite_stem(graph, other)
    after = [values["y"] for values in graph.watch(["y"], images)]
    return graph.weight(graph.layers("Conv")[0], 1).shape[1], abs(np.subtract(after, before))


@pytest.mark.parametrize(("opset", "biased"), [(13, True), (21, False)])
@pytest.mark.parametrize(
    ("side", "size", "channels"), [(1, 8, 12), (3, 8, 12), (5, 8, 12), (7, 10, 12), (7, 9, 3)]
)
def test_the_rewritten_layer_gives_the_same(side, size, channels, opset, biased):
    graph = network(side, size, opset=opset, biased=biased)
    found, change = rewritten(graph, size)
    assert found == channels
    assert change.max() < 1e-3
    assert bool(graph.of_kind("Div")) == (channels == 3)


def test_a_mean_between_two_levels_moves_only_the_edge_and_only_a_little():
    channels, change = rewritten(network(7, 16, mean=(0.485, 0.456, 0.406)), 16)
    assert channels == 12
    # The outputs' own spread is about 15.
    assert change[..., 2:-1, 2:-1].max() < 1e-3 < change.max() < 0.5


@pytest.mark.parametrize(
    "oddity",
    [
        {"first": ("Relu", {})},
        {"first": ("Transpose", {"perm": [0, 1, 3, 2]})},
        {"first": ("Neg", {})},
        {"mean": (1.5, 0.5, 0.5)},
        {"mean": (-0.5, 0.5, 0.5)},
    ],
)
def test_a_layer_that_reads_anything_but_normalised_pixels_is_left_alone(oddity):
    channels, change = rewritten(network(3, 8, **oddity), 8)
    assert (channels, change.max()) == (3, 0)
