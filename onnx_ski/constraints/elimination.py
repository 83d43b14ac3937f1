"""Fourier–Motzkin elimination: makes any point satisfy a linear system, one value at a time.

Eliminating a value leaves what the others must satisfy for it to have room. So, going back, each
can be clipped between bounds that read only the values already settled.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.diagram import TooLarge

MOST_DERIVED = 3_000
Key = TypeVar("Key")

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
        """Take a value out of the margins. Where `tight` is met, its other terms outweigh it."""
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


def _added(a: Mapping[Key, Fraction], b: Mapping[Key, Fraction]) -> dict[Key, Fraction]:
    total = {**a, **{key: a.get(key, 0) + value for key, value in b.items()}}
    return {key: value for key, value in total.items() if value}


def with_equalities(rows: Sequence[Row]) -> list[Row]:
    """Drop repeats, and make one equality of two inequalities that face each other."""
    found = {row.key(): row for row in rows}
    for key, row in list(found.items()):
        if key not in found or row.is_equality or row.is_strict:
            continue
        if (facing := found.pop(row.scaled(Fraction(-1)).key(), None)) is not None:
            sources = row.sources | facing.sources
            found[key] = row._replace(is_equality=True, margins={}, sources=sources)
    return list(found.values())


def without_shortcuts(rows: Sequence[Row]) -> list[Row]:
    """Drop each plain ordering that a chain of others implies, as A =< B =< C does A =< C."""
    above: dict[Place, set[Place]] = {}
    pairs = {index: pair for index, row in enumerate(rows) if (pair := _ordering(row))}
    for low, high in pairs.values():
        above.setdefault(low, set()).add(high)
    implied = set()
    for index, (low, high) in pairs.items():
        above[low].discard(high)
        reached, todo = {low}, [low]
        while todo and high not in reached:
            new = above.get(todo.pop(), set()) - reached
            reached |= new
            todo += new
        if high in reached:
            implied.add(index)
        else:
            above[low].add(high)
    return [row for index, row in enumerate(rows) if index not in implied]


def _ordering(row: Row) -> tuple[Place, Place] | None:
    if row.bound or row.is_equality or row.is_strict or sorted(row.factors.values()) != [-1, 1]:
        return None
    high, low = sorted(row.factors, key=row.factors.__getitem__)
    return low, high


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
        if pivot := pivot_of(own):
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


def pivot_of(rows: Sequence[Row]) -> Row | None:
    """The shortest equality is solved for the value, since rounding hurts that one most."""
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
