"""Writes the rows of a linear system as nodes, with margins for the rounding of what is served."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.elimination import Eliminated, Row, pivot_of

# Sums hold to this share of their terms' size, in units of the output type's precision.
TOLERANCE = 4


class Arithmetic:
    """Writes rows as nodes, for values that are served as `dtype`."""

    def __init__(self, circuit: Builder, dtype: str) -> None:
        self.circuit, self.dtype = circuit, dtype
        self.precision, self.tiny = float(np.finfo(dtype).eps) / 2, float(np.finfo(dtype).tiny)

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
        total = circuit.times(
            circuit.total(circuit.calculate("abs", term) for term in terms),
            roundings * self.precision,
        )
        # Where a condition fails a term is infinite, and infinity less its own margin is NaN.
        return (
            circuit.calculate("least", total, circuit.constant(1e300))
            if any(circuit.value(t) is None for t in terms)
            else total
        )

    def holds(self, row: Row, values: Mapping[Place, Node], is_exact: bool) -> Node:
        circuit, terms = self.circuit, self.room(row, values)
        room, zero = circuit.total(terms), circuit.constant(0)
        if row.is_equality:
            return circuit.compare(
                "at_most", circuit.calculate("abs", room), self.size(terms, TOLERANCE)
            )
        if is_exact and len(terms) == 2 and sorted(row.factors.values()) == [-1, 1]:
            low, high = sorted(row.factors, key=row.factors.__getitem__, reverse=True)
            return circuit.compare(
                "less" if row.is_strict else "at_most", values[low], values[high]
            )
        if not is_exact and not row.factors:
            room = circuit.total([room, self.size(terms, TOLERANCE)])
        if (constant := circuit.value(room)) is not None:
            return TRUE if constant > 0 or (constant == 0 and not row.is_strict) else FALSE
        return circuit.compare("less" if row.is_strict else "at_most", zero, room)

    def settled(
        self, eliminated: Eliminated, near: Mapping[Place, Node], exact: frozenset[int]
    ) -> dict[Place, Node]:
        """Clip each value in turn. The rows in `exact` go last, so that rounding spares them."""
        circuit, found = self.circuit, dict(near)
        # Each value must allow for the others as they are served.
        values = {place: self._rounded(node) for place, node in near.items()}
        for place, rows in reversed(eliminated.steps):
            value = near[place]
            pivot = pivot_of(rows)
            if pivot:
                value = circuit.times(
                    circuit.total(self.room(pivot, values, place)), float(pivot.factors[place])
                )
            given = [
                row
                for row in rows
                if len(row.sources) == 1 and row.sources <= exact and not row.is_equality
            ]
            rest = [] if pivot else [row for row in rows if row not in given]
            is_one_sided = len({row.factors[place] for row in rows}) == 1 and not pivot
            for group in ([*rest, *given],) if is_one_sided else (rest, given):
                for sign, op in ((-1, "greatest"), (1, "least")):
                    ends = [
                        self._end(row, values, place) for row in group if row.factors[place] == sign
                    ]
                    ends = [end for end in ends if abs(circuit.value(end) or 0) != math.inf]
                    value = circuit.calculate(op, value, *ends)
            found[place], values[place] = value, self._rounded(value)
        return found

    def _rounded(self, node: Node) -> Node:
        if (constant := self.circuit.value(node)) is None:
            return self.circuit.node("rounded", (node,), self.dtype)
        return self.circuit.constant(float(np.dtype(self.dtype).type(constant)))

    def _end(self, row: Row, values: Mapping[Place, Node], place: Place) -> Node:
        circuit, sign = self.circuit, row.factors[place]
        terms = self.room(row.scaled(sign), values, place)
        end = circuit.total(terms)
        if not row.margins:
            return end
        # A given row allows for this value's rounding, and a derived one for later values' too.
        if len(row.sources) > 1:
            sizes = row.without(place, row).margins.items()
            terms = self._terms([(values[k] if isinstance(k, Place) else k, v) for k, v in sizes])
        margin = [self.size(terms if row.is_strict or len(row.sources) > 1 else [end], 2)]
        margin.append(circuit.constant(self.tiny * len(row.sources) * row.is_strict))
        return circuit.total([end, circuit.times(circuit.total(margin), float(-sign))])
