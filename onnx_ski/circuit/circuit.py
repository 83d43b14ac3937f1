"""One shared DAG of typed operations, in which an equal term is stored once.

A node is an index, and its operands have smaller indices, so index order is evaluation order.
Only rewrites that hold in both readings are made here.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Node = int

COMPARISONS = frozenset({"less", "at_most", "equal", "differ"})
TRUTHS = COMPARISONS | {"true", "false", "and", "or", "not", "holds", "is_nan", "weigh", "level"}

# Every arithmetic operator, with its value on constants.
ARITHMETIC: dict[str, Any] = {
    "sum": lambda *terms: np.add.accumulate(terms)[-1],
    "neg": np.negative,
    "mul": np.multiply,
    "div": np.divide,
    "abs": np.abs,
    "least": lambda *terms: np.min(terms),
    "greatest": lambda *terms: np.max(terms),
}


class Dag:
    """Nodes as parallel lists: an operator, its operands, and data such as a constant's value."""

    def __init__(self) -> None:
        self.ops: list[str] = []
        self.args: list[tuple[Node, ...]] = []
        self.data: list[Any] = []
        # The predicate that each node was made for, which names it in a model viewer.
        self.owners: list[str] = []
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

    def value(self, node: Node) -> float | None:
        """Give a constant's value, and None for any other node."""
        return self.data[node] if self.ops[node] == "constant" else None

    def reachable(self, roots: Iterable[Node]) -> list[Node]:
        """List the roots and all that they read, in evaluation order."""
        seen = set(roots)
        stack = list(seen)
        while stack:
            for operand in self.args[stack.pop()]:
                if operand not in seen:
                    seen.add(operand)
                    stack.append(operand)
        return sorted(seen)


class Circuit(Dag):
    """The rules' logic, before a reading gives it numbers.

    Numbers: `constant`, `column`, `unscaled`, `parameter`, `count` (a truth as a number),
    `select`, `highest` and the ARITHMETIC.
    Truths: the TRUTHS, where `holds` is a bare number as a goal,
    `weigh` is a goal with a trainable weight, and `level` squeezes a number into [0, 1].
    """

    def __init__(self) -> None:
        super().__init__()
        self.true = self.node("true")
        self.false = self.node("false")
        # Truths with the same entry here never hold together, as a category's values do not.
        self.rivals: dict[Node, str] = {}
        # How many nodes the rules themselves made. Guards and analyses add more.
        self.written = 0

    def is_truth(self, node: Node) -> bool:
        return self.ops[node] in TRUTHS

    def all_of(self, truths: Iterable[Node]) -> Node:
        return self._connect("and", truths, self.true, self.false)

    def any_of(self, truths: Iterable[Node]) -> Node:
        return self._connect("or", truths, self.false, self.true)

    def _connect(self, op: str, truths: Iterable[Node], neutral: Node, decisive: Node) -> Node:
        operands = set(truths)
        operands.discard(neutral)
        if decisive in operands:
            return decisive
        if len(operands) < 2:
            return operands.pop() if operands else neutral
        return self.node(op, tuple(sorted(operands)))

    def negate(self, truth: Node) -> Node:
        if truth in (self.true, self.false):
            return self.false if truth == self.true else self.true
        return self.args[truth][0] if self.ops[truth] == "not" else self.node("not", (truth,))

    def compare(self, op: str, left: Node, right: Node, scale: float | None = None) -> Node:
        """Compare two numbers. `scale` fixes the fuzzy width, which is otherwise calibrated."""
        if op in ("equal", "differ") and left > right:
            left, right = right, left
        return self.node(op, (left, right), scale)

    def calculate(self, op: str, *operands: Node) -> Node:
        if len(operands) == 1 and op in ("sum", "least", "greatest"):
            return operands[0]
        if all(self.ops[operand] == "constant" for operand in operands):
            with np.errstate(all="ignore"):
                values = [np.float64(self.data[operand]) for operand in operands]
                return self.constant(float(ARITHMETIC[op](*values)))
        return self.node(op, operands)

    def highest(self, ranks: Iterable[Node]) -> Node:
        """The greatest of numbers that are never negative or NaN, which lowers as `or` does."""
        operands = tuple(sorted(set(ranks) - {self.constant(0)})) or (self.constant(0),)
        return operands[0] if len(operands) == 1 else self.node("highest", operands)

    def as_number(self, node: Node) -> Node:
        if node in (self.true, self.false):
            return self.constant(int(node == self.true))
        return self.node("count", (node,)) if self.is_truth(node) else node

    def as_truth(self, node: Node) -> Node:
        if self.ops[node] == "count":
            return self.args[node][0]
        return node if self.is_truth(node) else self.node("holds", (node,))

    def first(self, cases: Sequence[tuple[Node, Node]]) -> Node:
        """Select the number of the first case whose truth holds crisply, or else the last's."""
        if len(cases) == 1:
            return cases[0][1]
        early, late = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        condition = self.any_of([truth for truth, _ in early])
        then, otherwise = self.first(early), self.first(late)
        if condition == self.false or then == otherwise:
            return otherwise
        return then if condition == self.true else self.node("select", (condition, then, otherwise))

    def either(self, truth: Node, then: float, otherwise: float) -> Node:
        return self.first([(truth, self.constant(then)), (self.true, self.constant(otherwise))])

    def any_before(self, truths: Sequence[Node], block: int = 12) -> list[Node]:
        """For each truth, whether an earlier one holds, in linear size and logarithmic depth."""
        blocks = [truths[start : start + block] for start in range(0, len(truths), block)]
        carried = [self.false]
        if len(blocks) > 1:
            carried = self.any_before([self.any_of(part) for part in blocks])
        return [
            self.any_of([carry, *part[:position]])
            for carry, part in zip(carried, blocks)
            for position in range(len(part))
        ]
