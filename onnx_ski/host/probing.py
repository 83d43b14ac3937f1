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
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.multilabel import MultiLabel
from onnx_ski.tasks.task import Task, logit, sigmoid, softmax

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
        shown, is_exact = self._shown(run, activation)
        if (
            shown is None
            and not labels
            and self.form.tensor not in self.served
            and not self._is_followed(run)
        ):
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
        head = Head(
            self.stem.outputs,
            task,
            self.form,
            self.tail.dtype,
            shown or self.form,
            decision,
            tuple(self.tail.picks),
            is_exact=is_exact and rank != MONOTONE,
            is_settled=bool(
                rank != RAW or labels or self.width > 1 or self.asked.names or self.asked.task
            ),
            activation=None
            if activation == "logits"
            else "Log" * is_logarithm + activation.title(),
        )
        return Reading(rank, replace(head, reach=find_reach(self, head, run, labels)))

    def _find_line(self) -> tuple[int, Any]:
        """See what the host takes for the logits, and make `form` give those."""
        run, inner = (
            self.run(self.logits),
            [name for name in self.tail.wanted if name not in self.served],
        )
        for names in (self.served, inner):
            pairs = (
                [(n, a, rows[:, 1:]) for n, a, rows in self.floats(run, names, 2)]
                if self.width == 1
                else []
            )
            options = [*pairs, *self.floats(run, names, self.width)]
            for _, _, rows in options:
                if line := views.line_of(run.logits, rows, self.tolerance):
                    shift = tuple(line.shift.tolist()) if line.shift.any() else (0.0,)
                    self.form = self.form._replace(gain=self.form.gain * line.gain, shift=shift)
                    return EXACT, line.link
            for name, axes, rows in options if names is self.served else ():
                if views.is_unit(rows) and (
                    sense := views.direction(run.logits, rows, self.tolerance)
                ):
                    self.form = self.form._replace(gain=sense)
                    middle = self._middle(name, run.tensors[name].size // len(run.logits), axes)
                    self.form = self.form._replace(
                        shift=tuple(np.where(np.abs(middle) < 1e-3, 0, -middle).tolist())
                    )
                    return MONOTONE, "sigmoid"
        if not self._labels(run):
            self.form = self.form._replace(gain=-self.form.gain)
            if not self._labels(self.run(self.logits)):
                self.form = self.form._replace(gain=-self.form.gain)
        elif self.width == 1 and _is_descending(self._labels(run)[0].values):
            self.form = self.form._replace(gain=-self.form.gain)
        return RAW, "logits"

    def _middle(self, name: str, columns: int, axes: Axes) -> Array:
        """Find the logits at which a tensor of shares passes one half."""
        return self.cuts(lambda run: axes.rows(run.tensors[name], columns)[:, -self.width :] > 0.5)

    def _labels(self, run: Run) -> list[Decision]:
        """Find the outputs that give a class, or that switch each label on and off."""
        found = []
        for name in self.served:
            single = run.rows(name, 1, Axes())
            if single is not None and self.width <= 2:
                if (switch := views.switch_of(self.lead(run.logits), single)) and (
                    self.width == 1 or not _is_descending(switch) or self._cut(name, switch) != 0
                ):
                    found.append(Decision(name, switch))
            elif single is not None and (names := self._winners(name, run)):
                found.append(Decision(name, names))
            for axes in self.axes if self.width > 1 else ():
                rows = run.rows(name, self.width, axes)
                if (
                    rows is not None
                    and (switch := views.switch_of(run.logits, rows))
                    and not _is_descending(switch)
                ):
                    found.append(Decision(name, switch, axes))
        return found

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

    def _shown(self, run: Run, activation: Any) -> tuple[Form | None, bool]:
        """Find the output that says most of the logits, and whether it is their exact image."""
        shares = sigmoid(run.logits) if activation == "sigmoid" else softmax(run.logits)
        shares = np.hstack([1 - shares, shares]) if self.width == 1 else shares
        count, found = shares.shape[1], list[tuple[int, Form]]()
        for columns in {
            count,
            1 if count == 2 and (self.width == 1 or activation != "sigmoid") else count,
        }:
            for name, axes, rows in self.floats(run, self.served, columns):
                form = Form(name, "softmax", columns, axes)
                for is_first in (
                    (False, True)[: 1 + (columns < count)] if activation != "logits" else ()
                ):
                    own = shares if columns == count else shares[:, 1 - is_first, None]
                    images: dict[Link, Array] = {
                        "softmax": rows,
                        "logarithms": np.exp(rows.clip(max=1)),
                    }
                    for link, image in images.items():
                        if np.allclose(image, own, atol=10 * self.tolerance):
                            found.append(
                                (columns < count, form._replace(link=link, shows_first=is_first))
                            )
                if columns == count > self.width:
                    rows = rows[:, 1:]
                if (
                    views.is_unit(rows)
                    and rows.shape[1] == self.width
                    and views.follows(run.logits, rows, self.tolerance) > 0
                ):
                    found.append((2, form))
                elif rows.shape[1] == self.width and (
                    line := views.affine_of(rows, run.logits, self.tolerance)
                ):
                    shift = tuple(line[1].tolist()) if line[1].any() else (0.0,)
                    found.append((3, form._replace(link="logits", gain=line[0], shift=shift)))
                elif (
                    self.width == 2
                    and columns == 1
                    and (line := views.affine_of(rows, self.lead(run.logits), self.tolerance))
                ):
                    found.append(
                        (4, form._replace(link="logits", gain=line[0], shift=(float(line[1][0]),)))
                    )
        rank, best = min(found, key=lambda pair: pair[0], default=(0, None))
        return best, rank != 2

    def _is_followed(self, run: Run) -> bool:
        pairs = [(run.logits, rows) for *_, rows in self.floats(run, self.served, self.width)]
        if self.width <= 2:
            pairs += [
                (self.lead(run.logits), rows[:, -1:])
                for n in (1, 2)
                for *_, rows in self.floats(run, self.served, n)
            ]
        return any(views.follows(*pair, self.tolerance) for pair in pairs)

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
        if task.gives_one:
            singles = [
                d for d in labels if self.run(self.logits[:2]).rows(d.tensor, 1, Axes()) is not None
            ]
            cuts = [self._cut(d.tensor, d.values) if self.width <= 2 else 0.0 for d in singles]
            decision, cut = max(
                zip(singles, cuts),
                key=lambda pair: pair[1] != 0,
                default=(None, float(logit(threshold or 0.5))),
            )
            found = np.array([cut])
        elif decision := next(iter(labels), None):
            found = self.cuts(
                lambda run: (
                    run.rows(labels[0].tensor, self.width, labels[0].axes) == labels[0].values[1]
                )
            )
        elif shown and shown.link == "softmax":
            found = self.cuts(
                lambda run: (
                    shown.axes.rows(run.tensors[shown.tensor], self.width) > (threshold or 0.5)
                )
            )
        else:
            found = logit(np.array([threshold or 0.5]))
        if decision and threshold and not np.allclose(sigmoid(found), threshold, atol=1e-3):
            raise Unreadable(
                f"'{output}' comes with the model's own answer, "
                f"at a threshold of {sigmoid(found[0]):.3g}. Leave the threshold out."
            )
        if (
            decision
            and self.width == 1
            and _is_descending(decision.values)
            and not (shown and shown.columns == 2)
        ):
            raise Unreadable(
                f"'{decision.tensor}' falls as the model's probability rises, "
                "so either could name the classes. Export it with only one of them."
            )
        return decision, tuple(found.tolist()) if np.ptp(found) else (float(found[0]),)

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
