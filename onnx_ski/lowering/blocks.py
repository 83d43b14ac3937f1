"""Emits groups of rows as tensors of shape [rows, batch].

The batch is the last axis because gathering along the first copies whole rows, which is many
times faster than gathering single numbers along the last.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array, Node
from onnx_ski.errors import listing
from onnx_ski.graph.emitter import Emitter, indices
from onnx_ski.lowering import kernels
from onnx_ski.lowering.readings import Sources
from onnx_ski.lowering.rows import Rows
from onnx_ski.lowering.schedule import Operands, flattened, schedule

# Copying this many rows in vain costs about as much as one more node.
_SPARE_ROWS = 24
# The same for computing rows in vain, which later groups may then have to copy too.
_IDLE_ROWS = 4
_ONE_OPERAND = ("abs", "affine", "cast", "clip", "is_nan", "not", "ramp")
# In a large group, each row meets this many constants at once, and is not copied for each.
# A large reduction is first joined from this many parts, since onnxruntime reduces slowly.
_FAN, _LARGE = 8, 256
# Up to this many rows, it is worth emitting both schedules to see which takes fewer nodes.
_SMALL = 3_000
_JOINS = {("min", True): "And", ("max", True): "Or", ("min", False): "Min", ("max", False): "Max"}


class Block(NamedTuple):
    tensor: str
    nodes: tuple[Node | None, ...]


def emit_rows(
    emit: Emitter,
    rows: Rows,
    outputs: Sequence[Sequence[Node]],
    sources: Sources,
    numbers: str = "",
    is_exact: bool = False,
) -> list[str]:
    """Emit all that the outputs need, and give a tensor of shape [rows, batch] for each."""
    operands = flattened(rows, [node for output in outputs for node in output])

    def emitted(into: Emitter, is_late: bool) -> list[str]:
        blocks = Blocks(into, rows, is_exact)
        blocks.read_leaves(operands, sources, numbers)
        for group in schedule(rows, operands, is_late):
            blocks.compute(group, operands)
        return [blocks.gather(output) for output in outputs]

    def node_count(is_late: bool) -> int:
        draft = Emitter(emit.opset)
        emitted(draft, is_late)
        return len(draft.nodes)

    is_small = len(operands) + sum(map(len, rows.tables.values())) < _SMALL
    return emitted(emit, is_small and min(False, True, key=node_count))


def _padded(stacks: list[tuple[Node, ...]], width: int) -> list[tuple[Node, ...]]:
    """Repeating an operand changes no minimum or maximum."""
    return [(*args, *args[:1] * (width - len(args))) for args in stacks]


class Blocks:
    def __init__(self, emit: Emitter, rows: Rows, is_exact: bool) -> None:
        self.emit, self.rows, self._is_exact = emit, rows, is_exact
        self._blocks: list[Block] = []
        self._places: dict[Node, tuple[int, int]] = {}
        self._gathered: dict[tuple[Node | None, ...], str] = {}
        self._stacked: dict[tuple[int, ...], str] = {}
        # Rows that are made only when read, and in the reader's order, which saves copying them.
        self._deferred: dict[Node, Node] = {}

    def read_leaves(self, operands: Operands, sources: Sources, numbers: str) -> None:
        rows, emit = self.rows, self.emit
        columns: dict[tuple[str, str], list[Node]] = defaultdict(list)
        for node in operands:
            if rows.ops[node] == "column":
                columns[rows.data[node].tensor, rows.data[node].along].append(node)
        emit.doc = "features"
        for (tensor, along), nodes in columns.items():
            if along:
                self._read_along(tensor, nodes, along)
            elif tensor in sources.blocks:
                wanted = {rows.data[node].position: node for node in nodes}
                block = emit.cast(tensor, rows.data[nodes[0]].dtype, rows.dtypes[nodes[0]])
                self._add(block, [wanted.get(row) for row in range(sources.widths[tensor])])
            else:
                self._read(tensor, nodes, sources.widths.get(tensor))
        if trained := [node for node in operands if rows.ops[node] == "parameter"]:
            picked = emit.op("Gather", numbers, indices(*[rows.data[n] for n in trained]))
            self._add(picked if rows.rank == 2 else emit.reshape(picked, 0, 1, 1), trained)

    def compute(self, group: list[Node], operands: Operands) -> None:
        rows, op = self.rows, self.rows.ops[group[0]]
        self.emit.doc = listing(dict.fromkeys([rows.owners[node] for node in group]))
        # In the order of their operands, a group often reads a block just as it lies.
        group.sort(key=lambda node: self._places.get(operands[node][0], (0, 0)))
        if op in kernels.REDUCTIONS:
            return self._reduce(group, [operands[node] for node in group])
        if len(group) >= _LARGE and op == "affine":
            return self._deferred.update(dict.fromkeys(group, group[0]))
        if len(group) >= _LARGE and op in kernels.TESTS and self._fan_out(group, operands):
            return None
        if op in _ONE_OPERAND:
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
        slots = [
            self.gather(slot, self._source(group[0])) for slot in zip(*[operands[n] for n in group])
        ]
        return self._add(self._operate(group, slots), group)

    def _fan_out(self, group: list[Node], operands: Operands) -> bool:
        """Meet a few rows with many constants by broadcasting, if that is what the group does."""
        rows, first = self.rows, operands[group[0]]
        slots = [slot for slot, arg in enumerate(first) if rows.ops[arg] != "constant"]
        if len(slots) > 1 or rows.rank > 2:
            return False
        by_source: dict[Node, list[Node]] = defaultdict(list)
        for node in group:
            by_source[operands[node][slots[0]]].append(node)
        fans = [
            own[at : at + _FAN] for own in by_source.values() for at in range(0, len(own), _FAN)
        ]
        if 2 * len(fans) * _FAN > 3 * len(group):
            return False
        padded = [node for fan in fans for node in (*fan, *fan[:1] * (_FAN - len(fan)))]
        tensor, positions = self._pool([operands[fan[0]][slots[0]] for fan in fans])
        tensors = [
            self.emit.op("Gather", tensor, np.array(positions, np.int64)[:, None])
            if slot in slots
            else self.emit.constant(
                self._column(
                    [rows.data[operands[n][slot]] for n in padded], self._source(group[0]), _FAN
                )
            )
            for slot in range(len(first))
        ]
        self._add(self.emit.reshape(self._operate(padded, tensors), len(padded), -1), padded)
        return True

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
        elif self._is_exact and not tensor.startswith(emit.prefix):
            # A quantiser would give a Transpose the eight bits that it made for the host's layer.
            tensor = emit.op("Flatten", tensor)
        tensor = emit.op(
            "Transpose", emit.cast(tensor, data[nodes[0]].dtype, self.rows.dtypes[nodes[0]])
        )
        tensor = tensor if self.rows.rank == 2 else emit.reshape(tensor, 0, 0, 1)
        self._add(tensor, [wanted.get(position) for position in positions])

    def _read_along(self, tensor: str, nodes: list[Node], along: str) -> None:
        """Turn columns with a value at each position into rows, the positions on one axis."""
        emit, columns = self.emit, [self.rows.data[node] for node in nodes]
        if along != "whole":
            picked = indices(*[column.position for column in columns])
            tensor = emit.op("Gather", tensor, picked, axis=1 if along == "first" else -1)
        tensor = emit.cast(tensor, columns[0].dtype, self.rows.dtypes[nodes[0]])
        if along == "last":
            tensor = emit.op("Transpose", emit.reshape(tensor, 0, -1, len(nodes)), perm=[2, 0, 1])
        else:
            tensor = emit.op("Transpose", emit.reshape(tensor, 0, len(nodes), -1), perm=[1, 0, 2])
        self._add(tensor, nodes)

    def _column(self, values: Sequence[float], dtype: str, fan: int = 0) -> Array:
        with np.errstate(over="ignore"):
            column = np.array(values, np.int64 if dtype == "int64" else np.float64).astype(dtype)
        return (
            column.reshape(-1, fan, 1) if fan else column.reshape(-1, *[1] * (self.rows.rank - 1))
        )

    def _source(self, node: Node) -> str:
        """The type of a node's operands, which its constants take."""
        rows = self.rows
        if rows.ops[node] in ("select", "spread"):
            return rows.dtypes[node]
        return next(filter(None, [rows.dtypes[arg] for arg in rows.args[node]]))

    def _reduce(self, group: list[Node], stacks: list[tuple[Node, ...]]) -> None:
        node, width = group[0], max(map(len, stacks))
        is_large = self.rows.ops[node] != "sum" and len(group) * width >= _LARGE
        if is_large or (width == 2 and self.rows.dtypes[node] == "bool"):
            return self._add(self._joined(node, stacks, width), group)
        # onnxruntime takes a slow path for a lone stack, so a short one is quicker twice.
        is_lone = len(group) == 1 and width <= _IDLE_ROWS
        padded = [arg for args in _padded(stacks, width) * (1 + is_lone) for arg in args]
        if (key := (width, *padded)) not in self._stacked:
            tensor, positions = self._pool(padded)
            places = np.array(positions, np.int64).reshape(-1, width)
            self._stacked[key] = self.emit.op("Gather", tensor, places)
        return self._add(self._reduced(node, self._stacked[key]), [*group, *[None] * is_lone])

    def _reduced(self, node: Node, stacked: str) -> str:
        reduce = self.emit.connect if self.rows.dtypes[node] == "bool" else self.emit.reduce
        return reduce(kernels.REDUCTIONS[self.rows.ops[node]], stacked, [1])

    def _joined(self, node: Node, stacks: list[tuple[Node, ...]], width: int) -> str:
        """Cut each stack into a few parts, join those elementwise, and reduce what is left."""
        emit, join = self.emit, _JOINS[self.rows.ops[node], self.rows.dtypes[node] == "bool"]
        depth = ceil(width / _FAN)
        slots = list(zip(*_padded(stacks, depth * ceil(width / depth))))
        if made := [arg for slot in slots for arg in slot if arg not in self._deferred]:
            self._pool(made)
        joined = ""
        for at in range(0, len(slots), depth):
            part = self.gather([arg for slot in slots[at : at + depth] for arg in slot])
            joined = emit.op(join, joined, part) if joined else part
        if depth == 1:
            return joined
        places = np.arange(depth * len(stacks), dtype=np.int64).reshape(depth, -1).T
        return self._reduced(node, emit.op("Gather", joined, places))

    def _operate(self, group: list[Node], tensors: list[str]) -> str:
        rows, node = self.rows, group[0]
        if rows.ops[node] == "affine":
            slopes, shifts = [
                self._column(x, rows.dtypes[node]) for x in zip(*[rows.data[n] for n in group])
            ]
            return kernels.affine(self.emit, tensors[0], slopes, shifts)
        types = self._source(node), rows.dtypes[node]
        call = kernels.Call(self.emit, rows.tables, rows.rank, *types, rows.data[node])
        return kernels.KERNELS[rows.ops[node]].form(call, *tensors)

    def gather(self, nodes: Sequence[Node], dtype: str = "") -> str:
        """Give these rows as one tensor. Constants take the type `dtype`."""
        key = tuple(nodes)
        if self.rows.ops[nodes[0]] == "constant":
            return self.emit.constant(self._column([self.rows.data[node] for node in nodes], dtype))
        if key not in self._gathered:
            tensor, positions = self._pool(nodes)
            if key not in self._gathered:
                self._gathered[key] = self.emit.op("Gather", tensor, np.array(positions, np.int64))
        return self._gathered[key]

    def _make_deferred(self, nodes: Sequence[Node]) -> None:
        groups: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            if node in self._deferred:
                groups[self._deferred[node]].append(node)
        # Making some rows again is quicker than fetching them from where another reader had them.
        for own in [own for own in groups.values() if not self._places.keys() >= set(own)]:
            self._add(self._operate(own, [self.gather([self.rows.args[n][0] for n in own])]), own)

    def _pool(self, nodes: Sequence[Node]) -> tuple[str, list[int]]:
        """Find or make one tensor that holds all the nodes, and give their places in it."""
        self._make_deferred(nodes)
        needed: dict[int, list[Node]] = defaultdict(list)
        for node in dict.fromkeys(nodes):
            needed[self._places[node][0]].append(node)
        if len(needed) > 1:
            parts = [
                Block(self.gather(part), tuple(part))
                if len(self._blocks[index].nodes) - len(part) > max(_SPARE_ROWS, len(part))
                else self._blocks[index]
                for index, part in needed.items()
            ]
            joined = self.emit.op("Concat", *[part.tensor for part in parts], axis=0)
            self._add(joined, [node for part in parts for node in part.nodes])
        places = self._places
        return self._blocks[places[nodes[0]][0]].tensor, [places[node][1] for node in nodes]
