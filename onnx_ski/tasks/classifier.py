"""What exclusive classes and separate labels share: which guarantees stand, and their bounds."""

import math
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Rule, Theory
from onnx_ski.graph.emitter import Emitter
from onnx_ski.tasks.bounds import Range, demanded_ranges
from onnx_ski.tasks.task import Demands, Feeding, Firings, Guarding, Loss, row_sums, sigmoid


class Standing(NamedTuple):
    """For each class, whether a `never` bars it, and whether one does outright."""

    barred: list[Node]
    surely: list[Node]
    # Each `always`, its class, and where it holds and no `never` overrides it.
    always: list[tuple[Rule, int, Node]]


def standing(circuit: Builder, theory: Theory, head: int, count: int) -> Standing:
    """A `never` beats an `always`, unless it holds only for want of a value and that outright."""
    nevers: dict[int, list[Rule]] = {}
    for rule in theory.about(head, "never"):
        nevers.setdefault(theory.places[rule.label or ""].column, []).append(rule)
    barred, surely = [FALSE] * count, [FALSE] * count
    for column, rules in nevers.items():
        barred[column] = circuit.any_of([rule.holds for rule in rules])
        surely[column] = circuit.any_of([rule.outright for rule in rules])
    always, upheld = [], dict[int, list[Node]]()
    for rule in theory.about(head, "always"):
        column = theory.places[rule.label or ""].column
        stands = circuit.unless(rule.holds, barred[column])
        if barred[column] != surely[column]:
            upheld.setdefault(column, []).append(circuit.unless(rule.outright, surely[column]))
            # What is barred outright is barred, so for a sure clause one way covers both.
            ways = [] if rule.outright == rule.holds else [stands]
            stands = circuit.any_of([*ways, upheld[column][-1]])
        always.append((rule, column, stands))
    for column, truths in upheld.items():
        barred[column] = circuit.unless(barred[column], circuit.any_of(truths))
    return Standing(barred, surely, always)


def switched_on(circuit: Builder, stands: Standing) -> list[Node]:
    """For each class, whether an `always` stands that no earlier one of a list has displaced."""
    on: dict[int, list[Node]] = {}
    for rule, column, truth in stands.always:
        is_first = rule.decides == rule.holds
        on.setdefault(column, []).append(
            truth if is_first else circuit.all_of([truth, rule.decides])
        )
    return [circuit.any_of(on[c]) if c in on else FALSE for c in range(len(stands.barred))]


def demanded(firings: Firings, count: int) -> tuple[Demands, Array]:
    """Do as `standing` does, in numpy, as if the classes were separate. Give `surely` too."""
    nevers, always = firings.of_kind("never"), firings.of_kind("always")
    barred, surely = [firings.by_class(nevers, t, count) for t in (firings.holds, firings.outright)]
    stands, own = firings.holds.copy(), firings.columns[always]
    stands[always] &= ~barred[own] | (firings.outright[always] & ~surely[own])
    conflicts = np.asarray((firings.by_class(always, firings.decides, count) & barred).any(axis=0))
    barred &= ~firings.by_class(always, stands, count)
    stands[nevers] &= barred[firings.columns[nevers]]
    forced, low, high = firings.by_class(always, stands & firings.decides, count), None, None
    if len(firings.of_kind("floor", "ceiling")):
        low, high, clash = demanded_ranges(firings, count)
        conflicts |= clash
    return Demands(barred, forced, low, high, stands, conflicts), surely


def within_reach(demands: Demands) -> Demands:
    """Let `never` and `always` override a bound on a probability."""
    if demands.low is None or demands.high is None:
        return demands
    low, high = demands.low.clip(0, 1), demands.high.clip(0, 1)
    clash = ((demands.barred & (low > 0)) | (demands.forced & (high < 1))).any(axis=0)
    low, high = np.where(demands.barred, 0, low), np.where(demands.forced, 1, high)
    return demands._replace(low=low, high=high, conflicts=demands.conflicts | clash)


def out_of_bounds(demands: Demands, probabilities: Array, precision: float) -> Array:
    if demands.low is None or demands.high is None:
        return np.zeros(len(probabilities), bool)
    slack, served = 2 * precision, probabilities.T
    under = (demands.low > 0) & ~(served >= demands.low - slack)
    return np.asarray(
        (under | ((demands.high < 1) & ~(served <= demands.high + slack))).any(axis=0)
    )


def margin(narrowest: str) -> float:
    """How far inside a bound a logit is put, so that rounding cannot carry it back out."""
    return 32 * float(np.finfo(np.float32).eps) if narrowest != "float16" else 0.004


def largest(narrowest: str) -> float:
    """A power of two that the narrowest type holds."""
    return float(2.0 ** (min(np.finfo(narrowest).maxexp, np.finfo(np.float32).maxexp) - 1))


def switch(
    guarding: Guarding, logits: str, on: list[Node], off: list[Node], bounds: list[Range]
) -> str:
    """Guard logits that each have a sigmoid of their own."""
    circuit, emit, dtype, reach = guarding.builder, guarding.emit, guarding.dtype, guarding.reach

    def as_logit(probability: Node, inward: int) -> Node:
        if abs(circuit.value(probability) or 0) == math.inf:
            return probability
        share = circuit.calculate(
            "least",
            circuit.calculate("greatest", probability, circuit.constant(0)),
            circuit.constant(1),
        )
        odds = circuit.calculate("div", share, circuit.minus(circuit.constant(1), share))
        end = circuit.total(
            [circuit.calculate("log", odds), circuit.constant(inward * margin(guarding.narrowest))]
        )
        return circuit.calculate(
            "least" if inward > 0 else "greatest", end, circuit.constant(inward * reach)
        )

    floors, ceilings = [], []
    for up, down, (_, low, high) in zip(on, off, bounds):
        floors.append(circuit.select(up, circuit.constant(reach), as_logit(low, 1)))
        ceiling = (
            circuit.select(up, circuit.constant(math.inf), as_logit(high, -1))
            if circuit.value(high) != math.inf
            else high
        )
        ceilings.append(circuit.select(down, circuit.constant(-reach), ceiling))
    touched = circuit.any_of([*on, *off, *[bound.touched for bound in bounds]])
    ends = [
        (op, nodes)
        for op, nodes in (("Max", floors), ("Min", ceilings))
        if not _is_open(circuit, nodes)
    ]
    is_touched, *blocks = guarding.lower(
        [([touched], "bool"), *[(nodes, dtype) for _, nodes in ends]]
    )
    # A sixteenth stays finite under any temperature down to 0.1.
    limit = largest(guarding.narrowest) / 8
    bounded = emit.instead_of_nan(emit.clip(logits, -limit, limit, dtype), 0, dtype)
    for (op, _), block in zip(ends, blocks):
        bounded = emit.op(op, bounded, block)
    return emit.op("Where", is_touched, bounded, logits)


def _is_open(circuit: Builder, ends: list[Node]) -> bool:
    return all(abs(circuit.value(end) or 0) == math.inf for end in ends)


def separate_losses(logits: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    losses = np.logaddexp(0, logits * (1 - 2 * targets)) * weights
    return losses.sum(axis=1), (sigmoid(logits) - targets) * weights


def separate_loss(targets: Array, weights: Array) -> Loss:
    def loss(into: Feeding, logits: str) -> str:
        emit: Emitter = into.emit
        against = emit.op("Softplus", emit.op("Mul", logits, into.feed(1 - 2 * targets)))
        return row_sums(emit, emit.op("Mul", against, into.feed(weights)))

    return loss
