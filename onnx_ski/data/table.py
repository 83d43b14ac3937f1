"""What every kind of data file looks like once it is open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx_ski.errors import DataError
from onnx_ski.graph.emitter import Array

# A numpy array or an Arrow array, with a value for each row.
Cells = Any


@dataclass(frozen=True)
class DataOptions:
    """How to read a data file where it cannot say so itself.

    `target` names the label column, or gives its position from 1. `columns` names the file's
    columns, `header` says whether a text file has a header row, and `decimal` is "." or ",".
    """

    target: str | Sequence[str] | None = None
    columns: Sequence[str] | None = None
    header: bool | None = None
    decimal: str | None = None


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

    def title(self, column: int) -> str:
        named = self.header and self.header[column]
        return f"column '{named}'" if named else f"column {column + 1}"

    def error(self, row: int, column: int, message: str) -> DataError:
        return DataError(f"{self.name}, row {row}, {self.title(column)}: {message}")
