"""Lowers nodes of a circuit to ONNX: read them, then emit them in groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_ski.lowering.blocks import Blocks
from onnx_ski.lowering.emitter import Emitter
from onnx_ski.lowering.kernels import TESTS
from onnx_ski.lowering.readings import Crisp, Fuzzy, crisp_type
from onnx_ski.lowering.rows import Rows
from onnx_ski.rules.circuit import Circuit, Node
from onnx_ski.rules.features import Column
from onnx_ski.rules.limits import room_to_compile


@dataclass(frozen=True)
class Tensors:
    """What is known of the tensors that rules read."""

    # Any column, from which a rule that reads nothing takes the size of the batch.
    anchor: Column
    # The width of each tensor that is known to be a plain matrix.
    widths: Mapping[str, int] = field(default_factory=dict)


def lower_crisp(
    emit: Emitter, circuit: Circuit, outputs: Sequence[Sequence[Node]], tensors: Tensors, dtype: str
) -> list[str]:
    """Give a tensor of shape [batch, nodes] and type `dtype` for each list of nodes."""
    with room_to_compile():
        reading, working = Crisp(circuit, Rows()), crisp_type(circuit)
        reading.translate(circuit.reachable(node for output in outputs for node in output))
        rows = [[reading.read[node] for node in output] for output in outputs]
        blocks = _emitted(emit, reading.rows, rows, tensors, working)
    return [emit.cast(emit.op("Transpose", block), working, dtype) for block in blocks]


def lower_fuzzy(
    emit: Emitter,
    circuit: Circuit,
    nodes: Sequence[Node],
    tensors: Tensors,
    scales: Mapping[Node, float],
    parameters: str = "",
) -> str:
    """Give the truths as a float32 tensor of shape [batch, nodes].

    `parameters` names a tensor of shape [n, 1] that holds the trainable numbers.
    """
    with room_to_compile():
        reading = Fuzzy(circuit, Rows(), scales)
        reading.translate(reading.needs(nodes))
        rows = [reading.read[node] for node in nodes]
        (block,) = _emitted(emit, reading.rows, [rows], tensors, "float32", parameters)
    if all(map(circuit.is_truth, nodes)):
        block = emit.clip(block, 0, 1, "float32")
    return emit.op("Transpose", block)


def _emitted(
    emit: Emitter,
    rows: Rows,
    outputs: list[list[Node]],
    tensors: Tensors,
    dtype: str,
    parameters: str = "",
) -> list[str]:
    roots = [node for output in outputs for node in output]
    if not all(map(rows.varies, roots)):
        flag = _any_flag(rows, roots, tensors.anchor)
        outputs = [
            [
                node if rows.varies(node) else rows.total([rows.affine(flag, 0, 0), node])
                for node in output
            ]
            for output in outputs
        ]
    return Blocks(emit, rows, dtype).compute(outputs, tensors.widths, parameters)


def _any_flag(rows: Rows, roots: list[Node], anchor: Column) -> Node:
    """Find a row of zeros and ones. Times zero, it spreads a constant over the batch."""
    needed = rows.reachable(roots)
    for node in needed:
        if rows.ops[node] in TESTS and rows.varies(node):
            return node
    columns = [node for node in needed if rows.ops[node] == "column"]
    column = columns[0] if columns else rows.node("column", (), anchor)
    return rows.apply("less", column, rows.constant(-math.inf))
