"""Groups a model's outputs into heads, and chooses the one that the rules are for."""

from dataclasses import replace
from typing import get_args

from onnx_ski.errors import ModelError, counted, listing, suggestion
from onnx_ski.graph.index import Graph
from onnx_ski.host.head import Head, Task
from onnx_ski.host.layers import WEIGHTED
from onnx_ski.host.tracing import trace


def find_heads(graph: Graph, task: Task | None = None) -> list[Head]:
    """Trace each output back. Outputs that are the same scores in another form are one head."""
    if task not in (None, *get_args(Task)):
        raise ModelError(f"unknown task '{task}'. {suggestion(str(task), get_args(Task))}")
    traced = filter(None, [trace(graph, output, task == "regression") for output in graph.outputs])
    heads: list[Head] = []
    # A bare label comes last, since it can follow any scores and they cannot follow it.
    for head in sorted(traced, key=lambda head: (bool(head.picks), graph.maker[head.scores])):
        for position, earlier in enumerate(heads):
            if merged := _merged(graph, earlier, head, task == "regression"):
                heads[position] = merged
                break
        else:
            heads += [replace(head, picks=())] if head.width else []
    return sorted(heads, key=lambda head: min(map(graph.outputs.index, head.outputs)))


def layers_behind(graph: Graph, name: str) -> set[int]:
    return {index for index in graph.upstream([name]) if graph.nodes[index].op_type in WEIGHTED}


def _merged(graph: Graph, first: Head, second: Head, is_regression: bool) -> Head | None:
    follows = graph.maker[first.scores] in graph.upstream([second.scores])
    if is_regression or layers_behind(graph, first.scores) != layers_behind(graph, second.scores):
        if first.scores != second.scores:
            return None
    elif not follows and not (second.picks and second.width in (0, max(first.width, 2))):
        return None
    is_clearer = not first.activation and second.activation and not second.is_sealed
    shown = second if follows and is_clearer and second.width == first.width else first
    # One label for each row shows that these are classes, whatever made their probabilities.
    is_exclusive = first.is_guessed and first.width > 1 and second.picks
    return replace(
        first,
        outputs=tuple(sorted(first.outputs + second.outputs, key=graph.outputs.index)),
        result=shown.result,
        activation="Softmax" if is_exclusive else shown.activation,
        labels=first.labels or second.labels,
        picks=first.picks + (() if follows else second.picks),
        later_types=first.later_types + second.later_types,
    )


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
