"""Evaluates a model in one pass over the data, alone or against another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.analysis.attribution import Attributor
from onnx_ski.analysis.baseline import Baseline
from onnx_ski.analysis.clauses import ClauseFigures, ClauseTally
from onnx_ski.analysis.comparison import (
    MOST_EXAMPLES,
    Changes,
    Comparison,
    Example,
    Revision,
    cost,
    p_value,
)
from onnx_ski.analysis.groups import Groups, GroupTally
from onnx_ski.analysis.observer import Observed, Observer
from onnx_ski.analysis.revisions import revised
from onnx_ski.circuit.operations import Array
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset
from onnx_ski.options import Device
from onnx_ski.patch.answers import Predictor, labelled, places_of
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import Feeds
from onnx_ski.tasks.metrics import Metrics
from onnx_ski.tasks.task import Answers


@dataclass(frozen=True)
class Evaluation:
    """With several heads, these are for the first or for `--head`, and `heads` has all."""

    model: str
    data: str
    task: str
    rows: int
    metrics: Metrics | None
    clauses: list[ClauseFigures] = field(default_factory=list)
    # Answers on which one guarantee overrode another, and answers that break one.
    conflicts: int = 0
    violations: int = 0
    comparison: Comparison | None = None
    max_regressions: int | None = None
    passed: bool | None = None
    # How many answers there were, if the head gives one at each position.
    positions: int | None = None
    heads: dict[str, Metrics] = field(default_factory=dict)
    groups: Groups | None = None
    groups_before: Groups | None = None


class _Rules:
    """One patch's rules, followed through the data. Only `blamable` ones explain changes."""

    def __init__(self, patch: Patch, device: Device, blamable: set[int] | None) -> None:
        self.observer, self.blamable = Observer(patch, device), blamable
        self.clauses = ClauseTally(self.observer)
        self._attributors: dict[int, Attributor] = {}

    def blame(
        self, head: int, feeds: Feeds, old: Answers, new: Answers, seen: tuple[Observed, Observed]
    ) -> tuple[Attributor, Array]:
        if head not in self._attributors:
            self._attributors[head] = Attributor(self.observer, head)
        attributor = self._attributors[head]
        blamed = attributor.blame(feeds, old, new, *seen)
        if self.blamable is not None:
            blamed &= np.array([rule.clause.start in self.blamable for rule in attributor.rules])[
                :, None
            ]
        return attributor, blamed


class Evaluator:
    def __init__(
        self,
        predictor: Predictor,
        patch: Patch | None,
        baseline: Baseline | None,
        head: int,
        by: str | None,
        device: Device,
    ) -> None:
        self.predictor, self.baseline, self.head, self.by = predictor, baseline, head, by
        self.heads = predictor.host.heads
        earlier = baseline.patch if baseline else None
        added, removed = (
            revised(patch.theory, earlier.theory) if patch and earlier else (None, None)
        )
        self.rules = _Rules(patch, device, added) if patch and patch.theory.rules else None
        self.old_rules = _Rules(earlier, device, removed) if earlier and removed else None
        self.tallies, task = [head.task.tally() for head in self.heads], self.heads[head].task
        self.changes = [Changes(head.task) for head in self.heads] if baseline else []
        self.groups = [GroupTally(task, by) for _ in range(1 + bool(baseline))] if by else []
        self.counts: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        feeds, rules = batch.feeds, self.rules
        answers = self.predictor.answer(feeds)
        olds = self.baseline.predictor.answer(feeds) if self.baseline else []
        observed = rules.observer.see(feeds, answers) if rules else []
        self.counts.update(rows=len(batch.rows), positions=len(answers[self.head].decisions))
        if rules:
            outcomes = rules.observer.outcomes(feeds, answers, observed)
            for name, marks in zip(("violations", "conflicts"), zip(*outcomes)):
                is_aligned = len(set(map(len, marks))) == 1
                self.counts[name] += int(
                    np.any(marks, axis=0).sum() if is_aligned else sum(own.sum() for own in marks)
                )
        for index, (head, own) in enumerate(zip(self.heads, answers)):
            known, labels = (
                labelled(head, own, batch.labels[index])
                if batch.labels[index:]
                else (slice(None), None)
            )
            if labels is not None and len(labels):
                self.counts[f"labelled {index}"] += len(labels)
                self.tallies[index].add(own.values[known], own.decisions[known], labels)
            if rules:
                rules.clauses.see(index, observed[index], True, known, labels)
            for tally, found in (
                zip(self.groups, (answers, olds)) if index == self.head and self.by else ()
            ):
                tally.add(
                    batch.kept[self.by or ""][places_of(own)[0]],
                    found[index].decisions,
                    known,
                    labels,
                )
            if olds:
                self._compare(index, batch, olds, answers, observed, known, labels)

    def _compare(
        self,
        head: int,
        batch: Batch,
        olds: Sequence[Answers],
        news: Sequence[Answers],
        observed: Sequence[Observed],
        known: Array | slice,
        labels: Array | None,
    ) -> None:
        changes, task, old, new = self.changes[head], self.heads[head].task, olds[head], news[head]
        is_changed, gains = changes.add(old, new, known, labels)
        if not is_changed.any():
            return
        accounts, is_explained = [], np.zeros(len(is_changed), bool)
        for rules, first, second in ((self.rules, olds, news), (self.old_rules, news, olds)):
            if rules:
                before = rules.observer.see(batch.feeds, first)[head]
                after = (
                    observed[head]
                    if rules is self.rules
                    else rules.observer.see(batch.feeds, second)[head]
                )
                attributor, blamed = rules.blame(
                    head, batch.feeds, first[head], second[head], (before, after)
                )
                rules.clauses.add(
                    head, changed=blamed, fixed=blamed & (gains > 0), broken=blamed & (gains < 0)
                )
                accounts.append((attributor, blamed, after.firings.holds))
                is_explained |= blamed.any(axis=0)
        changes.unattributed += int((is_changed & ~is_explained).sum())
        (rows, positions), truths = places_of(new), dict[int, Array]()
        shown = np.flatnonzero(is_changed if labels is None else gains < 0)[
            : MOST_EXAMPLES - len(changes.examples)
        ]
        if labels is not None:
            truths = dict(
                zip(shown.tolist(), labels[np.searchsorted(np.arange(len(gains))[known], shown)])
            )
        for at in shown.tolist():
            reasons = [
                r
                for own, blamed, holds in accounts
                for r in own.reasons(blamed[:, at], holds[:, at], batch, rows[at])
            ]
            spelt = task.spell(old.decisions[at]), task.spell(new.decisions[at])
            label = task.spell(truths[at]) if truths else None
            position = None if positions is None else int(positions[at])
            changes.examples.append(
                Example(int(batch.rows[rows[at]]), label, *spelt, reasons, position)
            )

    def _comparison(self, baseline: Baseline, metrics: Metrics | None, sample: Feeds) -> Comparison:
        own, everyone = self.changes[self.head], self.changes
        before = own.tally.metrics() if metrics else None
        revisions = [
            Revision(
                change, figures.line, figures.text, figures.changed, figures.fixed, figures.broken
            )
            for change, rules in (("added", self.rules), ("removed", self.old_rules))
            if rules and rules.blamable
            for clause, figures in zip(rules.clauses.firsts, rules.clauses.figures())
            if clause.start in rules.blamable
        ]
        return Comparison(
            baseline.predictor.model.name,
            before,
            sum(changes.changed for changes in everyone),
            sum(changes.fixed for changes in everyone) if metrics else None,
            sum(changes.broken for changes in everyone) if metrics else None,
            p_value(everyone) if metrics else None,
            sum(changes.unattributed for changes in everyone),
            [example for changes in everyone for example in changes.examples][:MOST_EXAMPLES],
            cost(baseline.predictor, sample),
            cost(self.predictor, sample),
            own.worse(before, metrics) if before and metrics else [],
            revisions,
        )

    def run(self, data: Dataset) -> Evaluation:
        sample: Feeds = {}
        count = len(self.rules.observer.theory.rules) if self.rules else 0
        for whole in data.batches():
            for batch in map(whole.part, self.predictor.portions(whole.feeds, count)):
                sample = sample or batch.feeds
                self.add(batch)
        measured = {
            head.name: tally.metrics()
            for index, (head, tally) in enumerate(zip(self.heads, self.tallies))
            if self.counts[f"labelled {index}"]
        }
        head = self.heads[self.head]
        metrics, groups = measured.get(head.name), [tally.groups() for tally in self.groups]
        return Evaluation(
            self.predictor.model.name,
            data.name,
            head.task.name,
            self.counts["rows"],
            metrics,
            self.rules.clauses.figures() if self.rules else [],
            self.counts["conflicts"],
            self.counts["violations"],
            self._comparison(self.baseline, metrics, sample) if self.baseline else None,
            positions=self.counts["positions"] if head.has_positions else None,
            heads=measured if self.heads[1:] else {},
            groups=next(iter(groups), None),
            groups_before=groups[1] if groups[1:] else None,
        )
