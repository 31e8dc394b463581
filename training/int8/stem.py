"""Rewrites the usual first layer, since int8 is slow on just three channels.

It then reads the pixels' own levels in 2×2 blocks, and the normalisation lies in its weights.
"""

import numpy as np
from onnx import NodeProto, helper

from training.graphs import Graph, attribute


def rewrite_stem(graph: Graph, image: np.ndarray) -> None:
    layer = graph.layers("Conv")[0]
    if len(image) % 2 or not _halves_three_channels(graph, layer):
        return
    if not (normalisation := _normalisation(graph, layer.input[0], image)):
        return
    mean, factor = normalisation
    weight = graph.weight(layer, 1) * factor[:, None, None]
    bias, pad = graph.weight(layer, 2), weight.shape[-1] // 2
    graph.set_weight(layer, 2, (0 if bias is None else bias) - weight.sum((2, 3)) @ mean)
    # The kernel grows by a line of zeros, on the side that lines it up with the blocks.
    grown = np.pad(weight, [(0, 0), (0, 0), *[(pad % 2, 1 - pad % 2)] * 2])
    blocks = grown.reshape(-1, 3, pad + 1, 2, pad + 1, 2).transpose(0, 3, 5, 1, 2, 4)
    graph.set_weight(layer, 1, blocks.reshape(-1, 12, pad + 1, pad + 1))
    layer.input[0] = _framed_blocks(graph, len(image), pad + pad % 2, pad - pad % 2, mean)
    del layer.attribute[:]
    layer.attribute.append(helper.make_attribute("pads", [0] * 4))
    graph.prune()


def _halves_three_channels(graph: Graph, layer: NodeProto) -> bool:
    shape = graph.weight(layer, 1).shape
    side = shape[-1]
    usual = {"strides": [2, 2], "pads": [side // 2] * 4, "dilations": [1, 1], "group": 1}
    unstated = {"dilations": [1, 1], "group": 1}
    found = {name: attribute(layer, name, unstated.get(name)) for name in usual}
    fixed_bias = not any(layer.input[2:]) or graph.weight(layer, 2) is not None
    return found == usual and shape[1:] == (3, side, side) and side % 2 == 1 and fixed_bias


def _normalisation(
    graph: Graph, tensor: str, image: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each channel's mean and factor, if the tensor is just (pixels − mean)·factor."""
    noise = np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8)
    trials = np.stack([np.zeros_like(image), np.full_like(image, 255), noise, image])
    seen = np.concatenate([values[tensor] for values in graph.watch([tensor], trials)])
    if seen.shape != (4, 3, *image.shape[:2]):
        return None
    black, white = seen[:2, :, 0, 0].astype(np.float64)
    factor = (white - black) / 255
    errors = seen.transpose(0, 2, 3, 1) - (black + factor * trials)
    if not ((abs(errors) < 0.01 * factor).all() and (black <= 0).all() and (white >= 0).all()):
        return None
    return -black / factor, factor


def _framed_blocks(graph: Graph, size: int, before: int, after: int, mean: np.ndarray) -> str:
    """The frame has the mean colour, which is what the layer's zero padding stood for."""
    side, inside = before + size + after, slice(before, before + size)
    frame = np.tile(np.rint(mean).astype(np.uint8), (side, side, 1))
    frame[inside, inside] = 0
    framing = [
        ("Reshape", np.array([0, size, 3 * size])),
        ("Pad", np.array([0, before, 3 * before, 0, after, 3 * after])),
        ("Max", frame.reshape(side, -1)),
        ("Reshape", np.array([0, side // 2, 2, side // 2, 6])),
    ]
    pairs = graph.chain(0, graph.inputs[0].name, framing)
    # A Transpose would do the same, but it is slow when threads share it.
    lines, joined = [graph.new_name(), graph.new_name()], graph.new_name()
    graph.nodes[len(framing) : len(framing)] = [
        helper.make_node("Split", [pairs, graph.constant(np.array([1, 1]))], lines, axis=2),
        helper.make_node("Concat", lines, [joined], axis=4),
    ]
    planes = [
        ("Reshape", np.array([0, 0, side // 2, 12])),
        ("Transpose", {"perm": [0, 3, 1, 2]}),
        ("DequantizeLinear", np.array(1, np.float32)),
    ]
    return graph.chain(len(framing) + 2, joined, planes)
