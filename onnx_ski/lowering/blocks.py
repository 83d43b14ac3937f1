"""Emits groups of rows as tensors of shape [rows, batch].

The batch is the last axis because gathering along the first copies whole rows, which is many
times faster than gathering single numbers along the last.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.circuit import Node
from onnx_ski.errors import listing
from onnx_ski.graph.emitter import Array, Emitter, indices
from onnx_ski.lowering import kernels
from onnx_ski.lowering.rows import Rows
from onnx_ski.lowering.schedule import Operands, flattened, schedule

# Copying this many rows in vain costs about as much as one more node.
_SPARE_ROWS = 24
# The same for computing rows in vain, which later groups may then have to copy too.
_IDLE_ROWS = 4
_ONE_OPERAND = ("abs", "affine", "clip", "ramp")
# Up to this many rows, it is worth emitting both schedules to see which takes fewer nodes.
_SMALL = 3_000


class Block(NamedTuple):
    tensor: str
    nodes: tuple[Node | None, ...]


def emit_rows(
    emit: Emitter,
    rows: Rows,
    outputs: Sequence[Sequence[Node]],
    dtype: str,
    widths: Mapping[str, int],
    numbers: str = "",
) -> list[str]:
    """Emit all that the outputs need, and give a tensor of shape [rows, batch] for each."""
    operands = flattened(rows, [node for output in outputs for node in output])

    def emitted(into: Emitter, is_late: bool) -> list[str]:
        blocks = Blocks(into, rows, dtype)
        blocks.read_leaves(operands, widths, numbers)
        for group in schedule(rows, operands, is_late):
            blocks.compute(group, operands)
        return [blocks.gather(output) for output in outputs]

    def node_count(is_late: bool) -> int:
        draft = Emitter(emit.opset)
        emitted(draft, is_late)
        return len(draft.nodes)

    return emitted(emit, len(operands) < _SMALL and min(False, True, key=node_count))


class Blocks:
    def __init__(self, emit: Emitter, rows: Rows, dtype: str) -> None:
        self.emit, self.rows, self.dtype = emit, rows, dtype
        self._blocks: list[Block] = []
        self._places: dict[Node, tuple[int, int]] = {}
        self._gathered: dict[tuple[Node | None, ...], str] = {}
        self._stacked: dict[tuple[int, ...], str] = {}

    def read_leaves(self, operands: Operands, widths: Mapping[str, int], numbers: str) -> None:
        rows, emit = self.rows, self.emit
        columns: dict[str, list[Node]] = defaultdict(list)
        for node in operands:
            if rows.ops[node] == "column":
                columns[rows.data[node].tensor].append(node)
        emit.doc = "features"
        for tensor, nodes in columns.items():
            self._read(tensor, nodes, widths.get(tensor))
        if trained := [node for node in operands if rows.ops[node] == "parameter"]:
            self._add(
                emit.op("Gather", numbers, indices(*[rows.data[n] for n in trained])), trained
            )

    def compute(self, group: list[Node], operands: Operands) -> None:
        self.emit.doc = listing(dict.fromkeys([self.rows.owners[node] for node in group]))
        # In the order of their operands, a group often reads a block just as it lies.
        group.sort(key=lambda node: self._places.get(operands[node][0], (0, 0)))
        if self.rows.ops[group[0]] in _ONE_OPERAND:
            sources = {operands[node][0]: node for node in group}
            tensor, positions = self._pool(list(sources))
            block = self._blocks[self._places[operands[group[0]][0]][0]]
            if len(sources) == len(group) >= len(block.nodes) - _IDLE_ROWS:
                # Working on a few rows in vain is cheaper than picking out the others.
                results: list[Node | None] = [None] * len(block.nodes)
                for position, node in zip(positions, group):
                    results[position] = node
                padded = [group[0] if node is None else node for node in results]
                return self._add(self._operate(padded, [tensor]), results)
        if self.rows.ops[group[0]] in kernels.REDUCTIONS:
            stacks = [operands[node] for node in group]
            # onnxruntime takes a slow path for a lone stack, so a short one is quicker twice.
            is_lone = len(group) == 1 and len(stacks[0]) <= _IDLE_ROWS
            return self._add(
                self._reduce(group, stacks * (1 + is_lone)), [*group, *[None] * is_lone]
            )
        slots = zip(*[operands[node] for node in group])
        return self._add(self._operate(group, [self.gather(slot) for slot in slots]), group)

    def _add(self, tensor: str, nodes: Sequence[Node | None]) -> None:
        index = len(self._blocks)
        self._blocks.append(Block(tensor, tuple(nodes)))
        self._gathered[self._blocks[-1].nodes] = tensor
        for position, node in enumerate(nodes):
            if node is not None:
                self._places[node] = (index, position)

    def _read(self, tensor: str, nodes: list[Node], width: int | None) -> None:
        """Turn the columns of one tensor into rows. A known width also means two dimensions."""
        emit, data = self.emit, self.rows.data
        wanted = {data[node].position: node for node in nodes}
        first, end = min(wanted), max(wanted) + 1
        tensor = tensor if width else emit.op("Flatten", tensor)
        positions: Sequence[int] = range(width or 0)
        if end - first > _SPARE_ROWS + 8 * len(wanted):
            positions = sorted(wanted)
            tensor = emit.op("Gather", tensor, indices(*positions), axis=1)
        elif not width or width - (end - first) > _SPARE_ROWS:
            positions = range(first, end)
            tensor = emit.slice(tensor, first, end, axis=1)
        tensor = emit.op("Transpose", emit.cast(tensor, data[nodes[0]].dtype, self.dtype))
        self._add(tensor, [wanted.get(position) for position in positions])

    def _column(self, values: Sequence[float]) -> Array:
        with np.errstate(over="ignore"):
            return np.array(values, np.float64).astype(self.dtype)[:, None]

    def _reduce(self, group: list[Node], operands: list[tuple[Node, ...]]) -> str:
        width = max(map(len, operands))
        padded = [node for args in operands for node in (*args, *args[:1] * (width - len(args)))]
        key = (width, *padded)
        if key not in self._stacked:
            tensor, positions = self._pool(padded)
            self._stacked[key] = self.emit.op(
                "Gather", tensor, np.array(positions, np.int64).reshape(-1, width)
            )
        return self.emit.reduce(
            kernels.REDUCTIONS[self.rows.ops[group[0]]], self._stacked[key], [1]
        )

    def _operate(self, group: list[Node], tensors: list[str]) -> str:
        op = self.rows.ops[group[0]]
        if op == "affine":
            slopes, shifts = zip(*[self.rows.data[node] for node in group])
            return kernels.affine(self.emit, tensors[0], self._column(slopes), self._column(shifts))
        return kernels.KERNELS[op].form(self.emit, self.dtype, *tensors)

    def gather(self, nodes: Sequence[Node]) -> str:
        key = tuple(nodes)
        if self.rows.ops[nodes[0]] == "constant":
            return self.emit.constant(self._column([self.rows.data[node] for node in nodes]))
        if key not in self._gathered:
            tensor, positions = self._pool(nodes)
            if key not in self._gathered:
                self._gathered[key] = self.emit.op("Gather", tensor, np.array(positions, np.int64))
        return self._gathered[key]

    def _pool(self, nodes: Sequence[Node]) -> tuple[str, list[int]]:
        """Find or make one tensor that holds all the nodes, and give their places in it."""
        needed: dict[int, list[Node]] = defaultdict(list)
        for node in dict.fromkeys(nodes):
            needed[self._places[node][0]].append(node)
        if len(needed) > 1:
            parts = [
                Block(self.gather(part), tuple(part))
                if len(self._blocks[index].nodes) - len(part) > _SPARE_ROWS
                else self._blocks[index]
                for index, part in needed.items()
            ]
            joined = self.emit.op("Concat", *[part.tensor for part in parts], axis=0)
            self._add(joined, [node for part in parts for node in part.nodes])
        places = self._places
        return self._blocks[places[nodes[0]][0]].tensor, [places[node][1] for node in nodes]
