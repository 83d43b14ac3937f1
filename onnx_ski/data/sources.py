"""Opens a data file, or data in memory, as a table."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from onnx_ski.data.table import Chunk, Table
from onnx_ski.data.text_files import Expected, open_text
from onnx_ski.errors import DataError, counted, listing
from onnx_ski.options import Reading, names_in

# A path; an array; a mapping of names to arrays; a pandas, Polars or Arrow table; or (X, y).
Data = Any

LABELS = "(labels)"
_CHUNK_NUMBERS = 2**21


def open_table(data: Data, expected: Expected, options: Reading) -> Table:
    if isinstance(data, str | os.PathLike):
        table = _open_file(Path(data), expected, options)
    else:
        table = _in_memory("the data", data)
    if not (columns := names_in(options.get("columns"))):
        return table
    if len(columns) != table.width:
        given = counted(len(columns), "column")
        raise DataError(f"--columns names {given}, but {table.name} has {table.width}.")
    return replace(table, header=["" if name == "_" else name for name in columns])


def _open_file(path: Path, expected: Expected, options: Reading) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".onnx", ".pl"):
        raise DataError(f"{path} is not a data file. Are the arguments swapped?")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook. Save its sheet as CSV.")
    if not path.is_file():
        cause = "it is not a regular file" if path.exists() else "there is no such file"
        raise DataError(f"cannot read {path}: {cause}")
    try:
        if suffix in (".parquet", ".pq"):
            return _parquet(path)
        if suffix in (".npy", ".npz"):
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            return _in_memory(str(path), loaded if isinstance(loaded, np.ndarray) else dict(loaded))
        return open_text(path, expected, options)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _parquet(path: Path) -> Table:
    import pyarrow.parquet  # Slow to import, and most files are text.

    schema = pyarrow.parquet.read_schema(path)
    names = [name for name in schema.names if not name.startswith("__index_level_")]

    def chunks() -> Iterator[Chunk]:
        done = 0
        try:
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(columns=names):
                yield Chunk(np.arange(done + 1, done + 1 + len(batch)), batch.columns, {})
                done += len(batch)
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read {path}: {error}") from error

    return Table(str(path), len(names), names, chunks)


def _named_arrays(data: Data) -> list[tuple[str, Any]]:
    if isinstance(data, tuple) and len(data) == 2:
        return [*_named_arrays(data[0]), (LABELS, np.asarray(data[1]))]
    if isinstance(data, Mapping) or (hasattr(data, "iloc") and hasattr(data, "columns")):
        is_named = any(isinstance(name, str) for name in data)
        if not is_named and not isinstance(data, Mapping):
            return [("", np.asarray(data))]
        return [(str(name) if is_named else "", _column(values)) for name, values in data.items()]
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "iloc"):
        table = pa.table(data)
        return [
            (name, cells.combine_chunks()) for name, cells in zip(table.column_names, table.columns)
        ]
    array = np.asarray(data)
    return (
        [(name, array[name]) for name in array.dtype.names] if array.dtype.names else [("", array)]
    )


def _column(values: Any) -> Any:
    """pandas' own types can be missing, which numpy would pass off as NaN."""
    if hasattr(values, "iloc") and not isinstance(
        getattr(values, "dtype", np.dtype("f")), np.dtype
    ):
        return pa.chunked_array(pa.table({"cells": values}).column(0)).combine_chunks()
    return np.asarray(values)


def _in_memory(name: str, data: Data) -> Table:
    try:
        named = _named_arrays(data)
        lengths = {len(values) for _, values in named}
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} cannot be read as rows: {error}") from error
    if len(lengths) != 1:
        sizes = listing(f"{key or 'X'} has {len(values)}" for key, values in named)
        raise DataError(f"the arrays of {name} differ in their number of rows: {sizes}.")
    columns, arrays = [], {}
    for key, values in named:
        shape = getattr(values, "shape", (0,))[1:]
        if prod(shape) == 1 and (key or not shape):
            columns.append((key, values.reshape(-1) if shape else values))
        else:
            arrays[key] = values
    step = max(
        1, _CHUNK_NUMBERS // (1 + len(columns) + sum(prod(a.shape[1:]) for a in arrays.values()))
    )
    step, count = max(32, step // 32 * 32), lengths.pop()

    def chunks() -> Iterator[Chunk]:
        for start in range(0, count, step):
            part = slice(start, start + step)
            yield Chunk(
                np.arange(start, min(start + step, count)) + 1,
                [values[part] for _, values in columns],
                {key: values[part] for key, values in arrays.items()},
            )

    header = [key for key, _ in columns]
    shapes = {key: values.shape[1:] for key, values in arrays.items()}
    return Table(name, len(columns), header if any(header) else None, chunks, shapes)


def spread(table: Table, key: str, names: list[str]) -> Table:
    """Turn one array into columns with these names, which come first."""

    def chunks() -> Iterator[Chunk]:
        for rows, columns, arrays in table.chunks():
            matrix = arrays.pop(key).reshape(len(rows), -1)
            yield Chunk(rows, [*np.ascontiguousarray(matrix.T), *columns], arrays)

    header = [*names, *(table.header or [""] * table.width)]
    arrays = {name: shape for name, shape in table.arrays.items() if name != key}
    return Table(table.name, len(header), header if any(header) else None, chunks, arrays)
