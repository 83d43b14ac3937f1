"""Solves a goal on a table: constants pick rows now, and features look theirs up in the graph."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnx_ski.circuit.classes import plain
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.errors import counted
from onnx_ski.language.context import Facts
from onnx_ski.language.lookups import Cell, Fixed
from onnx_ski.language.solutions import Bindings, Solution
from onnx_ski.language.syntax import Compound, Quoted, Term, Variable
from onnx_ski.language.terms import Terms
from onnx_ski.language.values import Category, ClassName, Value

# The columns to give values from, for each variable that the goal binds.
Wanted = dict[str, int]


class Tables:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.circuit, self.values = terms, terms.circuit, terms.values
        self._facts: dict[str, Facts] = {}
        self._rows: dict[tuple[str, int, bool], dict[str, list[int]]] = {}
        for name, file in terms.program.declarations.tables.items():
            offset = terms.program.declarations.offsets[f":- table {name}"]
            try:
                if terms.context.facts is None:
                    raise FileNotFoundError(file)
                self._facts[name] = terms.context.facts(file)
            except FileNotFoundError as error:
                hint = "A table's file is looked for beside the rule file."
                raise terms.source.error(offset, f"there is no file {error}", hint) from None

    def solve(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        terms, facts = self.terms, self._facts[goal.name]
        if len(goal.args) != facts.width:
            message = f"{facts.name} has {counted(facts.width, 'column')}, not {len(goal.args)}"
            raise terms.source.error(goal.start, message, "Write _ for one that is not needed.")
        rows, wanted, given = np.arange(facts.count), Wanted(), dict[int, Value]()
        for column, term in enumerate(goal.args):
            if not (isinstance(term, Variable) and terms.is_free(term, bindings)):
                given[column] = self.values.named(terms.evaluate(term, bindings))
            elif term.name != "_":
                terms.refuse_dead_end(term)
                if (first := wanted.setdefault(term.name, column)) != column:
                    rows = rows[facts.texts(first)[rows] == facts.texts(column)[rows]]
        solutions = list(self._matches(goal, facts, rows, given, wanted))
        terms.spend(goal, len(solutions))
        return [Solution(truths, {**bindings, **more}) for truths, more in solutions]

    def _matches(
        self, goal: Compound, facts: Facts, rows: Array, given: dict[int, Value], wanted: Wanted
    ) -> Iterator[Solution]:
        keys = {}
        for column, value in given.items():
            if self.values.is_fixed(value):
                picked = self._rows_with(goal, facts, column, value)
                rows = picked if len(rows) == facts.count else np.intersect1d(rows, picked)
            elif isinstance(value, Category) and self.values.text(value) is None:
                feature = self.terms.schema.features[value.feature]
                for index, name in enumerate(feature.values):
                    named = given | {column: Quoted(name)}
                    for truths, more in self._matches(goal, facts, rows, named, wanted):
                        yield Solution((self.values.has_value(feature, index), *truths), more)
                return
            else:
                keys[column] = value
        if len(rows) and keys:
            yield from self._looked_up(goal, facts, rows, keys, wanted)
        elif len(rows):
            self.terms.spend(goal, len(rows) if wanted else 1)
            for row in rows[_distinct(facts, rows, wanted)[0]]:
                yield Solution((), {n: Fixed(facts, row, c) for n, c in wanted.items()})

    def _rows_with(self, goal: Compound, facts: Facts, column: int, value: Value) -> Array:
        if not isinstance(value, str):
            number = self.circuit.data[self.values.number(value, goal.args[column])]
            return np.flatnonzero(facts.numbers(column) == number)
        is_loose = isinstance(value, ClassName)
        if (key := (goal.name, column, is_loose)) not in self._rows:
            self._rows[key] = defaultdict(list)
            for row, text in enumerate(facts.texts(column)):
                self._rows[key][plain(text) if is_loose else text].append(row)
        return np.array(self._rows[key].get(plain(value) if is_loose else value, ()), int)

    def _index(
        self, facts: Facts, rows: Array, column: int, value: Value, at: Term
    ) -> tuple[Node, Array]:
        lookups = self.values.lookups
        if isinstance(value, Cell):
            texts, places = np.unique(facts.texts(column)[rows], return_inverse=True)
            codes = dict(zip(texts, range(1, len(texts) + 1)))
            theirs = np.array([codes.get(text, 0) for text in value.texts], np.int64)
            return lookups.entry(value.index, theirs), places + 1
        if (text := self.values.text(value)) is not None:
            return lookups.find(text, facts.texts(column)[rows])
        subject, keys = self.values.number(value, at), facts.numbers(column)[rows]
        dtype = lookups.key_type(subject)
        if "float" in dtype and keys.dtype.kind == "i":
            vague = np.abs(keys) >= 2 ** (np.finfo(dtype).nmant + 1)
            if vague.any():
                raise facts.error(
                    rows[vague.argmax()],
                    column,
                    f"{dtype} cannot tell {keys[vague][0]} from its neighbours. "
                    "To compare exactly, read the key from side_input(Name, int64).",
                )
        return lookups.find(subject, keys)

    def _looked_up(
        self, goal: Compound, facts: Facts, rows: Array, keys: dict[int, Value], wanted: Wanted
    ) -> Iterator[Solution]:
        circuit, lookups = self.circuit, self.values.lookups
        parts = [self._index(facts, rows, c, value, goal.args[c]) for c, value in keys.items()]
        index, places = parts[0]
        # With one key missing, a `never` can still tell that another is in no row.
        each = tuple(circuit.node("found", (part,)) for part, _ in parts if parts[1:])
        is_live = np.all([own > 0 for _, own in parts], axis=0)
        for other, theirs in parts[1:]:
            size = self._size(other, theirs) + 1
            index, places = lookups.find(
                circuit.node("pair", (index, other), size), places * size + theirs
            )
        size, rows, places = self._size(index, places), rows[is_live], places[is_live]
        if not len(rows):
            return
        firsts, kinds = _distinct(facts, rows, wanted)
        _, kept = np.unique(places * len(firsts) + kinds, return_index=True)
        # Which of its key's rows each is, the first being 0.
        turns = np.arange(len(kept)) - np.searchsorted(places[kept], places[kept])

        def where(chosen: Array) -> Node:
            return lookups.entry(index, np.bincount(places[chosen], minlength=size + 1)[1:] > 0)

        if turns.any() and len(firsts) <= 8 * (turns.max() + 1):
            # Keys with many rows and few different answers: one truth for each answer is smaller.
            for kind, row in enumerate(rows[firsts]):
                cells: Bindings = {n: Fixed(facts, row, c) for n, c in wanted.items()}
                yield Solution((*each, where(kinds == kind)), cells)
            return
        self.terms.spend(goal, int(turns.max()) * (1 + size // 1000))
        for turn in range(turns.max() + 1):
            chosen = kept[turns == turn]
            own = np.full(size, rows[chosen[0]])
            own[places[chosen] - 1] = rows[chosen]
            cells = {name: Cell(facts, column, index, own) for name, column in wanted.items()}
            yield Solution((*each, where(chosen)), cells)

    def _size(self, index: Node, places: Array) -> int:
        """The greatest value that an index can take."""
        if self.circuit.ops[index] == "find":
            return len(self.circuit.tables[self.circuit.data[index].table])
        return int(places.max())


def _distinct(facts: Facts, rows: Array, wanted: Wanted) -> tuple[Array, Array]:
    """Number the rows by their wanted cells, in order. Give each number's first row too."""
    if not wanted:
        return np.zeros(1, int), np.zeros(len(rows), int)
    numbers: dict[tuple[str, ...], int] = {}
    cells = zip(*[facts.texts(column)[rows] for column in wanted.values()])
    kinds = np.array([numbers.setdefault(row, len(numbers)) for row in cells])
    return np.unique(kinds, return_index=True)[1], kinds
