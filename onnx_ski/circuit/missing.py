"""What a truth could be, and what it must be, whatever its missing values are.

Each goal is judged by itself, as in Kleene's logic. A number that counts goals, selects between
values or comes from a table is judged by the range that it could have.
"""

import math

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import COMPARISONS, Node, Stage

_MONOTONE = ("and", "or", "previous", "next", "somewhere")
_BOUNDED = ("count", "select", "entry", "abs", "least", "greatest")


class Doubts:
    def __init__(self, circuit: Builder) -> None:
        self.circuit = circuit
        self._truths: dict[tuple[Node, bool], Node] = {}
        self._ends: dict[tuple[Node, bool], Node] = {}
        self._unknown: dict[Node, Node] = {}

    def possibly(self, truth: Node) -> Node:
        return self._truth(truth, True)

    def certainly(self, truth: Node) -> Node:
        return self._truth(truth, False)

    def _truth(self, node: Node, is_hopeful: bool) -> Node:
        if not self.circuit.type(node).may_be_missing:
            return node
        if (node, is_hopeful) not in self._truths:
            self._truths[node, is_hopeful] = self._read(node, is_hopeful)
        return self._truths[node, is_hopeful]

    def _read(self, node: Node, is_hopeful: bool) -> Node:
        circuit = self.circuit
        op, args = circuit.ops[node], circuit.args[node]
        if op in _MONOTONE:
            return circuit.rebuilt(node, [self._truth(arg, is_hopeful) for arg in args])
        if op == "not":
            return circuit.negate(self._truth(args[0], not is_hopeful))
        if op == "weigh":
            return self._truth(args[0], is_hopeful)
        if op in ("missing", "blank"):
            return node if op == "missing" else FALSE
        if op == "holds":
            op, args = "at_most", (circuit.constant(0.5), args[0])
        if op in COMPARISONS and not is_hopeful and self._is_threshold(*args):
            return node
        unknown = circuit.any_of([self.unknown(arg) for arg in args])
        if op in COMPARISONS and any(circuit.ops[n] in _BOUNDED for n in circuit.reachable(args)):
            in_range = circuit.all_of([unknown, self._in_range(op, args, is_hopeful)])
            return circuit.any_of([circuit.unless(node, unknown), in_range])
        return circuit.any_of([node, unknown]) if is_hopeful else circuit.unless(node, unknown)

    def _is_threshold(self, left: Node, right: Node) -> bool:
        circuit = self.circuit
        for side, other in ((left, right), (right, left)):
            if (constant := circuit.value(other)) is not None and constant == constant:
                return circuit.ops[side] in ("column", "unscaled", "probability", "confidence")
        return False

    def unknown(self, node: Node) -> Node:
        """Whether a value reads one that is missing."""
        circuit = self.circuit
        if not circuit.type(node).may_be_missing:
            return FALSE
        if node not in self._unknown:
            if circuit.is_truth(node):
                found = circuit.unless(self.possibly(node), self.certainly(node))
            elif circuit.ops[node] == "select":
                condition, then, otherwise = circuit.args[node]
                taken = circuit.all_of([condition, self.unknown(then)])
                left = circuit.unless(self.unknown(otherwise), condition)
                found = circuit.any_of([self.unknown(condition), taken, left])
            elif circuit.args[node] or circuit.type(node).stage == Stage.ANSWERS:
                found = circuit.any_of([self.unknown(arg) for arg in circuit.args[node]])
            else:
                found = circuit.node("missing", (node,))
            self._unknown[node] = found
        return self._unknown[node]

    def _in_range(self, op: str, sides: tuple[Node, ...], is_hopeful: bool) -> Node:
        circuit, (left, right) = self.circuit, sides

        def ordered(op: str, low: Node, high: Node) -> Node:
            return circuit.compare(op, self._end(low, not is_hopeful), self._end(high, is_hopeful))

        if op == "equal":
            return circuit.all_of(
                [ordered("at_most", left, right), ordered("at_most", right, left)]
            )
        if op == "differ":
            return circuit.any_of([ordered("less", left, right), ordered("less", right, left)])
        return ordered(op, left, right)

    def _end(self, node: Node, is_upper: bool) -> Node:
        """The greatest or the least that a number could be."""
        if not self.circuit.type(node).may_be_missing:
            return node
        if (node, is_upper) not in self._ends:
            self._ends[node, is_upper] = self._bound(node, is_upper)
        return self._ends[node, is_upper]

    def _bound(self, node: Node, is_upper: bool) -> Node:
        circuit = self.circuit
        op, args = circuit.ops[node], circuit.args[node]
        if op == "count":
            return circuit.as_number(self._truth(args[0], is_upper))
        if op in ("sum", "least", "greatest", "floor", "exp", "neg"):
            return circuit.rebuilt(node, [self._end(a, is_upper != (op == "neg")) for a in args])
        factors = [circuit.value(arg) for arg in args[op == "div" :]]
        if op in ("mul", "div") and (factor := next(filter(None, factors), None)):
            return circuit.rebuilt(node, [self._end(a, is_upper == (factor > 0)) for a in args])
        if op == "select":
            ends = [self._end(arg, is_upper) for arg in args[1:]]
            either = circuit.calculate("greatest" if is_upper else "least", *ends)
            return circuit.select(self.unknown(args[0]), either, circuit.select(args[0], *ends))
        low, high = 0.0 if op in ("abs", "sqrt") else -math.inf, math.inf
        if op == "entry":
            cells = circuit.tables[circuit.data[node]][1:]
            low, high = float(np.fmin.reduce(cells)), float(np.fmax.reduce(cells))
        return circuit.select(self.unknown(node), circuit.constant(high if is_upper else low), node)
