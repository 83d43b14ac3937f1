"""Turns one feature's cells into the values of its columns in the model's input."""

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from unicodedata import normalize

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Column, Feature, Schema
from onnx_ski.circuit.theory import Theory
from onnx_ski.data import cells
from onnx_ski.data.table import Cells
from onnx_ski.errors import counted, one_line, suggestion

log = logging.getLogger("onnx_ski")


def scaled(feature: Feature, raw: Array) -> Array:
    if feature.scaler is None:
        return raw
    return (raw.astype(np.float64) - feature.scaler[0]) / feature.scaler[1]


def _folded(text: str) -> str:
    """Leave out what a typist does not see or mean: padding, case, and how an accent is stored."""
    return normalize("NFC", text.strip()).casefold()


class Encoding:
    """`host_takes` tells whether the host copes with a column's missing value, or unseen text."""

    def __init__(
        self,
        schema: Schema,
        theory: Theory | None,
        host_takes: Callable[[Column, bool], bool],
        is_typed: bool,
    ) -> None:
        self.schema, self.theory, self.host_takes = schema, theory, host_takes
        # Cells that people type may be padded, or in another case. Others are passed exactly.
        self.is_typed = is_typed
        self.tidied = 0
        # For each feature that the host encodes: how many cells it has never seen, and the first.
        self.unseen: dict[str, tuple[int, str]] = {}

    @cached_property
    def _in_rules(self) -> tuple[set[Column], dict[Column, set[str]]]:
        """Find the columns whose missing values the rules ask about, and the texts they name."""
        asked, texts = set[Column](), defaultdict[Column, set[str]](set)
        circuit = self.theory.circuit if self.theory else None
        for op, args, data in zip(circuit.ops, circuit.args, circuit.data) if circuit else ():
            if (
                circuit
                and op in ("missing", "text_is", "find")
                and circuit.ops[args[0]] in ("column", "unscaled")
            ):
                (column,) = circuit.leaves("column", *args)
                if op == "missing":
                    asked.add(column)
                elif circuit.types[args[0]].kind == "text":
                    texts[column].update([data] if op == "text_is" else circuit.tables[data.table])
        return asked, texts

    def _may_be_missing(self, feature: Feature) -> bool:
        column = feature.columns[0]
        is_asked = column in self._in_rules[0] and not feature.is_text
        return is_asked or self.host_takes(column, True)

    def encoded(self, feature: Feature, values: Cells, decimal: str | None) -> tuple[Array, Cells]:
        """Give a row for each of the feature's columns, and the values as the file means them."""
        dtype = feature.columns[0].dtype
        if feature.is_text:
            return self._texts(feature, values)[None], values
        if feature.encoding != "number":
            return cells.looked_up(values, partial(self._category, feature)).T, values
        raw = cells.numbers(values, decimal, "int" in dtype, partial(self._may_be_missing, feature))
        return cells.converted(scaled(feature, raw), dtype)[None], raw

    def _texts(self, feature: Feature, values: Cells) -> Array:
        column, named = feature.columns[0], self._in_rules[1][feature.columns[0]]
        texts, which = cells.distinct(cells.as_text(values).fill_null(""), is_exact=True)
        meant = (
            [
                text if text in named or text in feature.values else self._tidy(feature, text)
                for text in texts
            ]
            if self.is_typed
            else texts
        )
        for index, (text, value) in enumerate(zip(texts, meant)):
            if value not in feature.values and not self.host_takes(column, not value):
                fault = f"'{text}' is not a value that the model knows for {feature.name}. "
                fault += suggestion(text, feature.values)
                raise cells.BadCell(cells.first(which == index), fault if value else cells.EMPTY)
        is_tidied = np.array(
            [bool(value) and value != text.strip() for text, value in zip(texts, meant)]
        )
        self.tidied += int(is_tidied[which].sum())
        known = {"", *feature.values, *named}
        is_unseen = np.array([bool(feature.values) and value not in known for value in meant])
        if is_unseen.any():
            count, first = self.unseen.get(feature.name or "", (0, meant[is_unseen.argmax()]))
            self.unseen[feature.name or ""] = count + int(is_unseen[which].sum()), first
        return np.array(meant, object)[which]

    def report(self, file: str) -> None:
        """Say what a pass over the data tidied, and what it served that may be a typo."""
        if self.tidied:
            log.warning(
                "The case of %s in %s was changed to match the model or the rules, "
                "which a server would not do.",
                counted(self.tidied, "cell"),
                file,
            )
        for name, (count, first) in self.unseen.items():
            log.info(
                "Serving %s of %s that the model has never seen, such as '%s'.",
                counted(count, "cell"),
                name,
                one_line(first, 40),
            )
        self.tidied, self.unseen = 0, {}

    def _tidy(self, feature: Feature, text: str) -> str:
        column, text = feature.columns[0], text.strip()
        if column not in self._spellings:
            for known in {*feature.values, *self._in_rules[1][column]}:
                self._spellings[column].setdefault(_folded(known), []).append(known)
        similar = self._spellings[column].get(_folded(text), [])
        if text in similar or len(similar) == 1:
            return text if text in similar else similar[0]
        return "" if text in cells.MISSING else text

    @cached_property
    def _spellings(self) -> dict[Column, dict[str, list[str]]]:
        return defaultdict(dict)

    def _value(self, feature: Feature, text: str) -> str:
        """Find the declared value or alias that a cell means, whatever its case or format."""
        options = [
            *feature.values,
            *(a for a in self.schema.aliases if self.schema.meanings(feature, a)),
        ]
        if text in options:
            return text
        similar = [option for option in options if _folded(option) == _folded(text)]
        if not similar and text.lstrip("-").replace(".", "", 1).isdecimal():
            similar = [option for option in options if option == f"{float(text):g}"]
            similar = similar or list(filter(None, [feature.value_with_code(float(text))]))
        if len(similar) != 1:
            raise LookupError(
                f"'{text}' is not a declared value of {feature.name}. {suggestion(text, options)}"
            )
        return similar[0]

    def _category(self, feature: Feature, text: str) -> list[float]:
        is_blank = text in cells.MISSING and text not in feature.values
        if is_blank and self._may_be_missing(feature):
            return [np.nan] * feature.width
        meanings = self.schema.meanings(feature, self._value(feature, text))
        if feature.encoding == "one_hot":
            return [
                float(index in meanings)
                for index in range(feature.drops_first, len(feature.values))
            ]
        if len(meanings) > 1:
            raise LookupError(f"'{text}' stands for several values, and a code can hold only one.")
        return [feature.codes[meanings[0]]]
