"""What can be proved of the rules, whatever the data: dead clauses, repeats and conflicts.

Most clauses are cleared by a row on which they alone decide. z3 looks at the rest.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice, takewhile

import numpy as np

from onnx_ski.analysis.conflicts import MOST_CONFLICTS, Conflicts
from onnx_ski.analysis.findings import Finding, finding
from onnx_ski.analysis.solver import Solver, Undecided
from onnx_ski.analysis.trials import Trials
from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.theory import GUARANTEED, Rule, Theory
from onnx_ski.errors import counted, listing
from onnx_ski.tasks.task import Task

_ROUNDS = 24


class Prover:
    """Goes through the rules in order, comparing each with those before it."""

    def __init__(
        self, theory: Theory, tasks: Sequence[Task], knows_classes: bool, seconds: float
    ) -> None:
        self.theory, self.tasks, self.solver = theory, tasks, Solver(theory, seconds)
        # A question about one clause is quicker for a solver that has not seen all the others.
        self.lone = Solver(theory, seconds)
        self.rules = [rule for rule in theory.rules if rule.kind not in ("at_most", "at_least")]
        self.trials = Trials(
            theory, [truth for rule in self.rules for truth in (rule.holds, rule.outright)]
        )
        self.conflicts = Conflicts(self.solver, self.trials, tasks, knows_classes)
        # The rules so far, under each heading that a later one may ask about.
        self._earlier: dict[Hashable, list[Rule]] = defaultdict(list)

    def _alike(self, rule: Rule) -> Hashable:
        return "alike", rule.kind, self.theory.place(rule), rule.value, rule.clause.weight

    def _list(self, rule: Rule) -> Hashable:
        """The heading of the rules among which the first that holds decides, if there is one."""
        head, is_plain = self.theory.place(rule)[0], not self.theory.is_relation(rule)
        if rule.kind == "always" and self.tasks[head].gives_one and is_plain:
            return "always", head
        is_listed = self.theory.is_ordered and rule.clause.name not in GUARANTEED and is_plain
        return (
            ("listed", rule.label if self.tasks[head].gives_values else None) if is_listed else None
        )

    def _is_behind(self, rule: Rule) -> bool:
        return self._list(rule) is not None and (
            rule.decides != rule.holds or rule.kind == "always"
        )

    def _cleared(self) -> set[int]:
        """Find the rules that hold on some row where no earlier one like them, or ahead, does."""
        rules, trials = self.rules, self.trials
        left = [index for index, rule in enumerate(rules) if rule.holds in trials.rows]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index in left:
            for key in filter(None, (self._alike(rules[index]), self._list(rules[index]))):
                groups[key].append(index)
        columns = {
            key: np.array([trials.rows[rules[index].holds] for index in members])
            for key, members in groups.items()
        }

        def is_first(index: int, row: Array) -> bool:
            rule = rules[index]
            keys = (
                [self._alike(rule), self._list(rule)]
                if self._is_behind(rule)
                else [self._alike(rule)]
            )
            return row[trials.rows[rule.holds]] and all(
                groups[key][row[columns[key]].argmax()] == index for key in keys
            )

        cleared = set[int]()
        for _ in range(_ROUNDS):
            for at in range(0, len(left), trials.step):
                tried = left[at : at + trials.step]
                aims = [trials.maker.aim([rules[index].holds]) for index in tried]
                rows = trials.run(trials.feeds(aims))
                cleared.update(index for index, row in zip(tried, rows) if is_first(index, row))
            left = [index for index in left if index not in cleared]
        return cleared

    def findings(self) -> Iterator[Finding]:
        theory, cleared = self.theory, self._cleared()
        by_clause: dict[int, list[int]] = defaultdict(list)
        for index, rule in enumerate(self.rules):
            by_clause[rule.clause.start].append(index)
        for done, indices in enumerate(by_clause.values()):
            rules = [self.rules[index] for index in indices]
            if self.solver.is_late:
                rest = counted(len(by_clause) - done, "clause")
                message = f"time ran out, and {rest} from here on went unproved."
                yield finding(theory, rules[0], "undecided", message)
                return
            try:
                yield from self._of_clause(rules, is_cleared=not cleared.isdisjoint(indices))
            except Undecided:
                message = "z3 could not decide this clause in time."
                yield finding(theory, rules[0], "undecided", message)
            for rule in rules:
                for key in {self._alike(rule), self._list(rule)} - {None}:
                    self._earlier[key].append(rule)

    def _of_clause(self, rules: list[Rule], is_cleared: bool) -> Iterator[Finding]:
        # A clause about several classes is idle only if it is so for each.
        found = () if is_cleared else takewhile(bool, map(self._idleness, rules))
        if len(idle := list(filter(None, found))) == len(rules):
            yield idle[0]
            if all(own.fault == "impossible" for own in idle):
                return
        yield from islice(chain.from_iterable(map(self.conflicts.of, rules)), MOST_CONFLICTS)

    def _idleness(self, rule: Rule) -> Finding | None:
        theory, solver, lone = self.theory, self.solver, self.lone
        # A `never` also holds for want of a value, which is not what it was written for.
        if not lone.can_hold(lone.flag(rule.outright if rule.kind == "never" else rule.holds)):
            if rule.kind != "never" or not lone.can_hold(lone.flag(rule.holds)):
                return finding(theory, rule, "impossible", "this clause can never hold.")
            return finding(
                theory,
                rule,
                "impossible",
                "this clause can hold only where a value is missing. If that is meant, "
                "say missing(…).",
            )
        if covering := self._covering(rule, self._alike(rule)):
            is_same = len(covering) == 1 and not solver.can_hold(
                solver.flag(covering[0].holds), solver.z3.Not(solver.flag(rule.holds))
            )
            if is_same or rule.kind != "weighted":
                relation = "repeats" if is_same else "adds nothing to"
                return finding(
                    theory,
                    rule,
                    "repeated",
                    f"this clause {relation} {self._lines(covering)}.",
                    self._example(rule),
                )
        elif self._is_behind(rule):
            covering = self._covering(rule, self._list(rule))
            if covering and not any(map(self._has_never, covering)):
                message = (
                    f"this clause never decides, because {self._lines(covering)} holds first "
                    "wherever it does. Move it up."
                )
                return finding(theory, rule, "shadowed", message, self._example(rule))
        return None

    def _has_never(self, rule: Rule) -> bool:
        """An `always` that a `never` can override does not shadow those after it."""
        return rule.kind == "always" and any(
            self.theory.place(never) == self.theory.place(rule)
            for never in self.theory.of_kind("never")
        )

    def _covering(self, rule: Rule, key: Hashable) -> list[Rule]:
        """Find a few earlier rules of which one holds wherever this does, and as surely."""
        solver, earlier = self.solver, self._earlier[key]
        for part in ("holds", "outright") if earlier else ():
            union = solver.any_of((key, part), [getattr(other, part) for other in earlier])
            if solver.can_hold(solver.flag(getattr(rule, part)), solver.z3.Not(union)):
                return []
        if not earlier:
            return []
        holds = solver.flag(rule.holds)
        fails = [solver.z3.Not(solver.flag(other.holds)) for other in earlier]
        solver.can_hold(holds, *fails)
        core = {flag.get_id() for flag in solver.solver.unsat_core()}
        needed = [(other, flag) for other, flag in zip(earlier, fails) if flag.get_id() in core]
        return next(
            ([other] for other, flag in needed[:8] if not solver.can_hold(holds, flag)),
            [o for o, _ in needed],
        )

    def _lines(self, rules: list[Rule]) -> str:
        lines = dict.fromkeys(rule.clause.line for rule in rules)
        return f"line {listing(lines)}" if len(lines) == 1 else f"one of lines {listing(lines)}"

    def _example(self, rule: Rule) -> dict[str, str] | None:
        model = self.lone.model(self.lone.flag(rule.holds))
        return model and self.trials.shown(self.lone.aim(model, rule), rule)
