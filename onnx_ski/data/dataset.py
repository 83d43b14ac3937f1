"""Reads a data file in batches, as the model's inputs and the labels."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from pyarrow import ArrowException

from onnx_ski.circuit.classes import NAME_THE_CLASSES
from onnx_ski.circuit.schema import TEXT, Feature, Input
from onnx_ski.data import cells
from onnx_ski.data.batch import Batch
from onnx_ski.data.cells import BadCell
from onnx_ski.data.matching import Matching, NoLabels, Wanted, expectation, match
from onnx_ski.data.sources import Data, open_table
from onnx_ski.data.table import Cells, Chunk, DataOptions
from onnx_ski.errors import DataError, counted, listing, suggestion
from onnx_ski.graph.emitter import Array
from onnx_ski.patch.patch import Patch

log = logging.getLogger("onnx_ski")

Labels = Literal["required", "optional", "ignored"]


class Dataset:
    def __init__(self, patch: Patch, data: Data, options: DataOptions, labels: Labels) -> None:
        self.patch, self.schema = patch, patch.schema
        table = open_table(data, expectation(self.schema), options)
        names = None if labels == "ignored" else _label_columns(patch)
        try:
            self.matching: Matching = match(table, self.schema, options, names)
        except NoLabels:
            if labels != "optional" or options.target:
                raise
            self.matching = match(table, self.schema, options, None)
        self.name, self._decimal = table.name, options.decimal
        self.has_labels = labels != "ignored" and bool(self.matching.targets)
        self._seen_labels: dict[str, int] = {}

    def label_texts(self) -> list[str]:
        """List the different labels as the file spells them, before any class is known."""
        found: dict[str, None] = {}
        for chunk in self.matching.table.chunks() if self.has_labels else ():
            with self._blaming(chunk, self.matching.targets[0]):
                found.update(
                    dict.fromkeys(cells.distinct(chunk.columns[self.matching.targets[0]])[0])
                )
        return list(found)

    def batches(self) -> Iterator[Batch]:
        matching, is_empty = self.matching, True
        numeric = [
            c
            for c, w in matching.columns
            if w.features[0].encoding == "number" and w.features[0].columns[0].dtype != TEXT
        ]
        if self.has_labels and self.patch.task == "regression":
            numeric += matching.targets
        for chunk in matching.table.chunks():
            if self._decimal is None:
                columns = [chunk.columns[column] for column in numeric]
                self._decimal = cells.decimal_mark(columns, matching.table.delimiter)
            if is_empty and matching.presumed_label is not None:
                self._confirm_label(chunk, matching.presumed_label)
            is_empty = False
            yield self._batch(chunk)
        if is_empty:
            raise DataError(f"{self.name} has no rows.")

    def _confirm_label(self, chunk: Chunk, column: int) -> None:
        """With an id in front, the spare column is the first, and every feature would shift."""
        title, patch = self.matching.table.title(column), self.patch
        if patch.known_task not in ("multiclass", "binary"):
            log.warning("Taking %s of %s to be a label, and ignoring it.", title, self.name)
            return
        with self._blaming(chunk, column):
            numbers = {
                text for text in cells.distinct(chunk.columns[column])[0] if text[:1].isdigit()
            }
        if numbers - patch.classes.indices(numbers).keys():
            raise DataError(
                f"{self.name} has one column more than the model takes, and {title} is no label. "
                "Say which column to skip with --target, or name them with --columns."
            )

    def whole(self) -> Batch:
        """Read everything into memory, as training needs."""
        parts = list(self.batches())
        feeds = {
            name: np.concatenate([part.feeds[name] for part in parts]) for name in parts[0].feeds
        }
        labels = [part.labels for part in parts if part.labels is not None]
        rows = np.concatenate([part.rows for part in parts])
        return Batch(rows, feeds, np.concatenate(labels) if labels else None, {})

    @contextmanager
    def _blaming(self, chunk: Chunk, column: int | str) -> Iterator[None]:
        try:
            yield
        except ArrowException as error:
            kind = column if isinstance(column, str) else self.matching.table.title(column)
            raise DataError(
                f"{self.name}: {kind} holds neither numbers nor text: {error}"
            ) from None
        except BadCell as bad:
            row, message = int(chunk.rows[bad.args[0]]), bad.args[1]
            if isinstance(column, str):
                raise DataError(f"{self.name}, row {row}: {message}") from None
            raise self.matching.table.error(row, column, message) from None

    def _batch(self, chunk: Chunk) -> Batch:
        count, written = len(chunk.rows), dict[str, Cells]()
        inputs = {given.name: given for given in (*self.schema.inputs, *self.schema.side_inputs)}
        feeds = {}
        for name, key in self.matching.arrays.items():
            with self._blaming(chunk, key):
                feeds[name] = self._whole_input(inputs[name], chunk.arrays[key], written)
        # A column at a time is far faster to fill when columns lie contiguously.
        turned = {
            n: np.empty((g.width or 0, count), g.dtype) for n, g in inputs.items() if n not in feeds
        }
        for column, wanted in self.matching.columns:
            with self._blaming(chunk, column):
                for feature, values in zip(wanted.features, _parts(wanted, chunk.columns[column])):
                    encoded, written[feature.name or ""] = self._encoded(feature, values)
                    for target, row in zip(feature.columns, encoded):
                        turned[target.tensor][target.position] = row
        for name, matrix in turned.items():
            feeds[name] = _shaped(np.ascontiguousarray(matrix.T), inputs[name].shape)
        return Batch(chunk.rows, feeds, self._labels(chunk) if self.has_labels else None, written)

    def _whole_input(self, given: Input, array: Array, written: dict[str, Cells]) -> Array:
        flat = array.reshape(len(array), -1)
        if given.dtype == TEXT:
            return array.astype(str).astype(object)
        features = [
            f
            for f in self.schema.features
            if f.name and f.columns and f.columns[0].tensor == given.name
        ]
        if flat.dtype.kind not in "fiub":
            flat = np.column_stack([cells.numbers(column, ".") for column in flat.T])
        written |= {
            f.name or "": flat[:, f.columns[0].position] for f in features if len(f.columns) == 1
        }
        if scaled := [feature for feature in features if feature.scaler]:
            flat = flat.astype(np.float64)
            for feature in scaled:
                flat[:, feature.columns[0].position] = _scaled(
                    feature, flat[:, feature.columns[0].position]
                )
        shape = array.shape[1:] if given.width is None else given.shape
        return _shaped(cells.converted(flat, given.dtype), shape)

    def _encoded(self, feature: Feature, values: Cells) -> tuple[Array, Cells]:
        """Give a row for each of the feature's columns, and the values as the file means them."""
        dtype = feature.columns[0].dtype
        if dtype == TEXT:
            meaning = partial(self._value, feature) if feature.values else str
            return cells.looked_up(values, meaning)[None], values
        if feature.encoding != "number":
            return cells.looked_up(values, partial(self._category, feature)).T, values
        raw = cells.numbers(values, self._decimal, whole="int" in dtype)
        return cells.converted(_scaled(feature, raw), dtype)[None], raw

    def _value(self, feature: Feature, text: str) -> str:
        """Find the declared value or alias that a cell means, whatever its case or format."""
        options = [
            *feature.values,
            *(a for a in self.schema.aliases if self.schema.meanings(feature, a)),
        ]
        if text in options:
            return text
        similar = [option for option in options if option.strip().casefold() == text.casefold()]
        if not similar and text.lstrip("-").replace(".", "", 1).isdecimal():
            similar = [option for option in options if option == f"{float(text):g}"]
            similar = similar or list(filter(None, [feature.value_with_code(float(text))]))
        if len(similar) != 1:
            raise LookupError(
                f"'{text}' is not a declared value of {feature.name}. {suggestion(text, options)}"
            )
        return similar[0]

    def _category(self, feature: Feature, text: str) -> list[float]:
        meanings = self.schema.meanings(feature, self._value(feature, text))
        if feature.encoding == "one_hot":
            return [
                float(index in meanings)
                for index in range(feature.drops_first, len(feature.values))
            ]
        if len(meanings) > 1:
            raise LookupError(f"'{text}' stands for several values, and a code can hold only one.")
        return [feature.codes[meanings[0]]]

    def _labels(self, chunk: Chunk) -> Array:
        task, columns = self.patch.task, []
        for column in self.matching.targets:
            with self._blaming(chunk, column):
                if task in ("multiclass", "binary"):
                    return self._class_indices(chunk.columns[column])
                values = cells.numbers(chunk.columns[column], self._decimal)
                bad = ~np.isfinite(values) if task == "regression" else ~np.isin(values, (0, 1))
                if (position := cells.first(bad)) is not None:
                    wanted = "a finite number" if task == "regression" else "0 or 1"
                    raise BadCell(
                        position, f"the label is {values[position]}, and must be {wanted}."
                    )
                columns.append(values)
        return np.column_stack(columns).astype(np.float64)

    def _class_indices(self, column: Cells) -> Array:
        classes, seen = self.patch.classes, self._seen_labels
        found = classes.indices({*cells.distinct(column)[0], *seen})
        if any(found.get(label) != index for label, index in seen.items()):
            raise DataError(
                f"{self.name} mixes class labels and class indices: {listing(sorted(found))}."
            )
        seen |= found

        def index(label: str) -> int:
            if label in found:
                return found[label]
            hint = (
                suggestion(label, classes.names)
                if classes.is_worded or label[:1].isdigit()
                else NAME_THE_CLASSES
            )
            raise LookupError(
                f"unknown label '{label}'. {hint} If this is not the label, give --target."
            )

        return cells.looked_up(column, index)


def _label_columns(patch: Patch) -> Sequence[str]:
    if patch.task == "regression":
        return [f"y{k}" for k in range(patch.head.width)]
    return patch.classes.names if patch.task == "multilabel" else ()


def _scaled(feature: Feature, raw: Array) -> Array:
    if feature.scaler is None:
        return raw
    return (raw.astype(np.float64) - feature.scaler[0]) / feature.scaler[1]


def _shaped(rows: Array, shape: Sequence[int | None]) -> Array:
    return rows.reshape(len(rows), *(size or -1 for size in shape))


def _parts(wanted: Wanted, column: Cells) -> list[Cells]:
    """Split a run's cell into a letter for each position."""
    if wanted.name is None or wanted.name != wanted.features[0].run:
        return [column]
    text = pc.utf8_trim_whitespace(cells.as_arrow(column).cast("string").fill_null(""))
    lengths, size = np.asarray(pc.utf8_length(text)), len(wanted.features)
    if (bad := cells.first(lengths != size)) is not None:
        raise BadCell(
            bad, f"{counted(int(lengths[bad]), 'letter')} where {wanted.name} has {size}."
        )
    return [pc.utf8_slice_codeunits(text, position, position + 1) for position in range(size)]
