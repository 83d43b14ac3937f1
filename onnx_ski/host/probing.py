"""Reads a tensor as a classifier's scores, by feeding the rest of the host logits of our own."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array
from onnx_ski.errors import counted
from onnx_ski.graph.index import attribute
from onnx_ski.host import views
from onnx_ski.host.asked import Unreadable
from onnx_ski.host.feeder import Feeder, Run
from onnx_ski.host.head import Axes, Decision, Form, Head, Link
from onnx_ski.host.reach import find_reach
from onnx_ski.host.showing import find_shown, is_followed, is_ranked
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.multilabel import MultiLabel
from onnx_ski.tasks.task import Task, logit, sigmoid

# How well a reading explains the outputs, from best to worst.
EXACT, MONOTONE, FROM_PROBABILITIES, RAW = range(4)

_MOST_WINNERS, _CHUNK = 512, 2**22


class Reading(NamedTuple):
    rank: int
    head: Head


class Probing(Feeder):
    def read(self) -> Reading:
        rank, activation = FROM_PROBABILITIES, self.form.link
        if self.form.link == "logits":
            rank, activation = self._find_line()
        run = self.run(self.logits)
        labels = self._labels(run)
        shown, is_exact = find_shown(self, run, activation)
        is_served = shown or labels or self.form.tensor in self.served
        if not (is_served or is_followed(self, run) or is_ranked(self, run)):
            raise Unreadable(
                f"no output shows all of '{self.form.tensor}', so its classes are not the model's."
            )
        task = self._task(run, activation, labels, shown)
        decision, cuts = self._decision(labels, task, shown)
        names = self._names(labels, task)
        task = replace(
            task, cuts=cuts, classes=Classes(task.classes.count, self.asked.names, names)
        )
        is_logarithm = shown is not None and shown.link == "logarithms"
        is_asked = self.asked.names or self.asked.task
        activated = "Log" * is_logarithm + activation.title()
        head = Head(
            self.stem.outputs,
            task,
            self.form,
            self.tail.dtype,
            shown or self.form,
            decision,
            tuple(self.tail.picks),
            is_exact=is_exact and rank != MONOTONE,
            is_settled=bool(rank != RAW or labels or self.width > 1 or is_asked),
            activation=None if activation == "logits" else activated,
        )
        return Reading(rank, replace(head, reach=find_reach(self, head, run, labels)))

    def _find_line(self) -> tuple[int, Link]:
        """See what the host takes for the logits, and make `form` give those."""
        run = self.run(self.logits)
        inner = [name for name in self.tail.wanted if name not in self.served]
        if link := self._straighten(run, self.served):
            return EXACT, link
        for name, axes, rows in self._images(run, self.served):
            if views.is_unit(rows) and (sense := views.direction(run.logits, rows, self.tolerance)):
                self.form = self.form._replace(gain=sense)
                middle = self._middle(name, run.tensors[name].size // len(run.logits), axes)
                shift = np.where(np.abs(middle) < 1e-3, 0, -middle)
                self.form = self.form._replace(shift=tuple(shift.tolist()))
                return MONOTONE, "sigmoid"
        if link := self._straighten(run, inner):
            return EXACT, link
        self._orient(run)
        return RAW, "logits"

    def _images(self, run: Run, names: list[str]) -> list[tuple[str, Axes, Array]]:
        """The tensors that have a column for each logit, or two columns for a lone one."""
        pairs = self.floats(run, names, 2) if self.width == 1 else []
        seconds = [(name, axes, rows[:, 1:]) for name, axes, rows in pairs]
        return [*seconds, *self.floats(run, names, self.width)]

    def _straighten(self, run: Run, names: list[str]) -> Link | None:
        """If a tensor is a softmax or a sigmoid of some line of the logits, take that line."""
        for _, _, rows in self._images(run, names):
            if line := views.line_of(run.logits, rows, self.tolerance):
                shift = tuple(line.shift.tolist()) if line.shift.any() else (0.0,)
                self.form = self.form._replace(gain=self.form.gain * line.gain, shift=shift)
                return line.link
        return None

    def _orient(self, run: Run) -> None:
        """Turn raw scores round if the model's label goes to the lowest."""
        upright, turned = self.form, self.form._replace(gain=-self.form.gain)
        if labels := self._labels(run):
            self.form = turned if self.width == 1 and _is_descending(labels[0].values) else upright
            return
        self.form = turned
        if not self._labels(self.run(self.logits)):
            self.form = upright

    def _middle(self, name: str, columns: int, axes: Axes) -> Array:
        """Find the logits at which a tensor of shares passes one half."""
        return self.cuts(lambda run: axes.rows(run.tensors[name], columns)[:, -self.width :] > 0.5)

    def _labels(self, run: Run) -> list[Decision]:
        """Find the outputs that give a class, or that switch each label on and off."""
        found = []
        for name in self.served:
            if values := self._classes_in(name, run):
                found.append(Decision(name, values))
            for axes in self.axes if self.width > 1 else ():
                rows = run.rows(name, self.width, axes)
                switch = None if rows is None else views.switch_of(run.logits, rows)
                if switch and not _is_descending(switch):
                    found.append(Decision(name, switch, axes))
        return found

    def _classes_in(self, name: str, run: Run) -> tuple[Any, ...] | None:
        """The value that an output has for each class, if it gives one class."""
        if (single := run.rows(name, 1, Axes())) is None:
            return None
        if self.width > 2:
            return self._winners(name, run)
        switch = views.switch_of(self.lead(run.logits), single)
        # Of two scores, a label that goes to the lower means that they are the wrong way round.
        is_turned = (
            switch and self.width == 2 and _is_descending(switch) and not self._cut(name, switch)
        )
        return None if is_turned else switch

    def _winners(self, name: str, run: Run) -> tuple[Any, ...] | None:
        def named(classes: Array) -> tuple[Array, Array]:
            won = self.run(5.0 * (classes[:, None] == np.arange(self.width)))
            return won.logits.argmax(axis=1), won.tensors[name].ravel()

        # Rows whose scores are far apart may tie once they are squashed, which is tested later.
        is_mild = np.abs(run.logits).max(axis=1) < 6
        tried = [(run.logits.argmax(axis=1)[is_mild], run.tensors[name].ravel()[is_mild])]
        if self.width > _MOST_WINNERS:
            names = views.names_by_winner(*tried[0], self.width)
            if names != ():
                return names
        step = max(1, _CHUNK // self.width)
        tried += [
            named(np.arange(at, min(at + step, self.width))) for at in range(0, self.width, step)
        ]
        winners, values = map(np.concatenate, zip(*tried))
        return views.names_by_winner(winners, values, self.width)

    def _task(self, run: Run, activation: str, labels: list[Decision], shown: Form | None) -> Task:
        asked, threshold = self.asked.task, self.asked.threshold or 0.5
        has_one = any(run.is_single(decision) for decision in labels)
        if self.width == 1 or has_one or activation == "softmax":
            possible = ["binary" if self.width == 1 else "multiclass"]
        elif activation == "sigmoid" or labels:
            possible = ["multilabel", "multiclass"][: 1 + (not labels)]
        else:
            possible = ["multiclass", "multilabel"]
        asked = "multiclass" if (asked, self.width) == ("binary", 2) else asked
        if asked and asked not in possible:
            gives = (
                f"{counted(self.width, 'value')} from "
                f"{'no activation' if activation == 'logits' else activation.title()}"
            )
            raise Unreadable(
                f"--task {asked} does not fit '{self.stem.outputs[0]}', which gives {gives}."
            )
        if (asked or possible[0]) == "multilabel":
            return MultiLabel(Classes(self.width), self.width, threshold=threshold)
        if self.asked.threshold and self.width > 2:
            raise Unreadable(
                "a threshold is for two classes or separate labels, "
                f"and '{self.stem.outputs[0]}' has {self.width} classes."
            )
        is_open = self.width > 1 and activation == "logits" and not has_one
        is_squashed = self.width > 1 and activation == "sigmoid"
        classes, is_stated = Classes(max(2, self.width)), is_open and bool(asked)
        return Exclusive(classes, self.width, (0.0,), threshold, is_open, is_squashed, is_stated)

    def _cut(self, name: str, switch: tuple[Any, ...]) -> float:
        cut = float(self.cuts(lambda run: run.tensors[name].reshape(-1, 1) == switch[1], 1)[0])
        return cut if abs(cut) > 10 * self.tolerance else 0.0

    def _decision(
        self, labels: list[Decision], task: Task, shown: Form | None
    ) -> tuple[Decision | None, tuple[float, ...]]:
        """The model's own answer. Its own threshold counts before the best class."""
        threshold, output = self.asked.threshold, self.stem.outputs[0]
        decision, cuts = (
            self._one_class(labels) if task.gives_one else self._switches(labels, shown)
        )
        if decision and threshold and not np.allclose(sigmoid(cuts), threshold, atol=1e-3):
            raise Unreadable(
                f"'{output}' comes with the model's own answer, "
                f"at a threshold of {sigmoid(cuts[0]):.3g}. Leave the threshold out."
            )
        is_lone = self.width == 1 and not (shown and shown.columns == 2)
        if decision and is_lone and _is_descending(decision.values):
            raise Unreadable(
                f"'{decision.tensor}' falls as the model's probability rises, "
                "so either could name the classes. Export it with only one of them."
            )
        return decision, tuple(cuts.tolist()) if np.ptp(cuts) else (float(cuts[0]),)

    def _one_class(self, labels: list[Decision]) -> tuple[Decision | None, Array]:
        run = self.run(self.logits[:2])
        singles = [decision for decision in labels if run.is_single(decision)]
        cuts = [self._cut(own.tensor, own.values) if self.width <= 2 else 0.0 for own in singles]
        asked = None, float(logit(self.asked.threshold or 0.5))
        decision, cut = max(zip(singles, cuts), key=lambda pair: pair[1] != 0, default=asked)
        return decision, np.array([cut])

    def _switches(
        self, labels: list[Decision], shown: Form | None
    ) -> tuple[Decision | None, Array]:
        width, threshold = self.width, self.asked.threshold or 0.5
        if labels:
            tensor, (_, on), axes = labels[0]
            return labels[0], self.cuts(lambda run: run.rows(tensor, width, axes) == on)
        if shown and shown.link == "softmax":
            return None, self.cuts(
                lambda run: shown.axes.rows(run.tensors[shown.tensor], width) > threshold
            )
        return None, logit(np.array([threshold]))

    def _names(self, labels: list[Decision], task: Task) -> tuple[str, ...] | None:
        """The model's own names for its classes: those of a ZipMap, or else of its label."""
        nodes = [self.graph.producer(output) for output in self.stem.outputs]
        lists = [
            attribute(n, name)
            for n in nodes
            if n and n.op_type == "ZipMap"
            for name in ("classlabels_strings", "classlabels_int64s")
        ]
        lists += [
            d.values
            for d in labels
            if task.gives_one
            and not (
                len(d.values) == 2 and set(d.values) == {0, 1} and self._cut(d.tensor, d.values)
            )
        ]
        names = next((names for names in lists if len(names or ()) == task.classes.count), None)
        return names and tuple(name if isinstance(name, str) else _spelled(name) for name in names)


def _is_descending(values: tuple[Any, ...]) -> bool:
    return not isinstance(values[0], str) and values[0] > values[1]


def _spelled(value: float) -> str:
    return str(int(value)) if value == int(value) else str(value)
