"""Refuses relations that no answer satisfies, once the guarantees that need no input are counted.

Those guarantees are not part of any group, as the decoder reads them at run time. Without this, a
model would be written on which every row is a conflict.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import SHIFTS, Array, Node
from onnx_ski.circuit.theory import Theory
from onnx_ski.constraints.chain import compile_chain
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.relations import Relation, Relations, Variable
from onnx_ski.constraints.stages import compile_group, conflicting, unsatisfiable

# Rules that allow no sequence up to this length, but might allow a longer one, are let through.
_LONGEST = 64
_UNKNOWN = 0.5


def _facts(relations: Relations, group: Sequence[Relation]) -> list[Relation]:
    return [fact for fact in relations.on_inputs(group) if fact.rule.holds == TRUE]


def check_diagram(relations: Relations, group: Sequence[Relation]) -> None:
    if facts := _facts(relations, group):
        with suppress(TooLarge):
            compile_group(relations, [*group, *facts])


def check_hierarchy(
    relations: Relations, group: Sequence[Relation], links: Sequence[tuple[Variable, Variable]]
) -> None:
    """Look for the shortest way up from a label that is always on to one that never is.

    `links` has the child and the parent of each relation.
    """
    facts, above = _facts(relations, group), dict[Variable, list[tuple[Variable, Relation]]]()
    for (child, parent), relation in zip(links, group):
        above.setdefault(child, []).append((parent, relation))
    barred = {v: fact for fact in facts if fact.rule.kind == "never" for v in fact.variables}
    ways = {v: [fact] for fact in facts if fact.rule.kind == "always" for v in fact.variables}
    todo = deque(ways)
    while todo:
        label = todo.popleft()
        if label in barred:
            raise unsatisfiable(relations.theory, [r.rule for r in (*ways[label], barred[label])])
        for parent, relation in above.get(label, ()):
            if parent not in ways:
                ways[parent] = [*ways[label], relation]
                todo.append(parent)


def check_chain(relations: Relations, group: Sequence[Relation], real: Node) -> None:
    circuit, theory = relations.circuit, relations.theory
    short = _Positions(circuit, theory, 3)
    facts = [fact for fact in relations.on_inputs(group) if short.surely(fact.rule.holds).any()]

    def allows_none(some: Sequence[Relation]) -> bool:
        return bool(some) and _allows_no_sequence(relations, some, real)

    with suppress(TooLarge):
        if allows_none(everything := [*group, *facts]):
            raise unsatisfiable(theory, [r.rule for r in conflicting(everything, allows_none)])


def _allows_no_sequence(relations: Relations, group: Sequence[Relation], real: Node) -> bool:
    chain = compile_chain(relations, group, real)
    shortest = _Positions(relations.circuit, relations.theory, 1)
    # Away from both ends all positions are alike, so a shortest sequence repeats no state there.
    states = chain.windows.size // len(chain.windows)
    longest = states + 2 * max(map(shortest.reach, chain.barring))
    for length in range(1, min(longest, _LONGEST) + 1):
        positions = _Positions(relations.circuit, relations.theory, length)
        is_reached = np.ones(chain.windows.shape[1:], bool)
        for is_barred in np.array([positions.surely(truth) for truth in chain.barring]).T:
            is_reached = np.asarray((is_reached[..., None] & ~is_barred[chain.windows]).any(axis=0))
        if is_reached.any():
            return False
    return longest <= _LONGEST


class _Positions:
    """Reads truths along a sequence of which only the length is known, in three-valued logic."""

    def __init__(self, circuit: Builder, theory: Theory, length: int) -> None:
        self.circuit, self.mask, self.length = circuit, theory.schema.mask, length
        self._values: dict[Node, Array] = {}
        self._reaches: dict[Node, int] = {}

    def surely(self, truth: Node) -> Array:
        return self._value(truth) == 1

    def reach(self, truth: Node) -> int:
        """How many positions away a truth reads."""
        if truth not in self._reaches:
            inner = max(map(self.reach, self.circuit.args[truth]), default=0)
            self._reaches[truth] = inner + (self.circuit.ops[truth] in SHIFTS)
        return self._reaches[truth]

    def _value(self, truth: Node) -> Array:
        if truth not in self._values:
            self._values[truth] = np.broadcast_to(self._read(truth), self.length)
        return self._values[truth]

    def _read(self, truth: Node) -> Array | float:
        op, args = self.circuit.ops[truth], self.circuit.args[truth]
        is_mask = op == "holds" and self.mask and self.circuit.data[args[0]] == self.mask
        if truth in (TRUE, FALSE) or op == "present" or is_mask:
            return float(truth != FALSE)
        if op in ("and", "or"):
            return (np.min if op == "and" else np.max)([self._value(arg) for arg in args], axis=0)
        if op == "not":
            return 1 - self._value(args[0])
        if op in SHIFTS:
            return np.pad(self._value(args[0]), 1)[1 + SHIFTS[op] :][: self.length]
        return _UNKNOWN
