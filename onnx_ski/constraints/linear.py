"""Reads the guarantees between a regression's values as linear equalities and inequalities."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Node, Stage
from onnx_ski.circuit.schema import FLOATS
from onnx_ski.circuit.theory import Place, Rule, Theory
from onnx_ski.tasks.bounds import ranges
from onnx_ski.tasks.task import Guarding


class Linear(NamedTuple):
    """Where `holds`, the sum of each value times its factor is at most `bound`, or is just that."""

    rule: Rule
    factors: dict[Place, Node]
    bound: Node
    holds: Node
    is_equality: bool
    is_strict: bool

    @property
    def is_exact(self) -> bool:
        """Whether it must hold to the last bit, and not just to the rounding of a sum."""
        return len(self.factors) <= 2 and not self.is_equality


def exactly(number: float) -> Fraction:
    """The fraction that a constant was written as."""
    return Fraction(repr(number))


def is_plain(circuit: Builder, linear: Linear) -> bool:
    """Whether a guarantee bounds one value, or sets one beside another."""
    factors = [circuit.value(factor) for factor in linear.factors.values()]
    is_ordering = factors in ([1, -1], [-1, 1]) and circuit.value(linear.bound) == 0
    return is_ordering or factors in ([1], [-1])


def with_bounds(guardings: Sequence[Guarding], widths: list[int]) -> list[Linear]:
    """List the linear guarantees, and then the bounds on the values that those read."""
    circuit, theory = guardings[0].builder, guardings[0].theory
    found = linear_rules(circuit, theory, widths)
    read = {place for linear in found for place in linear.factors}
    for head, (guarding, width) in enumerate(zip(guardings, widths)):
        narrowest = min(guarding.narrowest, circuit.precision, key=FLOATS.index)
        for column, own in enumerate(ranges(circuit, theory, head, width, narrowest)):
            for sign, end in ((-1, own.floor), (1, own.ceiling)):
                if (head, column) in read and abs(circuit.value(end) or 0) != math.inf:
                    found.append(_bound(circuit, theory, Place(head, column), sign, end))
    return found


def _bound(circuit: Builder, theory: Theory, place: Place, sign: int, end: Node) -> Linear:
    rules = theory.about(place.head, "floor" if sign < 0 else "ceiling", "always")
    rule = next(rule for rule in rules if theory.column(rule) in (None, place.column))
    bound, holds = circuit.times(end, sign), TRUE
    if circuit.value(bound) is None:
        holds = circuit.compare("less", bound, circuit.constant(math.inf))
    return Linear(rule, {place: circuit.constant(sign)}, bound, holds, False, False)


def linear_rules(circuit: Builder, theory: Theory, widths: list[int]) -> list[Linear]:
    found = []
    for rule in theory.of_kind("linear"):
        assert rule.value is not None
        op, (left, right) = circuit.ops[rule.value], circuit.args[rule.value]
        factors, rest = _terms(circuit, theory, rule, circuit.minus(left, right), widths)
        factors = {place: node for place, node in factors.items() if circuit.value(node) != 0}
        if not factors:
            raise theory.error(
                rule, "the outputs cancel out of this guarantee", "Check its two sides."
            )
        # A bound or a factor that is NaN says nothing.
        unknown = [
            circuit.node("missing", (n,))
            for n in (rest, *factors.values())
            if circuit.value(n) is None
        ]
        holds = circuit.unless(rule.holds, circuit.any_of(unknown))
        found.append(
            Linear(
                rule, factors, circuit.calculate("neg", rest), holds, op == "equal", op == "less"
            )
        )
    return found


def _terms(
    circuit: Builder, theory: Theory, rule: Rule, node: Node, widths: list[int]
) -> tuple[dict[Place, Node], Node]:
    """Part a number into a factor for each value, and the rest."""
    op, args = circuit.ops[node], circuit.args[node]
    if circuit.type(node).stage < Stage.ANSWERS:
        return {}, node
    if op == "output":
        if circuit.data[node] is None and widths != [1]:
            raise theory.error(
                rule,
                "'output' is each value by itself, so it can only be bounded",
                "Name the values with ':- outputs([…]).'",
            )
        return {
            theory.places.get(circuit.data[node], Place(0, 0)): circuit.constant(1)
        }, circuit.constant(0)
    parts = [_terms(circuit, theory, rule, arg, widths) for arg in args]
    if op == "sum":
        terms: dict[Place, list[Node]] = {}
        for place, factor in (pair for factors, _ in parts for pair in factors.items()):
            terms.setdefault(place, []).append(factor)
        return {place: circuit.total(own) for place, own in terms.items()}, circuit.total(
            rest for _, rest in parts
        )
    varying = [slot for slot, (factors, _) in enumerate(parts) if factors]
    if op not in ("neg", "mul", "div") or len(varying) > 1 or (op == "div" and varying != [0]):
        hint = "Add outputs up, and multiply or divide them by numbers or features only."
        raise theory.error(rule, "this guarantee is not linear in the outputs", hint)
    factors, rest = parts[varying[0]]

    def scaled(x: Node) -> Node:
        others = [arg for slot, arg in enumerate(args) if slot != varying[0]]
        return x if circuit.value(x) == 0 else circuit.calculate(op, x, *others)

    return {place: scaled(factor) for place, factor in factors.items()}, scaled(rest)
