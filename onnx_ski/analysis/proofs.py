"""What can be proved of the rules, whatever the data: dead clauses, repeats and conflicts.

Most clauses are cleared by a row on which they alone decide. z3 looks at the rest.
"""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile

import numpy as np

from onnx_ski.analysis.findings import Finding, finding
from onnx_ski.analysis.made_up_rows import Aim
from onnx_ski.analysis.solver import Solver, Undecided
from onnx_ski.analysis.trials import Trials
from onnx_ski.circuit.theory import GUARANTEED, REQUIREMENTS, Rule, Theory
from onnx_ski.errors import counted, listing
from onnx_ski.tasks.task import Task

_ROUNDS, _TRIED_CELLS = 24, 2**25
# More conflicts than this for one clause would only bury the others' findings.
_MOST_CONFLICTS = 3


class Prover:
    """Goes through the rules in order, comparing each with those before it."""

    def __init__(
        self, theory: Theory, tasks: Sequence[Task], knows_classes: bool, seconds: float
    ) -> None:
        self.theory, self.tasks, self.knows_classes, self.seconds = (
            theory,
            tasks,
            knows_classes,
            seconds,
        )
        self._deadline = time.monotonic() + seconds
        self.rules = [rule for rule in theory.rules if rule.kind not in ("at_most", "at_least")]
        self.trials = Trials(
            theory, [truth for rule in self.rules for truth in (rule.holds, rule.outright)]
        )
        # The rules so far, under each heading that a later one may ask about.
        self._earlier: dict[Hashable, list[Rule]] = defaultdict(list)

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.theory, self.seconds)

    def _place(self, rule: Rule) -> tuple[int, object]:
        return self.theory.places.get(rule.label or "", (0, rule.label))

    def _alike(self, rule: Rule) -> Hashable:
        return "alike", rule.kind, self._place(rule), rule.value, rule.clause.weight

    def _list(self, rule: Rule) -> Hashable:
        """The heading of the rules among which the first that holds decides, if there is one."""
        head, is_plain = self._place(rule)[0], not self.theory.is_relation(rule)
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
        """Find the rules that hold on some row where no earlier rival does."""
        rules, rows = self.rules, self.trials.rows
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, rule in enumerate(rules):
            for key in (
                filter(None, (self._alike(rule), self._list(rule))) if rule.holds in rows else ()
            ):
                groups[key].append(index)
        columns = {
            key: np.array([rows[rules[i].holds] for i in members])
            for key, members in groups.items()
        }
        left, cleared = [i for i, rule in enumerate(rules) if rule.holds in rows], set[int]()
        step = max(32, _TRIED_CELLS // max(len(rows), 1))
        for _ in range(_ROUNDS):
            for tried in (left[at : at + step] for at in range(0, len(left), step)):
                holds = self.trials.run(
                    self.trials.feeds([self.trials.maker.aim([rules[i].holds]) for i in tried])
                )
                for index, row in zip(tried, holds):
                    keys = [
                        self._alike(rules[index]),
                        *[self._list(rules[index])] * self._is_behind(rules[index]),
                    ]
                    if row[rows[rules[index].holds]] and all(
                        groups[key][row[columns[key]].argmax()] == index for key in keys
                    ):
                        cleared.add(index)
            left = [index for index in left if index not in cleared]
        return cleared

    def findings(self) -> Iterator[Finding]:
        theory, cleared = self.theory, self._cleared()
        by_clause: dict[int, list[int]] = defaultdict(list)
        for index, rule in enumerate(self.rules):
            by_clause[rule.clause.start].append(index)
        for done, indices in enumerate(by_clause.values()):
            rules = [self.rules[index] for index in indices]
            if time.monotonic() > self._deadline:
                message = (
                    "time ran out, "
                    f"and {counted(len(by_clause) - done, 'clause')} from here on went unproved."
                )
                yield finding(theory, rules[0], "undecided", message)
                return
            try:
                # A clause about several classes is idle only if it is so for each.
                faults = (
                    takewhile(bool, map(self._idleness, rules))
                    if cleared.isdisjoint(indices)
                    else ()
                )
                if len(found := list(faults)) == len(rules):
                    yield found[0]  # type: ignore[misc]
                yield from islice(
                    (conflict for rule in rules for conflict in self._conflicts(rule)),
                    _MOST_CONFLICTS,
                )
            except Undecided:
                yield finding(
                    theory, rules[0], "undecided", "z3 could not decide this clause in time."
                )
            for rule in rules:
                head = self._place(rule)[0]
                keys = {self._alike(rule), self._list(rule)}
                if not theory.is_relation(rule):
                    keys |= {(rule.kind, self._place(rule)), ("kinds", rule.kind, head)}
                for key in keys - {None}:
                    self._earlier[key].append(rule)

    def _idleness(self, rule: Rule) -> Finding | None:
        theory, solver = self.theory, self.solver
        holds = solver.flag(rule.holds)
        # A `never` also holds for want of a value, which is not what it was written for.
        if solver.model(solver.flag(rule.outright) if rule.kind == "never" else holds) is None:
            if rule.kind != "never" or solver.model(holds) is None:
                return finding(theory, rule, "impossible", "this clause can never hold.")
            return finding(
                theory,
                rule,
                "impossible",
                "this clause can hold only where a value is missing. If that is meant, "
                "say missing(…).",
            )
        if covering := self._covering(rule, self._alike(rule)):
            is_same = len(covering) == 1 and not solver.model(
                solver.flag(covering[0].holds), solver.z3.Not(holds)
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
            self._place(never) == self._place(rule) for never in self.theory.of_kind("never")
        )

    def _covering(self, rule: Rule, key: Hashable) -> list[Rule]:
        """Find a few earlier rules of which one holds wherever this does, and as surely."""
        solver, earlier = self.solver, self._earlier[key]
        for part in ("holds", "outright") if earlier else ():
            union = solver.any_of((key, part), [getattr(other, part) for other in earlier])
            if solver.model(solver.flag(getattr(rule, part)), solver.z3.Not(union)):
                return []
        if not earlier:
            return []
        holds, fails = (
            solver.flag(rule.holds),
            [solver.z3.Not(solver.flag(other.holds)) for other in earlier],
        )
        solver.model(holds, *fails)
        core = {flag.get_id() for flag in solver.solver.unsat_core()}
        needed = [(other, flag) for other, flag in zip(earlier, fails) if flag.get_id() in core]
        return next(
            ([other] for other, flag in needed[:8] if not solver.model(holds, flag)),
            [o for o, _ in needed],
        )

    def _lines(self, rules: list[Rule]) -> str:
        lines = dict.fromkeys(rule.clause.line for rule in rules)
        return f"line {listing(lines)}" if len(lines) == 1 else f"one of lines {listing(lines)}"

    def _shown(self, aim: Aim, *rules: Rule) -> dict[str, str]:
        nodes = [node for rule in rules for node in (rule.holds, rule.value) if node is not None]
        return self.trials.example(self.trials.feeds([aim]), 0, *nodes)

    def _example(self, rule: Rule) -> dict[str, str] | None:
        model = self.solver.model(self.solver.flag(rule.holds), is_usual=True)
        return model and self._shown(
            self.solver.formulas.aim(model, self.theory.read_by([rule])), rule
        )

    def _rivals(self, rule: Rule) -> list[tuple[Hashable, str]]:
        """List the headings of earlier guarantees that this may clash with, and who wins."""
        place = self._place(rule)
        if rule.kind in ("learned", "weighted", *REQUIREMENTS) or self.theory.is_relation(rule):
            return []
        if rule.value is not None:
            kinds = [
                kind
                for kind in ("floor", "ceiling", "always")
                if kind != rule.kind and (kind != "always" or self.tasks[0].gives_values)
            ]
            return [
                (
                    ("kinds", k, place[0]),
                    "the bound wins" if "always" in (k, rule.kind) else "the earlier bound wins",
                )
                for k in kinds
            ]
        found: list[tuple[Hashable, str]] = [
            (("never" if rule.kind == "always" else "always", place), "never wins")
        ]
        if rule.kind == "always" and self.tasks[place[0]].gives_one:
            others = dict.fromkeys(
                self._place(r) for r in self._earlier["kinds", "always", place[0]][-1000:]
            )
            found += [
                (("always", other), "the earlier one wins") for other in others if other != place
            ]
        return found

    def _conflicts(self, rule: Rule) -> Iterator[Finding]:
        for key, outcome in self._rivals(rule):
            rivals = self._earlier[key]
            if outcome == "the earlier one wins" and rule.clause.name != "always":
                rivals, key = (
                    [other for other in rivals if other.clause.name == "always"],
                    (key, "written"),
                )
            for other, example in self._clashes(rule, rivals, key) if rivals else ():
                yield finding(
                    self.theory,
                    rule,
                    "conflict",
                    f"this guarantee conflicts with line {other.clause.line}, and {outcome}.",
                    example,
                )
        if rule.kind == "never" and not self.theory.is_relation(rule):
            yield from self._all_barred(rule)

    def _met(self, rule: Rule, others: Sequence[Rule]) -> list[tuple[Rule, dict[str, str]]]:
        """Aim rows at this rule and each of some others, and give those where both hold."""
        rows = self.trials.rows
        others = [other for other in others if other.outright in rows and rule.outright in rows]
        if not others:
            return []
        feeds = self.trials.feeds(
            [self.trials.maker.aim([rule.outright, other.outright]) for other in others]
        )
        return [
            (other, self.trials.example(feeds, row, other.holds, rule.holds))
            for row, (other, holds) in enumerate(zip(others, self.trials.run(feeds)))
            if holds[rows[other.outright]] and holds[rows[rule.outright]]
        ]

    def _clashes(
        self, rule: Rule, rivals: list[Rule], key: Hashable
    ) -> Iterator[tuple[Rule, dict[str, str]]]:
        if (
            rule.value is None
            and len(rivals) > 8 * _MOST_CONFLICTS
            and (met := self._met(rule, rivals[:_MOST_CONFLICTS]))
        ):
            yield from met
            return
        solver = self.solver
        holds = solver.flag(rule.outright)
        if rule.value is None and not solver.model(
            holds, solver.any_of(key, [r.outright for r in rivals]), is_usual=True
        ):
            return
        for other in rivals:
            if time.monotonic() > self._deadline:
                raise Undecided
            more = []
            if rule.value is not None and other.value is not None:
                if None not in (rule.label, other.label) and self._place(rule) != self._place(
                    other
                ):
                    continue
                low, high = (
                    (other, rule)
                    if other.kind == "floor" or rule.kind == "ceiling"
                    else (rule, other)
                )
                more = [solver.formulas.exceeds(low.value or 0, high.value or 0)]
            if model := solver.model(holds, solver.flag(other.outright), *more, is_usual=True):
                if solver.formulas.free.isdisjoint(
                    self.theory.circuit.reachable([rule.outright, other.outright])
                ):
                    yield (
                        other,
                        self._shown(
                            solver.formulas.aim(model, self.theory.read_by([rule, other])),
                            other,
                            rule,
                        ),
                    )
                elif not more:
                    # z3 had to leave something free, so only a real row shows that both can hold.
                    yield from self._met(rule, [other] * _ROUNDS)[:1]

    def _all_barred(self, rule: Rule) -> Iterator[Finding]:
        head, own = self._place(rule)
        task = self.tasks[head]
        if (
            not (task.gives_one and self.knows_classes)
            or len(self._earlier["kinds", "never", head]) < task.classes.count - 1
        ):
            return
        others = [
            self._earlier["never", (head, column)]
            for column in range(task.classes.count)
            if column != own
        ]
        if not all(others):
            return
        firsts = [group[0] for group in others]
        aim = self.trials.maker.aim([r.outright for r in (rule, *firsts)])
        feeds, rows = self.trials.feeds([aim]), self.trials.rows
        if not all(
            r.outright in rows and self.trials.run(feeds)[0][rows[r.outright]]
            for r in (rule, *firsts)
        ):
            solver = self.solver
            unions = [
                solver.any_of(("never", self._place(group[0])), [r.outright for r in group])
                for group in others
            ]
            firsts = [other for group in others for other in group]
            model = solver.model(solver.flag(rule.outright), *unions, is_usual=True)
            if not model or not solver.formulas.free.isdisjoint(
                self.theory.circuit.reachable(r.outright for r in (rule, *firsts))
            ):
                return
            feeds = self.trials.feeds(
                [solver.formulas.aim(model, self.theory.read_by([rule, *firsts]))]
            )
        example = self.trials.example(feeds, 0, *[r.holds for r in (rule, *firsts)])
        yield finding(
            self.theory,
            rule,
            "conflict",
            "with this guarantee every class can be ruled out, and then the host decides.",
            example,
        )
