"""Heads with no tensor of logits: how to get logits out of them, and answers back in."""

import numpy as np
from onnx import NodeProto

from onnx_ski.graph.emitter import Emitter, indices
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.head import Head


def sealing_node(graph: Graph, head: Head) -> NodeProto:
    return graph.nodes[graph.maker[head.scores]]


def is_matrix(graph: Graph, head: Head) -> bool:
    is_classifier = sealing_node(graph, head).op_type.endswith("Classifier")
    return is_classifier or len(graph.shape(head.scores) or ()) == 2


def open_logits(emit: Emitter, graph: Graph, head: Head, scores: str) -> str:
    """Give the head's logits as a matrix, from `scores`, the tensor that the host computes."""
    node = sealing_node(graph, head)
    if head.logits:
        return head.logits
    if head.is_sealed and node.op_type == "FusedGemm":
        kept = {
            a.name: attribute(node, a.name) for a in node.attribute if "activation" not in a.name
        }
        return emit.op("Gemm", *node.input, **kept)
    if head.is_sealed and node.op_type == "LinearClassifier":
        return _linear_logits(emit, graph, head, node)
    if not is_matrix(graph, head):
        scores = emit.op("Reshape", scores, indices(-1, head.width))
    if not head.is_sealed:
        return scores

    def logarithm(probabilities: str) -> str:
        tiny = np.array(np.finfo(head.dtype).tiny)
        return emit.op("Log", emit.op("Max", probabilities, tiny))

    if head.activation == "Sigmoid":
        rest = emit.op("Sub", np.ones((), head.dtype), scores)
        return emit.op("Sub", logarithm(scores), logarithm(rest))
    return logarithm(scores)


def _linear_logits(emit: Emitter, graph: Graph, head: Head, node: NodeProto) -> str:
    # Logarithms of the probabilities would lose the order of the unlikely classes.
    bias = np.array(attribute(node, "intercepts") or [0.0] * len(head.labels or ()), np.float32)
    weights = np.array(attribute(node, "coefficients"), np.float32).reshape(len(bias), -1)
    layout = graph.layout(node.input[0])
    features = emit.cast(node.input[0], layout.dtype if layout else "float32", "float32")
    logits = emit.op("Gemm", features, weights[-head.width :].T.copy(), bias[-head.width :])
    if head.width > 1 and attribute(node, "post_transform") == "LOGISTIC":
        # One class against the rest: sigmoids, normalised, are a softmax of their logarithms.
        tiny = np.array(np.finfo(np.float32).tiny)
        return emit.op("Log", emit.op("Max", emit.op("Sigmoid", logits), tiny))
    return logits


def changed_rows(emit: Emitter, before: str, after: str) -> str:
    """Give a mask of shape [batch, 1]. On the other rows the host's own answer is kept."""
    both_nan = emit.op("And", emit.is_nan(before), emit.is_nan(after))
    moved = emit.op("Not", emit.op("Or", emit.equal(before, after), both_nan))
    any_moved = emit.reduce("ReduceMax", emit.cast(moved, bool, "float32"), [1], keep=True)
    return emit.cast(any_moved, "float32", bool)


def close_scores(emit: Emitter, graph: Graph, head: Head, logits: str) -> tuple[str, str]:
    """Give new logits the form of the sealed tensor, and also as one logit for each class."""
    is_linear = sealing_node(graph, head).op_type == "LinearClassifier"
    by_class = logits
    if head.width == 1 and (is_linear or head.picks):
        by_class = emit.op("Concat", emit.op("Neg", logits), logits, axis=1)
    scores = by_class if is_linear else logits
    return (
        emit.op(head.activation, scores) if head.is_sealed and head.activation else scores
    ), by_class


def close_label(emit: Emitter, node: NodeProto, head: Head, logits: str) -> str:
    is_text = bool(attribute(node, "classlabels_strings"))
    labels = np.array(head.labels, object) if is_text else np.array(head.labels).astype(np.int64)
    return emit.op("Gather", labels, emit.op("ArgMax", logits, axis=1))
