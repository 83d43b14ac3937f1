"""The crisp reading of a circuit, as Prolog would answer, and what it shares with the fuzzy one."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.keys import Keys
from onnx_ski.circuit.operations import COMPARISONS, SHIFTS, Node
from onnx_ski.circuit.schema import TEXT, Column
from onnx_ski.lowering.rows import Rows


@dataclass(frozen=True)
class Sources:
    """What is known of the tensors that rules read."""

    # Any column, from which a rule that reads nothing takes the size of the batch.
    anchor: Column
    # The width of each tensor that is known to be a plain matrix.
    widths: Mapping[str, int] = field(default_factory=dict)
    # Any column that has the head's positions.
    positions: Column | None = None
    # Finds one of the model's own results, by its operation and its label.
    result: Callable[[str, str | None], Column] | None = None
    # The tensors among `widths` that are blocks already, with the batch last.
    blocks: frozenset[str] = frozenset()


class Reading:
    """Each method reads the circuit's operation of the same name. Numbers are in `dtype`."""

    def __init__(self, circuit: Circuit, rows: Rows, sources: Sources, dtype: str) -> None:
        self.circuit, self.rows, self.sources, self.dtype = circuit, rows, sources, dtype
        self.read: dict[Node, Node] = {}

    def translate(self, nodes: Iterable[Node]) -> None:
        circuit, read = self.circuit, self.read
        for node in nodes:
            self.rows.owner = circuit.owners[node]
            op = circuit.ops[node]
            method = self.compare if op in COMPARISONS else getattr(self, f"read_{op}")
            # What the fuzzy reading takes from the crisp one is missing here.
            read[node] = method(node, *[read.get(arg, -1) for arg in circuit.args[node]])

    def compare(self, node: Node, left: Node, right: Node) -> Node:
        raise NotImplementedError

    def real(self, x: Node) -> Node:
        return self.rows.cast(x, self.dtype)

    def read_true(self, node: Node) -> Node:
        return self.rows.constant(1)

    def read_false(self, node: Node) -> Node:
        return self.rows.constant(0)

    def read_constant(self, node: Node) -> Node:
        return self.rows.constant(self.circuit.data[node])

    def read_column(self, node: Node) -> Node:
        return self.rows.column(self.circuit.data[node])

    def read_and(self, node: Node, *truths: Node) -> Node:
        return self.rows.connect("min", truths)

    def read_or(self, node: Node, *truths: Node) -> Node:
        return self.rows.connect("max", truths)

    def read_highest(self, node: Node, *ranks: Node) -> Node:
        return self.rows.connect("max", map(self.real, ranks))

    def read_not(self, node: Node, truth: Node) -> Node:
        return self.rows.complement(truth)

    def read_sum(self, node: Node, *terms: Node) -> Node:
        return self.rows.total(list(map(self.real, terms)))

    def read_neg(self, node: Node, x: Node) -> Node:
        return self.rows.affine(self.real(x), -1, 0)

    def read_mul(self, node: Node, a: Node, b: Node) -> Node:
        return self.rows.times(self.real(a), self.real(b))

    def read_div(self, node: Node, *operands: Node) -> Node:
        return self.rows.apply(self.circuit.ops[node], *map(self.real, operands))

    read_abs = read_least = read_greatest = read_floor = read_div
    read_log = read_exp = read_sqrt = read_pow = read_div

    def read_mod(self, node: Node, a: Node, b: Node) -> Node:
        rows, a, b = self.rows, self.real(a), self.real(b)
        return rows.minus(a, rows.times(rows.apply("floor", rows.apply("div", a, b)), b))

    def along(self, node: Node, truth: Node) -> Node:
        """Shift a truth along its positions, or ask whether it holds at any. Both take float32."""
        rows, op = self.rows, self.circuit.ops[node]
        if rows.value(truth) is not None:
            return truth  # It is false, since a sequence's truths are joined to its mask.
        operand = (rows.cast(truth, "float32"),)
        return rows.typed("float32", "shift" if op in SHIFTS else op, operand, SHIFTS.get(op))


class Crisp(Reading):
    """Truths are booleans, and trainable numbers are as written."""

    def translate(self, nodes: Iterable[Node]) -> None:
        # One lookup for each column of text serves all the strings that it is compared with.
        nodes, circuit = list(nodes), self.circuit
        self._words: dict[Node, dict[str, int]] = {}
        for node in nodes:
            args = circuit.args[node]
            if (
                circuit.ops[node] in ("text_is", "missing", "blank")
                and circuit.types[args[0]].kind == "text"
            ):
                words = self._words.setdefault(args[0], {})
                words.setdefault(circuit.data[node] or "", len(words) + 1)
        super().translate(nodes)

    def read_parameter(self, node: Node, first: Node, *rest: Node) -> Node:
        return first

    read_weigh = read_parameter

    def read_count(self, node: Node, truth: Node) -> Node:
        return self.real(truth)

    def read_rounded(self, node: Node, x: Node) -> Node:
        return self.real(self.rows.cast(x, self.circuit.data[node]))

    def read_select(self, node: Node, truth: Node, then: Node, otherwise: Node) -> Node:
        return self.rows.select(truth, then, otherwise, self.dtype)

    def read_holds(self, node: Node, x: Node) -> Node:
        return self._test("at_most", self.rows.constant(0.5), x)

    def read_or(self, node: Node, *truths: Node) -> Node:
        rows = self.rows
        for test, nan in (truths, truths[::-1]) if len(truths) == 2 else ():
            if rows.ops[nan] == "is_nan" and rows.ops[test] in ("less", "at_most"):
                others = [rows.value(side) for side in rows.args[test] if side != rows.args[nan][0]]
                if len(others) == 1 and others[0] is not None and not math.isnan(others[0]):
                    # A threshold that is met or unknown is one whose opposite fails.
                    opposite = "less" if rows.ops[test] == "at_most" else "at_most"
                    return rows.complement(rows.apply(opposite, *rows.args[test][::-1]))
        return rows.connect("max", truths)

    def read_missing(self, node: Node, x: Node) -> Node:
        dtype = self.rows.dtypes[x]
        if dtype == TEXT:
            return self.read_text_is(node, x)
        return self.rows.constant(0) if dtype == "int64" else self.rows.apply("is_nan", x)

    read_blank = read_missing

    def read_text_is(self, node: Node, text: Node) -> Node:
        rows, words = self.rows, self._words[self.circuit.args[node][0]]
        if (name := f"words{text}") not in rows.tables:
            rows.tables[name] = np.array(list(words), object)
        index = rows.typed("int64", "find", (text,), Keys(name))
        return rows.apply("equal", rows.constant(words[self.circuit.data[node] or ""]), index)

    def read_find(self, node: Node, subject: Node) -> Node:
        rows, keys = self.rows, self.circuit.data[node]
        table = rows.tables[keys.table]
        if (constant := rows.value(subject)) is not None:
            return rows.constant(int((table == constant) @ np.arange(1, len(table) + 1)))
        return rows.typed("int64", "find", (rows.cast(subject, table.dtype.name),), keys)

    def read_pair(self, node: Node, first: Node, second: Node) -> Node:
        return self.rows.total([self.rows.affine(first, self.circuit.data[node], 0), second])

    def read_entry(self, node: Node, index: Node) -> Node:
        name, kind = self.circuit.data[node], self.circuit.types[node].kind
        if (constant := self.rows.value(index)) is not None:
            return self.rows.constant(self.rows.tables[name][int(constant)].item())
        dtype = {"truth": "bool", "index": "int64"}.get(kind, self.circuit.precision)
        return self.rows.typed(dtype, "entry", (index,), name)

    def read_found(self, node: Node, index: Node) -> Node:
        return self.rows.apply("less", self.rows.constant(0), index)

    def read_same(self, node: Node, first: Node, second: Node) -> Node:
        is_equal = self.rows.apply("equal", first, second)
        return self.rows.connect("min", [is_equal, self.read_found(node, first)])

    def read_probability(self, node: Node) -> Node:
        assert self.sources.result, "only a guard or a probe reads results, and each says where"
        return self.rows.column(
            self.sources.result(self.circuit.ops[node], self.circuit.data[node])
        )

    read_confidence = read_output = read_probability

    def read_predicted(self, node: Node) -> Node:
        return self.read_holds(node, self.read_probability(node))

    def read_present(self, node: Node) -> Node:
        assert self.sources.positions, "the compiler allows this only under a head with positions"
        like = self.rows.column(self.sources.positions)
        return self.rows.typed("bool", "spread", (self.rows.constant(1), like), "bool")

    def read_previous(self, node: Node, truth: Node) -> Node:
        return self.rows.cast(self.along(node, truth), "bool")

    read_next = read_somewhere = read_previous

    def read_unscaled(self, node: Node, z: Node) -> Node:
        """Undo a scaler, and round its error away to the decimals that survive it."""
        rows, (mean, deviation) = self.rows, self.circuit.data[node]
        error = self._scaler_error(node, abs(mean) + 4 * deviation, 4) * deviation
        grid = 10.0 ** -math.ceil(math.log10(2 * error))
        steps = rows.apply("floor", rows.affine(self.real(z), deviation * grid, mean * grid + 0.5))
        return rows.apply("div", steps, rows.constant(grid))

    def _scaler_error(self, node: Node, raw: float, scaled: float) -> float:
        """Bound a scaled value's error, if the scaler worked in float32 and then cast it."""
        mean, deviation = self.circuit.data[node]
        stored = self.circuit.data[self.circuit.args[node][0]].dtype
        in_scaler = float(np.finfo(np.float32).eps) * (abs(raw) + abs(mean)) / deviation
        precision = max(float(np.finfo(t).eps) for t in (np.result_type(stored, "f2"), "f4"))
        return float(in_scaler + precision * abs(scaled))

    def compare(self, node: Node, left: Node, right: Node) -> Node:
        rows, op, test = self.rows, self.circuit.ops[node], self._test
        first, second = self.circuit.args[node]
        # Each side as the least and the greatest number that it may stand for.
        if (constant := rows.value(right)) is not None:
            left, low, high = self._against(first, left, constant)
            lefts, rights = (left, left), (low, high)
        elif (constant := rows.value(left)) is not None:
            right, low, high = self._against(second, right, constant)
            lefts, rights = (low, high), (right, right)
        else:
            lefts, rights = (self.real(left),) * 2, (self.real(right),) * 2
        if op == "less":
            return test("less", lefts[1], rights[0])
        if op == "at_most":
            return test("at_most", lefts[0], rights[1])
        if op == "differ":
            return rows.connect(
                "max", [test("less", lefts[1], rights[0]), test("less", rights[1], lefts[0])]
            )
        if lefts[0] == lefts[1] and rights[0] == rights[1]:
            return test("equal", *sorted((lefts[0], rights[0]), key=rows.extents.__getitem__))
        return rows.connect(
            "min", [test("at_most", lefts[0], rights[1]), test("at_most", rights[0], lefts[1])]
        )

    def _test(self, op: str, left: Node, right: Node) -> Node:
        """Compare. Whole numbers meet a whole constant, so that they stay exact at any size."""
        rows = self.rows
        if "int64" not in (rows.dtypes[left], rows.dtypes[right]):
            return rows.apply(op, left, right)
        is_low = rows.value(left) is not None
        constant = rows.data[left if is_low else right]
        if not -(2**63) < constant < 2**63 - 1:
            return rows.apply(op, *[rows.constant(rows.value(side) or 0) for side in (left, right)])
        if op == "equal":
            return rows.apply(op, left, right) if constant == int(constant) else rows.constant(0)
        if is_low:
            below = math.floor(constant) if op == "less" else math.ceil(constant) - 1
            return rows.apply("less", rows.constant(below), right)
        above = math.ceil(constant) if op == "less" else math.floor(constant) + 1
        return rows.apply("less", left, rows.constant(above))

    def _against(self, side: Node, row: Node, constant: float) -> tuple[Node, Node, Node]:
        """Put a constant in a feature's own type and units, as the row and the constant's ends."""
        circuit, rows = self.circuit, self.rows
        if circuit.ops[side] == "unscaled" and math.isfinite(constant):
            mean, deviation = circuit.data[side]
            scaled = (constant - mean) / deviation
            error = self._scaler_error(side, constant, scaled)
            column = self.read[circuit.args[side][0]]
            column = column if rows.dtypes[column] == "float64" else self.real(column)
            return column, rows.constant(scaled - error), rows.constant(scaled + error)
        if rows.ops[row] == "column" and rows.dtypes[row] == "float32":
            with np.errstate(over="ignore", under="ignore"):
                rounded = float(np.dtype(rows.data[row].dtype).type(constant))
            if rounded and math.isfinite(rounded):
                constant = rounded
            elif constant:
                row = self.real(row)
        end = rows.constant(constant)
        return row, end, end
