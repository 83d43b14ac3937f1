"""What rules conclude, as nodes: each class's truth, a regression's value, a clause's goals."""

from collections.abc import Iterable

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE, Dag
from onnx_ski.circuit.operations import COMPARISONS, Node
from onnx_ski.circuit.theory import Rule, Theory


def class_truths(circuit: Builder, rules: Iterable[Rule]) -> dict[str, Node]:
    """For each class that the rules mention, whether they conclude it."""
    deciding: dict[str, list[Node]] = {}
    for rule in rules:
        if rule.label is not None and rule.value is None:
            deciding.setdefault(rule.label, []).append(rule.decides)
    return {label: circuit.any_of(truths) for label, truths in deciding.items()}


def conclusions(circuit: Builder, theory: Theory, count: int) -> list[Node]:
    """Give each class's truth: a clause concludes it, and no `never` rules it out."""
    sides: list[list[list[Node]]] = [[[] for _ in range(count)] for _ in range(2)]
    for side, kinds in zip(sides, (("learned", "weighted", "always"), ("never",))):
        for label, truth in class_truths(circuit, theory.about(0, *kinds)).items():
            side[theory.places[label].column].append(truth)
    return [circuit.unless(*map(circuit.any_of, pair)) for pair in zip(*sides)]


def rule_value(circuit: Builder, rules: Iterable[Rule], otherwise: float) -> Node:
    """The value that regression rules give: that of the first which holds."""
    cases = [(rule.holds, rule.value) for rule in rules if rule.value is not None]
    return circuit.first([*cases, (TRUE, circuit.constant(otherwise))])


def in_force(circuit: Builder, rule: Rule) -> Node:
    """Whether a guarantee applies. A bound that is NaN says nothing."""
    if rule.value is None or circuit.is_truth(rule.value):
        return rule.holds
    if circuit.value(rule.value) == circuit.value(rule.value) is not None:
        return rule.holds
    return circuit.unless(rule.holds, circuit.node("missing", (rule.value,)))


def goals_of(circuit: Dag, rule: Rule) -> list[tuple[Node, bool]]:
    """List a clause's goals, each as a truth and whether the clause wants it to hold."""
    goals = circuit.args[rule.holds] if circuit.ops[rule.holds] == "and" else (rule.holds,)
    goals = tuple(circuit.args[goal][0] if circuit.ops[goal] == "weigh" else goal for goal in goals)
    return [(circuit.args[g][0], False) if circuit.ops[g] == "not" else (g, True) for g in goals]


def unscaled_comparisons(theory: Theory) -> list[Node]:
    """List the comparisons behind the offered truths whose width the rules leave open."""
    circuit, scaled = theory.circuit, {*COMPARISONS, "level"}
    return [
        node
        for node in circuit.reachable(truth.node for truth in theory.offered)
        if circuit.ops[node] in scaled and circuit.data[node] is None
    ]
