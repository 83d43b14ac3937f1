"""Finds how far a guard must move logits for every output of a head to obey."""

from dataclasses import replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import listing
from onnx_ski.host import views
from onnx_ski.host.asked import Unreadable
from onnx_ski.host.feeder import Feeder, Run
from onnx_ski.host.head import Decision, Head
from onnx_ski.tasks.task import Task

_REACHES = (30.0, 120.0, 480.0, 1920.0)
_RULED_OUT = 1e-6


def find_reach(feeder: Feeder, head: Head, run: Run, labels: list[Decision]) -> float:
    """Move logits as a guard would, and find how far makes every output obey."""
    task, count = head.task, head.task.classes.count
    units = [
        (name, axes, rows.shape[1], sense)
        for columns in {count, feeder.width, 1 if count == 2 and task.gives_one else count}
        for name, axes, rows in feeder.floats(run, feeder.served, columns)
        if views.is_unit(rows)
        and (
            sense := views.follows(
                run.logits if columns == feeder.width else feeder.lead(run.logits),
                rows[:, -min(columns, feeder.width) :],
                feeder.tolerance,
            )
        )
    ]
    faults: list[str] = []
    for reach in _REACHES if units or labels else ():
        logits, barred = _guarded(task, reach)
        moved = feeder.run(logits)
        barred, faults = barred[np.arange(len(moved.logits)) % len(barred)], []
        for name, axes, columns, sense in units:
            rows = axes.rows(moved.tensors[name], columns).astype(float)
            rows = rows if sense > 0 else 1 - rows
            rows, is_served = (
                (rows, [sense > 0] * count)
                if columns == count
                else (np.hstack([1 - rows, rows]), [sense < 0, sense > 0])
            )
            if not (rows < np.where(is_served, _RULED_OUT, 0.01))[barred].all():
                faults.append(name)
        for decision in (d for d in labels if run.is_single(d) == task.gives_one):
            given = task.given(replace(head, decision=decision).read(moved.tensors).decisions)
            faults += [decision.tensor] if (given & barred).any() else []
        if not faults:
            return reach
    if faults:
        raise Unreadable(
            f"{listing(map(repr, faults))} cannot be made to follow a guarantee, "
            f"since no value of '{feeder.form.tensor}' rules a class out there. "
            "Export the model's logits."
        )
    return _REACHES[0]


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
