"""The goals that look along a sequence. Padding is no position, so it ends a sequence."""

from collections.abc import Sequence

from onnx_ski.circuit.operations import Node
from onnx_ski.language.solutions import Bindings, Solution
from onnx_ski.language.syntax import Compound
from onnx_ski.language.terms import Terms
from onnx_ski.language.values import Category, Value


def _unpadded(terms: Terms, truth: Node) -> Node:
    circuit, mask = terms.circuit, terms.schema.mask
    if mask:
        return circuit.all_of([truth, circuit.as_truth(circuit.node("column", (), mask))])
    return truth if circuit.type(truth).axes else circuit.all_of([truth, circuit.node("present")])


def _shifted(terms: Terms, op: str, truth: Node) -> Node:
    return terms.circuit.node(op, (_unpadded(terms, truth),))


def neighbour(terms: Terms, goal: Compound, bindings: Bindings) -> list[Solution]:
    """`previous(Goal)` and `next(Goal)`."""
    if any((target.position_axes or 0) > 1 for target in terms.context.targets):
        hint = "It needs a head with one axis of positions, such as tokens or steps."
        raise terms.source.error(goal.start, f"'{goal.name}' has no one direction here", hint)
    return [
        Solution((_shifted(terms, goal.name, terms.circuit.all_of(truths)),), extended)
        for truths, extended in terms.solve(goal.args[0], bindings)
    ]


def occurrence(terms: Terms, goal: Compound, bindings: Bindings) -> list[Solution]:
    """`contains(F, Run)` and `last(F, Run)`, where a run may be one value."""
    circuit, values = terms.circuit, terms.values
    subject, sought = (terms.evaluate(arg, bindings) for arg in goal.args)
    subject = values.named(subject)
    read = values.missing(subject, goal.args[0]) if isinstance(subject, int | Category) else None
    if read is None or not circuit.type(read).axes:
        hint = "Declare it with ':- sequence(Name, 'tensor').'"
        raise terms.source.error(goal.args[0].start, "this is not a sequence", hint)
    runs: Sequence[Sequence[Value]] = values.runs(subject, sought, goal.args[1]) or [
        sought if isinstance(sought, tuple) else (sought,)
    ]
    if not runs[0]:
        raise terms.source.error(
            goal.args[1].start, "a run has at least one value", "As in [7, 8]."
        )
    ends = []
    for first, *rest in runs:
        truth = values.unify(subject, first, goal.args[1])
        for value in rest:
            here = values.unify(subject, value, goal.args[1])
            truth = circuit.all_of([_shifted(terms, "previous", truth), here])
        ends.append(truth)
    truth = circuit.any_of(ends)
    if goal.name == "last":
        anything = circuit.any_of([read, circuit.negate(read)])
        truth = circuit.unless(truth, _shifted(terms, "next", anything))
    return [Solution((circuit.node("somewhere", (_unpadded(terms, truth),)),), bindings)]
