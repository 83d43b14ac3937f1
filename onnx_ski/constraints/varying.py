"""Repairs a linear guarantee in which features multiply the values, by projecting onto it."""

from onnx_ski.circuit.operations import Node
from onnx_ski.constraints import nearness
from onnx_ski.constraints.arithmetic import MARGIN, TOLERANCE
from onnx_ski.constraints.linear import Linear
from onnx_ski.constraints.operands import Moved, Operands, Point


def has_varying_factors(operands: Operands, linear: Linear) -> bool:
    return any(operands.rules.value(factor) is None for factor in linear.factors.values())


def projected(operands: Operands, group: list[Linear]) -> Moved:
    circuit, arithmetic = operands.circuit, operands.arithmetic
    linear = next(one for one in group if has_varying_factors(operands, one))
    if len(group) > 1:
        raise operands.theory.error(
            linear.rule,
            "a feature multiplies an output that other guarantees also read",
            "Guarantees that share outputs may multiply them by numbers only.",
        )
    factors = {place: operands.given[node] for place, node in linear.factors.items()}
    zero, holds = circuit.constant(0), operands.holds(linear)

    def terms(values: Point) -> list[Node]:
        products = [circuit.calculate("mul", f, values[place]) for place, f in factors.items()]
        return [operands.given[linear.bound], *[circuit.calculate("neg", p) for p in products]]

    own, moved = terms(operands.own), operands.values
    if linear.is_equality:
        gap = circuit.calculate("abs", circuit.total(own))
        is_met = circuit.compare("at_most", gap, arithmetic.size(own, TOLERANCE))
        moved = nearness.onto_one(circuit, factors, circuit.total(terms(moved)), True, moved)
    else:
        op = "less" if linear.is_strict else "at_most"
        is_met = circuit.compare(op, zero, circuit.total(own))
        # The second pass takes its margin from the size of the terms once they have moved.
        for _ in range(2):
            margins = arithmetic.size(terms(moved), MARGIN), circuit.constant(arithmetic.tiny)
            room = circuit.minus(circuit.total(terms(moved)), circuit.total(margins))
            moved = nearness.onto_one(circuit, factors, room, False, moved)
    is_void = circuit.all_of(circuit.compare("equal", f, zero) for f in factors.values())
    is_kept = circuit.any_of([is_met, is_void, circuit.negate(holds)])
    is_stuck = circuit.all_of([is_void, holds, circuit.negate(is_met)])
    return Moved(moved, is_kept, circuit.negate(is_stuck))
