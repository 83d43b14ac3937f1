"""Lowers nodes of a circuit to ONNX: read them, then emit them in groups.

Each list of nodes becomes a block of shape [nodes, examples]. If any node reads a sequence, every
block has a third axis, of positions or of length one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.operations import Node
from onnx_ski.graph.emitter import Emitter
from onnx_ski.limits import room_to_compile
from onnx_ski.lowering.blocks import emit_rows
from onnx_ski.lowering.fuzzy import Fuzzy
from onnx_ski.lowering.readings import Crisp, Sources
from onnx_ski.lowering.rows import Rows


class Lowered(NamedTuple):
    blocks: list[str]
    rank: int

    def at_rank(self, emit: Emitter, rank: int) -> list[str]:
        """Give the blocks a head's axes. Rules that reach a head with no positions have none."""
        shape = (0, 0, 1) if rank == 3 else (0, 0)
        return [
            block if rank == self.rank else emit.reshape(block, *shape) for block in self.blocks
        ]


def lower_crisp(
    emit: Emitter, circuit: Circuit, outputs: Sequence[tuple[Sequence[Node], str]], sources: Sources
) -> Lowered:
    """Give a block for each list of nodes, in the type that comes with it."""
    with room_to_compile():
        rows = Rows(circuit.tables)
        reading = Crisp(circuit, rows, sources, circuit.precision)
        reading.translate(circuit.reachable(node for nodes, _ in outputs for node in nodes))
        read = [[reading.read[node] for node in nodes] for nodes, _ in outputs]
        working = [
            "bool"
            if dtype == "bool" or {rows.dtypes[row] for row in own} == {"bool"}
            else circuit.precision
            for own, (_, dtype) in zip(read, outputs)
        ]
        alike = [_alike(rows, own, dtype, sources) for own, dtype in zip(read, working)]
        blocks = emit_rows(emit, rows, alike, sources, is_exact=True)
    cast = [
        emit.cast(block, own, dtype) for block, own, (_, dtype) in zip(blocks, working, outputs)
    ]
    return Lowered(cast, rows.rank)


def lower_fuzzy(
    emit: Emitter,
    circuit: Circuit,
    truths: Sequence[Node],
    sources: Sources,
    scales: Mapping[Node, float],
    numbers: str = "",
) -> Lowered:
    """Give one float32 block of truths. Numbers may be given instead.

    `numbers` names a column that holds the trainable numbers. Without it they are as written.
    """
    with room_to_compile():
        rows = Rows(circuit.tables)
        reading = Fuzzy(circuit, rows, sources, scales, is_trained=bool(numbers))
        reading.translate(reading.needs(truths))
        read = _alike(rows, [reading.read[node] for node in truths], "float32", sources)
        (block,) = emit_rows(emit, rows, [read], sources, numbers)
        is_clipped = circuit.types[truths[0]].kind != "truth" or all(map(rows.is_unit, read))
    return Lowered([block if is_clipped else emit.clip(block, 0, 1, "float32")], rows.rank)


def _alike(rows: Rows, nodes: list[Node], dtype: str, sources: Sources) -> list[Node]:
    """Give the rows of one block the same type, and spread each as far as the widest."""
    widest = max(nodes, key=rows.extents.__getitem__)
    like = widest if rows.extents[widest] else rows.column(sources.anchor)
    typed = [rows.cast(node, dtype) for node in nodes]
    return [
        node
        if rows.extents[node] == rows.extents[like]
        else rows.typed(dtype, "spread", (node, like), dtype)
        for node in typed
    ]
