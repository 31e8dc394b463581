"""Edits to ONNX graphs. Needs no torch."""

from pathlib import Path

import onnx

OPSET = 21


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """As one file, without the exporter's notes, which hold local paths and so change the id."""
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    path.write_bytes(model.SerializeToString(deterministic=True))
