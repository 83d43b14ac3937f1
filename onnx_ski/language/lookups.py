"""A table's cells as values, and the nodes that find a key and read its row."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.keys import Keys, in_buckets
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.language.context import Facts
from onnx_ski.language.syntax import Quoted


class Fixed(Quoted):
    """A cell that is the same for every example. It is a number where the rules use it as one."""

    facts: Facts
    row: int
    column: int

    def __new__(cls, facts: Facts, row: int, column: int) -> "Fixed":
        cell = super().__new__(cls, facts.texts(column)[row])
        cell.facts, cell.row, cell.column = facts, row, column
        return cell


@dataclass(frozen=True, eq=False)
class Cell:
    """A cell of the row that `index` finds. `rows` has the file's row for each index, from 1."""

    facts: Facts
    column: int
    index: Node
    rows: Array

    @property
    def texts(self) -> Array:
        return self.facts.texts(self.column)[self.rows]


class Lookups:
    def __init__(self, circuit: Builder) -> None:
        self.circuit = circuit
        self._stored: dict[tuple[str, object], str] = {}

    def _table(self, values: Array) -> str:
        """Store an array, once however many clauses use it."""
        key = values.dtype.str, tuple(values) if values.dtype == object else values.tobytes()
        if key not in self._stored:
            self._stored[key] = self.circuit.table(values)
        return self._stored[key]

    def key_type(self, subject: Node) -> str:
        """Keys are compared in a column's own type, so that whole numbers stay exact."""
        circuit = self.circuit
        if circuit.ops[subject] != "column":
            return "int64" if circuit.type(subject).kind == "index" else "float64"
        dtype: str = circuit.data[subject].dtype
        return dtype if dtype == "object" or "float" in dtype else "int64"

    def find(self, subject: Node, keys: Array) -> tuple[Node, Array]:
        """Look a value up among keys. Also give each key's own index, or 0 if it cannot match."""
        dtype = self.key_type(subject)
        if dtype == "object":
            places = {key: index for index, key in enumerate(dict.fromkeys(keys.tolist()), 1)}
            found = Keys(self._table(np.array(list(map(str, places)), object)))
            return self.circuit.node("find", (subject,), found), np.array([places[k] for k in keys])
        with np.errstate(all="ignore"):
            typed = keys.astype(dtype)
        fits = typed == keys if dtype == "int64" else np.isfinite(typed)
        distinct, which = np.unique(typed, return_inverse=True)
        distinct = distinct.astype(np.result_type(distinct, np.float32) if "f" in dtype else dtype)
        distinct = np.nan_to_num(distinct, posinf=0, neginf=0)
        order, buckets, scale = in_buckets(distinct)
        found = Keys(self._table(distinct[order]), buckets, scale)
        index = self.circuit.node("find", (subject,), found)
        return index, np.where(fits, np.argsort(order)[which] + 1, 0)

    def entry(self, index: Node, cells: Array) -> Node:
        """Read a cell for each index from 1. Where there is no row, it is zero or false."""
        if cells.dtype == bool and cells.all():
            return self.circuit.node("found", (index,))
        table = self._table(np.concatenate([np.zeros(1, cells.dtype), cells]))
        return self.circuit.node("entry", (index,), table)

    def number(self, cell: Cell | Fixed) -> Node:
        numbers = cell.facts.numbers(cell.column)
        if isinstance(cell, Fixed):
            return self.circuit.constant(numbers[cell.row].item())
        return self.entry(cell.index, numbers[cell.rows].astype(np.float64))

    def same(self, cell: Cell, other: str | Cell) -> Node:
        """Whether a cell has a text, or that of another cell."""
        texts, codes = np.unique(cell.texts, return_inverse=True)
        places = dict(zip(texts, range(1, len(texts) + 1)))
        if isinstance(other, Cell):
            theirs = np.array([places.get(text, 0) for text in other.texts], np.int64)
            pair = self.entry(cell.index, codes + 1), self.entry(other.index, theirs)
            return self.circuit.node("same", pair)
        if other not in places:
            return FALSE
        code = self.entry(cell.index, codes + 1.0)
        return self.circuit.compare("equal", code, self.circuit.constant(places[other]), 1.0)

    def has_text(self, cell: Cell, text: Node) -> Node:
        index, places = self.find(text, cell.texts)
        return self.circuit.node("same", (index, self.entry(cell.index, places)))
