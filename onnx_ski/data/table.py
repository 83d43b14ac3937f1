"""What every kind of data file looks like once it is open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Names
from onnx_ski.errors import DataError, suggestion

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

    @cached_property
    def _names(self) -> Names:
        return Names(self.header or ())

    def column_named(self, name: str, purpose: str = "") -> int:
        """Find a column by its title, or else by its position from 1."""
        if (column := self._names.find(name)) is not None:
            return column
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        titles = self._names.exact
        hint = suggestion(name, titles) if titles else f"Give its position, 1 to {self.width}."
        raise DataError(f"{self.name} has no column '{name}'{purpose}. {hint}")

    def title(self, column: int) -> str:
        named = self.header and self.header[column]
        return f"column '{named}'" if named else f"column {column + 1}"

    def error(self, row: int, column: int, message: str) -> DataError:
        return DataError(f"{self.name}, row {row}, {self.title(column)}: {message}")
