"""What weighted and guaranteed rules do to each output, as nodes of the circuit."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from onnx_ski.circuit.circuit import Circuit, Node
from onnx_ski.language.theory import Rule, Theory
from onnx_ski.language.truths import rule_value


class Verdict(NamedTuple):
    """On rows that are `touched`, each output is kept between its floor and its ceiling."""

    touched: Node
    floors: list[Node] | None
    ceilings: list[Node]


def _by_class(rules: list[Rule], place: Mapping[str, int], count: int) -> list[list[Rule]]:
    groups: list[list[Rule]] = [[] for _ in range(count)]
    for rule in rules:
        groups[place[rule.label or ""]].append(rule)
    return groups


def _any_holds(theory: Theory, kind: str, place: Mapping[str, int], count: int) -> list[Node]:
    groups = _by_class(theory.of_kind(kind), place, count)
    return [theory.circuit.any_of([rule.holds for rule in group]) for group in groups]


def offsets(theory: Theory, place: Mapping[str, int], count: int, one_logit: bool) -> list[Node]:
    """What weighted rules add to each logit. A lone logit is the second class less the first."""
    circuit = theory.circuit
    totals = []
    for group in _by_class(theory.of_kind("weighted"), place, count):
        terms = [circuit.either(rule.decides, rule.clause.weight or 0.0, 0.0) for rule in group]
        totals.append(circuit.calculate("sum", *terms or [circuit.constant(0)]))
    if one_logit:
        return [circuit.calculate("sum", totals[1], circuit.calculate("neg", totals[0]))]
    return totals


def ruled_out(theory: Theory, place: Mapping[str, int], count: int) -> tuple[Node, list[Node]]:
    """For classes that exclude each other: whether guarantees act, and which classes they bar."""
    circuit = theory.circuit
    barred = _any_holds(theory, "never", place, count)
    all_barred = circuit.all_of(barred)
    always = theory.of_kind("always")
    mentioned = {place[rule.label or ""] for rule in always}
    if len(mentioned) == 1:
        winner = mentioned.pop()
        wins = circuit.all_of(
            [circuit.any_of([r.holds for r in always]), circuit.negate(barred[winner])]
        )
        barred = [
            b if index == winner else circuit.any_of([b, wins]) for index, b in enumerate(barred)
        ]
    elif mentioned:
        # An earlier clause has a higher rank, so "the first that holds" is one maximum.
        ranked: list[list[Node]] = [[] for _ in range(count)]
        for position, rule in enumerate(always):
            rank = circuit.either(rule.holds, len(always) - position, 0)
            ranked[place[rule.label or ""]].append(rank)
        zero = circuit.constant(0)
        ranks = [
            circuit.first([(never, zero), (circuit.true, circuit.highest(group))])
            for never, group in zip(barred, ranked)
        ]
        top = circuit.highest(ranks)
        barred = [
            circuit.any_of([b, circuit.compare("less", r, top)]) for b, r in zip(barred, ranks)
        ]
    return circuit.all_of([circuit.any_of(barred), circuit.negate(all_barred)]), barred


def exclusive_verdict(
    theory: Theory, place: Mapping[str, int], count: int, limit: float
) -> Verdict:
    """Push barred logits far below `-limit`, under which the guard lets no other logit fall."""
    touched, barred = ruled_out(theory, place, count)
    return Verdict(touched, None, [theory.circuit.either(b, -2 * limit, limit) for b in barred])


# A sigmoid of this is within 1e-13 of certainty.
_CERTAIN = 30.0


def _switched(
    circuit: Circuit, touched: Node, on: list[Node], off: list[Node], limit: float
) -> Verdict:
    floors = [circuit.either(truth, _CERTAIN, -limit) for truth in on]
    return Verdict(touched, floors, [circuit.either(truth, -_CERTAIN, limit) for truth in off])


def binary_verdict(theory: Theory, place: Mapping[str, int], limit: float) -> Verdict:
    touched, (first_barred, second_barred) = ruled_out(theory, place, 2)
    return _switched(theory.circuit, touched, [first_barred], [second_barred], limit)


def label_verdict(theory: Theory, place: Mapping[str, int], count: int, limit: float) -> Verdict:
    """Switch each label on or off by itself. The ceiling comes last, so `never` beats `always`."""
    circuit = theory.circuit
    on: list[list[Node]] = [[] for _ in range(count)]
    for rule in theory.of_kind("always"):
        on[place[rule.label or ""]].append(rule.decides)
    forced, off = (
        [circuit.any_of(truths) for truths in on],
        _any_holds(theory, "never", place, count),
    )
    return _switched(circuit, circuit.any_of([*forced, *off]), forced, off, limit)


def in_force(circuit: Circuit, rule: Rule) -> Node:
    """Whether a regression guarantee applies. One whose value is NaN says nothing."""
    if rule.value is None:
        return rule.holds
    return circuit.all_of([rule.holds, circuit.negate(circuit.node("is_nan", (rule.value,)))])


def bounds_verdict(theory: Theory, limit: float) -> Verdict:
    """Narrow the output's range bound by bound, so that an earlier bound beats a later one."""
    circuit = theory.circuit
    floor, ceiling = circuit.constant(-limit), circuit.constant(limit)
    guarantees = theory.of_kind("floor", "ceiling", "always")
    applying = [rule._replace(holds=in_force(circuit, rule)) for rule in guarantees]

    def within(value: Node) -> Node:
        return circuit.calculate("least", circuit.calculate("greatest", value, floor), ceiling)

    for kind, run in groupby([r for r in applying if r.kind != "always"], lambda rule: rule.kind):
        if kind == "floor":
            values = [rule_value(theory, [rule], -math.inf) for rule in run]
            floor = within(circuit.calculate("greatest", *values))
        else:
            values = [rule_value(theory, [rule], math.inf) for rule in run]
            ceiling = within(circuit.calculate("least", *values))
    if exact := [rule for rule in applying if rule.kind == "always"]:
        is_set = circuit.any_of([rule.holds for rule in exact])
        value = within(rule_value(theory, exact, 0.0))
        floor, ceiling = [
            circuit.first([(is_set, value), (circuit.true, end)]) for end in (floor, ceiling)
        ]
    return Verdict(circuit.any_of([rule.holds for rule in applying]), [floor], [ceiling])
