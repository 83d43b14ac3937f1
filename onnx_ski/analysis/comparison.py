"""Follows, batch by batch, how one head's answers differ from a baseline's."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.analysis.attribution import Reason
from onnx_ski.circuit.operations import Array
from onnx_ski.patch.answers import Predictor
from onnx_ski.runtime.runner import Feeds, row_count, take
from onnx_ski.tasks.chance import CLEARLY, ClassChanges, sign_test
from onnx_ski.tasks.metrics import Metrics
from onnx_ski.tasks.task import Answers, Task

MOST_EXAMPLES = 100
_TIMED_ROWS, _TIMED_SECONDS = 1024, 0.05
# A fall in AUC is tested on the first answers, up to this many probabilities.
_RANKED_CELLS = 2**21


@dataclass(frozen=True)
class Example:
    row: int
    label: str | None
    before: str
    after: str
    reasons: list[Reason]
    position: int | None = None


@dataclass(frozen=True)
class Cost:
    """Times are for the model's head, in microseconds, the best of several runs."""

    bytes: int
    nodes: int
    one_row: float
    batch: float
    batch_rows: int


@dataclass(frozen=True)
class Revision:
    """A clause that only one of two patches has, and the changed rows put down to it."""

    change: str  # added or removed
    line: int
    text: str
    changed: int
    fixed: int
    broken: int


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
    # The classes whose F1, and the AUC if it too, fell by more than chance.
    worse: list[str] = field(default_factory=list)
    revisions: list[Revision] = field(default_factory=list)


class Changes:
    def __init__(self, task: Task) -> None:
        self.task, self.tally, self.classes = task, task.tally(), ClassChanges(task)
        self.changed = self.fixed = self.broken = self.unattributed = 0
        self.examples: list[Example] = []
        self.gain = self.squared_gain = 0.0
        self._ranked: list[tuple[Array, Array, Array]] = []

    def add(
        self, old: Answers, new: Answers, known: Array | slice, labels: Array | None
    ) -> tuple[Array, Array]:
        """Mark the answers that changed, and give each one's gain, negative if it broke."""
        task = self.task
        is_changed, gains = task.changed(old.decisions, new.decisions), np.zeros(len(new.decisions))
        if labels is not None and len(labels):
            before, after = old.decisions[known], new.decisions[known]
            self.tally.add(old.values[known], before, labels)
            self.classes.add(before, after, labels)
            gains[known] = task.gains(before, after, labels) * is_changed[known]
            if not task.gives_values and sum(own.size for own, *_ in self._ranked) < _RANKED_CELLS:
                self._ranked.append((old.values[known], new.values[known], task.given(labels) > 0))
        finite = gains[np.isfinite(gains)]
        self.changed += int(is_changed.sum())
        self.fixed = self.fixed + int((gains > 0).sum())
        self.broken = self.broken + int((gains < 0).sum())
        self.gain = self.gain + finite.sum()
        self.squared_gain = self.squared_gain + (finite**2).sum()
        return is_changed, gains

    def worse(self, before: Metrics, after: Metrics) -> list[str]:
        """Say what clearly fell."""
        if self.task.gives_values:
            return []
        old, new, _ = self.classes.f1()
        names = self.task.classes.names
        found = [
            f"the F1 of {names[c]} ({old[c]:.3f} → {new[c]:.3f})" for c in self.classes.fallen()
        ]
        if (
            before.auc
            and after.auc is not None
            and after.auc < before.auc
            and self._auc_deviations() < -CLEARLY
        ):
            found.append(f"AUC ({before.auc:.4g} → {after.auc:.4g})")
        return found

    def _auc_deviations(self) -> float:
        """DeLong's paired test, on the mean of the classes' areas."""
        old, new, has = map(np.concatenate, zip(*self._ranked))
        influence, change = np.zeros(len(has)), 0.0
        for column in np.flatnonzero(has.any(axis=0) & ~has.all(axis=0)):
            on = has[:, column]
            for own, sign in ((on, 1), (~on, -1)):
                moved = sign * (_beaten(new[:, column], own) - _beaten(old[:, column], own))
                influence[own] += (moved - moved.mean()) / len(moved)
            change += float(moved.mean())
        return change / max(float(np.sqrt((influence**2).sum())), 1e-12)


def p_value(heads: Sequence[Changes]) -> float:
    """The chance of so uneven a result, over the answers of all heads."""
    if not heads[0].task.gives_values:
        return sign_test(sum(own.fixed for own in heads), sum(own.broken for own in heads))
    # The normal approximation to flipping the signs of the gains at random.
    gain, squared = sum(own.gain for own in heads), sum(own.squared_gain for own in heads)
    return math.erfc(abs(gain) / (2 * squared) ** 0.5) if squared else 1.0


def _beaten(scores: Array, own: Array) -> Array:
    """For each of these rows, the share of the others that it outscores."""
    others = np.sort(scores[~own])
    below, up_to = (np.searchsorted(others, scores[own], side) for side in ("left", "right"))
    return (below + up_to) / (2 * len(others))


def cost(predictor: Predictor, feeds: Feeds) -> Cost:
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
