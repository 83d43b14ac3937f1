"""Each group's rates, and the gaps between groups."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import DataError
from onnx_ski.tasks.task import Task

_MOST_GROUPS = 1000


@dataclass(frozen=True)
class GroupFigures:
    """Each rate has an entry for each class that `Groups` lists: None with no such row."""

    name: str
    rows: int
    # How often each class is given or, for a regression, the mean of each value.
    rate: list[float]
    accuracy: float | None = None
    true_positive_rate: list[float | None] | None = None
    false_positive_rate: list[float | None] | None = None
    mean_absolute_error: float | None = None


@dataclass(frozen=True)
class Groups:
    """A gap is the largest between any two groups, in any class's rate or error rates."""

    column: str
    # Of two classes, only the second.
    classes: list[str]
    groups: list[GroupFigures]
    parity_gap: float
    equal_odds_gap: float | None


def _gap(rates: list[list[float | None]]) -> float:
    known = [[rate for rate in own if rate is not None] for own in zip(*rates)]
    return max((max(own) - min(own) for own in known if own), default=0.0)


class GroupTally:
    def __init__(self, task: Task, column: str) -> None:
        self.task, self.column = task, column
        self._shown = slice(int(task.gives_one and task.classes.count == 2), None)
        self._sums: dict[str, dict[str, Array]] = defaultdict(lambda: defaultdict(float))  # type: ignore[arg-type]

    def add(
        self, groups: Array, decisions: Array, known: Array | slice, labels: Array | None
    ) -> None:
        given = self.task.given(decisions)[:, self._shown]
        for name in np.unique(groups).tolist():
            sums, own = self._sums[name], groups == name
            sums["rows"] += own.sum()
            sums["given"] += given[own].sum(axis=0)
            if labels is not None and (own := own[known]).any():
                has, got = self.task.given(labels[own])[:, self._shown], given[known][own]
                sums["labelled"] += len(has)
                sums["error"] += np.abs(got - has.astype(float)).mean(axis=1).sum()
                sums["right"] += (
                    (decisions[known][own] == labels[own]).reshape(len(has), -1).all(axis=1).sum()
                )
                sums["has"] += has.sum(axis=0)
                sums["hits"] += (has * got).sum(axis=0)
                sums["alarms"] += ((has == 0) * got).sum(axis=0)
        if len(self._sums) > _MOST_GROUPS:
            raise DataError(
                f"'{self.column}' has more values than the limit of {_MOST_GROUPS:,} groups. "
                "Give --by a column of categories."
            )

    def _figures(self, name: str, sums: dict[str, Array]) -> GroupFigures:
        def rates(part: Array, whole: Array) -> list[float | None]:
            return [p / w if w else None for p, w in zip(part.tolist(), whole.tolist())]

        found = GroupFigures(name, int(sums["rows"]), (sums["given"] / sums["rows"]).tolist())
        if not (count := float(sums["labelled"])):
            return found
        if self.task.gives_values:
            return replace(found, mean_absolute_error=float(sums["error"]) / count)
        return replace(
            found,
            accuracy=float(sums["right"]) / count,
            true_positive_rate=rates(sums["hits"], sums["has"]),
            false_positive_rate=rates(sums["alarms"], count - sums["has"]),
        )

    def groups(self) -> Groups:
        found = [self._figures(name, sums) for name, sums in sorted(self._sums.items())]
        errors = [
            [*g.true_positive_rate, *g.false_positive_rate]
            for g in found
            if g.true_positive_rate and g.false_positive_rate
        ]
        names = list(self.task.classes.names[self._shown])
        return Groups(
            self.column,
            names,
            found,
            _gap([list(g.rate) for g in found]),
            _gap(errors) if errors else None,
        )
