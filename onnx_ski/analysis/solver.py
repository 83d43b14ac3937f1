"""Asks z3 for rows on which some truths hold."""

from collections.abc import Hashable, Sequence
from typing import Any

from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Theory

_QUERY_SECONDS = 5.0


class Undecided(Exception):
    """z3 ran out of time."""


class Solver:
    """z3, which is slow to load and to feed, and so gets only the clauses that a question needs."""

    def __init__(self, theory: Theory, seconds: float) -> None:
        import z3

        from onnx_ski.analysis.formulas import Formulas

        self.z3, self.formulas, self.solver = z3, Formulas(theory), z3.Solver()
        self.solver.set("timeout", int(1000 * min(seconds, _QUERY_SECONDS)))
        self._flags: dict[Node, Any] = {}
        self._unions: dict[Hashable, list[Any]] = {}

    def flag(self, truth: Node) -> Any:
        if truth not in self._flags:
            self._flags[truth] = self.z3.FreshBool()
            self.solver.add(self._flags[truth] == self.formulas.of(truth))
        return self._flags[truth]

    def any_of(self, key: Hashable, truths: Sequence[Node]) -> Any:
        """A flag for whether any holds. Lists with one key extend each other, sharing work."""
        unions = self._unions.setdefault(key, [self.z3.BoolVal(False)])
        for truth in truths[len(unions) - 1 :]:
            unions.append(self.z3.FreshBool())
            self.solver.add(unions[-1] == self.z3.Or(unions[-2], self.flag(truth)))
        return unions[len(truths)]

    def model(self, *assumptions: Any, is_usual: bool = False) -> Any:
        """Find a row on which the assumptions hold, a complete one if there is one."""
        formulas = self.formulas
        self.solver.add(formulas.domain)
        formulas.domain.clear()
        usual = [formulas.usual] * is_usual
        if (verdict := self.solver.check(*assumptions, *usual)) == self.z3.unknown:
            raise Undecided
        found = self.solver.model() if verdict == self.z3.sat else None
        is_tidier = (
            found
            and is_usual
            and self.solver.check(*assumptions, *usual, formulas.complete) == self.z3.sat
        )
        return self.solver.model() if is_tidier else found
