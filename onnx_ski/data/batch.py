"""Some rows of data, ready for a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.data.table import Cells
from onnx_ski.errors import DataError
from onnx_ski.runtime.runner import take


@dataclass(frozen=True)
class Batch:
    rows: Array
    feeds: dict[str, Array]
    # For each head, and each example or position: a class index, a row of 0s and 1s, or of values.
    labels: Sequence[Array] = ()
    # Each named feature as the file has it: numbers in raw units, or a category's cells.
    written: dict[str, Cells] = field(default_factory=dict)
    # The columns that were asked for by name, as text.
    kept: dict[str, Array] = field(default_factory=dict)

    def part(self, rows: Array | slice) -> "Batch":
        labels = [own[rows] for own in self.labels]
        written = take(self.written, rows) if isinstance(rows, slice) else {}
        return Batch(
            self.rows[rows], take(self.feeds, rows), labels, written, take(self.kept, rows)
        )

    def show(self, feature: str, position: int) -> str:
        value = self.written[feature][int(position)]
        if isinstance(value, np.floating):
            return "missing" if np.isnan(value) else f"{value:.7g}"
        return str(value).strip() or "missing"


def joined(parts: Sequence[Batch], mask: str | None) -> Batch:
    """Put batches together. With a `mask` to say so, shorter sequences are padded."""

    def stacked(arrays: list[Array], filler: int = 0) -> Array:
        if len({array.shape[1:] for array in arrays}) > 1:
            if mask is None:
                raise DataError("the rows differ in length, and the model has no mask for padding.")
            longest = max(array.shape[1] for array in arrays)
            arrays = [
                np.pad(a, [(0, 0), (0, longest - a.shape[1])], constant_values=filler)
                for a in arrays
            ]
        return np.concatenate(arrays)

    feeds = {name: stacked([part.feeds[name] for part in parts]) for name in parts[0].feeds}
    labels = [np.concatenate(own) for own in zip(*[part.labels for part in parts])]
    return Batch(np.concatenate([part.rows for part in parts]), feeds, labels)
