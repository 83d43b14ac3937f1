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
from onnx_ski.errors import SkiError


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula. A plain number is left alone."""
    is_formula = cell.lstrip()[:1] in ("=", "+", "-", "@") and not re.fullmatch(
        r"[+-][\d.]+(e[+-]?\d+)?", cell
    )
    return "'" + inert(cell) if is_formula else inert(cell)


def _answer_columns(batch: Prediction, probabilities: bool) -> list[tuple[str, Any]]:
    values, names, task = batch.values, batch.classes, batch._task
    if task.gives_values:
        titles = task.classes.declared or [f"prediction{k or ''}" for k in range(task.width)]
        columns: list[tuple[str, Any]] = list(zip(titles, values.T))
    elif task.gives_one:
        given, which = np.unique(batch.decisions, return_inverse=True)
        labels = from_texts([as_text(task.spell(decision)) for decision in given]).take(
            from_numpy(which)
        )
        columns = [
            ("prediction", labels),
            ("probability", values[np.arange(len(values)), batch.decisions]),
        ]
    else:
        columns = [("prediction", [as_text(label) for label in batch.labels])]
    if not task.gives_values and (probabilities or not task.gives_one):
        columns += [(f"p({name})", column) for name, column in zip(names, values.T)]
    if batch.explanations is not None:
        columns.append(("host", [as_text(row.host) for row in batch.explanations]))
        columns.append(
            ("because", [as_text(" | ".join(map(str, row.reasons))) for row in batch.explanations])
        )
    return columns


def _heads(batch: Prediction) -> list[Prediction]:
    heads = [batch, *batch.others.values()]
    if len({len(head.rows) for head in heads}) > 1:
        raise SkiError(
            "the heads answer at different positions, so they do not fit one table. "
            "Choose one with --head."
        )
    return heads


def _columns(batch: Prediction, probabilities: bool) -> list[tuple[str, Any]]:
    columns: list[tuple[str, Any]] = [
        ("row", batch.rows),
        *[("position", batch.positions)] * (batch.positions is not None),
    ]
    columns += [(name, list(map(as_text, cells))) for name, cells in batch.kept.items()]
    for head in _heads(batch):
        own = _answer_columns(head, probabilities)
        columns += [
            (f"{head.head}.{name}" if batch.others and name not in head.classes else name, column)
            for name, column in own
        ]
    return columns + [(name, truths.astype(np.int8)) for name, truths in batch.exposed.items()]


def _as_arrow(column: Any) -> Any:
    if isinstance(column, list):
        return from_texts(column)
    return from_numpy(column) if isinstance(column, np.ndarray) else column


def write_csv(batches: Iterable[Prediction], file: BinaryIO, probabilities: bool) -> None:
    quoting = None
    for batch in batches:
        names, columns = zip(*_columns(batch, probabilities))
        # Arrow quotes all text or none, and most answers are plain words.
        words = "".join([*names, *(name for head in _heads(batch) for name in head.classes)])
        is_plain = not any(isinstance(column, list) for column in columns) and not re.search(
            r'[,";\r\n\t]', words
        )
        is_first, quoting = quoting is None, "none" if is_plain else "needed"
        options = pyarrow.csv.WriteOptions(
            include_header=is_first, quoting_style=quoting, quoting_header=quoting
        )
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(
            pa.Table.from_arrays(list(map(_as_arrow, columns)), list(map(as_text, names))),
            buffer,
            options,
        )
        file.write(buffer.getvalue())


def _answer(batch: Prediction, at: int) -> dict[str, object]:
    task, values = batch._task, batch.values[at].tolist()
    entry: dict[str, object] = {"prediction": values if values[1:] else values[0]}
    if not task.gives_values:
        on = (
            batch.labels[at] or None
            if task.gives_one
            else [batch.classes[k] for k in np.flatnonzero(batch.decisions[at])]
        )
        entry = {"prediction": on, "probabilities": dict(zip(batch.classes, values))}
    if batch.explanations:
        entry |= {"host": batch.explanations[at].host, "because": batch.explanations[at].reasons}
    return entry


def write_json(batches: Iterable[Prediction], file: BinaryIO) -> None:
    """Write one list, with an object on a line for each answer."""
    lead = "["
    for batch in batches:
        heads = _heads(batch)
        for at, row in enumerate(batch.rows.tolist()):
            entry: dict[str, object] = {"row": row} | (
                {} if batch.positions is None else {"position": int(batch.positions[at])}
            )
            entry |= (
                {"heads": {head.head: _answer(head, at) for head in heads}}
                if batch.others
                else _answer(batch, at)
            )
            for key, columns in (("kept", batch.kept), ("exposed", batch.exposed)):
                entry |= (
                    {key: {name: column.item(at) for name, column in columns.items()}}
                    if columns
                    else {}
                )
            file.write(f"{lead}\n{json.dumps(plain(entry))}".encode())
            lead = ","
    file.write(b"\n]\n" if lead == "," else b"[]\n")
