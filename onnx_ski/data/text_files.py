"""Delimited text. Arrow splits the rows strictly, and this file only finds where they start."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from onnx_ski.circuit.schema import Names
from onnx_ski.data.arrow import to_numpy
from onnx_ski.data.table import Chunk, DataOptions, Table
from onnx_ski.errors import DataError, counted

# A comma comes last, because it may also be a decimal mark.
_DELIMITERS = "\t;|,"
_TOP_ROWS = 100
_BLOCK_BYTES = 2**20
_NUMBER = re.compile(r"[+−-]?([\d.,]*\d[\d.,]*(e[+-]?\d+)?|nan|inf|infinity)|true|false|\?", re.I)
# Arrow's own thread may drop the last reference to a Python callback, which aborts the process if
# Python is exiting by then. So the latest ones are kept here.
_CALLBACKS: deque[Any] = deque(maxlen=16)


class Expected(NamedTuple):
    """What the model lets us know of a file before reading it."""

    names: Sequence[str]
    least_columns: int
    has_numbers: bool


class _Start(NamedTuple):
    delimiter: str
    # The rows before the data, and the cells of the header or of the first row of data.
    skipped: int
    cells: list[str]
    is_header: bool


def open_text(path: Path, expected: Expected, options: DataOptions) -> Table:
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, _TOP_ROWS))
        splits = {mark: list(csv.reader(lines, delimiter=mark)) for mark in _DELIMITERS}
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(f"{path} is not a table in UTF-8 text. Save it as 'CSV UTF-8'.") from error
    rows = {
        mark: [[cell.strip() for cell in row] for row in split] for mark, split in splits.items()
    }
    if not any(map(any, rows[","])):
        raise DataError(f"{path} is empty.")
    start = None if options.header is False or options.columns else _named_header(rows, expected)
    start = start or _first_full_row(path, rows, expected, options)
    header = start.cells if start.is_header else None
    block = max(_BLOCK_BYTES, 256 * max(map(len, lines)))
    return Table(
        str(path),
        len(start.cells),
        header,
        lambda: _chunks(path, start, block),
        delimiter=start.delimiter,
    )


def _numbers_in(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _named_header(rows: dict[str, list[list[str]]], expected: Expected) -> _Start | None:
    """Find the first row that has the features' names, or else the most of them."""
    best, most = None, 0
    for delimiter, split in rows.items():
        for number, cells in enumerate(split if expected.names else ()):
            header = Names(cells)
            found = sum(header.find(name) is not None for name in expected.names)
            if found > most:
                best, most = _Start(delimiter, number + 1, cells, True), found
            # Whatever is above the header is skipped, so the search ends where data begin.
            if found == len(expected.names) or _numbers_in(cells) >= 2:
                break
    return best if best and len(best.cells) >= min(2, expected.least_columns) else None


def _first_full_row(
    path: Path, rows: dict[str, list[list[str]]], expected: Expected, options: DataOptions
) -> _Start:
    needed = len(options.columns or ()) or expected.least_columns
    widths = {mark: len(next(filter(any, reversed(split)), [])) for mark, split in rows.items()}
    fitting = [mark for mark, width in widths.items() if width >= max(2, needed)]
    delimiter = fitting[0] if fitting else max(reversed(widths), key=widths.__getitem__)
    filled = [(number, cells) for number, cells in enumerate(rows[delimiter]) if any(cells)]
    for number, cells in filled:
        is_full = sum(map(bool, cells)) >= max(
            min(needed, widths[delimiter]), min(2, widths[delimiter])
        )
        is_text = not _numbers_in(cells)
        if is_full and (
            options.header
            or (is_text and expected.has_numbers and options.header is None and not options.columns)
        ):
            return _Start(delimiter, number + 1, cells, True)
        if is_full or not is_text:
            break
    number, cells = filled[0]
    first = int(cells[0]) if cells[0].isdecimal() else 0
    counts_up = cells[:-1] == [str(first + step) for step in range(len(cells) - 1)]
    if counts_up and len(cells) > (3 if first else 2) and options.header is None:
        raise DataError(
            f"{path}, row {number + 1}: {first}, {first + 1}, … could be a header or data. "
            "Give --header or --no-header."
        )
    return _Start(delimiter, number, cells, False)


def _chunks(path: Path, start: _Start, block: int) -> Iterator[Chunk]:
    names = [str(index) for index in range(len(start.cells))]
    blank: list[int] = []
    ragged: list[Any] = []

    def on_wrong_width(row: Any) -> str:
        if row.text.strip(f" \t\r{start.delimiter}\x1a"):
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    done = start.skipped
    parsing = arrow_csv.ParseOptions(
        delimiter=start.delimiter,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_wrong_width,
    )
    _CALLBACKS.append(parsing)
    try:
        reader = arrow_csv.open_csv(
            pa.input_stream(path),
            # Arrow knows a bad row's number only when it reads with one thread.
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=block,
                column_names=names,
                skip_rows_after_names=start.skipped,
            ),
            parsing,
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        for batch in filter(len, reader):
            numbers = np.arange(done + 1, done + 1 + len(batch) + len(blank))
            numbers = (np.setdiff1d(numbers, blank) if blank else numbers)[: len(batch)]
            done = int(numbers[-1])
            blank[:] = [number for number in blank if number > done]
            if (swallowing := _open_quote(batch, start.delimiter)) is not None:
                row = numbers[swallowing]
                raise DataError(
                    f"{path}, row {row}: a quote is not closed, and swallows the next rows."
                )
            if (filled := _filled_rows(batch)) is not None:
                batch, numbers = batch.filter(filled), numbers[filled]
            if len(batch):
                yield Chunk(numbers, batch.columns, {})
    except pa.ArrowInvalid as error:
        if ragged:
            row = ragged[0]
            raise DataError(
                f"{path}, row {row.number}: {counted(row.actual_columns, 'cell')} where "
                f"{row.expected_columns} are expected: {row.text[:80]}"
            ) from None
        cause = (
            "is not UTF-8 text. Save it as 'CSV UTF-8'"
            if "UTF8" in str(error)
            else f"cannot be read: {error}"
        )
        raise DataError(f"{path} {cause}.") from error


def _open_quote(batch: Any, delimiter: str) -> int | None:
    """Find a cell that runs on over a line which is as wide as a row."""
    pattern = rf"\n([^\n]*[{delimiter}]){{{min(batch.num_columns - 1, 1000)}}}"
    for column in batch.columns:
        if (np.frombuffer(column.buffers()[2] or b"", np.uint8) == ord("\n")).any():
            runs_on = to_numpy(pc.match_substring_regex(column, pattern))
            if runs_on.any():
                return int(runs_on.argmax())
    return None


def _filled_rows(batch: Any) -> Any:
    """Mask the rows in which some cell has text, or give None if all do."""
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        filled |= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) > 0
        if filled.all():
            return None
    return filled
