"""Lowers nodes of a circuit to ONNX: read them, then emit them in groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_ski.circuit.circuit import Circuit, Node
from onnx_ski.circuit.schema import Column
from onnx_ski.graph.emitter import Emitter
from onnx_ski.language.limits import room_to_compile
from onnx_ski.lowering.blocks import emit_rows
from onnx_ski.lowering.kernels import TESTS
from onnx_ski.lowering.readings import Crisp, Fuzzy, crisp_type
from onnx_ski.lowering.rows import Rows


@dataclass(frozen=True)
class Tensors:
    """What is known of the tensors that rules read."""

    # Any column, from which a rule that reads nothing takes the size of the batch.
    anchor: Column
    # The width of each tensor that is known to be a plain matrix.
    widths: Mapping[str, int] = field(default_factory=dict)


def lower_crisp(
    emit: Emitter, circuit: Circuit, outputs: Sequence[tuple[Sequence[Node], str]], tensors: Tensors
) -> list[str]:
    """For each list of nodes and a type, give a tensor of that type and shape [batch, nodes]."""
    with room_to_compile():
        reading, working = Crisp(circuit, Rows()), crisp_type(circuit)
        reading.translate(circuit.reachable(node for nodes, _ in outputs for node in nodes))
        rows = _spread(
            reading.rows, [[reading.read[n] for n in nodes] for nodes, _ in outputs], tensors
        )
        blocks = emit_rows(emit, reading.rows, rows, working, tensors.widths)
    return [
        emit.cast(emit.op("Transpose", block), working, dtype)
        for block, (_, dtype) in zip(blocks, outputs)
    ]


def lower_fuzzy(
    emit: Emitter,
    circuit: Circuit,
    truths: Sequence[Node],
    tensors: Tensors,
    scales: Mapping[Node, float],
    numbers: str = "",
) -> str:
    """Give the truths as a float32 tensor of shape [truths, batch]. Numbers may be given instead.

    `numbers` names a column that holds the trainable numbers. Without it they are as written.
    """
    with room_to_compile():
        reading = Fuzzy(circuit, Rows(), scales, is_trained=bool(numbers))
        reading.translate(reading.needs(truths))
        rows = _spread(reading.rows, [[reading.read[node] for node in truths]], tensors)
        (block,) = emit_rows(emit, reading.rows, rows, "float32", tensors.widths, numbers)
        is_clipped = not circuit.is_truth(truths[0]) or all(map(reading.rows.is_unit, rows[0]))
    return block if is_clipped else emit.clip(block, 0, 1, "float32")


def _spread(rows: Rows, outputs: list[list[Node]], tensors: Tensors) -> list[list[Node]]:
    """Make every output as wide as the batch, by adding a row of zeros to those that are not."""
    roots = [node for output in outputs for node in output]
    if all(map(rows.varies, roots)):
        return outputs
    needed = rows.reachable(roots)
    flags = [node for node in needed if rows.ops[node] in TESTS and rows.varies(node)]
    if not flags:
        # Zero times a feature would be NaN where the feature is infinite.
        columns = [node for node in needed if rows.ops[node] == "column"]
        column = columns[0] if columns else rows.node("column", (), tensors.anchor)
        flags = [rows.apply("less", column, rows.constant(-math.inf))]
    zeros = rows.affine(flags[0], 0, 0)
    return [[n if rows.varies(n) else rows.total([zeros, n]) for n in nodes] for nodes in outputs]
