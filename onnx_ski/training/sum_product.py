"""The semantic loss of rules between answers: less the log of the probability that all are met.

It is sum-product on the diagram on which the guard runs max-sum.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_ski.circuit.operations import Array, Node
from onnx_ski.constraints.relations import Variable
from onnx_ski.constraints.stages import Condition, Stage
from onnx_ski.tasks.task import Feeding, Loss, Task, row_sums
from onnx_ski.training.examples import CERTAIN

_TINY = np.array(1e-30, np.float32)


def relation_loss(
    task: Task, groups: Sequence[Sequence[Stage]], conditions: Mapping[Node, Array]
) -> Loss:
    """`conditions` has each condition's truth on every row."""

    def loss(into: Feeding, logits: str) -> str:
        emit = into.emit
        if task.gives_one and task.width > 1:
            logarithms, size = emit.op("LogSoftmax", logits, axis=1), task.width
        else:
            against = emit.op("Concat", logits, emit.op("Neg", logits), axis=1)
            logarithms, size = emit.op("Neg", emit.op("Softplus", against)), 2 * task.width
        places = {truth: size + 2 * place for place, truth in enumerate(conditions)}
        if conditions:
            ruled_out = np.column_stack(
                [side for holds in conditions.values() for side in (holds, ~holds)]
            )
            logarithms = emit.op("Concat", logarithms, into.feed(-CERTAIN * ruled_out), axis=1)

        def row(variable: Variable | Condition, value: int) -> int:
            if isinstance(variable, Condition):
                return places[variable.truth] + value
            return value if variable.column is None else value * task.width + variable.column

        terms = []
        for stages in groups:
            shares = ""
            for stage in stages:
                edges = [
                    (state, edge) for state, leaving in enumerate(stage.states) for edge in leaving
                ]
                picks = np.zeros((size + 2 * len(places), len(edges)), np.float32)
                for column, (_, edge) in enumerate(edges):
                    picks[list(map(row, stage.variables, edge.values)), column] = 1
                flows = emit.op("Exp", emit.op("MatMul", logarithms, picks))
                sources, targets = [
                    _one_hot(ends) for ends in zip(*[(state, edge.target) for state, edge in edges])
                ]
                flows = (
                    emit.op("Mul", flows, emit.op("MatMul", shares, sources.T)) if shares else flows
                )
                # Each stage's shares add up to one, so that a long product cannot underflow.
                reached = emit.op("MatMul", flows, targets)
                total = emit.op("Add", row_sums(emit, reached), _TINY)
                shares = emit.op("Div", reached, total)
                terms.append(emit.op("Log", total))
        return emit.op("Neg", emit.op("Sum", *terms))

    return loss


def _one_hot(places: Sequence[int]) -> Array:
    return (np.array(places)[:, None] == np.arange(max(places) + 1)).astype(np.float32)
