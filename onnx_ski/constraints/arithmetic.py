"""Writes the rows of a linear system as nodes, with margins for the rounding of what is served."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.elimination import Eliminated, Row, Term, pivot_of

# Sums hold to this share of their terms' size, in units of the output type's precision.
TOLERANCE = 4
# What must hold exactly is met with this to spare: a rounding of each side, and a little more.
MARGIN = 2.5
_FLOAT64 = float(np.finfo(np.float64).eps) / 2


class Arithmetic:
    """Writes rows as nodes, for values that are served as `dtype`."""

    def __init__(self, circuit: Builder, dtype: str) -> None:
        self.circuit, self.dtype = circuit, dtype
        self.precision, self.tiny = float(np.finfo(dtype).eps) / 2, float(np.finfo(dtype).tiny)

    def rounded(self, value: Node) -> Node:
        if (constant := self.circuit.value(value)) is None:
            return self.circuit.node("rounded", (value,), self.dtype)
        return self.circuit.constant(float(np.dtype(self.dtype).type(constant)))

    def margins(self, row: Row) -> dict[Term, Fraction]:
        """Give a row's terms, and for a strict one a constant that parts its sides even at zero."""
        sizes = row.sizes()
        if row.is_strict:
            least = Fraction(self.tiny / self.precision) * sum(map(abs, row.factors.values()))
            sizes[None] = sizes.get(None, 0) + least
        return sizes

    def _terms(self, factors: Sequence[tuple[Node | None, Fraction]]) -> list[Node]:
        circuit = self.circuit
        terms = [circuit.times(node, float(factor)) for node, factor in factors if node is not None]
        return [
            *terms,
            *[circuit.constant(float(factor)) for node, factor in factors if node is None],
        ]

    def room(
        self, row: Row, values: Mapping[Place, Node], without: Place | None = None
    ) -> list[Node]:
        """List the terms of the bound less the sum."""
        own = [
            (values[place], -factor) for place, factor in row.factors.items() if place != without
        ]
        return self._terms([*own, *row.bound.items()])

    def size(self, terms: Sequence[Node], roundings: float) -> Node:
        circuit = self.circuit
        total = circuit.total(circuit.calculate("abs", term) for term in terms)
        if any(circuit.value(term) is None for term in terms):
            # Where a condition fails a term is infinite, and infinity less its own margin is NaN.
            total = circuit.calculate("least", total, circuit.constant(1e300))
        return circuit.times(total, roundings * self.precision)

    def is_met(self, row: Row, values: Mapping[Place, Node]) -> Node:
        circuit, terms = self.circuit, self.room(row, values)
        room = circuit.total(terms)
        if row.is_equality:
            gap = circuit.calculate("abs", room)
            return self._below(row, gap, self.size(terms, TOLERANCE))
        if len(terms) == 2 and sorted(row.factors.values()) == [-1, 1]:
            low, high = sorted(row.factors, key=row.factors.__getitem__, reverse=True)
            return self._below(row, values[low], values[high])
        return self._below(row, circuit.constant(0), room)

    def has_room(self, row: Row, exact: frozenset[int]) -> Node:
        """Whether a row with no value left holds. A strict one needs a number to fit in between.

        It may be a little short unless it comes only from the rows in `exact`.
        """
        if row.is_equality:
            return self.is_met(row, {})
        circuit, terms = self.circuit, self.room(row, {})
        short = TOLERANCE * (_FLOAT64 / self.precision if row.sources <= exact else 1)
        needed = self.size(terms, TOLERANCE if row.is_strict else -short)
        return self._below(row, needed, circuit.total(terms))

    def _below(self, row: Row, low: Node, high: Node) -> Node:
        circuit = self.circuit
        if (a := circuit.value(low)) is not None and (b := circuit.value(high)) is not None:
            return TRUE if a < b or (a == b and not row.is_strict) else FALSE
        return circuit.compare("less" if row.is_strict else "at_most", low, high)

    def settled(
        self,
        eliminated: Eliminated,
        near: Mapping[Place, Node],
        exact: frozenset[int],
        has_margins: bool = True,
    ) -> dict[Place, Node]:
        """Clip each value in turn. The rows in `exact` go last, so that rounding spares them.

        Nothing is rounded until it is served, as a steep equality would magnify the error.
        """
        circuit, values = self.circuit, dict(near)
        for place, rows in reversed(eliminated.steps):
            value = near[place]
            rows = rows if has_margins else [row._replace(margins={}) for row in rows]
            if pivot := pivot_of(rows):
                rest = circuit.total(self.room(pivot, values, place))
                value = circuit.times(rest, float(pivot.factors[place]))
            given = [r for r in rows if len(r.sources) == 1 and r.sources <= exact]
            others = [] if pivot else [row for row in rows if row not in given]
            is_one_sided = len({row.factors[place] for row in rows}) == 1
            # Margins add up generously, and must not push a value past a row on its other side.
            bare = [row._replace(margins={}) for row in others if any(r.margins for r in others)]
            for group in ([*others, *given],) if is_one_sided else (others, bare, given):
                for sign, op in ((-1, "greatest"), (1, "least")):
                    ends = [self._end(r, values, place) for r in group if r.factors[place] == sign]
                    ends = [end for end in ends if abs(circuit.value(end) or 0) != math.inf]
                    value = circuit.calculate(op, value, *ends)
            values[place] = value
        return values

    def _end(self, row: Row, values: Mapping[Place, Node], place: Place) -> Node:
        circuit, sign = self.circuit, row.factors[place]
        terms = self.room(row.scaled(sign), values, place)
        end = circuit.total(terms)
        if not row.margins:
            return end
        # A given row allows for its own values' rounding, and a derived one for later values' too.
        if len(row.sources) > 1:
            sizes = row.without(place, row).margins.items()
            terms = self._terms([(values[k] if isinstance(k, Place) else k, v) for k, v in sizes])
        least = circuit.constant(self.tiny * row.is_strict)
        # It leaves more than the rows that it comes from will take, whose sizes it only estimates.
        roundings = MARGIN + (len(row.sources) - 1) / 4
        margin = circuit.total([self.size(terms, roundings), least])
        return circuit.total([end, circuit.times(margin, float(-sign))])
