"""Streams predictions as CSV or JSON."""

import json
import re
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from onnx_ski.api.predict import Prediction
from onnx_ski.cli.printing import inert, plain
from onnx_ski.data.arrow import from_numpy, from_texts


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    is_formula = cell.lstrip()[:1] in ("=", "+", "-", "@") and not re.fullmatch(
        r"[+-][\d.]+(e[+-]?\d+)?", cell
    )
    return "'" + inert(cell) if is_formula else inert(cell)


def _columns(batch: Prediction, probabilities: bool) -> list[tuple[str, Any]]:
    values, names = batch.values, batch.classes
    columns: list[tuple[str, Any]] = [("row", batch.rows)]
    if batch.task == "regression":
        columns += [(f"prediction{k or ''}", column) for k, column in enumerate(values.T)]
    elif batch.task == "multilabel":
        columns.append(("prediction", [as_text(label) for label in batch.labels]))
    else:
        labels = from_texts([*map(as_text, names), ""]).take(
            from_numpy(batch.decisions % (len(names) + 1))
        )
        chosen = values[np.arange(len(values)), batch.decisions]
        columns += [("prediction", labels), ("probability", chosen)]
    if batch.task != "regression" and (probabilities or batch.task == "multilabel"):
        columns += [(f"p({name})", column) for name, column in zip(names, values.T)]
    if batch.explanations is not None:
        columns.append(("host", [as_text(row.host) for row in batch.explanations]))
        columns.append(
            ("because", [as_text(" | ".join(map(str, row.reasons))) for row in batch.explanations])
        )
    return columns


def _as_arrow(column: Any) -> Any:
    if isinstance(column, list):
        return from_texts(column)
    return from_numpy(column) if isinstance(column, np.ndarray) else column


def write_csv(batches: Iterable[Prediction], file: BinaryIO, probabilities: bool) -> None:
    for number, batch in enumerate(batches):
        names, columns = zip(*_columns(batch, probabilities))
        # Arrow quotes all text or none, and most answers are plain words.
        is_plain = batch.explanations is None and batch.task != "multilabel"
        quoting = (
            "none"
            if is_plain and not re.search(r'[,";\r\n\t]', "".join(batch.classes))
            else "needed"
        )
        options = pyarrow.csv.WriteOptions(
            include_header=not number, quoting_style=quoting, quoting_header=quoting
        )
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(
            pa.Table.from_arrays(list(map(_as_arrow, columns)), [inert(name) for name in names]),
            buffer,
            options,
        )
        file.write(buffer.getvalue())


def write_json(batches: Iterable[Prediction], file: BinaryIO) -> None:
    """Write one list, with an object on a line for each row."""
    lead = "["
    for batch in batches:
        for position, (row, values) in enumerate(zip(batch.rows.tolist(), batch.values.tolist())):
            entry: dict[str, object] = {
                "row": row,
                "prediction": values if values[1:] else values[0],
            }
            if batch.task != "regression":
                on = [name for name, value in zip(batch.classes, values) if value > 0.5]
                entry["prediction"] = (
                    on if batch.task == "multilabel" else batch.labels[position] or None
                )
                entry["probabilities"] = dict(zip(batch.classes, values))
            if batch.explanations:
                explanation = batch.explanations[position]
                entry |= {"host": explanation.host, "because": explanation.reasons}
            file.write(f"{lead}\n{json.dumps(plain(entry))}".encode())
            lead = ","
    file.write(b"\n]\n")
