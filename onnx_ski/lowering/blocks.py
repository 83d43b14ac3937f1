"""Emits groups of rows as tensors of shape [rows, batch].

The batch is the last axis because gathering along the first copies whole rows, which is many
times faster than gathering single numbers along the last.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.errors import listing
from onnx_ski.lowering import kernels
from onnx_ski.lowering.emitter import Array, Emitter, indices
from onnx_ski.lowering.rows import Rows
from onnx_ski.lowering.schedule import flattened, groups
from onnx_ski.rules.circuit import Node

# Copying this many rows in vain costs about as much as one more node.
_SPARE_ROWS = 24


class Block(NamedTuple):
    tensor: str
    nodes: tuple[Node | None, ...]


class Blocks:
    def __init__(self, emit: Emitter, rows: Rows, dtype: str) -> None:
        self.emit, self.rows, self.dtype = emit, rows, dtype
        self._blocks: list[Block] = []
        self._places: dict[Node, tuple[int, int]] = {}
        self._gathered: dict[tuple[Node | None, ...], str] = {}

    def compute(
        self, outputs: Sequence[Sequence[Node]], widths: Mapping[str, int], numbers: str = ""
    ) -> list[str]:
        """Emit all that the outputs need, and give a tensor of shape [rows, batch] for each."""
        rows, emit = self.rows, self.emit
        operands = flattened(rows, [node for output in outputs for node in output])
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
        for group in groups(rows, operands):
            emit.doc = listing(dict.fromkeys([rows.owners[node] for node in group]))
            # In the order of their operands, a group often reads a block just as it lies.
            group.sort(key=lambda node: self._places.get(operands[node][0], (0, 0)))
            self._add(self._operate(group, [operands[node] for node in group]), group)
        return [self._gather(output) for output in outputs]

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
            column = np.array(values, np.float64).astype(self.dtype)[:, None]
        return column

    def _operate(self, group: list[Node], operands: list[tuple[Node, ...]]) -> str:
        op = self.rows.ops[group[0]]
        if op in kernels.REDUCTIONS:
            width = max(map(len, operands))
            padded = [
                node for args in operands for node in (*args, *args[:1] * (width - len(args)))
            ]
            tensor, positions = self._pool(padded)
            stacked = self.emit.op(
                "Gather", tensor, np.array(positions, np.int64).reshape(-1, width)
            )
            return self.emit.reduce(kernels.REDUCTIONS[op], stacked, [1])
        tensors = [self._gather(slot) for slot in zip(*operands)]
        if op == "affine":
            slopes, shifts = zip(*[self.rows.data[node] for node in group])
            return kernels.affine(self.emit, tensors[0], self._column(slopes), self._column(shifts))
        return kernels.KERNELS[op].form(self.emit, self.dtype, *tensors)

    def _gather(self, nodes: Sequence[Node]) -> str:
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
                Block(self._gather(part), tuple(part))
                if len(self._blocks[index].nodes) - len(part) > _SPARE_ROWS
                else self._blocks[index]
                for index, part in needed.items()
            ]
            joined = self.emit.op("Concat", *[part.tensor for part in parts], axis=0)
            self._add(joined, [node for part in parts for node in part.nodes])
        places = self._places
        return self._blocks[places[nodes[0]][0]].tensor, [places[node][1] for node in nodes]
