"""Gets logits out of a head's scores, and new logits back in.

Logits are [examples, width], or [examples, positions, width] if the head has positions.
"""

import numpy as np
from onnx import NodeProto

from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.head import Decision, Head
from onnx_ski.host.wiring import linear_classifier


def is_in_order(graph: Graph, head: Head) -> bool:
    """Whether the scores already have the axes that logits have."""
    form, shape = head.scores, graph.shape(head.scores.tensor) or ()
    is_last = not form.axes.is_first and shape[-1:] == (form.columns,)
    return is_last and len(shape) == 2 + head.has_positions and form.axes.positions < 2


def in_order(emit: Emitter, graph: Graph, head: Head, tensor: str) -> str:
    """Give a tensor that is laid out as the scores the axes that logits have."""
    form = head.scores
    if is_in_order(graph, head):
        return tensor
    if not head.has_positions:
        return emit.reshape(tensor, -1, form.columns)
    if form.axes.is_first:
        return emit.op("Transpose", emit.reshape(tensor, 0, form.columns, -1), perm=[0, 2, 1])
    return emit.reshape(tensor, 0, -1, form.columns)


def laid_out(emit: Emitter, graph: Graph, head: Head, ordered: str, like: str) -> str:
    """Undo `in_order`."""
    if is_in_order(graph, head):
        return ordered
    if head.has_positions and head.scores.axes.is_first:
        ordered = emit.op("Transpose", ordered, perm=[0, 2, 1])
    return emit.op("Reshape", ordered, emit.op("Shape", like))


def open_logits(emit: Emitter, graph: Graph, head: Head, scores: str) -> str:
    """`scores` is the name under which the host's own scores are at hand."""
    form, node = head.scores, graph.nodes[graph.maker[head.scores.tensor]]
    if head.unfused:
        return in_order(emit, graph, head, head.unfused)
    if (
        form.link == "sigmoid"
        and attribute(node, "activation") == "Sigmoid"
        and node.op_type == "FusedGemm"
    ):
        kept = {
            a.name: attribute(node, a.name) for a in node.attribute if "activation" not in a.name
        }
        return emit.op("Gemm", *node.input, **kept)
    if linear_classifier(node) and not head.task.gives_values:
        return _linear_logits(emit, graph, head, node)
    scores = in_order(emit, graph, head, scores)
    if form.link == "logits":
        scaled = (
            emit.op("Mul", scores, np.array(form.gain, head.dtype)) if form.gain != 1 else scores
        )
        return (
            emit.op("Add", scaled, np.array(form.shift, head.dtype)) if any(form.shift) else scaled
        )
    if form.link == "sigmoid":
        rest = emit.op("Sub", np.ones((), head.dtype), scores)
        return emit.op(
            "Sub", _logarithm(emit, scores, head.dtype), _logarithm(emit, rest, head.dtype)
        )
    return _logarithm(emit, scores, head.dtype)


def _logarithm(emit: Emitter, probabilities: str, dtype: str) -> str:
    return emit.op("Log", emit.op("Max", probabilities, np.array(np.finfo(dtype).tiny)))


def _linear_logits(emit: Emitter, graph: Graph, head: Head, node: NodeProto) -> str:
    # Logarithms of the probabilities would lose the order of the unlikely classes.
    bias = np.array(attribute(node, "intercepts"), np.float32)
    weights = np.array(attribute(node, "coefficients"), np.float32).reshape(len(bias), -1)
    layout = graph.layout(node.input[0])
    features = emit.cast(node.input[0], layout.dtype if layout else "float32", "float32")
    logits = emit.op("Gemm", features, weights[-head.width :].T.copy(), bias[-head.width :])
    if head.width > 1 and attribute(node, "post_transform") == "LOGISTIC":
        # One class against the rest: sigmoids, normalised, are a softmax of their logarithms.
        return _logarithm(emit, emit.op("Sigmoid", logits), "float32")
    return logits


def by_class(emit: Emitter, head: Head, logits: str) -> str:
    """Give two classes that share a logit a column each."""
    if head.width > 1 or not head.task.gives_one:
        return logits
    return emit.op("Concat", emit.op("Neg", logits), logits, axis=1 + head.has_positions)


def close_scores(emit: Emitter, head: Head, logits: str) -> str:
    """Undo `open_logits`, but for the axes."""
    form = head.scores
    logits = by_class(emit, head, logits) if form.columns > head.width else logits
    if form.link == "softmax":
        return emit.op("Softmax", logits, axis=1 + head.has_positions)
    if form.link == "sigmoid":
        return emit.op("Sigmoid", logits)
    logits = emit.op("Sub", logits, np.array(form.shift, head.dtype)) if any(form.shift) else logits
    return emit.op("Div", logits, np.array(form.gain, head.dtype)) if form.gain != 1 else logits


def close_pick(emit: Emitter, head: Head, pick: Decision, logits: str) -> str:
    """Give a classifier's label for new logits, as a column."""
    labels = np.array(pick.values, object if isinstance(pick.values[0], str) else np.int64)
    return emit.op("Gather", labels, emit.op("ArgMax", by_class(emit, head, logits), axis=1))


def changed(emit: Emitter, head: Head, before: str, after: str) -> str:
    """Mark the answers whose logits differ. The others keep the host's own scores."""
    both_nan = emit.op("And", emit.is_nan(before), emit.is_nan(after))
    moved = emit.op("Not", emit.op("Or", emit.equal(before, after), both_nan))
    if not head.task.gives_one:
        return moved
    return emit.connect("ReduceMax", moved, [1 + head.has_positions], keep=True)
