"""Some rows of data, ready for a model."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.data.table import Cells
from onnx_ski.graph.emitter import Array
from onnx_ski.runtime.runner import take


@dataclass(frozen=True)
class Batch:
    rows: Array
    feeds: dict[str, Array]
    # A class index, a row of 0s and 1s, or a row of values, for each example.
    labels: Array | None
    # Each named feature as the file has it: numbers in raw units, or a category's cells.
    written: dict[str, Cells]

    def part(self, rows: Array | slice) -> "Batch":
        labels = None if self.labels is None else self.labels[rows]
        return Batch(self.rows[rows], take(self.feeds, rows), labels, take(self.written, rows))

    def show(self, feature: str, position: int) -> str:
        value = self.written[feature][int(position)]
        return f"{value:.7g}" if isinstance(value, np.floating) else str(value).strip()
