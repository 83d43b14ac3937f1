"""What the wiring alone says of a tensor that may hold scores."""

import numpy as np
from onnx import NodeProto

from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.head import Link
from onnx_ski.host.operators import SQUASHING, is_layer


def is_unbounded(graph: Graph, tensor: str) -> bool:
    """Whether some layer reaches a tensor with nothing on the way to bound it."""
    stack, seen = [tensor], set[str]()
    while stack:
        node = graph.producer(stack.pop())
        if node is None or (is_layer(graph, node) and not attribute(node, "activation")):
            return node is not None or tensor not in graph.maker
        if node.op_type not in SQUASHING and not is_layer(graph, node):
            fresh = {
                name
                for name in node.input[: 1 if node.op_type == "Div" else None]
                if name in graph.valued
            } - seen
            is_ratio = node.op_type == "Div" and node.input[1] in graph.valued
            seen |= fresh
            stack += [] if is_ratio else [name for name in fresh if name in graph.maker]
    return False


def linear_classifier(node: NodeProto | None) -> tuple[Link, bool] | None:
    """Give a LinearClassifier's link, if it has logits, and whether its rows are opposite."""
    links: dict[str, Link] = {"NONE": "logits", "SOFTMAX": "softmax", "LOGISTIC": "sigmoid"}
    if node is None or node.op_type != "LinearClassifier":
        return None
    link = links.get(attribute(node, "post_transform", "NONE"))
    bias = np.array(attribute(node, "intercepts") or [])
    if link is None or len(bias) != len(
        attribute(node, "classlabels_strings") or attribute(node, "classlabels_ints")
    ):
        return None
    rows = np.column_stack([np.reshape(attribute(node, "coefficients"), (len(bias), -1)), bias])
    is_paired = len(rows) == 2 and link != "softmax" and np.array_equal(rows[0], -rows[1])
    return link if is_paired or link == "logits" else "softmax", is_paired


def unfused(graph: Graph, name: str) -> str | None:
    """Find the logits of a quantised activation, which a runtime fuses into one integer kernel."""
    for steps in (("DequantizeLinear",), ("QuantizeLinear",), ("Softmax", "Sigmoid")):
        if (node := graph.producer(name)) is None or node.op_type not in steps:
            return None
        name = node.input[0]
    return name
