"""Evaluates a model in one pass over the data, alone or against another."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.analysis.attribution import Attributor, Reason, changed_rows
from onnx_ski.analysis.clauses import ClauseFigures, ClauseTally
from onnx_ski.analysis.metrics import Metrics, Tally, sign_test
from onnx_ski.analysis.witness import Witness
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset
from onnx_ski.graph.emitter import Array
from onnx_ski.language.theory import GUARANTEED
from onnx_ski.patch.answers import Answers, Predictor, spell
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import Feeds, row_count, take
from onnx_ski.runtime.sessions import Device

_MOST_EXAMPLES = 100
_TIMED_ROWS, _TIMED_SECONDS = 1024, 0.05


@dataclass(frozen=True)
class Example:
    row: int
    label: str | None
    before: str
    after: str
    reasons: list[Reason]


@dataclass(frozen=True)
class Cost:
    """Times are for the model's head, in microseconds, the best of several runs."""

    bytes: int
    nodes: int
    one_row: float
    batch: float
    batch_rows: int


@dataclass(frozen=True)
class Comparison:
    """Without labels, `fixed`, `broken` and `p_value` are None and `examples` are changed rows."""

    against: str
    metrics: Metrics | None
    changed: int
    fixed: int | None
    broken: int | None
    p_value: float | None
    # Changed rows that no clause accounts for, as when the host's own weights were trained.
    unattributed: int
    # The first of the broken rows.
    examples: list[Example]
    cost_before: Cost
    cost_after: Cost


@dataclass(frozen=True)
class Evaluation:
    model: str
    data: str
    task: str
    rows: int
    metrics: Metrics | None
    clauses: list[ClauseFigures] = field(default_factory=list)
    # Rows on which one guarantee overrode another, and rows on which the model breaks one.
    conflicts: int = 0
    violations: int = 0
    comparison: Comparison | None = None
    max_regressions: int | None = None
    passed: bool | None = None


class Comparer:
    """Follows, batch by batch, how a model's answers differ from a baseline's."""

    def __init__(self, patch: Patch, baseline: Predictor, clauses: ClauseTally | None) -> None:
        self.patch, self.baseline, self.clauses = patch, baseline, clauses
        self.attributor = Attributor(clauses.witness) if clauses else None
        self.tally = Tally(patch.task, patch.classes.names)
        self.changed = self.fixed = self.broken = self.unattributed = 0
        self.examples: list[Example] = []
        self._gain = self._squared_gain = 0.0

    def add(self, batch: Batch, answers: Answers) -> None:
        old = self.baseline.answer(batch.feeds)
        if batch.labels is not None:
            self.tally.add(old, batch.labels)
        rows = np.flatnonzero(changed_rows(old.decisions, answers.decisions))
        if not len(rows):
            return
        before, after = old.decisions[rows], answers.decisions[rows]
        labels = None if batch.labels is None else batch.labels[rows]
        fixed, broken = self._outcomes(before, after, labels)
        self.changed += len(rows)
        self.fixed, self.broken = self.fixed + int(fixed.sum()), self.broken + int(broken.sum())
        blamed = holds = np.zeros((0, len(rows)), bool)
        if self.attributor and self.clauses:
            blamed, holds = self.attributor.blame(take(batch.feeds, rows), before, after)
            self.clauses.add(changed=blamed, fixed=blamed & fixed, broken=blamed & broken)
        self.unattributed += int((~blamed.any(axis=0)).sum())
        names = self.patch.classes.names
        for at in np.flatnonzero(broken | (labels is None))[: _MOST_EXAMPLES - len(self.examples)]:
            reasons = (
                self.attributor.reasons(blamed[:, at], holds[:, at], batch, rows[at])
                if self.attributor
                else []
            )
            label = None if labels is None else spell(labels[at], self.patch.task, names)
            spelt = [spell(decisions[at], self.patch.task, names) for decisions in (before, after)]
            self.examples.append(
                Example(int(batch.rows[rows[at]]), label, spelt[0], spelt[1], reasons)
            )

    def _outcomes(self, before: Array, after: Array, labels: Array | None) -> tuple[Array, Array]:
        """Mark the changed rows that were fixed, and those that were broken."""
        if labels is None:
            return np.zeros(len(before), bool), np.zeros(len(before), bool)
        if self.patch.task == "regression":
            gains = ((before - labels) ** 2 - (after - labels) ** 2).mean(axis=1)
            self._gain += float(gains[np.isfinite(gains)].sum())
            self._squared_gain += float((gains[np.isfinite(gains)] ** 2).sum())
            was, now = [np.isnan(values).any(axis=1) for values in (before, after)]
            return (gains > 0) | (was & ~now), (gains < 0) | (now & ~was)
        was, now = [(decisions == labels).reshape(len(labels), -1) for decisions in (before, after)]
        broken = (was & ~now).any(axis=1)
        return (now & ~was).any(axis=1) & ~broken, broken

    def p_value(self) -> float:
        if self.patch.task != "regression":
            return sign_test(self.fixed, self.broken)
        # The normal approximation to flipping the signs of the gains at random.
        return (
            math.erfc(abs(self._gain) / (2 * self._squared_gain) ** 0.5)
            if self._squared_gain
            else 1.0
        )


def _cost(predictor: Predictor, feeds: Feeds) -> Cost:
    def best(sample: Feeds) -> float:
        times, deadline = list[float](), time.perf_counter() + _TIMED_SECONDS
        while len(times) < 3 or time.perf_counter() < deadline:
            times.append(predictor.seconds(sample))
        return round(1e6 * min(times), 1)

    batch = take(feeds, slice(min(_TIMED_ROWS, predictor.runner.step(feeds))))
    model = predictor.model
    return Cost(
        model.size(),
        len(model.proto.graph.node),
        best(take(feeds, slice(1))),
        best(batch),
        row_count(batch),
    )


def evaluate_model(
    patch: Patch, predictor: Predictor, data: Dataset, baseline: Predictor | None, device: Device
) -> Evaluation:
    tally, rows, conflicts, violations = Tally(patch.task, patch.classes.names), 0, 0, 0
    clauses = ClauseTally(Witness(patch, device)) if patch.program.rules else None
    comparer = Comparer(patch, baseline, clauses) if baseline else None
    is_guarded = bool(clauses and patch.theory.of_kind(*GUARANTEED))
    sample: Feeds = {}
    for whole in data.batches():
        sample = sample or whole.feeds
        for part in clauses.witness.portions(len(whole.rows)) if clauses else [slice(None)]:
            batch = whole.part(part)
            answers = predictor.answer(batch.feeds)
            rows += len(batch.rows)
            if batch.labels is not None:
                tally.add(answers, batch.labels)
            if clauses:
                seen = clauses.witness.see(batch.feeds)
                clauses.see(seen, batch.labels, answers.decisions)
            if is_guarded:
                conflicts += int(seen.conflicts().sum())
                violations += int(seen.violations(answers).sum())
            if comparer:
                comparer.add(batch, answers)
    comparison, is_labelled = None, data.has_labels
    if comparer:
        comparison = Comparison(
            comparer.baseline.model.name,
            comparer.tally.metrics() if is_labelled else None,
            comparer.changed,
            comparer.fixed if is_labelled else None,
            comparer.broken if is_labelled else None,
            comparer.p_value() if is_labelled else None,
            comparer.unattributed,
            comparer.examples,
            _cost(comparer.baseline, sample),
            _cost(predictor, sample),
        )
    metrics, figures = (
        tally.metrics() if is_labelled else None,
        clauses.figures() if clauses else [],
    )
    return Evaluation(
        predictor.model.name,
        data.name,
        patch.task,
        rows,
        metrics,
        figures,
        conflicts,
        violations,
        comparison,
    )
