"""Feeds the rest of a host logits of our own, in the form that one of its tensors holds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.graph.index import Graph
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Axes, Decision, Form
from onnx_ski.host.stems import Stem
from onnx_ski.host.tail import Tail, served

_ROWS = 96


class Run(NamedTuple):
    logits: Array
    tensors: dict[str, Array]

    def rows(self, name: str, columns: int, axes: Axes) -> Array | None:
        tensor = self.tensors[name]
        if tensor.size != len(self.logits) * columns:
            return None
        rows = axes.rows(tensor, columns)
        return rows.astype(np.float64) if rows.dtype.kind == "f" else rows

    def is_single(self, decision: Decision) -> bool:
        return self.tensors[decision.tensor].size == len(self.logits)


class Feeder:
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
            and len(set(np.nan_to_num(rows[:_ROWS, :8]).flat)) > min(max(self.width, 2), 8)
        ]

    def lead(self, logits: Array) -> Array:
        return logits if self.width == 1 else logits[:, 1:] - logits[:, :1]

    def cuts(self, is_on: Callable[[Run], Array], columns: int = 0) -> Array:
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
