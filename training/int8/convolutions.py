"""Int8 for networks made mostly of convolutions. Ranges are fixed, from the user's images."""

import logging
from pathlib import Path

import numpy as np
from onnx import NodeProto
from onnxruntime import quantization

from training.graphs import Graph, attribute
from training.int8.weights import round_rows

QUANTIZED = ["Conv", "Add", "Relu", "Clip", "LeakyRelu", "MaxPool", "AveragePool", "Concat"]


class _Feed(quantization.CalibrationDataReader):
    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self._feeds = ({name: image[None]} for image in pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_convolutions(graph: Graph, pixels: np.ndarray, path: Path) -> None:
    layers = [layer for layer in graph.layers("Conv") if graph.weight(layer, 1).ndim == 4]
    tensors = [layer.input[0] for layer in layers]
    means = [
        [values[tensor].mean((0, 2, 3)) for tensor in tensors]
        for values in graph.watch(tensors, pixels)
    ]
    for layer, input_means in zip(layers, zip(*means, strict=True), strict=True):
        _round(graph, layer, np.mean(input_means, 0))
    # Its advice to pre-process the graph does not apply to ours.
    logging.disable(logging.WARNING)
    try:
        quantization.quantize_static(
            graph.to_model(),
            path,
            _Feed(graph.inputs[0].name, pixels),
            op_types_to_quantize=QUANTIZED,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)


def _round(graph: Graph, layer: NodeProto, input_mean: np.ndarray) -> None:
    """Rounding a layer's weights shifts its mean output; the bias takes that back."""
    weight, bias = graph.weight(layer, 1), graph.weight(layer, 2)
    levels, step = round_rows(weight)
    groups = attribute(layer, "group", 1)
    lost = (weight - levels * step).sum((2, 3)).reshape(groups, -1, weight.shape[1])
    shift = (lost * input_mean.reshape(groups, 1, -1)).sum(2).ravel()
    graph.set_weight(layer, 1, levels * step)
    graph.set_weight(layer, 2, shift if bias is None else bias + shift)
