"""What the data say of the rules: clauses that never hold, or always do, or overlap."""

import numpy as np

from onnx_ski.analysis.clauses import ClauseTally
from onnx_ski.analysis.findings import Finding, finding
from onnx_ski.analysis.observer import Observed, Observer
from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Array, Node, Stage
from onnx_ski.data.batch import Batch
from onnx_ski.errors import counted
from onnx_ski.patch.answers import Predictor, labelled
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.tasks.task import Answers

_NOTABLE_OVERLAP = 0.01
_MOST_CONFUSED = 1000


def _inclusive(circuit: Builder, truth: Node) -> Node:
    """Read each < among a clause's goals as =<."""
    op, args = circuit.ops[truth], circuit.args[truth]
    if op == "and":
        return circuit.all_of([_inclusive(circuit, goal) for goal in args])
    return circuit.compare("at_most", *args) if op == "less" else truth


class Survey:
    """Goes through the data, batch by batch. The host runs only if the rules need it to."""

    def __init__(self, patch: Patch, is_order_declared: bool) -> None:
        self.patch, self.theory, self.observer = patch, patch.theory, Observer(patch)
        self.tally, self.rows, self.overlaps = ClauseTally(self.observer), 0, 0
        self.is_order_declared, builder = is_order_declared, Builder(self.theory.circuit)
        self._inclusive = [
            crisp_probe(patch, builder, [_inclusive(builder, rule.holds) for rule in rules])
            for rules in self.observer.rules
        ]
        self.predictor = Predictor(patch.host, patch.host.graph.model)
        task = patch.host.heads[0].task
        is_read = any(kind.stage == Stage.ANSWERS for kind in self.theory.circuit.types)
        self.runs_host = is_read or any(head.has_positions for head in patch.host.heads)
        # For each true class, the rows on which the rules conclude each class, and then none.
        count = task.classes.count if task.gives_one and task.classes.count <= _MOST_CONFUSED else 0
        self.confusion = np.zeros((count, count + 1), np.int64)

    def add(self, whole: Batch) -> None:
        heads = self.patch.host.heads
        for batch in map(whole.part, self.predictor.portions(whole.feeds, len(self.theory.rules))):
            blank = (
                head.task.answers(np.zeros((len(batch.rows), head.width), np.float32))
                for head in heads
            )
            answers: list[Answers] = (
                self.predictor.answer(batch.feeds) if self.runs_host else list(blank)
            )
            self.rows += len(answers[0].decisions)
            for index, (head, own, seen) in enumerate(
                zip(heads, answers, self.observer.see(batch.feeds, answers))
            ):
                known, labels = (
                    labelled(head, own, batch.labels[index])
                    if batch.labels
                    else (slice(None), None)
                )
                self.tally.see(index, seen, False, known, labels)
                self.tally.add(
                    index, inclusive=self._inclusive[index].read(batch.feeds, own.present, answers)
                )
                if len(self.confusion) and not index:
                    self._add_conclusions(seen, known, labels)

    def _add_conclusions(self, seen: Observed, known: Array | slice, labels: Array | None) -> None:
        firings, count = seen.firings, len(self.confusion)
        concluding = np.flatnonzero(
            ~firings.opposes & np.isin(firings.kinds, ("learned", "weighted", "always"))
        )
        # Weighted clauses are meant to add up, and guarantees have conflicts of their own.
        is_plain = [
            seen.rules[r].clause.name != "always" and seen.rules[r].kind != "weighted"
            for r in concluding
        ]
        self.overlaps += int(
            (firings.by_class(concluding[is_plain], firings.decides, count).sum(axis=0) > 1).sum()
        )
        if labels is not None:
            barred = firings.by_class(firings.of_kind("never"), firings.holds, count)
            concluded = (firings.by_class(concluding, firings.decides, count) & ~barred)[:, known]
            for column, rows in enumerate([*concluded, ~concluded.any(axis=0)]):
                self.confusion[:, column] += np.bincount(labels[rows], minlength=count)

    def findings(self) -> list[Finding]:
        theory, counts, found = self.theory, self.tally.counts, []
        rows = counted(self.rows, "position" if self.patch.host.heads[0].has_positions else "row")
        for rule, holds, inclusive in zip(
            self.tally.firsts.values(), counts["holds"], counts["inclusive"]
        ):
            # With no model, nothing is known of its results.
            if theory.circuit.types[rule.holds].stage and self.patch.plan.choices.logic:
                continue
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
                and rule.clause.name in ("always", "never")
                and theory.circuit.leaves("column", rule.holds)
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
        if self.overlaps >= max(1, _NOTABLE_OVERLAP * self.rows) and not self.is_order_declared:
            first = next(
                rule for rule in theory.rules if rule.clause.name not in ("always", "never")
            )
            message = (
                f"clauses for different classes hold together on {self.overlaps:,} of the {rows}. "
                "If the first that holds should decide, declare ':- ordered.', "
                "or else ':- unordered.'"
            )
            found.append(finding(theory, first, "overlap", message))
        return found
