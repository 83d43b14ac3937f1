"""The truths that learned rules offer to the network."""

from typing import Literal, NamedTuple

from onnx_ski.circuit.circuit import Node
from onnx_ski.language.theory import Rule, Theory

Detail = Literal["goals", "classes"]

# Each truth widens two layers, so finer ones are offered only while there is room.
_MOST_TRUTHS = 256


class Truth(NamedTuple):
    node: Node
    name: str
    label: str | None = None  # the class, for a class's own truth


def class_truths(theory: Theory, rules: list[Rule]) -> dict[str, Node]:
    """For each class that the rules mention, whether they conclude it."""
    deciding: dict[str, list[Node]] = {}
    for rule in rules:
        if rule.label is not None:
            deciding.setdefault(rule.label, []).append(rule.decides)
    return {label: theory.circuit.any_of(truths) for label, truths in deciding.items()}


def rule_value(theory: Theory, rules: list[Rule], otherwise: float) -> Node:
    """The value that regression rules give: that of the first which holds."""
    circuit = theory.circuit
    cases = [(rule.holds, rule.value) for rule in rules if rule.value is not None]
    return circuit.first([*cases, (circuit.true, circuit.constant(otherwise))])


def goals_of(theory: Theory, rule: Rule) -> list[tuple[Node, bool]]:
    """List a clause's goals, each as a truth and whether the clause wants it to hold."""
    circuit = theory.circuit
    goals = circuit.args[rule.holds] if circuit.ops[rule.holds] == "and" else (rule.holds,)
    goals = tuple(circuit.args[goal][0] if circuit.ops[goal] == "weigh" else goal for goal in goals)
    return [(circuit.args[g][0], False) if circuit.ops[g] == "not" else (g, True) for g in goals]


def offered_truths(theory: Theory, detail: Detail) -> list[Truth]:
    """List the classes' truths, then the clauses' and the goals'. Each node comes once."""
    circuit, rules = theory.circuit, theory.of_kind("learned")
    if not rules:
        return []
    classes = class_truths(theory, rules)
    offered = [Truth(node, f"class({label})", label) for label, node in classes.items()]
    if rules[0].value is not None:
        offered = [
            Truth(circuit.node("level", (rule_value(theory, rules, 0.0),)), "the rules' value"),
            Truth(circuit.any_of([rule.holds for rule in rules]), "some clause holds"),
        ]
    seen = {truth.node for truth in offered} | {circuit.true, circuit.false}
    if detail == "classes" or len(rules) > _MOST_TRUTHS:
        return offered
    clauses = [Truth(rule.decides, f"the clause on line {theory.line(rule)}") for rule in rules]
    goals = [
        Truth(node, _goal_name(theory, rule, node))
        for rule in rules
        for node, _ in goals_of(theory, rule)
    ]
    for finer in (clauses, goals):
        fresh = {truth.node: truth for truth in reversed(finer) if truth.node not in seen}
        if len(offered) + len(fresh) <= _MOST_TRUTHS:
            offered += reversed(fresh.values())
            seen |= fresh.keys()
    return offered


def _goal_name(theory: Theory, rule: Rule, node: Node) -> str:
    if node not in theory.origins:
        return f"a goal on line {theory.line(rule)}"
    goal = theory.origins[node]
    text = " ".join(theory.program.source.text[goal.start : goal.end].split())
    return text if len(text) <= 60 else text[:59] + "…"
