"""Reads a data file in batches, as the model's inputs and the labels."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Literal
from unicodedata import normalize

import numpy as np
import pyarrow.compute as pc
from pyarrow import ArrowException

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import TEXT, Feature, Input, Names
from onnx_ski.circuit.theory import Theory
from onnx_ski.data import cells
from onnx_ski.data.batch import Batch, joined
from onnx_ski.data.cells import BadCell
from onnx_ski.data.encoding import Encoding, scaled
from onnx_ski.data.labels import LabelReader
from onnx_ski.data.matching import Labelling, Matching, NoLabels, Wanted, expectation, match
from onnx_ski.data.sources import Data, open_table
from onnx_ski.data.table import Cells, Chunk, Table
from onnx_ski.data.words import Words
from onnx_ski.errors import DataError, counted
from onnx_ski.host.host import Host
from onnx_ski.host.tolerance import Tolerance
from onnx_ski.options import Reading

log = logging.getLogger("onnx_ski")

Labels = Literal["required", "optional", "ignored"]


class Dataset:
    """`keep` names columns to carry along. Features not `needed` may be absent, and are zero."""

    def __init__(
        self,
        host: Host,
        theory: Theory | None,
        data: Data,
        options: Reading,
        labels: Labels,
        keep: Sequence[str] = (),
        needed: Callable[[Feature], bool] | None = None,
    ) -> None:
        self.host, self.schema = host, host.schema
        expected, tokenizer = expectation(self.schema), options.get("tokenizer")
        # Raw text has no numbers by which a header could be told from the first row.
        if tokenizer and not options.get("columns") and options.get("header") is None:
            options = {**options, "header": True}
        table = open_table(data, expected, options)
        self.name = table.name
        self._decimal: str | None = options.get("decimal")
        self._readers = [LabelReader(head, table.name, len(host.heads) == 1) for head in host.heads]
        self._kept = {name: table.column_named(name) for name in keep}
        reserved = list(self._kept.values())
        if tokenizer and not table.arrays:
            reserved.append(self._text_column(table))
            table = Words(tokenizer).tokenized(table, reserved[-1], self.schema.inputs)
        self.matching = self._matched(table, options, labels, reserved, needed)
        self.has_labels = labels != "ignored" and bool(
            self.matching.targets or self.matching.label_array is not None
        )
        takes = (lambda *_: True) if needed else Tolerance(host.graph).takes
        self._encoding = Encoding(self.schema, theory, takes, is_typed=table.delimiter is not None)

    def _matched(
        self,
        table: Table,
        options: Reading,
        labels: Labels,
        reserved: list[int],
        needed: Callable[[Feature], bool] | None,
    ) -> Matching:
        readers, head = self._readers, self.host.heads[0]
        titles = [title for reader in readers for title in reader.titles]
        # Several values, such as quantiles, may all be judged by one column.
        attempts = [titles, *[titles[:1]] * (head.task.gives_values and len(titles) > 1)]
        if isinstance(target := options.get("target"), str) and "," not in target:
            attempts = attempts[-1:]

        def share(column: Cells) -> float:
            return max(reader.share(column, self._decimal) for reader in readers)

        for own in attempts if labels != "ignored" else ():
            try:
                return match(
                    table,
                    self.schema,
                    options,
                    Labelling(own, share, head.has_positions),
                    reserved,
                    needed,
                )
            except NoLabels:
                if own is attempts[-1] and (labels == "required" or target):
                    raise
        return match(table, self.schema, options, None, reserved, needed)

    def _text_column(self, table: Table) -> int:
        if (named := Names(table.header or ()).find("text")) is not None:
            return named
        found = [
            column
            for column, own in enumerate(table.top.columns if table.top else ())
            if self.schema.names.find((table.header or [""] * table.width)[column]) is None
            and column not in self._kept.values()
            and any(" " in text for text in cells.distinct(own)[0])
            and not self._readers[0].share(own, None)
        ]
        if table.width == 1 and not (table.top and _is_numeric(table.top.columns[0])):
            return 0
        if len(found) != 1:
            raise DataError(
                f"which column of {table.name} is the text? "
                "Call it 'text', in the header or with --columns."
            )
        log.info("Taking %s as the text.", table.title(found[0]))
        return found[0]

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
            if w.features[0].encoding == "number" and not w.features[0].is_text
        ]
        if self.has_labels and self.host.heads[0].task.gives_values:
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
        self._encoding.report(self.name)

    def _confirm_label(self, chunk: Chunk, column: int) -> None:
        """With an id in front, the spare column is the first, and every feature would shift."""
        title, task = self.matching.table.title(column), self.host.heads[0].task
        with self._blaming(chunk, column):
            numbers = {
                text
                for text in cells.distinct(chunk.columns[column])[0]
                if text.lstrip("-")[:1].isdigit()
            }
        # Any number could be a value, so there only a header can vouch for the last column.
        is_vouched = not task.gives_one and bool(
            self.matching.table.header or not numbers or not _is_id(chunk.columns[0])
        )
        if not is_vouched and (
            not task.gives_one or numbers - task.classes.indices(numbers).keys()
        ):
            raise DataError(
                f"{self.name} has one column more than the model takes, and {title} is no label. "
                "Say which column to skip with --target, or name them with --columns."
            )
        if not task.gives_one:
            log.info("Taking %s of %s to be a label, and ignoring it.", title, self.name)

    def whole(self) -> Batch:
        """Read everything into memory, as training needs."""
        return joined(list(self.batches()), self.schema.mask and self.schema.mask.tensor)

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
            row, message = int(chunk.rows[bad.position]), str(bad)
            if isinstance(column, str):
                raise DataError(f"{self.name}, row {row}: {message}") from None
            raise self.matching.table.error(row, column, message) from None

    def _batch(self, chunk: Chunk) -> Batch:
        count, written = len(chunk.rows), dict[str, Cells]()
        inputs = {given.name: given for given in self.schema.fed}
        feeds = {}
        for name, key in self.matching.arrays.items():
            with self._blaming(chunk, key):
                feeds[name] = self._whole_input(inputs[name], chunk.arrays[key], written)
        # A column at a time is far faster to fill when columns lie contiguously.
        turned = {
            n: np.full((g.width or 0, count), "" if g.dtype == TEXT else 0, g.dtype)
            for n, g in inputs.items()
            if n not in feeds
        }
        for column, wanted in self.matching.columns:
            with self._blaming(chunk, column):
                for feature, values in zip(wanted.features, _parts(wanted, chunk.columns[column])):
                    encoded, written[feature.name or ""] = self._encoding.encoded(
                        feature, values, self._decimal
                    )
                    for target, row in zip(feature.columns, encoded):
                        turned[target.tensor][target.position] = row
        for name, matrix in turned.items():
            feeds[name] = _shaped(np.ascontiguousarray(matrix.T), inputs[name].shape)
        is_typed = self._encoding.is_typed
        kept = {name: _texts(chunk.columns[at], is_typed) for name, at in self._kept.items()}
        return Batch(
            chunk.rows, feeds, self._labels(chunk) if self.has_labels else (), written, kept
        )

    def _whole_input(self, given: Input, array: Array, written: dict[str, Cells]) -> Array:
        flat = array.reshape(len(array), -1)
        if given.dtype == TEXT:
            return _texts(array.ravel()).reshape(array.shape)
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
        if standardised := [feature for feature in features if feature.scaler]:
            flat = flat.astype(np.float64)
            for feature in standardised:
                flat[:, feature.columns[0].position] = scaled(
                    feature, flat[:, feature.columns[0].position]
                )
        shape = array.shape[1:] if given.width is None else given.shape
        return _shaped(cells.converted(flat, given.dtype), shape)

    def _labels(self, chunk: Chunk) -> list[Array]:
        if (key := self.matching.label_array) is not None:
            with self._blaming(chunk, key):
                return [self._readers[0].at_positions(chunk.arrays[key])]
        found, targets = [], cycle(self.matching.targets)
        for reader in self._readers:
            columns = []
            for _, column in zip(reader.titles, targets):
                with self._blaming(chunk, column):
                    columns.append(reader.column(chunk.columns[column], self._decimal))
            found.append(columns[0] if reader.task.gives_one else np.column_stack(columns))
        return found


def _texts(column: Cells, is_typed: bool = False) -> Array:
    texts, which = cells.distinct(cells.as_text(column), is_exact=not is_typed)
    return np.array([normalize("NFC", t) for t in texts] if is_typed else texts, object)[which]


def _is_numeric(column: Cells) -> bool:
    return all(text.isdecimal() for text in cells.distinct(column)[0])


def _is_id(column: Cells) -> bool:
    return len(cells.distinct(column)[0]) == len(column) > 9 and _is_numeric(column)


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
