"""Delimited text. Arrow splits the rows strictly, and this file only finds where they start."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from onnx_ski.circuit.schema import Names
from onnx_ski.data.arrow import to_numpy
from onnx_ski.data.table import Chunk, Table
from onnx_ski.errors import DataError, counted
from onnx_ski.files import encoding_of
from onnx_ski.options import Reading, names_in

# A comma comes last, because it may also be a decimal mark.
_DELIMITERS = "\t;|,"
_TOP_ROWS, _TOP_CHARACTERS = 100, 2**20
_BLOCK_BYTES, _LEAST_RETRY, _LARGEST_BLOCK = 2**20, 2**24, 2**30
_NUMBER = re.compile(
    r"[+−-]?([\d.,]*\d[\d.,]*(e[+-]?\d+)?|nan|inf|infinity)|true|false|yes|no|\?", re.I
)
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


def open_text(path: Path, expected: Expected, options: Reading) -> Table:
    try:
        with io.BufferedReader(pa.input_stream(path)) as file:
            encoding = encoding_of(file)
        with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as text:
            top = text.read(_TOP_CHARACTERS).removeprefix("\ufeff") + text.readline()
    except UnicodeError as error:
        raise DataError(f"{path} is not a table in text. Save it as CSV.") from error
    rows = {mark: _top_rows(top, mark) for mark in _DELIMITERS}
    if not any(map(any, rows[","])):
        raise DataError(f"{path} is empty.")
    header, needed = options.get("header"), len(names_in(options.get("columns")) or ())
    start = None if header is False or needed else _named_header(rows, expected)
    start = start or _first_full_row(path, rows, expected, header, needed)
    chunks = partial(_chunks, path, encoding, start)
    return Table(
        str(path),
        len(start.cells),
        start.cells if start.is_header else None,
        chunks,
        delimiter=start.delimiter,
    )


def _top_rows(top: str, delimiter: str) -> list[list[str]]:
    """Split the first rows, which Arrow cannot do until it is told how many columns they have."""
    limit = csv.field_size_limit(len(top) + 1)
    try:
        rows = list(
            islice(
                csv.reader(io.StringIO(top.replace("\0", ""), newline=""), delimiter=delimiter),
                _TOP_ROWS,
            )
        )
    finally:
        csv.field_size_limit(limit)
    # The last row of a file's top may end inside a quoted cell.
    is_cut = len(top) >= _TOP_CHARACTERS - 1 and 1 < len(rows) < _TOP_ROWS
    return [[cell.strip() for cell in row] for row in rows[: len(rows) - is_cut]]


def numbers_in(cells: list[str]) -> int:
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
            if found == len(expected.names) or numbers_in(cells) >= 2:
                break
    return best if best and len(best.cells) >= min(2, expected.least_columns) else None


def _first_full_row(
    path: Path,
    rows: dict[str, list[list[str]]],
    expected: Expected,
    header: bool | None,
    named: int,
) -> _Start:
    needed = named or expected.least_columns
    # Unless a title may be above it, the header shows the delimiter better than a row of data.
    order = 1 if header and needed == 1 else -1
    widths = {mark: len(next(filter(any, split[::order]), [])) for mark, split in rows.items()}
    fitting = [mark for mark, width in widths.items() if width >= max(2, needed)]
    delimiter = fitting[0] if fitting else max(reversed(widths), key=widths.__getitem__)
    filled = [(number, cells) for number, cells in enumerate(rows[delimiter]) if any(cells)]
    for number, cells in filled:
        is_full = sum(map(bool, cells)) >= max(
            min(needed, widths[delimiter]), min(2, widths[delimiter])
        )
        is_text, is_full = not numbers_in(cells), is_full or order == 1
        if is_full and (
            header or (is_text and expected.has_numbers and header is None and not named)
        ):
            return _Start(delimiter, number + 1, cells, True)
        if is_full or not is_text:
            break
    number, cells = filled[0]
    first = int(cells[0]) if cells[0].isdecimal() else 0
    counts_up = cells[:-1] == [str(first + step) for step in range(len(cells) - 1)]
    if counts_up and len(cells) > (3 if first else 2) and header is None:
        raise DataError(
            f"{path}, row {number + 1}: {first}, {first + 1}, … could be a header or data. "
            "Give --header or --no-header."
        )
    return _Start(delimiter, number, cells, False)


def _chunks(path: Path, encoding: str, start: _Start) -> Iterator[Chunk]:
    """A row must fit in one of Arrow's blocks, so after a longer one the file is read in larger."""
    block, done = _BLOCK_BYTES, 0
    while True:
        try:
            for chunk in _blocks(path, encoding, start, block):
                if (first := int(np.searchsorted(chunk.rows, done, side="right"))) < len(
                    chunk.rows
                ):
                    yield Chunk(
                        chunk.rows[first:], [column[first:] for column in chunk.columns], {}
                    )
                    done = int(chunk.rows[-1])
            return
        except (pa.ArrowInvalid, UnicodeError) as error:
            block *= 8
            if block > min(_LARGEST_BLOCK, max(_LEAST_RETRY, 64 * path.stat().st_size)):
                raise DataError(f"{path} cannot be read after row {done}: {error}") from error


def _blocks(path: Path, encoding: str, start: _Start, block: int) -> Iterator[Chunk]:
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
                encoding=encoding.replace("utf_8", "utf8"),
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
    except pa.ArrowInvalid:
        if ragged:
            row = ragged[0]
            raise DataError(
                f"{path}, row {row.number}: {counted(row.actual_columns, 'cell')} where "
                f"{row.expected_columns} are expected: {row.text[:80]}"
            ) from None
        raise


def _open_quote(batch: Any, delimiter: str) -> int | None:
    """Find a cell that runs on over a line which has numbers just where its own row does."""

    def kinds(cells: Sequence[str]) -> list[bool]:
        return [bool(_NUMBER.fullmatch(cell.strip())) for cell in cells]

    for column in batch.columns:
        if (np.frombuffer(column.buffers()[2] or b"", np.uint8) == ord("\n")).any():
            pattern = rf"\n([^\n]*[{delimiter}]){{{min(batch.num_columns - 1, 1000)}}}"
            for row in np.flatnonzero(to_numpy(pc.match_substring_regex(column, pattern))).tolist():
                own = kinds([cells[row].as_py() for cells in batch.columns])
                if any(own) and any(
                    kinds(line.split(delimiter)) == own
                    for line in column[row].as_py().split("\n")[1:]
                ):
                    return int(row)
    return None


def _filled_rows(batch: Any) -> Any:
    """Mask the rows in which some cell has text, or give None if all do."""
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        filled |= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) > 0
        if filled.all():
            return None
    return filled
