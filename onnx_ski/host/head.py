"""A model's head: the scores that a patch replaces, and what the outputs make of them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.tasks.task import Answers, Task, sigmoid, softmax

# How a tensor holds logits: as they are, as their softmax or sigmoids, or as the logs of those.
Link = Literal["logits", "softmax", "sigmoid", "logarithms"]


class Axes(NamedTuple):
    """Where a tensor has its classes: on the axis after the batch, or on the last."""

    is_first: bool = False
    # How many axes count positions.
    positions: int = 0

    def rows(self, tensor: Array, width: int) -> Array:
        """Give a row for each example, or for each position of each."""
        if self.is_first and self.positions:
            tensor = tensor.reshape(len(tensor), width, -1).swapaxes(1, 2)
        return tensor.reshape(-1, width)

    def tensor(self, rows: Array, shape: tuple[int, ...]) -> Array:
        if self.is_first and self.positions:
            rows = rows.reshape(shape[0], -1, rows.shape[1]).swapaxes(1, 2)
        return np.ascontiguousarray(rows).reshape(shape)


class Form(NamedTuple):
    """How a tensor shows a head: a reader wants its link of `gain` × itself + `shift`."""

    tensor: str
    link: Link
    columns: int
    axes: Axes = Axes()
    gain: float = 1.0
    shift: tuple[float, ...] = (0.0,)
    # For one column that shows one of two classes, whether it is the first.
    shows_first: bool = False

    @property
    def is_scaled(self) -> bool:
        return self.gain != 1 or any(self.shift)

    def holding(self, logits: Array) -> Array:
        """Give this tensor's rows for these logits. A lone logit may fill two columns."""
        logits = np.hstack([-logits, logits]) if logits.shape[1] < self.columns else logits
        if self.link == "logits":
            return (logits - np.array(self.shift)) / self.gain
        return softmax(logits) if self.link == "softmax" else sigmoid(logits)


class Decision(NamedTuple):
    """A tensor that holds the answer: a value for each class, or for a label's off and on."""

    tensor: str
    values: tuple[Any, ...]
    axes: Axes = Axes()


@dataclass(frozen=True)
class Head:
    outputs: tuple[str, ...]
    task: Task
    # The tensor that a patch replaces. Every output of the head is made from it, or from a pick.
    scores: Form
    dtype: str
    # Where answers are read from. These are outputs, unless none shows as much.
    shown: Form
    decision: Decision | None = None
    # Labels that a classifier operator makes beside its scores, which a patch must make again.
    picks: tuple[Decision, ...] = ()
    # The tensor whose layer learned rules join, if a regression squashes it before the scores.
    linear: str | None = None
    # The logits of scores that a runtime fuses with their activation.
    unfused: str | None = None
    narrowest: str = "float32"
    # A logit this far from the others is certain in every output.
    reach: float = 30.0
    # Whether the served probabilities are exactly those of the logits.
    is_exact: bool = True
    # One raw number is shown as a value, but rules need to be told that it is one.
    is_settled: bool = True
    activation: str | None = None

    @property
    def name(self) -> str:
        return self.outputs[0]

    @property
    def width(self) -> int:
        return self.task.width

    @property
    def has_positions(self) -> bool:
        return self.scores.axes.positions > 0

    @property
    def is_plain(self) -> bool:
        """Whether the scores are just the logits, so that a patch can replace them outright."""
        form = self.scores
        return (
            form.link == "logits"
            and not form.is_scaled
            and form.columns == self.width
            and not self.picks
        )

    @property
    def tensors(self) -> list[str]:
        return [self.shown.tensor, *([self.decision.tensor] if self.decision else [])]

    def read(self, tensors: dict[str, Array]) -> Answers:
        """Give the answers as the model serves them, padding included."""
        form, task = self.shown, self.task
        rows = form.axes.rows(tensors[form.tensor], form.columns)
        rows = rows.astype(np.result_type(rows, np.float32), copy=False)
        if form.link == "logits":
            logits = rows * form.gain + np.array(form.shift, rows.dtype) if form.is_scaled else rows
            logits = np.hstack([0 * logits, logits]) if form.columns < task.width else logits
            answers = task.answers(logits[:, -task.width :])
        else:
            values = np.exp(rows) if form.link == "logarithms" else rows
            if form.columns < task.classes.count:
                values = np.hstack(
                    [values, 1 - values] if form.shows_first else [1 - values, values]
                )
            answers = Answers(values, task.decide_by_values(values))
        if self.decision is None:
            return answers
        served = tensors[self.decision.tensor]
        if not task.gives_one:
            is_on = self.decision.axes.rows(served, task.width) == self.decision.values[1]
            return answers._replace(decisions=is_on)
        labels = np.array(self.decision.values, served.dtype)
        order = np.argsort(labels)
        places = np.searchsorted(labels, served.ravel(), sorter=order).clip(max=len(labels) - 1)
        return answers._replace(decisions=order[places])
