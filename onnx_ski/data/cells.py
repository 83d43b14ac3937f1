"""Turns cells into numbers or text. A cell that is neither is reported, never guessed at."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnx_ski.circuit.operations import Array
from onnx_ski.data.arrow import from_texts, to_numpy
from onnx_ski.data.table import Cells

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+({decimal}\d*)?$"
# Spaces and apostrophes between groups of digits can mean nothing else.
_SPACED = r"^[+-]?\d{1,3}([ '’\x{a0}\x{202f}]\d{3})+([.,]\d*)?$"
# How a spreadsheet saves an id of twelve digits or more.
_SHORTENED = r"^\d\.\d{3,5}E\+1[1-9]$"

EMPTY = "the cell is empty. Fill it in, or remove the row."
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}


class BadCell(Exception):
    """Carries a position in the chunk, and a message, to where the row and column are known."""

    def __init__(self, position: int | None, fault: str, advice: str = "") -> None:
        super().__init__(f"{fault} {advice}".strip())
        self.position, self.fault = position or 0, fault


def first(mask: Any) -> int | None:
    mask = np.asarray(mask)
    return int(mask.argmax()) if mask.any() else None


def as_arrow(cells: Cells) -> Any:
    if isinstance(cells, np.ndarray):
        if cells.dtype.kind in "OS":
            cells = [_text(cell) for cell in cells.tolist()]
            return pa.array(cells, pa.string())
        native = np.float32 if cells.dtype == np.float16 else cells.dtype.newbyteorder("=")
        return pa.array(cells.astype(native, copy=False))
    if pa.types.is_dictionary(cells.type):
        values = cells.dictionary
        return (values.cast(pa.string()) if _is_text(values) else values).take(cells.indices)
    return cells


def _text(cell: object) -> str | None:
    """pandas marks a missing text with None, or with NaN."""
    if cell is None or (isinstance(cell, float) and cell != cell):
        return None
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def as_text(cells: Cells) -> Any:
    cells = as_arrow(cells)
    if pa.types.is_floating(cells.type):
        # A frame's column of text with nothing in it is a column of NaN.
        cells = pc.if_else(pc.is_nan(cells), pa.scalar(None, cells.type), cells)
    return cells.cast(pa.string())


def _refuse_nulls(cells: Any) -> None:
    if cells.null_count:
        raise BadCell(first(cells.is_null()), EMPTY)


def distinct(cells: Cells, is_exact: bool = False) -> tuple[list[str], Array]:
    """Give the different texts in a column, and for each cell which of them it has."""
    cells = as_arrow(cells)
    encoded = cells if _is_text(cells) else cells.cast(pa.string())
    encoded = (encoded.fill_null("") if encoded.null_count else encoded).dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    return texts if is_exact else [text.strip() for text in texts], to_numpy(encoded.indices)


def looked_up(cells: Cells, meaning: Callable[[str], Any]) -> Array:
    """Map each cell through `meaning`, which raises LookupError with a message for a bad one."""
    texts, which = distinct(cells)
    found = []
    for index, text in enumerate(texts):
        try:
            found.append(meaning(text))
        except LookupError as error:
            message = error.args[0] if text else EMPTY
            raise BadCell(first(which == index), message) from None
    return np.array(found, object if isinstance(found[0], str) else None)[which]


def _is_text(cells: Any) -> bool:
    kinds = (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view)
    return any(is_kind(cells.type) for is_kind in kinds)


def _matching(cells: Any, pattern: str) -> Array:
    return to_numpy(pc.match_substring_regex(cells, pattern))


def _grouped(decimal: str) -> str:
    other = "," if decimal == "." else "."
    return _GROUPED.format(mark=re.escape(other), decimal=re.escape(decimal))


def decimal_mark(columns: list[Cells], delimiter: str | None) -> str | None:
    """Tell the decimal mark from numbers that can be read in one way only. None if none can."""
    texts = [cells for cells in map(as_arrow, columns) if _is_text(cells)]
    if not texts:
        return "."
    values = pc.utf8_trim_whitespace(
        pc.unique(pa.concat_arrays([t.cast(pa.string()) for t in texts]))
    ).drop_null()
    marked = {
        mark: _matching(values, rf"^[^{mark}]*\d[{mark}]\d+([eE][+-]?\d+)?$") for mark in ",."
    }
    certain = {
        mark: int((marked[mark] & ~_matching(values, _grouped(other))).sum())
        for mark, other in (",.", ".,")
    }
    if any(certain.values()):
        return "," if certain[","] > certain["."] else "."
    # Where cells are parted by semicolons, 50.000 is as likely to be fifty thousand as fifty.
    return None if delimiter == ";" or marked[","].any() else "."


def numbers(
    cells: Cells,
    decimal: str | None,
    whole: bool = False,
    may_be_missing: Callable[[], bool] = bool,
) -> Array:
    """Read a column of numbers. `whole` keeps large integers exact."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiub":
        return cells
    cells = as_arrow(cells)
    if cells.null_count and may_be_missing():
        is_numeric = not (_is_text(cells) or pa.types.is_decimal(cells.type))
        cells = (
            cells.cast(pa.float64(), safe=False).fill_null(np.nan)
            if is_numeric
            else as_text(cells).fill_null("nan")
        )
    _refuse_nulls(cells)
    if not _is_text(cells):
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if any(is_kind(cells.type) for is_kind in kinds):
            return to_numpy(cells)
    cells = cells.cast(pa.string())
    if decimal == ".":
        try:
            return to_numpy(cells.cast(pa.int64() if whole else pa.float64()))
        except pa.ArrowInvalid:
            pass
    is_missing = pc.is_in(pc.utf8_trim_whitespace(cells), from_texts(MISSING))
    if is_missing.true_count and may_be_missing():
        cells = pc.if_else(is_missing, "nan", cells)
    tidy = _tidied(cells, decimal)
    if whole and (bad := first(_matching(tidy, _SHORTENED))) is not None:
        advice = "Format the column as text in the spreadsheet, and save it again."
        raise BadCell(bad, f"'{cells[bad]}' is a long number that has lost digits. {advice}")
    if whole and _matching(tidy, r"^-?\d{1,18}(\.0*)?$").all():
        return to_numpy(pc.replace_substring_regex(tidy, r"\.0*$", "").cast(pa.int64()))
    return to_numpy(tidy.cast(pa.float64()))


def _tidied(written: Any, decimal: str | None) -> Any:
    """Rewrite numbers as people type them into the one form that Arrow reads."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(written), "−", "-")
    cells = pc.if_else(
        _matching(cells, _SPACED), pc.replace_substring_regex(cells, r"[^\d.,+-]", ""), cells
    )
    if decimal is None:
        if (unclear := first(_matching(cells, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"))) is not None:
            message = f"'{written[unclear]}' could be a fraction or thousands."
            raise BadCell(unclear, message, "Give --decimal . or --decimal , to say which.")
        decimal = "," if _matching(cells, ",").any() else "."
    other = "," if decimal == "." else "."
    cells = pc.if_else(
        _matching(cells, _grouped(decimal)), pc.replace_substring(cells, other, ""), cells
    )
    if (mixed := first(_matching(cells, rf"^[+-]?\d*[{other}]\d+$"))) is not None:
        raise BadCell(
            mixed, f"'{written[mixed]}' does not use the file's decimal mark, '{decimal}'."
        )
    cells = pc.replace_substring(cells, ",", ".")
    for word, digit in FLAGS.items():
        cells = pc.replace_substring_regex(cells, f"(?i)^{word}$", str(digit))
    if (bad := first(~_matching(cells, _NUMBER))) is not None:
        text = written[bad].as_py().strip()
        fault = f"'{text[:40]}' is not a number." if text else "the cell is empty."
        advice = "Correct it, or remove the row."
        if text in MISSING:
            advice = (
                "Neither the model nor the rules take a missing value here, "
                "so fill it in or remove the row."
            )
        elif text[:1].isalpha():
            advice = (
                "Correct it or, if the column is a category, declare it with one_hot or coded. "
                "If it is the label, give --target."
            )
        raise BadCell(bad, fault, advice)
    return pc.replace_substring_regex(cells, r"^\+", "")


def converted(values: Array, dtype: str) -> Array:
    """Cast numbers to a model's input type, refusing any that the type would spoil."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    spoilt = np.isinf(result) != np.isinf(values) if result.dtype.kind == "f" else result != values
    if (bad := first(spoilt.reshape(len(values), -1).any(axis=1))) is not None:
        value = values[bad].ravel()[spoilt[bad].ravel().argmax()]
        raise BadCell(bad, f"{value} does not fit the model's input type, {dtype}.")
    return result
