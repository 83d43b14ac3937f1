"""What every kind of data file looks like once it is open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import DataError

# A numpy array or an Arrow array, with a value for each row.
Cells = Any


class Chunk(NamedTuple):
    rows: Array  # as a spreadsheet would number them
    columns: Sequence[Cells]
    arrays: dict[str, Array]


@dataclass(frozen=True)
class Table:
    """Columns, and arrays that hold more than one value for each row, such as images."""

    name: str
    width: int
    header: list[str] | None
    chunks: Callable[[], Iterator[Chunk]]
    arrays: dict[str, tuple[int, ...]] = field(default_factory=dict)
    delimiter: str | None = None

    @cached_property
    def top(self) -> Chunk | None:
        """The first rows, from which a column's kind is told."""
        return next(self.chunks(), None)

    def title(self, column: int) -> str:
        named = self.header and self.header[column]
        return f"column '{named}'" if named else f"column {column + 1}"

    def error(self, row: int, column: int, message: str) -> DataError:
        return DataError(f"{self.name}, row {row}, {self.title(column)}: {message}")
