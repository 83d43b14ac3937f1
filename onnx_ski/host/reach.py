"""Finds how far a guard must move logits for every output of a head to obey."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import listing
from onnx_ski.host import views
from onnx_ski.host.asked import Unreadable
from onnx_ski.host.feeder import Feeder, Run
from onnx_ski.host.head import Axes, Decision, Head
from onnx_ski.tasks.task import Task

_REACHES = (30.0, 120.0, 480.0, 1920.0)
_RULED_OUT = 1e-6


class _Shares(NamedTuple):
    """An output whose numbers, in [0, 1], rise with the logits or, if not `is_rising`, fall."""

    name: str
    axes: Axes
    columns: int
    is_rising: bool
    is_logarithm: bool = False

    def rules_out(self, run: Run, barred: Array) -> bool:
        rows = self.axes.rows(run.tensors[self.name], self.columns).astype(float)
        rows = np.exp(rows) if self.is_logarithm else rows
        rows, is_served = rows if self.is_rising else 1 - rows, [self.is_rising]
        if self.columns < barred.shape[1]:
            rows, is_served = np.hstack([1 - rows, rows]), [not self.is_rising, self.is_rising]
        # One less a served number keeps few digits.
        return bool((rows < np.where(is_served, _RULED_OUT, 0.01))[barred].all())


def _all_shares(feeder: Feeder, head: Head, run: Run) -> Iterator[_Shares]:
    count, width, shown = head.task.classes.count, feeder.width, head.shown
    for columns in {count, width, 1 if count == 2 and head.task.gives_one else count}:
        logits = run.logits if columns == width else feeder.lead(run.logits)
        for name, axes, rows in feeder.floats(run, feeder.served, columns):
            if views.is_unit(rows) and (
                sense := views.follows(logits, rows[:, -width:], feeder.tolerance)
            ):
                yield _Shares(name, axes, columns, sense > 0)
    if shown.link == "logarithms":
        yield _Shares(shown.tensor, shown.axes, shown.columns, not shown.shows_first, True)


def find_reach(feeder: Feeder, head: Head, run: Run, labels: list[Decision]) -> float:
    """Move logits as a guard would, and find how far makes every output obey."""
    task, shares = head.task, list(_all_shares(feeder, head, run))
    if not (shares or labels):
        return _REACHES[0]
    decisions = [decision for decision in labels if run.is_single(decision) == task.gives_one]
    for reach in _REACHES:
        logits, barred = _guarded(task, reach)
        moved = feeder.run(logits)
        barred = barred[np.arange(len(moved.logits)) % len(barred)]
        faults = [own.name for own in shares if not own.rules_out(moved, barred)]
        for decision in decisions:
            given = task.given(replace(head, decision=decision).read(moved.tensors).decisions)
            if (given & barred).any():
                faults.append(decision.tensor)
        if not faults:
            return reach
    raise Unreadable(
        f"{listing(map(repr, faults))} cannot be made to follow a guarantee, since no value of "
        f"'{feeder.form.tensor}' rules a class out there. Export the model's logits."
    )


def _guarded(task: Task, reach: float) -> tuple[Array, Array]:
    """Give hard rows of logits as a guard leaves them, and the classes that each rules out."""
    count = task.classes.count
    if task.width == 1:
        return np.array([[-reach], [reach]]), np.array([[False, True], [True, False]])
    alone = np.array([0, count - 1])[:, None] == np.arange(count)
    barred = np.vstack([alone, ~alone])
    if not task.gives_one:
        return np.where(barred, -reach, reach), barred
    levels = np.repeat([0, -200, 200], len(barred))[:, None]
    barred = np.tile(barred, (3, 1))
    return np.where(barred, np.abs(levels) - 2.0625 * np.abs(levels) - reach, levels), barred
