"""The two readings of a circuit: crisp, as Prolog would answer, and fuzzy, as in KINS."""

import math
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np

from onnx_ski.circuit.circuit import COMPARISONS, Circuit, Node
from onnx_ski.lowering.rows import Rows


def crisp_type(circuit: Circuit) -> str:
    """Choose float32 if it holds every feature and constant of the rules, and else float64.

    The choice rests on the rules as a whole, so that guards and reports round alike.
    """
    limits, ops = np.finfo(np.float32), circuit.ops
    smallest, largest = float(limits.tiny), float(limits.max)
    for op, args, data in zip(ops[: circuit.written], circuit.args, circuit.data):
        if op == "constant" and data and math.isfinite(data):
            is_wide = not smallest <= abs(data) <= largest
        elif op == "column":
            is_wide = data.dtype not in ("float16", "float32")
        else:
            # Against a constant a scaled feature is read as it is. Otherwise it is scaled back.
            kinds = [ops[arg] for arg in args]
            is_wide = "unscaled" in kinds and not (op in COMPARISONS and "constant" in kinds)
        if is_wide:
            return "float64"
    return "float32"


class Reading:
    """What the readings share. Each method reads the circuit's operator of the same name."""

    def __init__(self, circuit: Circuit, rows: Rows) -> None:
        self.circuit, self.rows = circuit, rows
        self.read: dict[Node, Node] = {}

    def translate(self, nodes: Iterable[Node]) -> None:
        circuit, read = self.circuit, self.read
        for node in nodes:
            self.rows.owner = circuit.owners[node]
            op = circuit.ops[node]
            method = self.compare if op in COMPARISONS else getattr(self, f"read_{op}")
            # A fuzzy selection's condition is read crisply, and so is missing here.
            read[node] = method(node, *[read.get(arg, -1) for arg in circuit.args[node]])

    def compare(self, node: Node, left: Node, right: Node) -> Node:
        raise NotImplementedError

    def read_true(self, node: Node) -> Node:
        return self.rows.constant(1)

    def read_false(self, node: Node) -> Node:
        return self.rows.constant(0)

    def read_constant(self, node: Node) -> Node:
        return self.rows.constant(self.circuit.data[node])

    def read_column(self, node: Node) -> Node:
        return self.rows.node("column", (), self.circuit.data[node])

    def read_and(self, node: Node, *truths: Node) -> Node:
        return self.rows.connect("min", truths)

    def read_or(self, node: Node, *truths: Node) -> Node:
        return self.rows.connect("max", truths)

    read_highest = read_or

    def read_not(self, node: Node, truth: Node) -> Node:
        return self.rows.complement(truth)

    def read_is_nan(self, node: Node, x: Node) -> Node:
        return self.rows.apply("is_nan", x)

    def read_sum(self, node: Node, *terms: Node) -> Node:
        return self.rows.total(terms)

    def read_neg(self, node: Node, x: Node) -> Node:
        return self.rows.affine(x, -1, 0)

    def read_mul(self, node: Node, a: Node, b: Node) -> Node:
        return self.rows.times(a, b)

    def read_div(self, node: Node, *operands: Node) -> Node:
        return self.rows.apply(self.circuit.ops[node], *operands)

    read_abs = read_least = read_greatest = read_div


class Crisp(Reading):
    """Truths are exactly 0 or 1, and trainable numbers are as written."""

    def read_parameter(self, node: Node, first: Node, *rest: Node) -> Node:
        return first

    read_weigh = read_count = read_parameter

    def read_select(self, node: Node, truth: Node, then: Node, otherwise: Node) -> Node:
        return self.rows.select(truth, then, otherwise)

    def read_holds(self, node: Node, x: Node) -> Node:
        return self.rows.apply("at_most", self.rows.constant(0.5), x)

    def read_unscaled(self, node: Node, z: Node) -> Node:
        """Undo a scaler, and round its error away to the decimals that survive it."""
        rows, (mean, deviation) = self.rows, self.circuit.data[node]
        error = self._scaler_error(node, abs(mean) + 4 * deviation, 4) * deviation
        grid = 10.0 ** -math.ceil(math.log10(2 * error))
        steps = rows.apply("floor", rows.affine(z, deviation * grid, mean * grid + 0.5))
        return rows.apply("div", steps, rows.constant(grid))

    def _scaler_error(self, node: Node, raw: float, scaled: float) -> float:
        """Bound a scaled value's error, if the scaler worked in float32 and then cast it."""
        mean, deviation = self.circuit.data[node]
        stored = self.circuit.data[self.circuit.args[node][0]].dtype
        in_scaler = float(np.finfo(np.float32).eps) * (abs(raw) + abs(mean)) / deviation
        precision = max(float(np.finfo(t).eps) for t in (np.result_type(stored, "f2"), "f4"))
        return float(in_scaler + precision * abs(scaled))

    def compare(self, node: Node, left: Node, right: Node) -> Node:
        rows, op = self.rows, self.circuit.ops[node]
        first, second = self.circuit.args[node]
        # Each side as the least and the greatest number that it may stand for.
        if (constant := rows.value(right)) is not None:
            left, low, high = self._against(first, left, constant)
            lefts, rights = (left, left), (low, high)
        elif (constant := rows.value(left)) is not None:
            right, low, high = self._against(second, right, constant)
            lefts, rights = (low, high), (right, right)
        else:
            lefts, rights = (left, left), (right, right)
        if op == "less":
            return rows.apply("less", lefts[1], rights[0])
        if op == "at_most":
            return rows.apply("at_most", lefts[0], rights[1])
        if op == "differ":
            pairs = (lefts[1], rights[0]), (rights[1], lefts[0])
            return rows.connect("max", [rows.apply("less", *pair) for pair in pairs])
        if lefts[0] == lefts[1] and rights[0] == rights[1]:
            return rows.apply("equal", *sorted((lefts[0], rights[0]), key=rows.varies))
        pairs = (lefts[0], rights[1]), (rights[0], lefts[1])
        return rows.connect("min", [rows.apply("at_most", *pair) for pair in pairs])

    def _against(self, side: Node, row: Node, constant: float) -> tuple[Node, Node, Node]:
        """Put a constant in a feature's own type and units, as the row and the constant's ends."""
        circuit, rows = self.circuit, self.rows
        if circuit.ops[side] == "unscaled" and math.isfinite(constant):
            mean, deviation = circuit.data[side]
            scaled = (constant - mean) / deviation
            error = self._scaler_error(side, constant, scaled)
            column = self.read[circuit.args[side][0]]
            return column, rows.constant(scaled - error), rows.constant(scaled + error)
        if circuit.ops[side] == "column" and circuit.data[side].dtype in ("float16", "float32"):
            with np.errstate(over="ignore", under="ignore"):
                rounded = float(np.dtype(circuit.data[side].dtype).type(constant))
            constant = rounded if rounded and math.isfinite(rounded) else constant
        end = rows.constant(constant)
        return row, end, end


class Fuzzy(Reading):
    """Table 1 of the KINS paper.

    Clipping commutes with min, max and 1 − a, so it waits until a truth is counted or given
    out. A comparison only takes a ramp, which also makes it false on NaN.
    """

    # Each comparison of a with b is η(offset + sign × d), where d is (b − a) / scale or its size.
    TABLE: ClassVar = {
        "less": (0.5, 1),
        "at_most": (1.0, 1),
        "equal": (1.0, -1),
        "differ": (0.0, 1),
    }

    def __init__(
        self, circuit: Circuit, rows: Rows, scales: Mapping[Node, float], is_trained: bool
    ) -> None:
        super().__init__(circuit, rows)
        self.scales, self.is_trained = scales, is_trained
        self.crisp = Crisp(circuit, rows)

    def needs(self, roots: Iterable[Node]) -> list[Node]:
        """Read the conditions of selections crisply, and list the nodes left to read."""
        circuit, seen, conditions = self.circuit, set(roots), list[Node]()
        for node in range(max(seen, default=-1), -1, -1):
            if node in seen:
                is_selection = circuit.ops[node] == "select"
                conditions += circuit.args[node][:is_selection]
                seen.update(circuit.args[node][is_selection:])
        self.crisp.translate(circuit.reachable(conditions))
        return sorted(seen)

    def read_parameter(self, node: Node, written: Node) -> Node:
        index = self.circuit.data[node]
        return self.rows.node("parameter", (), index) if self.is_trained else written

    def read_count(self, node: Node, truth: Node) -> Node:
        return self.rows.clip(truth)

    def read_weigh(self, node: Node, truth: Node, weight: Node) -> Node:
        rows = self.rows
        return rows.complement(rows.times(weight, rows.complement(rows.clip(truth))))

    def read_select(self, node: Node, truth: Node, then: Node, otherwise: Node) -> Node:
        return self.rows.select(self.crisp.read[self.circuit.args[node][0]], then, otherwise)

    def read_holds(self, node: Node, x: Node) -> Node:
        return self.rows.apply("ramp", x)

    def read_least(self, node: Node, *terms: Node) -> Node:
        op = self.circuit.ops[node]
        if len(terms) < 3:
            return self.rows.apply(op, *terms)
        # A reduction takes two nodes however many terms it has, but may pass over a NaN.
        return self.rows.connect("min" if op == "least" else "max", terms)

    read_greatest = read_least

    def read_level(self, node: Node, x: Node) -> Node:
        return self.rows.apply("ramp", self.rows.affine(x, 1 / self.scales.get(node, 1.0), 0.5))

    def read_unscaled(self, node: Node, z: Node) -> Node:
        mean, deviation = self.circuit.data[node]
        return self.rows.affine(z, deviation, mean)

    def compare(self, node: Node, left: Node, right: Node) -> Node:
        rows, op = self.rows, self.circuit.ops[node]
        offset, sign = self.TABLE[op]
        slope = sign / (self.circuit.data[node] or self.scales.get(node, 1.0))
        if left == right:
            return rows.apply("ramp", rows.affine(left, 0, offset))
        if op in ("equal", "differ"):
            pair = sorted((left, right), key=lambda side: not rows.varies(side))
            return rows.apply(
                "ramp", rows.affine(rows.apply("abs", rows.minus(*pair)), slope, offset)
            )
        for x, other, direction in ((right, left, slope), (left, right, -slope)):
            constant = rows.value(other)
            # One step instead of two, while the threshold is too small to swallow the offset.
            if constant is not None and abs(constant * slope) <= 256:
                return rows.apply("ramp", rows.affine(x, direction, offset - constant * direction))
        return rows.apply("ramp", rows.affine(rows.minus(right, left), slope, offset))
