"""The fuzzy reading: Table 1 of the KINS paper.

Clipping commutes with min, max and 1 − a, so it waits until a truth is counted or given out. A
comparison only takes a ramp, which also makes it false on NaN.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.operations import Node
from onnx_ski.lowering.readings import Crisp, Reading, Sources
from onnx_ski.lowering.rows import Rows

# Each comparison of a with b is η(offset + sign × d), where d is (b − a) / scale or its size.
_TABLE = {"less": (0.5, 1), "at_most": (1.0, 1), "equal": (1.0, -1), "differ": (0.0, 1)}
# These have no degrees, so they are read crisply, with all that is below them.
_SHARP = ("missing", "blank", "text_is", "found", "same", "entry", "present")
# With this many thresholds, it is cheaper to scale each feature and clear its NaNs just once.
_MANY_THRESHOLDS = 512


class Fuzzy(Reading):
    def __init__(
        self,
        circuit: Circuit,
        rows: Rows,
        sources: Sources,
        scales: Mapping[Node, float],
        is_trained: bool,
    ) -> None:
        super().__init__(circuit, rows, sources, "float32")
        self.scales, self.is_trained = scales, is_trained
        self.crisp = Crisp(circuit, rows, sources, "float32")
        self._shares_features = False

    def needs(self, roots: Iterable[Node]) -> list[Node]:
        """Read what must be crisp, and list the nodes left to read."""
        circuit, seen, crisp = self.circuit, set(roots), list[Node]()
        for node in range(max(seen, default=-1), -1, -1):
            if node in seen and circuit.ops[node] in _SHARP:
                crisp.append(node)
            elif node in seen:
                is_selection = circuit.ops[node] == "select"
                crisp += circuit.args[node][:is_selection]
                seen.update(circuit.args[node][is_selection:])
        self.crisp.translate(circuit.reachable(crisp))
        counts = Counter(map(circuit.ops.__getitem__, seen))
        thresholds = counts["less"] + counts["at_most"]
        self._shares_features = thresholds >= max(_MANY_THRESHOLDS, 8 * counts["column"])
        return sorted(seen)

    def read_missing(self, node: Node, *operands: Node) -> Node:
        return self.real(self.crisp.read[node])

    read_blank = read_text_is = read_found = read_same = read_entry = read_present = read_missing

    def read_column(self, node: Node) -> Node:
        return self.real(super().read_column(node))

    def read_parameter(self, node: Node, written: Node) -> Node:
        index = self.circuit.data[node]
        return self.rows.typed(self.dtype, "parameter", (), index) if self.is_trained else written

    def read_count(self, node: Node, truth: Node) -> Node:
        return self.rows.clip(truth)

    def read_weigh(self, node: Node, truth: Node, weight: Node) -> Node:
        rows = self.rows
        return rows.complement(rows.times(weight, rows.complement(rows.clip(truth))))

    def read_select(self, node: Node, truth: Node, then: Node, otherwise: Node) -> Node:
        condition = self.crisp.read[self.circuit.args[node][0]]
        return self.rows.select(condition, then, otherwise, self.dtype)

    def read_holds(self, node: Node, x: Node) -> Node:
        return self.rows.apply("ramp", x)

    def read_previous(self, node: Node, truth: Node) -> Node:
        return self.along(node, truth)

    read_next = read_somewhere = read_previous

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
        offset, sign = _TABLE[op]
        slope = sign / (self.circuit.data[node] or self.scales.get(node, 1.0))
        if left == right:
            return rows.apply("ramp", rows.affine(left, 0, offset))
        if op in ("equal", "differ"):
            pair = sorted((left, right), key=lambda side: not rows.extents[side])
            return rows.apply(
                "ramp", rows.affine(rows.apply("abs", rows.minus(*pair)), slope, offset)
            )
        for x, other, direction in ((right, left, slope), (left, right, -slope)):
            constant = rows.value(other)
            # One step instead of two, while the threshold is too small to swallow the offset.
            if constant is not None and abs(constant * slope) <= 256:
                return self._threshold(x, direction, offset - constant * direction)
        return rows.apply("ramp", rows.affine(rows.minus(right, left), slope, offset))

    def _threshold(self, x: Node, slope: float, shift: float) -> Node:
        rows = self.rows
        if not (self._shares_features and rows.extents[x]):
            return rows.apply("ramp", rows.affine(x, slope, shift))
        scaled = rows.affine(x, slope, 0)
        cleared = rows.select(
            rows.apply("is_nan", scaled), rows.constant(-math.inf), scaled, self.dtype
        )
        return rows.affine(cleared, 1, shift)
