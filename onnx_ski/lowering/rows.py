"""The circuit after a reading: plain arithmetic, each node a row with a value for each example.

Constants are folded as nodes are made. Arithmetic is merged only where that rounds the same.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from onnx_ski.circuit.builder import Growing
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.schema import TEXT, Column
from onnx_ski.lowering.kernels import KERNELS, TESTS

# How far a row extends. Each sequence's positions get a number of their own, above these.
FIXED, BY_EXAMPLE = 0, 1


def row_type(dtype: str) -> str:
    """The type in which a column is read: the narrowest of four that holds it exactly."""
    return dtype if dtype in (TEXT, "float64") else "float32" if "float" in dtype else "int64"


class Rows(Growing):
    """Leaves are `column`, `constant` and `parameter`. The other operators are the KERNELS.

    A constant has no type of its own, and takes that of whatever it meets.
    """

    def __init__(self, tables: Mapping[str, Array]) -> None:
        super().__init__()
        self.tables = dict(tables)
        self.dtypes: list[str] = []
        self.extents: list[int] = []
        self._sequences: dict[str, int] = {}
        self._is_unit: list[bool] = []

    def typed(self, dtype: str, op: str, args: tuple[Node, ...] = (), data: Any = None) -> Node:
        node = self.node(op, args, data)
        if node == len(self.dtypes):
            self.dtypes.append(dtype)
            extent = max(map(self.extents.__getitem__, args)) if args else FIXED
            self.extents.append(BY_EXAMPLE if op == "somewhere" else extent)
        return node

    def constant(self, value: float) -> Node:
        node = super().constant(value)
        if node == len(self.dtypes):
            self.dtypes.append("")
            self.extents.append(FIXED)
        return node

    def column(self, column: Column) -> Node:
        node = self.typed(row_type(column.dtype), "column", (), column)
        sequences = self._sequences
        along = sequences.setdefault(column.tensor, len(sequences) + 1) if column.along else 0
        self.extents[node] = BY_EXAMPLE + along
        return node

    @property
    def rank(self) -> int:
        """The axes of a block: rows, examples and, if any row has them, positions."""
        return 3 if self._sequences else 2

    def is_unit(self, node: Node) -> bool:
        """Whether the node is plainly within [0, 1], as an equality's truth is."""
        known = self._is_unit
        for index in range(len(known), node + 1):
            op, args = self.ops[index], self.args[index]
            if op == "ramp" and self.ops[args[0]] == "affine":
                (slope, shift), inner = self.data[args[0]], self.ops[self.args[args[0]][0]]
                known.append(shift <= 1 and (slope == 0 or (slope < 0 and inner == "abs")))
            elif op in ("min", "max", "cast", "spread", "shift", "somewhere") or (
                op == "affine" and self.data[index] == (-1, 1)
            ):
                known.append(all(map(known.__getitem__, args)))
            else:
                known.append(op == "clip" or self.dtypes[index] == "bool")
        return known[node]

    def clip(self, x: Node) -> Node:
        return x if self.is_unit(x) else self.apply("clip", x)

    def apply(self, op: str, *operands: Node) -> Node:
        for operand in operands:
            if dtype := self.dtypes[operand]:
                return self.typed("bool" if op in TESTS else dtype, op, operands)
        fold = KERNELS[op].value
        assert fold, f"{op} is never applied to constants"
        with np.errstate(all="ignore"):
            return self.constant(float(fold(*[np.float64(self.data[n]) for n in operands])))

    def cast(self, x: Node, dtype: str) -> Node:
        if self.dtypes[x] in ("", dtype):
            return x
        if self.ops[x] == "cast" and self.dtypes[self.args[x][0]] == dtype == "bool":
            return self.args[x][0]
        return self.typed(dtype, "cast", (x,), dtype)

    def affine(self, x: Node, slope: float, shift: float) -> Node:
        op = self.ops[x]
        if op == "constant":
            return self.constant(self.data[x] * slope + shift)
        if op == "affine":
            inner_slope, inner_shift = self.data[x]
            if inner_shift == 0 and 1 in (abs(slope), abs(inner_slope)):
                x, slope = self.args[x][0], slope * inner_slope
        if slope == 1 and shift == 0:
            return x
        return self.typed(self.dtypes[x], "affine", (x,), (slope, shift))

    def complement(self, truth: Node) -> Node:
        if self.dtypes[truth] != "bool":
            return self.affine(truth, -1, 1)
        return self.args[truth][0] if self.ops[truth] == "not" else self.apply("not", truth)

    def connect(self, op: str, operands: Iterable[Node]) -> Node:
        """Take the `min` or `max` of booleans, or of numbers, for which NaN is left undefined."""
        distinct, extents = sorted(set(operands)), self.extents
        is_crisp = "bool" in map(self.dtypes.__getitem__, distinct)
        if is_crisp:
            decisive = int(op == "max")
            if any(self.data[node] == decisive for node in distinct if not extents[node]):
                return self.constant(decisive)
            distinct = [node for node in distinct if extents[node]]
            if len(distinct) > 1 and all(self.ops[node] == "not" for node in distinct):
                inner = [self.args[node][0] for node in distinct]
                return self.complement(self.connect("min" if decisive else "max", inner))
        parts: list[Node] = []
        for extent, group in groupby(
            sorted(distinct, key=extents.__getitem__), extents.__getitem__
        ):
            alike = tuple(group)
            is_stacked = extent and len(alike) > 1
            parts += [self.typed(self.dtypes[alike[0]], op, alike)] if is_stacked else alike
        if not is_crisp and len(parts) > 1:
            return self.apply("least" if op == "min" else "greatest", *parts)
        while len(parts) > 1:
            parts.append(self.apply("and" if op == "min" else "or", parts.pop(), parts.pop()))
        return parts[0]

    def total(self, terms: Sequence[Node]) -> Node:
        """Add from left to right, as written."""
        run = [terms[0]]
        for term in terms[1:]:
            if self.extents[term] == self.extents[run[0]] != FIXED:
                run.append(term)
            else:
                run = [self._add(self._run(run), term)]
        return self._run(run)

    def _run(self, terms: list[Node]) -> Node:
        if len(terms) == 2:
            return self._add(*terms)
        return self.typed(self.dtypes[terms[0]], "sum", tuple(terms)) if terms[1:] else terms[0]

    def _add(self, a: Node, b: Node) -> Node:
        for x, y in ((a, b), (b, a)):
            if (shift := self.value(y)) is not None:
                return self.affine(x, 1, shift)
        if self.ops[b] == "affine" and self.data[b] == (-1, 0):
            return self.apply("sub", a, self.args[b][0])
        return self.apply("add", a, b)

    def minus(self, a: Node, b: Node) -> Node:
        return self._add(a, self.affine(b, -1, 0))

    def times(self, a: Node, b: Node) -> Node:
        for x, y in ((a, b), (b, a)):
            if (slope := self.value(y)) is not None:
                return self.affine(x, slope, 0)
        return self.apply("mul", a, b)

    def select(self, truth: Node, then: Node, otherwise: Node, dtype: str) -> Node:
        if (known := self.value(truth)) is not None:
            return then if known else otherwise
        if self.ops[truth] == "not":
            truth, then, otherwise = self.args[truth][0], otherwise, then
        operands = truth, self.cast(then, dtype), self.cast(otherwise, dtype)
        return self.typed(dtype, "select", operands, dtype)
