"""Reads a tensor as a classifier's scores, by feeding the rest of the host logits of our own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array
from onnx_ski.errors import counted, listing
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host import views
from onnx_ski.host.asked import Asked, Unreadable
from onnx_ski.host.head import Axes, Decision, Form, Head
from onnx_ski.host.stems import Stem
from onnx_ski.host.tail import Tail, served
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.multilabel import MultiLabel
from onnx_ski.tasks.task import Task, logit, sigmoid, softmax

# How well a reading explains the outputs, from best to worst.
EXACT, MONOTONE, FROM_PROBABILITIES, RAW = range(4)

_ROWS, _MOST_WINNERS, _CHUNK = 96, 512, 2**22
_REACHES = (30.0, 120.0, 480.0, 1920.0)
_RULED_OUT = 1e-6


class Reading(NamedTuple):
    rank: int
    head: Head


class Run(NamedTuple):
    logits: Array
    tensors: dict[str, Array]

    def rows(self, name: str, columns: int, axes: Axes) -> Array | None:
        tensor = self.tensors[name]
        if tensor.size != len(self.logits) * columns:
            return None
        rows = axes.rows(tensor, columns)
        return rows.astype(np.float64) if rows.dtype.kind == "f" else rows


class Probing:
    def __init__(
        self,
        graph: Graph,
        stem: Stem,
        asked: Asked,
        tail: Tail,
        form: Form,
        width: int,
        tolerance: float,
    ) -> None:
        self.graph, self.stem, self.asked, self.tail = graph, stem, asked, tail
        self.form, self.width, self.tolerance = form, width, tolerance
        self.served = [served(graph, output) for output in stem.outputs]
        # An output may hold its classes at the other end from the scores.
        self.axes = [form.axes, form.axes._replace(is_first=not form.axes.is_first)][
            : 1 + bool(form.axes.positions)
        ]
        scales = np.resize([1.5, 0.1, 15], _ROWS)[:, None]
        self.logits = np.random.default_rng(0).normal(size=(_ROWS, width)) * scales

    def run(self, logits: Array) -> Run:
        winners = (logits[:, 0] > 0).astype(int) if self.width == 1 else logits.argmax(axis=1)
        tensors, count = self.tail.run(self.form.holding(logits), winners)
        return Run(logits[np.arange(count) % len(logits)], tensors)

    def floats(self, run: Run, names: list[str], columns: int) -> list[tuple[str, Axes, Array]]:
        found = [
            (name, axes, run.rows(name, columns, axes)) for name in names for axes in self.axes
        ]
        return [
            (n, a, rows)
            for n, a, rows in found
            if rows is not None
            and rows.dtype.kind == "f"
            and len(np.unique(rows[:_ROWS, :8])) > min(max(self.width, 2), 8)
        ]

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
        return Reading(rank, replace(head, reach=self._reach(head, run, labels)))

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
                    columns = run.tensors[name].size // len(run.logits)
                    middle = self._cuts(
                        lambda r: r.rows(name, columns, axes)[:, -self.width :] > 0.5
                    )  # type: ignore[index]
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

    def _lead(self, logits: Array) -> Array:
        return logits if self.width == 1 else logits[:, 1:] - logits[:, :1]

    def _labels(self, run: Run) -> list[Decision]:
        """Find the outputs that give a class, or that switch each label on and off."""
        found = []
        for name in self.served:
            single = run.rows(name, 1, Axes())
            if single is not None and self.width <= 2:
                if (switch := views.switch_of(self._lead(run.logits), single)) and (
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

    def _is_single(self, decision: Decision, run: Run) -> bool:
        return run.tensors[decision.tensor].size == len(run.logits)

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
                    for link, image in (
                        ("softmax", rows),
                        ("logarithms", np.exp(rows.clip(max=1))),
                    ):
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
                    and (line := views.affine_of(rows, self._lead(run.logits), self.tolerance))
                ):
                    found.append(
                        (4, form._replace(link="logits", gain=line[0], shift=(float(line[1][0]),)))
                    )
        rank, form = min(found, key=lambda pair: pair[0], default=(0, None))
        return form, rank != 2

    def _is_followed(self, run: Run) -> bool:
        pairs = [(run.logits, rows) for *_, rows in self.floats(run, self.served, self.width)]
        if self.width <= 2:
            pairs += [
                (self._lead(run.logits), rows[:, -1:])
                for n in (1, 2)
                for *_, rows in self.floats(run, self.served, n)
            ]
        return any(views.follows(*pair, self.tolerance) for pair in pairs)

    def _task(self, run: Run, activation: str, labels: list[Decision], shown: Form | None) -> Task:
        asked, threshold = self.asked.task, self.asked.threshold or 0.5
        has_one = any(self._is_single(decision, run) for decision in labels)
        if self.width == 1 or has_one or activation == "softmax":
            possible = ["binary" if self.width == 1 else "multiclass"]
        elif activation == "sigmoid" or labels:
            possible = ["multilabel", "multiclass"][: 1 + (not labels)]
        else:
            possible = ["multiclass", "multilabel"]
        asked = "multiclass" if (asked, self.width) == ("binary", 2) else asked
        if asked and asked not in possible:
            gives = f"{counted(self.width, 'value')} from {'no activation' if activation == 'logits' else activation.title()}"
            raise Unreadable(
                f"--task {asked} does not fit '{self.stem.outputs[0]}', which gives {gives}."
            )
        if (asked or possible[0]) == "multilabel":
            return MultiLabel(Classes(self.width), self.width, threshold=threshold)
        if self.asked.threshold and self.width > 2:
            raise Unreadable(
                f"a threshold is for two classes or separate labels, and '{self.stem.outputs[0]}' has {self.width} classes."
            )
        is_open = self.width > 1 and activation == "logits" and not has_one
        is_squashed = self.width > 1 and activation == "sigmoid"
        return Exclusive(
            Classes(max(2, self.width)), self.width, (0.0,), threshold, is_open, is_squashed
        )

    def _cuts(self, is_on: Callable[[Run], Array], columns: int = 0) -> Array:
        """Bisect, over all float32 numbers, for the greatest logit at which each column is off."""
        columns = columns or self.width
        top = int(np.float32(1e4).view(np.int32))
        low, high = np.full(columns, -top), np.full(columns, top)

        def number(order: Array) -> Array:
            return np.sign(order) * np.abs(order).astype(np.int32).view(np.float32).astype(float)

        while (high - low).max() > 1:
            middle = (low + high) // 2
            logits = np.pad(number(middle), (self.width - columns, 0))[None]
            on = is_on(self.run(logits))[0]
            low, high = np.where(on, low, middle), np.where(on, middle, high)
        return number(low)

    def _cut(self, name: str, switch: tuple[Any, ...]) -> float:
        cut = float(self._cuts(lambda run: run.tensors[name].reshape(-1, 1) == switch[1], 1)[0])
        return cut if abs(cut) > 10 * self.tolerance else 0.0

    def _decision(
        self, labels: list[Decision], task: Task, shown: Form | None
    ) -> tuple[Decision | None, tuple[float, ...]]:
        """The model's own answer. A threshold of its own counts before the class that scores best."""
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
            found = self._cuts(
                lambda run: (
                    run.rows(labels[0].tensor, self.width, labels[0].axes) == labels[0].values[1]
                )
            )
        elif shown and shown.link == "softmax":
            found = self._cuts(
                lambda run: (
                    shown.axes.rows(run.tensors[shown.tensor], self.width) > (threshold or 0.5)
                )
            )
        else:
            found = logit(np.array([threshold or 0.5]))
        if decision and threshold and not np.allclose(sigmoid(found), threshold, atol=1e-3):
            raise Unreadable(
                f"'{output}' comes with the model's own answer, at a threshold of {sigmoid(found[0]):.3g}. Leave the threshold out."
            )
        if (
            decision
            and self.width == 1
            and _is_descending(decision.values)
            and not (shown and shown.columns == 2)
        ):
            raise Unreadable(
                f"'{decision.tensor}' falls as the model's probability rises, so either could name the classes. "
                "Export it with only one of them."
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

    def _reach(self, head: Head, run: Run, labels: list[Decision]) -> float:
        """Move logits as a guard would, and find how far makes every output obey."""
        task, count = head.task, head.task.classes.count
        units = [
            (name, axes, rows.shape[1], sense)
            for columns in {count, self.width, 1 if count == 2 and task.gives_one else count}
            for name, axes, rows in self.floats(run, self.served, columns)
            if views.is_unit(rows)
            and (
                sense := views.follows(
                    run.logits if columns == self.width else self._lead(run.logits),
                    rows[:, -min(columns, self.width) :],
                    self.tolerance,
                )
            )
        ]
        faults: list[str] = []
        for reach in _REACHES if units or labels else ():
            logits, barred = _guarded(task, reach)
            moved = self.run(logits)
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
            for decision in (d for d in labels if self._is_single(d, run) == task.gives_one):
                given = task.given(replace(head, decision=decision).read(moved.tensors).decisions)
                faults += [decision.tensor] if (given & barred).any() else []
            if not faults:
                return reach
        if faults:
            raise Unreadable(
                f"{listing(map(repr, faults))} cannot be made to follow a guarantee, since no value of "
                f"'{self.form.tensor}' rules a class out there. Export the model's logits."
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


def _is_descending(values: tuple[Any, ...]) -> bool:
    return not isinstance(values[0], str) and values[0] > values[1]


def _spelled(value: float) -> str:
    return str(int(value)) if value == int(value) else str(value)
