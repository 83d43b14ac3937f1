"""What z3 can prove of the rules, whatever the data: dead clauses, repeats and conflicts."""

import time
from collections.abc import Iterator
from typing import Any

import z3

from onnx_ski.analysis.findings import Finding, finding
from onnx_ski.analysis.formulas import Formula, Formulas
from onnx_ski.errors import counted, listing
from onnx_ski.language.theory import Rule, Theory

_QUERY_SECONDS = 5.0


class _Undecided(Exception):
    """z3 ran out of time."""


class Prover:
    """Goes through the rules in order, comparing each with those before it."""

    def __init__(
        self, theory: Theory, is_exclusive: bool, classes: int | None, seconds: float
    ) -> None:
        self.theory, self.is_exclusive, self.classes = theory, is_exclusive, classes
        self.formulas, self.solver = Formulas(theory), z3.Solver()
        self.solver.set("timeout", int(1000 * min(seconds, _QUERY_SECONDS)))
        self._deadline = time.monotonic() + seconds
        # Each rule so far, with a flag that is true where it holds, and one that makes it fail.
        self._earlier: list[tuple[Rule, Formula, Formula]] = []

    def _model(self, *assumptions: Formula) -> Any:
        """Find a row on which the assumptions hold, or give None if there is none."""
        self.solver.add(self.formulas.domain)
        self.formulas.domain.clear()
        verdict = self.solver.check(*assumptions)
        if verdict == z3.unknown:
            raise _Undecided
        return self.solver.model() if verdict == z3.sat else None

    def findings(self) -> Iterator[Finding]:
        theory = self.theory
        for done, rule in enumerate(theory.rules):
            if time.monotonic() > self._deadline:
                rest = counted(len(theory.rules) - done, "clause")
                yield finding(
                    theory,
                    rule,
                    "undecided",
                    f"time ran out, and {rest} from here on went unproved.",
                )
                return
            holds, fails = z3.FreshBool(), z3.FreshBool()
            self.solver.add(holds == self.formulas.of(rule.holds), z3.Implies(fails, z3.Not(holds)))
            try:
                yield from self._examine(rule, holds)
            except _Undecided:
                yield finding(theory, rule, "undecided", "z3 could not decide this clause in time.")
            self._earlier.append((rule, holds, fails))

    def _examine(self, rule: Rule, holds: Formula) -> Iterator[Finding]:
        theory = self.theory
        if (model := self._model(holds)) is None:
            yield finding(theory, rule, "impossible", "this clause can never hold.")
            return
        example = self.formulas.example(model, rule)
        alike = [entry for entry in self._earlier if _says(entry[0]) == _says(rule)]
        ahead = [entry for entry in self._earlier if self._goes_first(entry[0], rule)]
        if covering := self._covering(holds, alike):
            is_same = len(covering) == 1 and not self._model(covering[0][1], z3.Not(holds))
            if is_same or rule.kind != "weighted":
                relation = "repeats" if is_same else "adds nothing to"
                yield finding(
                    theory,
                    rule,
                    "repeated",
                    f"this clause {relation} {self._lines(covering)}.",
                    example,
                )
        elif covering := self._covering(holds, ahead):
            lines = self._lines(covering)
            message = f"this clause never decides, because {lines} holds first wherever it does."
            yield finding(theory, rule, "shadowed", f"{message} Move it up.", example)
        yield from self._conflicts(rule, holds)

    def _goes_first(self, earlier: Rule, rule: Rule) -> bool:
        is_listed = (
            self.theory.is_ordered
            and earlier.clause.predicate == rule.clause.predicate == self.theory.program.outer
        )
        return (is_listed and rule.decides != rule.holds) or (
            self.is_exclusive and earlier.kind == rule.kind == "always"
        )

    def _covering(self, holds: Formula, entries: list[tuple[Rule, Formula, Formula]]) -> list[Any]:
        """Find a few of the entries of which one holds wherever `holds` does."""
        if not entries or self._model(holds, *[fails for _, _, fails in entries]):
            return []
        core = {flag.get_id() for flag in self.solver.unsat_core()}
        needed = [entry for entry in entries if entry[2].get_id() in core]
        return next(([entry] for entry in needed[:8] if not self._model(holds, entry[2])), needed)

    def _lines(self, entries: list[Any]) -> str:
        lines = dict.fromkeys(self.theory.line(entry[0]) for entry in entries)
        return f"line {listing(lines)}" if len(lines) == 1 else f"one of lines {listing(lines)}"

    def _clash(self, first: Rule, second: Rule) -> tuple[Formula, str] | None:
        """Give the further condition under which two guarantees clash, and which of them wins."""
        kinds, true = {first.kind, second.kind}, z3.BoolVal(True)
        if first.value is not None and second.value is not None:
            if len(kinds) == 1 or "learned" in kinds:
                return None
            is_low = first.kind == "floor" or second.kind == "ceiling"
            low, high = (first.value, second.value) if is_low else (second.value, first.value)
            outcome = "the bound wins" if "always" in kinds else "the earlier bound wins"
            return self.formulas.of(low) > self.formulas.of(high), outcome
        if kinds == {"always", "never"} and first.label == second.label:
            return true, "never wins"
        is_rival = self.is_exclusive and first.label != second.label
        is_written = "always" in (first.clause.head.name, second.clause.head.name)
        return (
            (true, "the earlier one wins")
            if kinds == {"always"} and is_rival and is_written
            else None
        )

    def _conflicts(self, rule: Rule, holds: Formula) -> Iterator[Finding]:
        if rule.kind in ("learned", "weighted"):
            return
        clashes = [(other, flag, self._clash(other, rule)) for other, flag, _ in self._earlier]
        rivals = [
            (other, z3.And(flag, clash[0]), clash[1]) for other, flag, clash in clashes if clash
        ]
        while rivals and (model := self._model(holds, z3.Or([both for _, both, _ in rivals]))):
            index = next(
                i for i, (_, both, _) in enumerate(rivals) if z3.is_true(model.eval(both, True))
            )
            other, _, outcome = rivals.pop(index)
            message = (
                f"this guarantee conflicts with line {self.theory.line(other)}, and {outcome}."
            )
            yield finding(
                self.theory, rule, "conflict", message, self.formulas.example(model, other, rule)
            )
            if time.monotonic() > self._deadline:
                raise _Undecided
        if rule.kind == "never" and self.is_exclusive:
            yield from self._all_barred(rule, holds)

    def _all_barred(self, rule: Rule, holds: Formula) -> Iterator[Finding]:
        nevers = [
            (r, flag) for r, flag, _ in self._earlier if r.kind == "never" and r.label != rule.label
        ]
        labels = {other.label for other, _ in nevers}
        if len(labels) + 1 == self.classes and (
            model := self._model(
                holds, *[z3.Or([f for r, f in nevers if r.label == label]) for label in labels]
            )
        ):
            example = self.formulas.example(model, rule, *[other for other, _ in nevers])
            message = "with this guarantee every class can be ruled out, and then the host decides."
            yield finding(self.theory, rule, "conflict", message, example)


def _says(rule: Rule) -> tuple[object, ...]:
    return rule.kind, rule.label, rule.value, rule.clause.weight
