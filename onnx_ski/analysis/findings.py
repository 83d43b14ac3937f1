"""What the data say of the rules: clauses that never hold, or always do, or overlap."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnx_ski.analysis.clauses import ClauseFigures, ClauseTally
from onnx_ski.analysis.witness import Testimony, Witness
from onnx_ski.circuit.circuit import Circuit, Node
from onnx_ski.data.batch import Batch
from onnx_ski.errors import counted
from onnx_ski.graph.emitter import Array
from onnx_ski.language.theory import Rule, Theory
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe

Fault = Literal[
    "impossible",
    "shadowed",
    "repeated",
    "conflict",
    "unused",
    "undecided",
    "no_row",
    "every_row",
    "overlap",
]
_NOTABLE_OVERLAP = 0.01


@dataclass(frozen=True)
class Finding:
    fault: Fault
    file: str
    line: int
    message: str
    # Values of the features on which the fault shows.
    example: dict[str, str] | None = None

    def __str__(self) -> str:
        example = ", ".join(f"{name} = {value}" for name, value in (self.example or {}).items())
        return f"{self.file}:{self.line}: {self.message}" + (
            f" For example: {example}." if example else ""
        )


def finding(
    theory: Theory, rule: Rule, fault: Fault, message: str, example: dict[str, str] | None = None
) -> Finding:
    return Finding(fault, theory.program.source.name, theory.line(rule), message, example)


def unused_helpers(theory: Theory) -> list[Finding]:
    source = theory.program.source
    return [
        Finding(
            "unused",
            source.name,
            source.line_of(clause.start),
            f"no rule calls '{clause.head.name}', so it has no effect.",
        )
        for clause in theory.program.unused
    ]


def _inclusive(circuit: Circuit, truth: Node) -> Node:
    """Read each < among a clause's goals as =<."""
    op, args = circuit.ops[truth], circuit.args[truth]
    if op == "and":
        return circuit.all_of([_inclusive(circuit, goal) for goal in args])
    return circuit.compare("at_most", *args) if op == "less" else truth


class Survey:
    """Goes through the data, batch by batch."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.theory, self.witness = patch, patch.theory, Witness(patch)
        self.tally, self.rows, self.overlaps = ClauseTally(self.witness), 0, 0
        circuit, count = self.theory.circuit, patch.classes.count
        self._inclusive = crisp_probe(
            patch, [_inclusive(circuit, rule.holds) for rule in self.theory.rules]
        )
        self._concluding = np.flatnonzero(
            ~self.witness.opposes & np.isin(self.witness.kinds, ("learned", "weighted", "always"))
        )
        # For each true class, the rows on which the rules conclude each class, and then none.
        self.confusion = np.zeros((count, count + 1), np.int64)

    def add(self, whole: Batch) -> None:
        for batch in map(whole.part, self.witness.portions(len(whole.rows))):
            seen = self.witness.see(batch.feeds)
            self.rows += len(batch.rows)
            self.tally.see(seen, batch.labels, None)
            self.tally.add(inclusive=self._inclusive.read(batch.feeds).T)
            if self.patch.task in ("multiclass", "binary"):
                self._add_conclusions(seen, batch.labels)

    def _add_conclusions(self, seen: Testimony, labels: Array | None) -> None:
        is_outer = [self.theory.rules[r].clause.head.name != "always" for r in self._concluding]
        by_outer = seen.by_class(self._concluding[is_outer], seen.decides)
        self.overlaps += int((by_outer.sum(axis=0) > 1).sum())
        if labels is not None:
            concluded = seen.by_class(self._concluding, seen.decides) & ~seen.barred
            for column, rows in enumerate([*concluded, ~concluded.any(axis=0)]):
                self.confusion[:, column] += np.bincount(labels[rows], minlength=len(concluded))

    def clauses(self) -> list[ClauseFigures]:
        return self.tally.figures()

    def findings(self) -> list[Finding]:
        theory, counts, found = self.theory, self.tally.counts, []
        rows = counted(self.rows, "row")
        for rule, holds, inclusive in zip(theory.rules, counts["holds"], counts["inclusive"]):
            if not holds:
                hint = (
                    f" With =< for < and >= for >, it would hold on {inclusive:,}."
                    if inclusive
                    else ""
                )
                found.append(
                    finding(
                        theory, rule, "no_row", f"this clause holds on none of the {rows}.{hint}"
                    )
                )
            elif (
                holds == self.rows
                and rule.clause.head.name in ("always", "never")
                and rule.clause.goals
            ):
                hint = "If the model's inputs are scaled, declare that with standardised(…)."
                found.append(
                    finding(
                        theory,
                        rule,
                        "every_row",
                        f"this guarantee holds on all of the {rows}. {hint}",
                    )
                )
        if (
            self.overlaps >= max(1, _NOTABLE_OVERLAP * self.rows)
            and theory.program.declarations.ordered is None
        ):
            first = next(
                rule for rule in theory.rules if rule.clause.predicate == theory.program.outer
            )
            message = (
                f"clauses for different classes hold together on {self.overlaps:,} of the {rows}. "
                "If the first that holds should decide, declare ':- ordered.', "
                "or else ':- unordered.'"
            )
            found.append(finding(theory, first, "overlap", message))
        return found
