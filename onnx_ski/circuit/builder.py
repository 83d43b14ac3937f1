"""Makes a circuit, or more nodes on top of one. Only rewrites that hold in both readings."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnx_ski.circuit.circuit import FALSE, TRUE, Circuit, Dag, verified_types
from onnx_ski.circuit.operations import OPERATIONS, Array, Node, Type


class Growing(Dag):
    """A DAG in the making, in which an equal term is stored once."""

    def __init__(self, base: Dag | None = None) -> None:
        self.ops: list[str] = list(base.ops) if base else []
        self.args: list[tuple[Node, ...]] = list(base.args) if base else []
        self.data: list[Any] = list(base.data) if base else []
        self.owners: list[str] = list(base.owners) if base else []
        self.owner = ""
        self._known: dict[tuple[str, tuple[Node, ...], Any], Node] = {}

    def node(self, op: str, args: tuple[Node, ...] = (), data: Any = None) -> Node:
        node = self._known.setdefault((op, args, data), len(self.ops))
        if node == len(self.ops):
            self.ops.append(op)
            self.args.append(args)
            self.data.append(data)
            self.owners.append(self.owner)
        return node

    def constant(self, value: float) -> Node:
        # All NaNs are one key, and -0.0 must not stand in for 0.0, to which it hashes.
        return self.node("constant", (), math.nan if value != value else value + 0)


class Builder(Growing):
    """The nodes of `base` keep their numbers, and `base` itself stays as it is."""

    def __init__(self, base: Circuit | None = None) -> None:
        super().__init__(base)
        self.tables: dict[str, Array] = dict(base.tables) if base else {}
        self.precision = base.precision if base else "float32"
        self._types: list[Type] = list(base.types) if base else []
        # Truths with the same entry here never hold together, as a category's values do not.
        self.rivals: dict[Node, str] = {}
        if base is None:
            self.node("true")
            self.node("false")

    def type(self, node: Node) -> Type:
        if node >= len(self._types):
            self._types += verified_types(self, self.tables, self._types)
        return self._types[node]

    def frozen(self) -> Circuit:
        self.type(len(self.ops) - 1)
        return Circuit(
            tuple(self.ops),
            tuple(self.args),
            tuple(self.data),
            tuple(self.owners),
            tuple(self._types),
            dict(self.tables),
            self.precision,
        )

    def table(self, values: Array) -> str:
        name = f"table{len(self.tables) + 1}"
        self.tables[name] = values
        return name

    def is_truth(self, node: Node) -> bool:
        op = self.ops[node]
        if op == "entry":
            return bool(self.tables[self.data[node]].dtype == bool)
        return OPERATIONS[op].gives == "truth"

    def all_of(self, truths: Iterable[Node]) -> Node:
        return self._connect("and", truths, TRUE, FALSE)

    def any_of(self, truths: Iterable[Node]) -> Node:
        return self._connect("or", truths, FALSE, TRUE)

    def _connect(self, op: str, truths: Iterable[Node], neutral: Node, decisive: Node) -> Node:
        operands = set(truths)
        operands.discard(neutral)
        if decisive in operands:
            return decisive
        if len(operands) < 2:
            return operands.pop() if operands else neutral
        return self.node(op, tuple(sorted(operands)))

    def negate(self, truth: Node) -> Node:
        if truth in (TRUE, FALSE):
            return FALSE if truth == TRUE else TRUE
        return self.args[truth][0] if self.ops[truth] == "not" else self.node("not", (truth,))

    def unless(self, truth: Node, exception: Node) -> Node:
        return self.all_of([truth, self.negate(exception)]) if truth != FALSE else FALSE

    def compare(self, op: str, left: Node, right: Node, scale: float | None = None) -> Node:
        """Compare two numbers. `scale` fixes the fuzzy width, which is otherwise calibrated."""
        if op in ("equal", "differ") and left > right:
            left, right = right, left
        return self.node(op, (left, right), scale)

    def calculate(self, op: str, *operands: Node) -> Node:
        if len(operands) == 1 and op in ("sum", "least", "greatest"):
            return operands[0]
        fold = OPERATIONS[op].value
        if fold and all(self.ops[operand] == "constant" for operand in operands):
            with np.errstate(all="ignore"):
                return self.constant(float(fold(*[np.float64(self.data[n]) for n in operands])))
        return self.node(op, operands)

    def minus(self, a: Node, b: Node) -> Node:
        return self.calculate("sum", a, self.calculate("neg", b))

    def times(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self.calculate("mul", x, self.constant(factor))

    def total(self, terms: Iterable[Node]) -> Node:
        return self.calculate(
            "sum", *[t for t in terms if self.value(t) != 0] or [self.constant(0)]
        )

    def highest(self, ranks: Iterable[Node]) -> Node:
        """The greatest of numbers that are never negative or NaN."""
        operands = tuple(sorted({rank for rank in ranks if self.value(rank) != 0}))
        if len(operands) < 2:
            return operands[0] if operands else self.constant(0)
        return self.node("highest", operands)

    def as_number(self, node: Node) -> Node:
        if node in (TRUE, FALSE):
            return self.constant(int(node == TRUE))
        return self.node("count", (node,)) if self.is_truth(node) else node

    def as_truth(self, node: Node) -> Node:
        if self.ops[node] == "count":
            return self.args[node][0]
        return node if self.is_truth(node) else self.node("holds", (node,))

    def select(self, truth: Node, then: Node, otherwise: Node) -> Node:
        if truth == FALSE or then == otherwise:
            return otherwise
        return then if truth == TRUE else self.node("select", (truth, then, otherwise))

    def first(self, cases: Sequence[tuple[Node, Node]]) -> Node:
        """Select the number of the first case whose truth holds crisply, or else the last's."""
        if len(cases) == 1:
            return cases[0][1]
        early, late = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        condition = self.any_of([truth for truth, _ in early])
        return self.select(condition, self.first(early), self.first(late))

    def either(self, truth: Node, then: float, otherwise: float) -> Node:
        return self.select(truth, self.constant(then), self.constant(otherwise))

    def any_before(self, truths: Sequence[Node], block: int = 12) -> list[Node]:
        """For each truth, whether an earlier one holds, in linear size and logarithmic depth."""
        blocks = [truths[start : start + block] for start in range(0, len(truths), block)]
        carried = [FALSE]
        if len(blocks) > 1:
            carried = self.any_before([self.any_of(part) for part in blocks])
        return [
            self.any_of([carry, *part[:position]])
            for carry, part in zip(carried, blocks)
            for position in range(len(part))
        ]

    def rebuilt(self, node: Node, args: Sequence[Node]) -> Node:
        """Give a node's operation on other operands, simplified as far as they allow."""
        op = self.ops[node]
        if tuple(args) == self.args[node]:
            return node
        if op in ("and", "or"):
            return self.all_of(args) if op == "and" else self.any_of(args)
        if op in ("not", "count"):
            return self.negate(args[0]) if op == "not" else self.as_number(args[0])
        if op == "select":
            return self.select(*args)
        if OPERATIONS[op].value:
            return self.calculate(op, *args)
        if op == "weigh" or (op in ("previous", "next", "somewhere") and args[0] == FALSE):
            return args[0]
        values = [self.value(arg) for arg in args]
        if op in _CRISP and None not in values:
            return TRUE if _CRISP[op](*values) else FALSE
        return self.node(op, tuple(args), self.data[node])


_CRISP: dict[str, Any] = {
    "less": np.less,
    "at_most": np.less_equal,
    "equal": np.equal,
    "differ": lambda a, b: a < b or b < a,
    "holds": lambda x: x >= 0.5,
}
