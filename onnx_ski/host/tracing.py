"""Traces one output of a model back to the scores that it is made from."""

from dataclasses import replace
from math import prod
from typing import get_args

from onnx import NodeProto

from onnx_ski.errors import ModelError
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.head import FLOATS, Activation, Head
from onnx_ski.host.layers import WEIGHTED

_RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"}
# What may stand between a head's activation and the model's outputs.
_PRESENTATION = _RESHAPES | {
    *("ZipMap", "ArgMax", "TopK", "LabelEncoder"),
    *("Binarizer", "Round", "Greater", "GreaterOrEqual"),
}
_LOOKUPS = ("Gather", "ArrayFeatureExtractor")
_CLASSIFIERS = ("LinearClassifier", "TreeEnsembleClassifier", "SVMClassifier")
_LABEL_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation)}


def trace(graph: Graph, output: str, is_regression: bool) -> Head | None:
    head, name = Head((output,), output, output), output
    while (node := graph.producer(name)) is not None:
        op, live = node.op_type, [read for read in node.input if read in graph.live]
        layout = graph.layout(name)
        if layout and layout.dtype in FLOATS:
            head = replace(head, later_types=(*head.later_types, layout.dtype))
        if op in _CLASSIFIERS:
            return _classifier(head, node)
        if not live:
            return None
        if op in _RESHAPES:
            is_deep = len(graph.shape(live[0]) or ()) > 2
            if _is_float(graph, name) and layout and (is_deep or not _is_float(graph, live[0])):
                break
        elif head.activation or is_regression:
            break
        elif op in _ACTIVATIONS:
            head = replace(head, result=name, activation=_ACTIVATIONS[op])
        elif op in _PRESENTATION or (op in _LOOKUPS and node.input[0] not in graph.live):
            picks = (name,) if op == "ArgMax" else head.picks
            head = replace(head, labels=head.labels or _labels(graph, node), picks=picks)
        elif op == "Normalizer" and _source(graph, live[0]) in (*_CLASSIFIERS, "Softmax"):
            pass
        elif op == "Concat" and _source(graph, live[0]) == "Sub":
            # scikit-learn's [1 − p, p].
            if graph.nodes[graph.maker[live[0]]].input[1:] != node.input[1:]:
                break
            live = live[1:]
        else:
            break
        name = live[0]
    result = head.result if head.activation else name
    found = _sized(graph, replace(head, scores=name, result=result))
    return found if not found or found.activation or is_regression else _sealed(graph, found)


def _source(graph: Graph, name: str) -> str:
    node = graph.producer(name)
    return node.op_type if node else ""


def _is_float(graph: Graph, name: str) -> bool:
    layout = graph.layout(name)
    return layout is None or layout.dtype in FLOATS


def _labels(graph: Graph, node: NodeProto) -> tuple[str, ...] | None:
    if node.op_type in _LOOKUPS:
        table = graph.value(node.input[0])
        return None if table is None else tuple(map(str, table.ravel().tolist()))
    lists = [attribute(node, name) for name in (*_LABEL_LISTS, "values_strings")]
    return next((tuple(map(str, labels)) for labels in lists if labels), None)


def _classifier(head: Head, node: NodeProto) -> Head | None:
    labels = next((attribute(node, name) for name in _LABEL_LISTS if attribute(node, name)), ())
    transform = attribute(node, "post_transform", "NONE")
    weights = attribute(node, "class_weights", [-1.0])
    is_linear = node.op_type == "LinearClassifier"
    gives_probabilities = transform in ("SOFTMAX", "LOGISTIC") or bool(attribute(node, "prob_a"))
    gives_probabilities |= transform == "NONE" and min(weights) >= 0
    if len(node.output) < 2 or not (gives_probabilities or (is_linear and transform == "NONE")):
        raise ModelError(
            f"the model's {node.op_type} gives votes or margins, from which no guarantee on its "
            "label can be built. Export it with probabilities."
        )
    one_logit = is_linear and len(labels) == 2 and transform != "SOFTMAX"
    return replace(
        head,
        scores=node.output[1],
        result=node.output[1],
        activation=("Sigmoid" if one_logit else "Softmax") if gives_probabilities else None,
        labels=tuple(map(str, labels)),
        is_sealed=True,
        picks=(),
        width=1 if one_logit else len(labels),
    )


def _sized(graph: Graph, head: Head) -> Head | None:
    """Find the number of scores. Behind a bare label it may stay unknown, as 0."""
    layouts = [graph.layout(name) for name in (head.scores, head.result, *head.outputs)]
    known = [layout for layout in layouts if layout and layout.dtype in FLOATS]
    shapes = [layout.shape[1:] for layout in known if layout.shape and None not in layout.shape[1:]]
    if head.labels and not head.activation:
        shapes = [(len(head.labels),)]
    shape = next(iter(shapes), (0,) if head.picks else None)
    if head.scores not in graph.maker or shape is None or sum(size != 1 for size in shape) > 1:
        return None
    if not head.picks and not _is_float(graph, head.scores):
        return None
    width = prod(size or 0 for size in shape)
    labels = head.labels if len(head.labels or ()) == max(width, 2) else None
    return replace(head, width=width, dtype=known[0].dtype if known else "float32", labels=labels)


def _sealed(graph: Graph, head: Head) -> Head:
    """Recognise scores that are probabilities already, though no activation is the last step."""
    node = graph.nodes[graph.maker[head.scores]]
    if node.op_type == "FusedGemm" and attribute(node, "activation") == "Sigmoid":
        return replace(head, activation="Sigmoid", is_sealed=True)
    rounding = graph.producer(node.input[0]) if node.op_type == "DequantizeLinear" else None
    rounded = graph.producer(rounding.input[0]) if rounding else None
    if (
        rounding
        and rounding.op_type == "QuantizeLinear"
        and rounded
        and rounded.op_type in _ACTIVATIONS
    ):
        # A runtime fuses these into one integer kernel, which nothing may come between.
        activation = _ACTIVATIONS[rounded.op_type]
        return replace(head, activation=activation, is_sealed=True, logits=rounded.input[0])
    sources, stack, seen = set[str](), [head.scores], {head.scores}
    while stack:
        source = graph.producer(name := stack.pop())
        if source is None or source.op_type in (*WEIGHTED, "Log"):
            return head
        if makes := _probabilities(graph, source):
            width = (graph.shape(name) or (None,))[-1]
            sources.add(makes if head.width > 1 and width in (None, head.width) else "Sigmoid")
        else:
            fresh = {read for read in source.input if read in graph.live} - seen
            seen |= fresh
            stack += fresh
    later = {graph.nodes[index].op_type for index in graph.downstream([head.scores])}
    is_exclusive = sources == {"Softmax"} or (head.width > 1 and "ArgMax" in later)
    activation = "Softmax" if is_exclusive else "Sigmoid"
    return replace(head, activation=activation, is_sealed=True, is_guessed=True)


def _probabilities(graph: Graph, node: NodeProto) -> Activation | None:
    """Whether a node makes probabilities, and whether those of a row add up to one."""
    op = node.op_type.removeprefix("QLinear")
    if op == "Div" and node.input[1] in graph.live:
        below = {graph.nodes[i].op_type for i in graph.upstream(node.input[1:], node.input[:1])}
        return "Softmax" if "ReduceSum" in below and below.isdisjoint({"Sqrt", *WEIGHTED}) else None
    if op in ("Softmax", "Exp", *_CLASSIFIERS) or (
        op == "Normalizer" and attribute(node, "norm") == "L1"
    ):
        return "Softmax"
    return "Sigmoid" if op == "Sigmoid" else None
