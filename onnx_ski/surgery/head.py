"""Finds a model's head: the raw scores from which its probabilities and labels are made."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal, get_args

from onnx import NodeProto

from onnx_ski.errors import ModelError, counted, listing, suggestion
from onnx_ski.surgery.graph import Graph, attribute

Task = Literal["multiclass", "binary", "multilabel", "regression"]
Activation = Literal["Softmax", "LogSoftmax", "Sigmoid"]

FLOATS = ("float16", "float32", "float64")
_RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"}
# What may stand between a head's activation and the model's outputs.
_PRESENTATION = _RESHAPES | {
    *("ZipMap", "Normalizer", "ArgMax", "TopK", "ArrayFeatureExtractor", "LabelEncoder"),
    *("Binarizer", "Round", "Greater", "GreaterOrEqual"),
}
_CLASSIFIERS = ("LinearClassifier", "TreeEnsembleClassifier", "SVMClassifier")
_MIXES = _RESHAPES | {
    "Add",
    "Sum",
    "Mean",
    "Mul",
    "Div",
    "Clip",
    "Concat",
    "ReduceMean",
    "DequantizeLinear",
}
_LABEL_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


@dataclass(frozen=True)
class Head:
    outputs: tuple[str, ...]
    # The tensor that a patch replaces. It holds logits, unless the head is sealed.
    scores: str
    # The tensor from which answers are read, and what has been applied to the logits in it.
    result: str
    activation: Activation | None = None
    labels: tuple[str, ...] | None = None
    # Whether one node gives probabilities straight away, with no tensor of logits.
    is_sealed: bool = False
    # The number of logits, their type, and the types that they pass through afterwards.
    width: int = 0
    dtype: str = "float32"
    later_types: tuple[str, ...] = ()

    def task(self, asked: Task | None, classes: int | None) -> Task | None:
        """Tell the task, or None where neither the head nor the classes can."""
        possible: list[Task] = (
            ["binary", "regression"]
            if self.width == 1
            else ["multiclass", "multilabel", "regression"]
        )
        if self.activation == "Sigmoid":
            possible = ["binary"] if self.width == 1 else ["multilabel", "multiclass"]
        elif self.activation:
            possible = ["multiclass"]
        if asked == "binary" and self.width == 2:
            asked = "multiclass"
        if asked and asked not in possible:
            gives = f"{counted(self.width, 'value')} from {self.activation or 'no activation'}"
            raise ModelError(
                f"--task {asked} does not fit '{self.outputs[0]}', which gives {gives}."
            )
        return asked or (
            None if possible[:2] == ["binary", "regression"] and not classes else possible[0]
        )


def find_heads(graph: Graph, task: Task | None = None) -> list[Head]:
    """Trace each output back. Outputs that come from the same scores are one head."""
    if task not in (None, *get_args(Task)):
        raise ModelError(f"unknown task '{task}'. {suggestion(str(task), get_args(Task))}")
    traced = [_trace(graph, output, task == "regression") for output in graph.outputs]
    heads: list[Head] = []
    for head in sorted(filter(None, traced), key=lambda head: graph.maker[head.scores]):
        for position, earlier in enumerate(heads):
            if _follows(graph, head, earlier):
                heads[position] = _merged(earlier, head)
                break
        else:
            heads.append(head)
    return sorted(heads, key=lambda head: graph.outputs.index(head.outputs[0]))


def choose_head(graph: Graph, name: str | None, task: Task | None, classes: int | None) -> Head:
    heads = find_heads(graph, task)
    if task == "regression" and name is None:
        usual = find_heads(graph)
        if usual and all(head.labels or "Softmax" in (head.activation or "") for head in usual):
            raise ModelError(f"--task regression does not fit {graph.model.name}, a classifier.")
    names = [output for head in heads for output in head.outputs]
    if not heads:
        raise ModelError(
            f"no output of {graph.model.name} ({listing(graph.outputs)}) is one row of scores for "
            "each example. Rules need a classifier's or a regressor's head."
        )
    if name is not None:
        if name not in names:
            raise ModelError(f"no head has the output '{name}'. {suggestion(name, names)}")
        return next(head for head in heads if name in head.outputs)
    if task in ("regression", "binary"):
        fitting = [head for head in heads if head.width == 1]
    elif classes:
        fitting = [head for head in heads if max(head.width, 2) == classes]
    else:
        fitting = [head for head in heads if head.width > 1 or head.activation]
    if len(heads) > 1 and len(fitting) != 1:
        widths = listing(f"{head.outputs[0]} ({counted(head.width, 'score')})" for head in heads)
        raise ModelError(f"the model has several heads: {widths}. Name one with --head.")
    return (fitting or heads)[0]


def _follows(graph: Graph, head: Head, earlier: Head) -> bool:
    """Whether a head only rescales an earlier one's scores, as a temperature does."""
    name = head.scores
    while name != earlier.scores and (node := graph.producer(name)) is not None:
        live = [read for read in node.input if read in graph.live]
        if node.op_type not in _RESHAPES | {"Mul", "Div"} or len(live) != 1:
            return False
        name = live[0]
    return name == earlier.scores


def _merged(first: Head, second: Head) -> Head:
    shown = first if first.activation else second if second.activation else first
    return replace(
        first,
        outputs=first.outputs + second.outputs,
        result=shown.result,
        activation=shown.activation,
        labels=first.labels or second.labels,
        later_types=first.later_types + second.later_types,
    )


def _trace(graph: Graph, output: str, is_regression: bool) -> Head | None:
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
        if op in get_args(Activation) and not head.activation and not is_regression:
            head = replace(head, result=name, activation=op)  # type: ignore[arg-type]
        elif op in _RESHAPES:
            shape = graph.shape(live[0])
            if _is_float(graph, name) and (not _is_float(graph, live[0]) or len(shape or ()) > 2):
                break
        elif head.activation or is_regression:
            break
        elif op in _PRESENTATION or (op == "Gather" and node.input[0] not in graph.live):
            head = replace(head, labels=head.labels or _labels(graph, node))
        elif source := _wrapped(graph, node):
            live = [source]
        else:
            break
        name = live[0]
    return _sized(
        graph,
        replace(head, scores=name, result=head.result if head.activation else name),
        is_regression,
    )


def _is_float(graph: Graph, name: str) -> bool:
    layout = graph.layout(name)
    return layout is None or layout.dtype in FLOATS


def _wrapped(graph: Graph, node: NodeProto) -> str | None:
    """See through [1 − p, p], and through the rounding of a quantised model's probabilities."""
    first = graph.producer(node.input[0])
    if first is None:
        return None
    if node.op_type == "Concat" and first.op_type == "Sub" and node.input[1:] == first.input[1:]:
        return first.input[1]
    if (node.op_type, first.op_type) == ("DequantizeLinear", "QuantizeLinear"):
        source = graph.producer(first.input[0])
        return first.input[0] if source and source.op_type in get_args(Activation) else None
    return None


def _labels(graph: Graph, node: NodeProto) -> tuple[str, ...] | None:
    if node.op_type in ("ArrayFeatureExtractor", "Gather"):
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
        width=1 if one_logit else len(labels),
    )


def _sized(graph: Graph, head: Head, is_regression: bool) -> Head | None:
    node = graph.producer(head.scores)
    layouts = [graph.layout(name) for name in (head.scores, head.result, *head.outputs)]
    known = [layout for layout in layouts if layout and layout.dtype in FLOATS]
    shapes = [layout.shape[1:] for layout in known if layout.shape and None not in layout.shape[1:]]
    if node is None or not shapes or not _is_float(graph, head.scores):
        return None
    if sum(size != 1 for size in shapes[0]) > 1:
        return None
    head = replace(head, width=prod(size or 1 for size in shapes[0]), dtype=known[0].dtype)
    if head.labels and len(head.labels) != max(head.width, 2):
        head = replace(head, labels=None)
    if head.activation or is_regression:
        return head
    if node.op_type == "FusedGemm" and attribute(node, "activation") == "Sigmoid":
        return replace(head, activation="Sigmoid", is_sealed=True)
    if mixed := _mixed_activation(graph, head.scores):
        return replace(head, activation=mixed, is_sealed=True)
    return head


def _mixed_activation(graph: Graph, name: str) -> Activation | None:
    """Recognise probabilities that are averaged or clipped, as in an ensemble, by their sources."""
    sources, stack, seen = set(), [name], {name}
    while stack:
        node = graph.producer(stack.pop())
        if node is not None and node.op_type in _MIXES:
            fresh = {read for read in node.input if read in graph.live} - seen
            seen |= fresh
            stack += fresh
        else:
            sources.add(node.op_type.removeprefix("QLinear") if node else "")
    return "Softmax" if sources == {"Softmax"} else "Sigmoid" if sources == {"Sigmoid"} else None
