"""Reads a head's labels out of columns, or out of an array with one for each position."""

from collections.abc import Collection, Sequence

import numpy as np
from pyarrow import ArrowException

from onnx_ski.circuit.classes import NAME_THE_CLASSES
from onnx_ski.circuit.operations import Array
from onnx_ski.data import cells
from onnx_ski.data.cells import BadCell
from onnx_ski.data.table import Cells
from onnx_ski.errors import DataError, listing, suggestion
from onnx_ski.host.head import Head
from onnx_ski.patch.answers import IGNORED


class LabelReader:
    def __init__(self, head: Head, file: str, is_alone: bool) -> None:
        self.head, self.task, self.file = head, head.task, file
        self._seen: dict[str, int] = {}
        classes = self.task.classes
        # The titles of its columns in a file.
        self.titles: Sequence[str] = [head.name]
        if not self.task.gives_one and (head.width > 1 or not is_alone):
            is_named = classes.declared or not self.task.gives_values
            self.titles = classes.names if is_named else [f"y{k}" for k in range(head.width)]

    def _indices(self, labels: Collection[str]) -> dict[str, int]:
        classes = self.task.classes
        found = classes.indices(labels)
        if classes.count == 2 and not classes.is_worded:
            found |= {
                text: cells.FLAGS[text.lower()] for text in labels if text.lower() in cells.FLAGS
            }
        return found

    def share(self, column: Cells, decimal: str | None) -> float:
        """How much of a column could be this head's labels. Any class name in it adds 1."""
        try:
            if not self.task.gives_one:
                return float(self._fits(cells.numbers(column, decimal or ".")).mean())
            texts, which = cells.distinct(column)
        except (BadCell, ArrowException):
            return 0.0
        named = self.task.classes.by_name(texts) if self.task.classes.is_worded else {}
        found = named or self._indices(texts)
        return bool(named) + float(np.array([text in found for text in texts])[which].mean())

    def _fits(self, values: Array) -> Array:
        return np.isfinite(values) if self.task.gives_values else np.isin(values, (0, 1))

    def column(self, column: Cells, decimal: str | None) -> Array:
        if self.task.gives_one:
            return self._classes(column)
        values = cells.numbers(column, decimal)
        if (position := cells.first(~self._fits(values))) is not None:
            wanted = "a finite number" if self.task.gives_values else "0 or 1"
            raise BadCell(position, f"the label is {values[position]}, and must be {wanted}.")
        return values.astype(np.float64)

    def at_positions(self, array: Array) -> Array:
        """Give [examples, positions], and a last axis unless each answer is one class."""
        axes, count = self.head.scores.axes, len(array)
        flat = array.ravel() if self.task.gives_one else axes.rows(array, self.head.width).ravel()
        is_known = flat != (IGNORED if flat.dtype.kind in "iuf" else str(IGNORED))
        found = np.full(len(flat), IGNORED, np.int64 if self.task.gives_one else np.float64)
        try:
            if is_known.any():
                found[is_known] = self.column(flat[is_known], ".")
        except BadCell as bad:
            row = np.flatnonzero(is_known)[bad.position] // (len(flat) // count)
            raise BadCell(row, str(bad)) from None
        return found.reshape(count, -1, *([] if self.task.gives_one else [self.head.width]))

    def _classes(self, column: Cells) -> Array:
        classes, seen = self.task.classes, self._seen
        found = self._indices({*cells.distinct(column)[0], *seen})
        if any(found.get(label) != index for label, index in seen.items()):
            raise DataError(
                f"{self.file} mixes class labels and class indices: {listing(sorted(found))}."
            )
        seen |= found

        def index(label: str) -> int:
            if label in found:
                return found[label]
            hint = (
                suggestion(label, classes.names)
                if classes.is_worded or label[:1].isdigit()
                else NAME_THE_CLASSES
            )
            raise LookupError(
                f"unknown label '{label}'. {hint} If this is not the label, give --target."
            )

        return cells.looked_up(column, index)
