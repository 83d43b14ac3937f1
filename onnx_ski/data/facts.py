"""Reads the file of a `table` declaration: a header, and then a fact on each row."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnx_ski.circuit.operations import Array
from onnx_ski.data import cells
from onnx_ski.data.arrow import to_numpy
from onnx_ski.data.sources import open_table
from onnx_ski.data.text_files import Expected, numbers_in
from onnx_ski.errors import DataError
from onnx_ski.limits import TABLE_ROWS


class TableFile:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(path)
        self._table = table = open_table(path, Expected((), 1, has_numbers=False), {"header": True})
        header = table.header or []
        if not header or table.arrays or numbers_in(header) == len(header):
            raise DataError(
                f"{path}, row 1: a table starts with a header. Add a row of names above its facts."
            )
        chunks, self.count = [], 0
        for chunk in table.chunks():
            chunks.append(chunk)
            self.count += len(chunk.rows)
            if self.count > TABLE_ROWS:
                raise DataError(f"{path} has more rows than the limit of {TABLE_ROWS:,}.")
        self._rows = np.concatenate([np.zeros(0, int), *[chunk.rows for chunk in chunks]])
        self._cells = [
            pa.concat_arrays(
                [
                    pa.array([], pa.string()),
                    *[cells.as_text(c.columns[k]).fill_null("") for c in chunks],
                ]
            )
            for k in range(table.width)
        ]
        if table.delimiter:
            self._cells = [pc.utf8_trim_whitespace(column) for column in self._cells]
        is_empty = (
            [to_numpy(pc.binary_length(column)) == 0 for column in self._cells]
            if self.count
            else []
        )
        # A spreadsheet may leave columns at the end with nothing in them, not even a name.
        self.name = path.name
        self.width = 1 + max(
            k for k, title in enumerate(header) if title or (is_empty and not is_empty[k].all())
        )
        for column, own in enumerate(is_empty[: self.width]):
            if (row := cells.first(own)) is not None:
                raise self.error(row, column, cells.EMPTY)
        self._read: dict[tuple[str, int], Array] = {}

    def texts(self, column: int) -> Array:
        if ("texts", column) not in self._read:
            self._read["texts", column] = np.array(self._cells[column].to_pylist(), object)
        return self._read["texts", column]

    def numbers(self, column: int) -> Array:
        if ("numbers", column) not in self._read:
            own = self._cells[column]
            try:
                decimal = cells.decimal_mark([own], self._table.delimiter) if self.count else "."
                self._read["numbers", column] = found = cells.numbers(own, decimal, whole=True)
                # A guarantee would pass over such a fact in silence.
                if (row := cells.first(np.isnan(found))) is not None:
                    raise cells.BadCell(row, f"'{own[row]}' is not a number.")
            except cells.BadCell as bad:
                message = f"{bad.fault} The rules use this column as numbers."
                raise self.error(bad.position, column, message) from None
        return self._read["numbers", column]

    def error(self, row: int, column: int, message: str) -> DataError:
        return self._table.error(int(self._rows[row]), column, message)
