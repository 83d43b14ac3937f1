"""Rewrites host nodes as plain float32 arithmetic, through which gradients can pass.

Rounding is taken as the identity, so a quantised layer stands in training as its float twin.
"""

from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import Graph, attribute

# Receives a dense layer's product before its activation, and gives what should take its place.
Tap = Callable[[str], str]
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def emit_twin(
    emit: Emitter, graph: Graph, node: NodeProto, inputs: list[str], tap: Tap | None
) -> None:
    """Emit a node's twin on these inputs, under the node's own output names."""
    op, out = node.op_type, node.output[0]
    is_live = out in graph.live
    activation = attribute(node, "activation") if op == "FusedGemm" else None
    if op == "FusedGemm":
        kept = {
            a.name: attribute(node, a.name) for a in node.attribute if "activation" not in a.name
        }
        result = emit.op("Gemm", *inputs, **kept)
    elif op == "DynamicQuantizeLinear":
        result = inputs[0]
        emit.op("Identity", np.ones((), np.float32), out=node.output[1])
    elif op == "MatMulInteger":
        weights, *zero = [
            emit.op("Cast", name, to=TensorProto.FLOAT) for name in [inputs[1], *inputs[3:]]
        ]
        result = emit.op("MatMul", inputs[0], emit.op("Sub", weights, *zero) if zero else weights)
    elif op == "QuantizeLinear" and is_live and (ends := _range(graph, node)):
        result = emit.clip(inputs[0], *ends, "float32")
    elif is_live and (op == "Dropout" or _undoes_rounding(graph, node)):
        result = inputs[0]
    else:
        twin = NodeProto()
        twin.CopyFrom(node)
        twin.input[:] = inputs
        twin.output[0] = result = emit.fresh("twin") if out else ""
        for found in twin.attribute:
            if op == "Cast" and found.name == "to" and found.i in _OTHER_FLOATS:
                found.i = TensorProto.FLOAT
        emit.nodes.append(twin)
    result = tap(result) if tap else result
    if activation:
        settings = {k: attribute(node, f"activation_{k}") for k in ("alpha", "beta")}
        result = emit.op(activation, result, **settings)
    if out:
        emit.op("Identity", result, out=out)


def _range(graph: Graph, node: NodeProto) -> tuple[float, float] | None:
    """Give the least and the greatest value that a QuantizeLinear lets through."""
    scale = graph.value(node.input[1])
    zero = graph.value(node.input[2]) if node.input[2:] else np.zeros((), np.uint8)
    if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
        return None
    limits = np.iinfo(zero.dtype)
    return (limits.min - zero.item()) * scale.item(), (limits.max - zero.item()) * scale.item()


def _undoes_rounding(graph: Graph, node: NodeProto) -> bool:
    source = graph.producer(node.input[0]) if node.op_type == "DequantizeLinear" else None
    return source is not None and source.op_type == "QuantizeLinear" and bool(_range(graph, source))
