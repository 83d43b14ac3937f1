"""Max-sum, written as the least total cost: one step of it, and all steps over a diagram.

A value's cost is how much less probable, in logits, it is than the host's own choice. Blocks
here are [rows, answers].
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.constraints.relations import Variable
from onnx_ski.constraints.stages import Condition, Stage
from onnx_ski.graph.emitter import Emitter, indices


def relax(
    emit: Emitter, costs: str, onward: str | None, targets: Array, marks: Array
) -> tuple[str, str]:
    """For each state, take its cheapest edge. Give the total from there on, and that edge's mark.

    `costs` is [states, edges, answers], and `targets` gives each edge's row of `onward`.
    """
    totals = emit.op("Add", costs, emit.op("Gather", onward, targets)) if onward else costs
    best = emit.reduce("ReduceMin", totals, [1], keep=True)
    # ArgMin over a middle axis takes several times as long as these three passes.
    is_best = emit.equal(totals, best)
    marked = emit.op("Mul", emit.cast(is_best, bool, np.int32), marks.astype(np.int32)[..., None])
    return emit.reshape(best, 0, -1), emit.reduce("ReduceMax", marked, [1])


def is_finite(emit: Emitter, least: str) -> str:
    """OpenVINO gives the largest float as the least of infinities, so that is doubled first."""
    return emit.op("Less", emit.op("Add", least, least), np.array(math.inf, np.float32))


def follow(emit: Emitter, marks: str, states: str, count: int) -> str:
    """Give, for each row of `states`, the mark at that state. `marks` has `count` rows."""
    if emit.opset >= 11:
        return emit.op("GatherElements", marks, states, axis=0)
    is_here = emit.op(
        "Equal", emit.op("Unsqueeze", states, axes=[1]), np.arange(count, dtype=np.int32)[:, None]
    )
    return emit.reduce("ReduceMax", emit.op("Mul", emit.cast(is_here, bool, np.int32), marks), [1])


def joint_costs(emit: Emitter, costs: str, rows: Sequence[Sequence[int]], zero: int) -> str:
    """Add up each list of rows. `zero` is a row of zeros."""
    width = max(map(len, rows))
    padded = np.array([(*own, *[zero] * (width - len(own))) for own in rows], np.int64)
    if width == 1:
        return emit.op("Gather", costs, padded[:, 0])
    return emit.reduce("ReduceSum", emit.op("Gather", costs, padded), [1])


def digits(emit: Emitter, codes: str, strides: Sequence[int], sizes: Sequence[int]) -> str:
    """Read a digit out of each row of mixed-radix codes, which are small enough to be floats."""
    steps, bases = np.array(strides, np.float32)[:, None], np.array(sizes, np.float32)[:, None]
    middle = emit.op("Add", codes, np.array(0.5, np.float32))
    whole, carried = [emit.op("Floor", emit.op("Div", middle, x)) for x in (steps, steps * bases)]
    return emit.op("Sub", whole, emit.op("Mul", carried, bases))


def strides_of(variables: Sequence[Variable | Condition]) -> list[int]:
    return list(accumulate([1, *[v.size for v in variables[:-1]]], lambda a, b: a * b))


def cheapest(
    emit: Emitter,
    groups: Sequence[Sequence[Stage]],
    costs: str,
    rows: Mapping[Variable | Condition, Sequence[int]],
    zero: int,
) -> tuple[list[Variable], str, str]:
    """Decide all groups side by side. `rows` says where in `costs` each variable's values are.

    Give the variables, the value of each, and for each whether its group allows any answer.
    """
    groups = sorted(groups, key=len, reverse=True)
    layers = [
        [stages[depth] for stages in groups if depth < len(stages)]
        for depth in range(len(groups[0]))
    ]
    sums: dict[tuple[int, ...], int] = {}
    tables = [
        _tables(layer, following, rows, sums) for layer, following in zip(layers, [*layers[1:], []])
    ]
    joint, onward, marks = joint_costs(emit, costs, list(sums), zero), None, []
    for layer, following, (picks, targets, _) in reversed(
        list(zip(layers, [*layers[1:], []], tables))
    ):
        if onward and len(layer) > len(following):
            # A group that ends here goes on to a last row of zeros.
            onward = emit.pad(onward, [0, 0], [1, 0])
        numbers = np.arange(picks.size).reshape(picks.shape)
        onward, mark = relax(emit, emit.op("Gather", joint, picks), onward, targets, numbers)
        marks.append(mark)
    states, codes = None, []
    for layer, following, (_, targets, values), mark in zip(
        layers, [*layers[1:], []], tables, marks[::-1]
    ):
        edges = follow(emit, mark, states, len(targets)) if states else mark
        codes.append(emit.look_up(values.ravel(), edges))
        if following:
            edges = (
                emit.slice(edges, 0, len(following), 0) if len(following) < len(layer) else edges
            )
            states = emit.op("Gather", targets.ravel().astype(np.int32), edges)
    flat = [(group, stage) for layer in layers for group, stage in enumerate(layer)]
    found = [
        (variable, row, stride, group)
        for row, (group, stage) in enumerate(flat)
        for variable, stride in zip(stage.variables, strides_of(stage.variables))
        if isinstance(variable, Variable)
    ]
    found.sort(key=lambda entry: entry[0].order())
    variables, places, strides, owners = map(list, zip(*found))
    picked = emit.op("Gather", emit.op("Concat", *codes, axis=0), indices(*places))
    is_possible = is_finite(emit, onward or "")
    return (
        variables,
        digits(emit, picked, strides, [variable.size for variable in variables]),
        emit.op("Gather", is_possible, indices(*owners)),
    )


def _tables(
    layer: Sequence[Stage],
    following: Sequence[Stage],
    rows: Mapping[Variable | Condition, Sequence[int]],
    sums: dict[tuple[int, ...], int],
) -> tuple[Array, Array, Array]:
    """For each state and edge: its joint cost's row, its target's row, and its values as a code."""
    starts = list(accumulate([0, *[len(stage.states) for stage in following]]))
    width, cells = max(len(edges) for stage in layer for edges in stage.states), []
    for group, stage in enumerate(layer):
        strides, start = strides_of(stage.variables), starts[min(group, len(following))]
        for edges in stage.states:
            for values, target in (*edges, *edges[:1] * (width - len(edges))):
                own = tuple(
                    [rows[variable][value] for variable, value in zip(stage.variables, values)]
                )
                code = sum(value * stride for value, stride in zip(values, strides))
                cells.append((sums.setdefault(own, len(sums)), start + target, code))
    picks, targets, codes = np.array(cells, np.int64).reshape(-1, width, 3).transpose(2, 0, 1)
    return picks, targets, codes
