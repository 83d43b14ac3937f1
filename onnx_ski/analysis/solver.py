"""Asks z3 for rows on which some truths hold."""

import time
from collections.abc import Hashable, Sequence
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnx_ski.analysis.made_up_rows import Aim
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Rule, Theory

if TYPE_CHECKING:
    from onnx_ski.analysis.formulas import Formulas

_QUERY_SECONDS = 5.0


class Undecided(Exception):
    """z3 ran out of time."""


class Solver:
    """z3, which is slow to load and to feed, and so gets only the clauses that a question needs."""

    def __init__(self, theory: Theory, seconds: float) -> None:
        self.theory, self.seconds, self._deadline = theory, seconds, time.monotonic() + seconds
        self._flags: dict[Node, Any] = {}
        self._unions: dict[Hashable, list[Any]] = {}

    @cached_property
    def z3(self) -> Any:
        return import_module("z3")

    @cached_property
    def formulas(self) -> "Formulas":
        from onnx_ski.analysis.formulas import Formulas

        return Formulas(self.theory)

    @cached_property
    def solver(self) -> Any:
        solver = self.z3.Solver()
        solver.set("timeout", int(1000 * min(self.seconds, _QUERY_SECONDS)))
        return solver

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def is_exact(self, *truths: Node) -> bool:
        """Whether z3 knows all that these truths read, and had to leave nothing free."""
        return self.formulas.free.isdisjoint(self.theory.circuit.reachable(truths))

    def aim(self, model: Any, *rules: Rule) -> Aim:
        return self.formulas.aim(model, self.theory.read_by(rules))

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

    def can_hold(self, *assumptions: Any) -> bool:
        if self.is_late:
            raise Undecided
        self.solver.add(self.formulas.domain)
        self.formulas.domain.clear()
        if (verdict := self.solver.check(*assumptions)) == self.z3.unknown:
            raise Undecided
        return bool(verdict == self.z3.sat)

    def model(self, *assumptions: Any) -> Any:
        """Find a usual row on which the assumptions hold, a complete one if there is one."""
        usual = *assumptions, self.formulas.usual
        is_found = self.can_hold(*usual, self.formulas.complete) or self.can_hold(*usual)
        return self.solver.model() if is_found else None
