"""The truths that learned rules offer to the network, and their names."""

from collections.abc import Mapping, Sequence

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Rule, Truth
from onnx_ski.circuit.truths import class_truths, goals_of, rule_value
from onnx_ski.language.syntax import Term

# Each truth widens two layers, so finer ones are offered only while there is room.
MOST_TRUTHS = 256


def offered_truths(
    circuit: Builder, rules: Sequence[Rule], text: str, origins: Mapping[Node, Term], paper: bool
) -> list[Truth]:
    """List the classes' truths, then the clauses' and the goals'. Each node comes once."""
    classes = class_truths(circuit, rules)
    offered = [Truth(node, f"class({label})", label) for label, node in classes.items()]
    for label in dict.fromkeys(rule.label for rule in rules if rule.value is not None):
        own, subject = [rule for rule in rules if rule.label == label], f" of {label}" * bool(label)
        level = circuit.node("level", (rule_value(circuit, own, 0.0),))
        offered.append(Truth(level, f"the rules' value{subject}"))
        offered.append(Truth(circuit.any_of([r.holds for r in own]), f"some clause{subject} holds"))
    if paper or len(rules) > MOST_TRUTHS:
        return offered

    def name(rule: Rule, node: Node) -> str:
        if node not in origins:
            return f"a goal on line {rule.clause.line}"
        goal = " ".join(text[origins[node].start : origins[node].end].split())
        return goal if len(goal) <= 60 else goal[:59] + "…"

    seen = {truth.node for truth in offered} | {TRUE, FALSE}
    clauses = [Truth(rule.decides, f"the clause on line {rule.clause.line}") for rule in rules]
    goals = [Truth(node, name(rule, node)) for rule in rules for node, _ in goals_of(circuit, rule)]
    for finer in (clauses, goals):
        fresh = {truth.node: truth for truth in reversed(finer) if truth.node not in seen}
        if len(offered) + len(fresh) <= MOST_TRUTHS:
            offered += reversed(fresh.values())
            seen |= fresh.keys()
    return offered
