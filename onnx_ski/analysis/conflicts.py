"""Finds guarantees that can hold on one row and ask for different things."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

from onnx_ski.analysis.findings import Finding, finding
from onnx_ski.analysis.solver import Solver
from onnx_ski.analysis.trials import Trials
from onnx_ski.circuit.theory import Rule
from onnx_ski.tasks.task import Task

# More conflicts than this for one clause would only bury the others' findings.
MOST_CONFLICTS = 3
# z3's examples are tidier than aimed rows, and up to this many guarantees it is quick enough.
_FEW = 100
_TRIES = 24

Example = dict[str, str]


class _Rivals(NamedTuple):
    """The earlier guarantees under one heading, and who wins where one clashes with a rule."""

    key: Hashable
    size: int
    outcome: str


class Conflicts:
    def __init__(
        self, solver: Solver, trials: Trials, tasks: Sequence[Task], knows_classes: bool
    ) -> None:
        self.theory, self.solver, self.trials = trials.theory, solver, trials
        self.tasks, self.knows_classes = tasks, knows_classes
        self.rules = [
            rule
            for rule in self.theory.rules
            if rule.kind not in ("learned", "weighted") and not self.theory.is_relation(rule)
        ]
        self._order = {id(rule): index for index, rule in enumerate(self.rules)}
        self._listed: dict[Hashable, list[Rule]] = defaultdict(list)
        self._forced: dict[int, dict[Hashable, None]] = defaultdict(dict)
        for rule in self.rules:
            place = self.theory.place(rule)
            self._listed[rule.kind, place].append(rule)
            self._listed["head", rule.kind, place[0]].append(rule)
            if rule.kind == "always":
                self._forced[place[0]][place] = None
                self._listed["written", place] += [rule] * (rule.clause.name == "always")
        self._apart: dict[Hashable, bool] = {}

    def _before(self, rule: Rule, key: Hashable) -> int:
        """How many of the rules under a heading come before this one."""
        order = self._order
        return bisect_left(self._listed[key], order[id(rule)], key=lambda other: order[id(other)])

    def _headings(self, rule: Rule) -> Iterator[tuple[Hashable, str]]:
        place = self.theory.place(rule)
        if rule.value is not None:
            for kind in ("floor", "ceiling", "always")[: 2 + self.tasks[0].gives_values]:
                winner = "the bound" if "always" in (kind, rule.kind) else "the earlier bound"
                if kind != rule.kind:
                    yield ("head", kind, place[0]), f"{winner} wins"
            return
        yield ("never" if rule.kind == "always" else "always", place), "never wins"
        if rule.kind == "always" and self.tasks[place[0]].gives_one:
            # Clauses that --enforce made guarantees form a list, in which overlap is meant.
            kind = "always" if rule.clause.name == "always" else "written"
            for other in self._forced[place[0]]:
                if other != place:
                    yield (kind, other), "the earlier one wins"

    def _rivals(self, rule: Rule) -> Iterator[_Rivals]:
        for key, outcome in self._headings(rule):
            if count := self._before(rule, key):
                yield _Rivals(key, count, outcome)

    def _first_rivals(self, rule: Rule) -> Iterator[tuple[Rule, str]]:
        for key, size, outcome in self._rivals(rule):
            yield from ((other, outcome) for other in islice(self._listed[key], size))

    @cached_property
    def _seen(self) -> dict[int, list[Finding]]:
        """In a long file, aim rows at each rule and its first rivals, many rules at a time."""
        seen = defaultdict(list)
        left = [rule for rule in self.rules if rule.value is None and len(self.rules) > _FEW]
        for start, end in pairwise((0, MOST_CONFLICTS, 4 * MOST_CONFLICTS)):
            tried = [
                (rule, *rival)
                for rule in left
                for rival in islice(self._first_rivals(rule), start, end)
            ]
            examples = self.trials.together([(other, rule) for rule, other, _ in tried])
            for (rule, other, outcome), example in zip(tried, examples):
                if example is not None:
                    seen[id(rule)].append(self._finding(rule, other, outcome, example))
            # Where no rule has a conflict, more rows would only delay the proof of that.
            left = [rule for rule in left if seen and id(rule) not in seen]
        return seen

    def _finding(self, rule: Rule, other: Rule, outcome: str, example: Example) -> Finding:
        message = f"this guarantee conflicts with line {other.clause.line}, and {outcome}."
        return finding(self.theory, rule, "conflict", message, example)

    def of(self, rule: Rule) -> Iterator[Finding]:
        if id(rule) not in self._order:
            return
        if id(rule) in self._seen:
            yield from self._seen[id(rule)]
        else:
            for rivals in self._rivals(rule):
                for other, example in self._clashes(rule, rivals):
                    yield self._finding(rule, other, rivals.outcome, example)
        if rule.kind == "never":
            yield from self._all_barred(rule)

    def _union(self, key: Hashable, count: int | None = None) -> object:
        return self.solver.any_of(key, [rule.outright for rule in self._listed[key][:count]])

    def _may_clash(self, rule: Rule, rivals: _Rivals) -> bool:
        """Ask once for two whole headings, since most files have no conflict, then for the rule."""
        solver, own = self.solver, (rule.kind, self.theory.place(rule))
        if (pair := frozenset((own, rivals.key))) not in self._apart:
            self._apart[pair] = not solver.can_hold(*map(self._union, pair), solver.formulas.usual)
        if self._apart[pair]:
            return False
        union = self._union(rivals.key, rivals.size)
        return solver.can_hold(solver.flag(rule.outright), union, solver.formulas.usual)

    def _clashes(self, rule: Rule, rivals: _Rivals) -> Iterator[tuple[Rule, Example]]:
        theory, solver = self.theory, self.solver
        if rule.value is None and not self._may_clash(rule, rivals):
            return
        for other in self._listed[rivals.key][: rivals.size]:
            more = []
            if rule.value is not None and other.value is not None:
                is_named = None not in (rule.label, other.label)
                if is_named and theory.place(rule) != theory.place(other):
                    continue
                is_above = other.kind == "floor" or rule.kind == "ceiling"
                low, high = (other.value, rule.value) if is_above else (rule.value, other.value)
                more = [solver.formulas.exceeds(low, high)]
            flags = solver.flag(rule.outright), solver.flag(other.outright)
            if not (model := solver.model(*flags, *more)):
                continue
            if solver.is_exact(rule.outright, other.outright):
                yield other, self.trials.shown(solver.aim(model, rule, other), other, rule)
            elif not more:
                # z3 had to leave something free, so only a real row shows that both can hold.
                examples = self.trials.together([(other, rule)] * _TRIES)
                yield from islice(((other, e) for e in examples if e is not None), 1)

    def _all_barred(self, rule: Rule) -> Iterator[Finding]:
        (head, own), solver = self.theory.place(rule), self.solver
        task, earlier = self.tasks[head], self._before(rule, ("head", "never", head))
        if not (task.gives_one and self.knows_classes) or earlier < task.classes.count - 1:
            return
        keys = [("never", (head, column)) for column in range(task.classes.count) if column != own]
        counts = [self._before(rule, key) for key in keys]
        if not all(counts):
            return
        (example,) = self.trials.together([(rule, *[self._listed[key][0] for key in keys])])
        if example is None:
            unions = map(self._union, keys, counts)
            rules = [rule, *[r for key, n in zip(keys, counts) for r in self._listed[key][:n]]]
            model = solver.model(solver.flag(rule.outright), *unions)
            if not model or not solver.is_exact(*[r.outright for r in rules]):
                return
            example = self.trials.shown(solver.aim(model, *rules), *rules)
        message = "with this guarantee every class can be ruled out, and then the host decides."
        yield finding(self.theory, rule, "conflict", message, example)
