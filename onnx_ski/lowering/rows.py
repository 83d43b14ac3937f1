"""The circuit after a reading: plain arithmetic, each node a row with a number for each example.

Constants are folded as nodes are made. Arithmetic is merged only where that rounds the same.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from onnx_ski.circuit.circuit import Dag, Node
from onnx_ski.lowering.kernels import KERNELS, TESTS


class Rows(Dag):
    """Leaves are `column`, `constant` and `parameter`. The other operators are the KERNELS."""

    def __init__(self) -> None:
        super().__init__()
        self._varies: list[bool] = []
        self._is_unit: list[bool] = []

    def varies(self, node: Node) -> bool:
        """Whether the node depends on the example, and not on constants and parameters alone."""
        known = self._varies
        for index in range(len(known), node + 1):
            known.append(
                self.ops[index] == "column" or any(map(known.__getitem__, self.args[index]))
            )
        return known[node]

    def is_unit(self, node: Node) -> bool:
        """Whether the node is plainly within [0, 1], as an equality's truth is."""
        known = self._is_unit
        for index in range(len(known), node + 1):
            op, args = self.ops[index], self.args[index]
            if op == "ramp" and self.ops[args[0]] == "affine":
                (slope, shift), inner = self.data[args[0]], self.ops[self.args[args[0]][0]]
                known.append(shift <= 1 and (slope == 0 or (slope < 0 and inner == "abs")))
            elif op in ("min", "max") or (op == "affine" and self.data[index] == (-1, 1)):
                known.append(all(map(known.__getitem__, args)))
            else:
                known.append(op == "clip" or op in TESTS)
        return known[node]

    def clip(self, x: Node) -> Node:
        return x if self.is_unit(x) else self.apply("clip", x)

    def apply(self, op: str, *operands: Node) -> Node:
        for operand in operands:
            if self.ops[operand] != "constant":
                return self.node(op, operands)
        with np.errstate(all="ignore"):
            values = [np.float64(self.data[operand]) for operand in operands]
            return self.constant(float(KERNELS[op].value(*values)))

    def affine(self, x: Node, slope: float, shift: float) -> Node:
        op = self.ops[x]
        if op == "constant":
            return self.constant(self.data[x] * slope + shift)
        if op == "affine":
            inner_slope, inner_shift = self.data[x]
            if inner_shift == 0 and 1 in (abs(slope), abs(inner_slope)):
                x, slope = self.args[x][0], slope * inner_slope
        return x if slope == 1 and shift == 0 else self.node("affine", (x,), (slope, shift))

    def complement(self, truth: Node) -> Node:
        return self.affine(truth, -1, 1)

    def connect(self, op: str, operands: Iterable[Node]) -> Node:
        """Take the `min` or `max` of numbers, for which NaN is left undefined."""
        distinct = sorted(set(operands))
        varying = [node for node in distinct if self.varies(node)]
        parts = [node for node in distinct if not self.varies(node)]
        if varying:
            parts.append(self.node(op, tuple(varying)) if len(varying) > 1 else varying[0])
        if len(parts) == 1:
            return parts[0]
        return self.apply("least" if op == "min" else "greatest", *parts)

    def total(self, terms: Sequence[Node]) -> Node:
        """Add from left to right, as written."""
        run = [terms[0]]
        for term in terms[1:]:
            if self.varies(term) and self.varies(run[0]):
                run.append(term)
            else:
                run = [self._add(self._run(run), term)]
        return self._run(run)

    def _run(self, terms: list[Node]) -> Node:
        if len(terms) == 2:
            return self._add(*terms)
        return self.node("sum", tuple(terms)) if len(terms) > 1 else terms[0]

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

    def select(self, truth: Node, then: Node, otherwise: Node) -> Node:
        """Choose by a truth that is exactly 0 or 1."""
        if (known := self.value(truth)) is not None:
            return then if known else otherwise
        high, low = self.value(then), self.value(otherwise)
        if high is not None and low is not None:
            with np.errstate(all="ignore"):
                step = np.float32(high) - np.float32(low)
                if float(step + np.float32(low)) == high and float(np.float32(low)) == low:
                    return self.affine(truth, float(step), low)
        return self.node("select", (truth, then, otherwise))
