"""Fourier–Motzkin elimination: makes any point satisfy a linear system, one value at a time.

Eliminating a value leaves what the others must satisfy for it to have room. So, going back, each
can be clipped between bounds that read only the values already settled.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.diagram import TooLarge

MOST_DERIVED = 3_000
# Sums hold to this share of their terms' size, in units of the output type's precision.
TOLERANCE = 4


# A value, a node of a bound, or None for a constant.
Term = Place | Node | None


class Row(NamedTuple):
    """The sum of each value times its factor is at most the sum of `bound`, or is just that.

    `bound` has a factor for each node, with None for the constant. Where a condition fails, one
    of those nodes is infinite.
    """

    factors: dict[Place, Fraction]
    bound: dict[Node | None, Fraction]
    is_equality: bool = False
    is_strict: bool = False
    # The terms whose rounding it must clear, each with its size. These add up and never cancel.
    margins: Mapping[Term, Fraction] = MappingProxyType({})
    # The given rows that it comes from.
    sources: frozenset[int] = frozenset()

    def scaled(self, by: Fraction) -> "Row":
        return self._replace(
            factors={k: v * by for k, v in self.factors.items()},
            bound={k: v * by for k, v in self.bound.items()},
            margins={k: v * abs(by) for k, v in self.margins.items()},
        )

    def plus(self, other: "Row") -> "Row":
        return Row(
            _added(self.factors, other.factors),
            _added(self.bound, other.bound),
            self.is_equality and other.is_equality,
            self.is_strict or other.is_strict,
            _added(self.margins, other.margins),
            self.sources | other.sources,
        )

    def sizes(self) -> dict[Term, Fraction]:
        return {term: abs(factor) for term, factor in (*self.factors.items(), *self.bound.items())}

    def without(self, place: Place, tight: "Row") -> "Row":
        """Take a value out of the margins. Where `tight` is met, it is no larger than the rest of that."""
        if place not in self.margins:
            return self
        rest = tight.scaled(self.margins[place] / tight.factors[place]).sizes()
        return self._replace(
            margins={k: v for k, v in _added(self.margins, rest).items() if k != place}
        )

    def key(self) -> tuple[object, ...]:
        """What is the same for all rows that say the same."""
        row = self.scaled(1 / abs(self.factors[min(self.factors)])) if self.factors else self
        return (
            frozenset(row.factors.items()),
            frozenset((k, v) for k, v in row.bound.items() if v),
            row.is_equality,
            row.is_strict,
        )


def _added(a: Mapping, b: Mapping) -> dict:  # type: ignore[type-arg]
    total = {**a, **{key: a.get(key, 0) + value for key, value in b.items()}}
    return {key: value for key, value in total.items() if value}


def with_equalities(rows: Sequence[Row]) -> list[Row]:
    """Drop repeats, and make one equality of two inequalities that face each other."""
    found = {row.key(): row for row in rows}
    for key, row in list(found.items()):
        if key in found and not (row.is_equality or row.is_strict):
            if (facing := found.pop(row.scaled(Fraction(-1)).key(), None)) is not None:
                found[key] = row._replace(
                    is_equality=True, margins={}, sources=row.sources | facing.sources
                )
    return list(found.values())


class Eliminated(NamedTuple):
    # Each value with the rows that bound it, the last to be settled first.
    steps: list[tuple[Place, list[Row]]]
    # The rows with no value left, which hold just where the system has a solution.
    left: list[Row]


def eliminate(rows: Sequence[Row]) -> Eliminated:
    live, steps, paired = [row for row in rows if row.factors], [], 0
    # A derived row is redundant if it comes from too many inequalities (Chernikov's rule).
    equalities = frozenset[int]().union(*[row.sources for row in rows if row.is_equality])
    left, depths = [row for row in rows if not row.factors], dict[Place, int]()
    while live:
        reading: dict[Place, list[Row]] = {}
        for row in live:
            for place in row.factors:
                reading.setdefault(place, []).append(row)
        place = min(reading, key=lambda p: (*_growth(reading[p], p), depths.get(p, 0), p))
        own = [row.scaled(1 / abs(row.factors[place])) for row in reading[place]]
        if pivot := _pivot(own):
            derived = [
                r.plus(pivot.scaled(-r.factors[place] * pivot.factors[place])).without(place, pivot)
                for r in own
                if r is not pivot
            ]
        else:
            paired += 1
            uppers, lowers = [[r for r in own if r.factors[place] == sign] for sign in (1, -1)]
            if len(uppers) * len(lowers) > 10 * MOST_DERIVED:
                raise TooLarge
            pairs = [
                (a, b)
                for a in uppers
                for b in lowers
                if len((a.sources | b.sources) - equalities) <= paired + 1
            ]
            derived = [a.plus(b).without(place, min(a, b, key=_varies)) for a, b in pairs]
        steps.append((place, own))
        for other in {other for row in own for other in row.factors}:
            depths[other] = max(depths.get(other, 0), depths.get(place, 0) + 1)
        left += [row for row in derived if not row.factors]
        fresh = {(row.key(), row.sources): row for row in derived if row.factors}
        live = [*(row for row in live if place not in row.factors), *fresh.values()]
        if len(live) > len(rows) + MOST_DERIVED:
            raise TooLarge
    return Eliminated(steps, left)


def _pivot(rows: Sequence[Row]) -> Row | None:
    """The shortest equality is solved for the value, since it is the one that rounding hurts most."""
    return min(
        (row for row in rows if row.is_equality), key=lambda row: len(row.factors), default=None
    )


def _varies(row: Row) -> int:
    return len(row.bound.keys() - {None})


def _growth(rows: list[Row], place: Place) -> tuple[int, int]:
    """Rank a value by how many rows its elimination makes. An equality makes none of its own."""
    if any(row.is_equality for row in rows):
        return 0, len(rows)
    uppers = sum(row.factors[place] > 0 for row in rows)
    lowers = len(rows) - uppers
    # Among values that only ever give way, one that frees many rows keeps the graph shallow.
    return 1, uppers * lowers - len(rows)


def is_contradiction(row: Row) -> bool:
    constant = row.bound.get(None, 0)
    is_fixed = not row.factors and row.bound.keys() <= {None}
    return is_fixed and (
        constant < 0 or (constant > 0 and row.is_equality) or (constant == 0 and row.is_strict)
    )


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
            pivot = _pivot(rows)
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
