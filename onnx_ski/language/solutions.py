"""The ways in which a body can hold, and how their number is kept small."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Node
from onnx_ski.language.syntax import Compound, Term, Variable, subterms
from onnx_ski.language.values import Value

Bindings = dict[str, Value]


class Solution(NamedTuple):
    """Where all the truths hold, the variables have these values."""

    truths: tuple[Node, ...]
    bindings: Bindings


def merged(circuit: Builder, solutions: list[Solution], live: Collection[str]) -> list[Solution]:
    """Join the solutions that agree on every variable that is still to be read."""
    names = sorted(live)
    groups: dict[tuple[Value | None, ...], list[Solution]] = {}
    for solution in solutions:
        groups.setdefault(tuple([solution.bindings.get(name) for name in names]), []).append(
            solution
        )
    return [_either(circuit, group) for group in groups.values()]


def _either(circuit: Builder, group: list[Solution]) -> Solution:
    if len(group) == 1:
        return group[0]
    shared = set(group[0].truths).intersection(*[solution.truths for solution in group])
    rests = [circuit.all_of(set(solution.truths) - shared) for solution in group]
    return Solution((*sorted(shared), circuit.any_of(rests)), group[0].bindings)


def add_early(goals: Sequence[Term], bound: Collection[str]) -> list[Term]:
    """Add up now the variables of a later sum that are already bound.

    Ten helpers that each may give 0 or 1 have 1,024 combinations but only 11 totals, and
    `merged` can tell only once the total stands in for its parts.
    """
    for term in subterms(*goals):
        if isinstance(term, Compound) and term.name == "+":
            ready = [arg for arg in term.args if isinstance(arg, Variable) and arg.name in bound]
            if len(ready) > 1:
                total = Variable(f"sum {term.start} {len(term.args)}", term.start, term.end)
                parts = term._replace(args=tuple(ready))
                rest = term._replace(args=(total, *[arg for arg in term.args if arg not in ready]))
                early = Compound("is", (total, parts), term.start, term.end)
                return [early, *[_replaced(goal, term, rest) for goal in goals]]
    return list(goals)


def _replaced(term: Term, old: Term, new: Term) -> Term:
    if term is old:
        return new
    if isinstance(term, Compound):
        return term._replace(args=tuple([_replaced(arg, old, new) for arg in term.args]))
    return term
