"""Repairs a group of linear guarantees whose factors are numbers.

The values first go to the nearest allowed point, or near it. Elimination then settles them one by
one, which takes up whatever that first move and its rounding left.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import product

from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.constraints import nearness
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.elimination import (
    Eliminated,
    Row,
    eliminate,
    is_contradiction,
    with_equalities,
    without_shortcuts,
)
from onnx_ski.constraints.linear import Linear, exactly, is_plain
from onnx_ski.constraints.operands import Moved, Operands, Point
from onnx_ski.constraints.relations import connected
from onnx_ski.constraints.stages import unsatisfiable

# With up to this many different conditions, each way that they can fall gets its own closed form.
_MOST_CONDITIONS = 3

# Whether each condition holds. None stands for all the ways at once.
Way = dict[Node, bool] | None


class System:
    """Rows that have no closed form join `unsolved`, to be solved with other groups' rows.

    A guarantee's row is numbered twice its place in the group, and an equality's other side next.
    """

    def __init__(self, operands: Operands, group: list[Linear], unsolved: list[list[Row]]) -> None:
        self.operands, self.group, self._unsolved = operands, group, unsolved
        self.circuit, self.arithmetic = operands.circuit, operands.arithmetic
        self.rows = self._rows(None)
        self.exact = frozenset(2 * k for k, linear in enumerate(group) if linear.is_exact)
        self.eliminated = self._eliminated()
        # For each way: where it is the one, and each part's near point or its place in `unsolved`.
        self.cases = [(self._truth(way), self._parts(way)) for way in self._ways()]

    def _row(self, index: int, bound: Node, sign: int = 1) -> Row:
        linear, rules = self.group[index], self.operands.rules
        factors = {place: sign * exactly(rules.data[n]) for place, n in linear.factors.items()}
        constant = self.circuit.value(bound)
        terms: dict[Node | None, Fraction] = {bound: Fraction(1)}
        if constant is not None and math.isfinite(constant):
            terms = {None: exactly(constant)} if constant else {}
        sources = frozenset([2 * index + (sign < 0)])
        row = Row(factors, terms, is_strict=linear.is_strict, sources=sources)
        needs_margin = linear.is_strict or (linear.is_exact and not is_plain(rules, linear))
        return row._replace(margins=self.arithmetic.margins(row)) if needs_margin else row

    def _rows(self, way: Way) -> list[Row]:
        """With no way given, a row whose condition fails has an infinite bound."""
        circuit, rows = self.circuit, []
        for index, linear in enumerate(self.group):
            bound, holds = self.operands.given[linear.bound], self.operands.holds(linear)
            if holds == TRUE or (way and way[holds]):
                rows.append(self._row(index, bound)._replace(is_equality=linear.is_equality))
            elif way is None:
                for sign in (1, -1) if linear.is_equality else (1,):
                    ends = circuit.times(bound, sign), circuit.constant(math.inf)
                    rows.append(self._row(index, circuit.select(holds, *ends), sign))
        return without_shortcuts(with_equalities(rows))

    def _eliminated(self) -> Eliminated:
        group, theory = self.group, self.operands.theory
        try:
            eliminated = eliminate(self.rows)
        except TooLarge:
            raise theory.error(
                group[0].rule,
                f"this guarantee and {len(group) - 1:,} others are too entangled to solve, "
                "past the size limit",
                "Leave out those that the others imply.",
            ) from None
        if contradictions := [row.sources for row in eliminated.left if is_contradiction(row)]:
            raise unsatisfiable(theory, [group[n // 2].rule for n in min(contradictions, key=len)])
        return eliminated

    def _ways(self) -> list[Way]:
        conditions = [c for c in dict.fromkeys(map(self.operands.holds, self.group)) if c != TRUE]
        if len(conditions) > _MOST_CONDITIONS:
            return [None]
        ways = product((True, False), repeat=len(conditions))
        return [dict(zip(conditions, falls)) for falls in ways]

    def _truth(self, way: Way) -> Node:
        circuit = self.circuit
        return circuit.all_of(c if is_on else circuit.negate(c) for c, is_on in (way or {}).items())

    def _parts(self, way: Way) -> list[Point | int]:
        parts = connected(self._rows(way), lambda row: row.factors)
        return [self._near(rows, is_certain=way is not None) for rows in parts]

    def _near(self, rows: list[Row], is_certain: bool) -> Point | int:
        circuit, values = self.circuit, self.operands.values
        if is_certain and (ordered := nearness.in_order(self.arithmetic, rows, values)):
            return ordered
        if len(rows) == 1 and len((row := rows[0]).factors) <= 3:
            factors = {place: circuit.constant(float(f)) for place, f in row.factors.items()}
            room = circuit.total(self.arithmetic.room(row, values))
            return nearness.onto_one(circuit, factors, room, row.is_equality, values)
        self._unsolved.append(rows)
        return len(self._unsolved) - 1

    @property
    def _is_ordering(self) -> bool:
        """Whether the near point is exact already, as it only picks among means."""
        is_closed = not any(isinstance(part, int) for part in self.cases[0][1])
        return (is_closed and len(self.rows) > 1) and all(
            len(row.factors) == 2 and not (row.margins or row.bound or row.is_equality)
            for row in self.rows
        )

    def _is_met(self, point: Point) -> Node:
        return self.circuit.all_of(self.arithmetic.is_met(row, point) for row in self.rows)

    def _settled(self, near: Point) -> Point:
        arithmetic, eliminated, exact = self.arithmetic, self.eliminated, self.exact
        margined = {source for row in self.rows if row.margins for source in row.sources}
        if all(margined.isdisjoint(row.sources) for row in eliminated.left):
            return arithmetic.settled(eliminated, near, exact)
        # These rows hem each other in, perhaps to one point, where margins would find no room. So
        # those are for where the point without them does not survive its rounding.
        bare = arithmetic.settled(eliminated, near, exact, has_margins=False)
        inside = arithmetic.settled(eliminated, bare, exact)
        served = {place: arithmetic.rounded(value) for place, value in bare.items()}
        is_met = self._is_met(served)
        return {p: self.circuit.select(is_met, served[p], inside[p]) for p in near}

    def moved(self, solved: Sequence[Point]) -> Moved:
        """`solved` has the near point of each system in `unsolved`."""
        circuit, arithmetic, operands = self.circuit, self.arithmetic, self.operands
        places = sorted({place for linear in self.group for place in linear.factors})
        points = []
        for truth, parts in self.cases:
            point = {place: operands.values[place] for place in places}
            for part in parts:
                point |= solved[part] if isinstance(part, int) else part
            points.append((truth, point))
        near = {p: circuit.first([(truth, point[p]) for truth, point in points]) for p in places}
        near = near if self._is_ordering else self._settled(near)
        is_met = self._is_met(operands.own)
        is_possible = circuit.all_of(
            arithmetic.has_room(row, self.exact) for row in self.eliminated.left
        )
        # NaN meets no row, not even one that is off.
        is_moved = circuit.all_of([circuit.any_of(map(operands.holds, self.group)), is_possible])
        return Moved(near, circuit.any_of([is_met, circuit.negate(is_moved)]), is_possible)
