"""Raises a host at opset 7 or 8 to the first that has Where, in a way that can be undone."""

import base64
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import OLDEST_OPSET
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.model import Model, Raise

_OLDEST_THAT_RUNS = 7


def raised(graph: Graph) -> Graph:
    """Of the operators that changed on the way to opset 9, only three changed their form."""
    name = graph.model.name
    if not 0 < graph.opset < OLDEST_OPSET:
        return graph
    for node in graph.nodes:
        if (
            graph.opset < _OLDEST_THAT_RUNS
            or node.op_type == "Scan"
            or not attribute(node, "spatial", 1)
        ):
            raise ModelError(
                f"{name} uses {node.op_type} at opset {graph.opset}, and rules need opset "
                f"{OLDEST_OPSET} or later. Upgrade it with onnx.version_converter."
            )
    model, originals, prefix = graph.model.copy(), [], graph.free_prefix("raised")
    nodes = model.proto.graph.node
    for position, node in reversed(list(enumerate(nodes))):
        for old in (a for a in node.attribute if (node.op_type, a.name) in _DROPPED):
            originals.append((position, base64.b64encode(node.SerializeToString()).decode()))
            if old.name == "scales":
                scales = numpy_helper.from_array(np.array(old.floats, np.float32))
                node.input.append(f"{prefix}{position}")
                nodes.insert(
                    position, helper.make_node("Constant", [], node.input[1:], value=scales)
                )
            node.attribute.remove(old)
            break
    _set_opset(model, OLDEST_OPSET)
    return Graph(replace(model, raised=Raise(graph.opset, prefix, originals)))


_DROPPED = (("BatchNormalization", "spatial"), ("Upsample", "scales"))


def _set_opset(model: Model, version: int) -> None:
    for opset in model.proto.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.version = version


def as_given(model: Model) -> Model:
    """Undo `raised`, if it did anything."""
    if model.raised is None:
        return model
    (opset, prefix, originals), given = model.raised, model.copy()
    nodes = given.proto.graph.node
    for position in reversed(range(len(nodes))):
        if nodes[position].output[0].startswith(prefix):
            del nodes[position]
    for position, node in originals:
        nodes[position].CopyFrom(NodeProto.FromString(base64.b64decode(node)))
    _set_opset(given, opset)
    return replace(given, raised=None)
