"""Moves a regression's values to a near point that the linear guarantees allow.

The rules' own numbers are worked out first, as everywhere else. The repair is then a circuit of
its own in float64, so that its rounding stays below that of the outputs.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import product

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import FLOATS, Column
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints import nearness
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.elimination import (
    Arithmetic,
    Row,
    eliminate,
    is_contradiction,
    with_equalities,
)
from onnx_ski.constraints.linear import Linear, exactly, linear_rules
from onnx_ski.constraints.relations import connected
from onnx_ski.constraints.stages import unsatisfiable
from onnx_ski.graph.emitter import Emitter, indices
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.lowering.readings import Sources
from onnx_ski.tasks.bounds import ranges
from onnx_ski.tasks.task import Guarding

# With up to this many different conditions, each way that they can fall gets its own closed form.
_MOST_CONDITIONS = 3
# Systems share their matrices up to this many rows, past which the zeros cost more than nodes do.
_SHARED_ROWS = 96
_HUGE = 1e30

Point = dict[Place, Node]


def _with_bounds(guardings: Sequence[Guarding], widths: list[int]) -> list[Linear]:
    """List the linear guarantees, and then the bounds on the values that those read."""
    circuit, theory = guardings[0].builder, guardings[0].theory
    found = linear_rules(circuit, theory, widths)
    read = {place for linear in found for place in linear.factors}
    for head, (guarding, width) in enumerate(zip(guardings, widths)):
        rules = theory.about(head, "floor", "ceiling", "always")
        narrowest = min(guarding.narrowest, circuit.precision, key=FLOATS.index)
        for column, (_, floor, ceiling) in enumerate(
            ranges(circuit, theory, head, width, narrowest)
        ):
            for kind, sign, end in (
                (("floor", -1, floor), ("ceiling", 1, ceiling)) if (head, column) in read else ()
            ):
                if abs(circuit.value(end) or 0) != math.inf:
                    rule = next(
                        r
                        for r in rules
                        if r.kind in (kind, "always") and theory.column(r) in (None, column)
                    )
                    bound, factors = (
                        circuit.times(end, sign),
                        {Place(head, column): circuit.constant(sign)},
                    )
                    holds = (
                        TRUE
                        if circuit.value(bound) is not None
                        else circuit.compare("less", bound, circuit.constant(math.inf))
                    )
                    found.append(Linear(rule, factors, bound, holds, False, False))
    return found


def _is_plain(circuit: Builder, linear: Linear) -> bool:
    """Whether a guarantee bounds one value, or sets one beside another."""
    factors = [circuit.value(factor) for factor in linear.factors.values()]
    return factors in ([1], [-1]) or (
        factors in ([1, -1], [-1, 1]) and circuit.value(linear.bound) == 0
    )


class Repair:
    """`blocks` are the heads' values, each [columns, answers]."""

    def __init__(
        self, guardings: Sequence[Guarding], widths: list[int], blocks: Sequence[str]
    ) -> None:
        self.guardings, self.widths, self.blocks = guardings, widths, blocks
        self.emit: Emitter = guardings[0].emit
        self.rules, self.circuit = guardings[0].builder, Builder()
        narrowest = min(["float32", *[g.narrowest for g in guardings]], key=FLOATS.index)
        self.arithmetic = Arithmetic(self.circuit, narrowest)
        self.linears = _with_bounds(guardings, widths)
        # Orderings and bounds are met by picking among values, which rounds nothing.
        is_picked = all(
            _is_plain(self.rules, one) and not (one.is_strict or one.is_equality)
            for one in self.linears
        )
        types = [
            "float32" if is_picked else "float64",
            self.rules.precision,
            *(g.dtype for g in guardings),
        ]
        self.circuit.precision = max(types, key=FLOATS.index)
        self._widths: dict[str, int] = {}
        self._given: dict[Node, Node] = {}
        # The systems whose near point takes matrices.
        self._systems: list[list[Row]] = []
        self.possible = TRUE

    def _read(self, block: str, count: int, dtype: str) -> list[Node]:
        tensor = self.emit.op("Transpose", block)
        self._widths[tensor] = count
        return [self.circuit.node("column", (), Column(tensor, row, dtype)) for row in range(count)]

    def lower(self, nodes: Sequence[Node], dtype: str) -> str:
        anchor = Column(next(iter(self._widths)), 0, self.guardings[0].dtype)
        return lower_crisp(
            self.emit, self.circuit.frozen(), [(nodes, dtype)], Sources(anchor, self._widths)
        ).blocks[0]

    def repaired(self, flat: Callable[[str], str]) -> list[str]:
        """`flat` gives one of the rules' blocks a column for each answer."""
        circuit, emit, rules = self.circuit, self.emit, self.rules
        given = [
            self._read(block, width, g.dtype)
            for block, width, g in zip(self.blocks, self.widths, self.guardings)
        ]
        places = sorted({place for linear in self.linears for place in linear.factors})
        self.own = {place: given[place.head][place.column] for place in places}
        # NaN and infinity have no nearest point, so they start from a finite one.
        limit = min(_HUGE, *[float(np.finfo(g.narrowest).max) / 16 for g in self.guardings])
        cleared = [
            emit.instead_of_nan(emit.clip(b, -limit, limit, g.dtype), 0, g.dtype)
            for b, g in zip(self.blocks, self.guardings)
        ]
        finite = [
            self._read(block, width, g.dtype)
            for block, width, g in zip(cleared, self.widths, self.guardings)
        ]
        self.values = {place: finite[place.head][place.column] for place in places}
        numbers = [
            n
            for linear in self.linears
            for n in (rules.as_number(linear.holds), linear.bound, *linear.factors.values())
        ]
        if varying := [node for node in dict.fromkeys(numbers) if rules.value(node) is None]:
            block = flat(self.guardings[0].lower([(varying, rules.precision)])[0])
            self._given = dict(zip(varying, self._read(block, len(varying), rules.precision)))
        self._given |= {
            node: circuit.constant(rules.data[node]) for node in numbers if node not in self._given
        }
        groups = connected(self.linears, lambda linear: linear.factors)
        finishing = [self._start(group) for group in groups]
        steps = self._steps()
        new = {place: node for finish in finishing for place, node in finish(steps).items()}
        found = []
        for head, (block, width, guarding) in enumerate(
            zip(self.blocks, self.widths, self.guardings)
        ):
            if columns := [place.column for place in places if place.head == head]:
                moved = self.lower([new[Place(head, column)] for column in columns], guarding.dtype)
                order = np.arange(width) + len(columns)
                order[columns] = np.arange(len(columns))
                block = (
                    moved
                    if len(columns) == width
                    else emit.op("Gather", emit.op("Concat", moved, block, axis=0), indices(*order))
                )
            found.append(block)
        return found

    def _holds(self, linear: Linear) -> Node:
        return (
            TRUE
            if linear.holds == TRUE
            else self.circuit.as_truth(self._given[self.rules.as_number(linear.holds)])
        )

    def _row(self, linear: Linear, index: int, bound: Node, sign: int = 1) -> Row:
        factors = {
            place: sign * exactly(self.rules.data[node]) for place, node in linear.factors.items()
        }
        constant = self.circuit.value(bound)
        is_fixed = constant is not None and math.isfinite(constant)
        terms = {None: exactly(constant)} if is_fixed else {bound: Fraction(1)}  # type: ignore[arg-type]
        row = Row(
            factors,
            {k: v for k, v in terms.items() if v},
            False,
            linear.is_strict,
            {},
            frozenset([index]),
        )
        return (
            row._replace(margins=row.sizes())
            if linear.is_strict or (linear.is_exact and not _is_plain(self.rules, linear))
            else row
        )

    def _rows(self, group: Sequence[Linear], holding: dict[Node, bool] | None) -> list[Row]:
        """Give the rows for one way that the conditions fall. With None, a row that is off has no bound."""
        circuit, rows = self.circuit, []
        for index, linear in enumerate(group):
            bound, holds = self._given[linear.bound], self._holds(linear)
            if holds == TRUE or (holding and holding[holds]):
                rows.append(
                    self._row(linear, 2 * index, bound)._replace(is_equality=linear.is_equality)
                )
            elif holding is None:
                for side, sign in enumerate((1, -1)[: 1 + linear.is_equality]):
                    open_ended = circuit.select(
                        holds, circuit.times(bound, sign), circuit.constant(math.inf)
                    )
                    rows.append(self._row(linear, 2 * index + side, open_ended, sign))
        return with_equalities(rows)

    def _start(self, group: list[Linear]) -> Callable[[dict[int, Point]], Point]:
        circuit, arithmetic, theory = self.circuit, self.arithmetic, self.guardings[0].theory
        places = sorted({place for linear in group for place in linear.factors})
        if any(
            self.rules.value(factor) is None
            for linear in group
            for factor in linear.factors.values()
        ):
            moved = self._with_varying_factors(group)
            return lambda steps: moved
        rows = self._rows(group, None)
        try:
            eliminated = eliminate(rows)
        except TooLarge:
            message = f"this guarantee and {len(group) - 1:,} others are too entangled to solve, past the size limit"
            raise theory.error(
                group[0].rule, message, "Leave out those that the others imply."
            ) from None
        if contradictions := [row.sources for row in eliminated.left if is_contradiction(row)]:
            raise unsatisfiable(
                theory, [group[source // 2].rule for source in min(contradictions, key=len)]
            )
        is_possible = circuit.all_of(
            arithmetic.holds(row, {}, is_exact=False) for row in eliminated.left
        )
        self.possible = circuit.all_of([self.possible, is_possible])
        is_met = circuit.all_of(arithmetic.holds(row, self.own, is_exact=True) for row in rows)
        conditions = list(
            dict.fromkeys(holds for holds in map(self._holds, group) if holds != TRUE)
        )
        ways = (
            [
                dict(zip(conditions, falls))
                for falls in product((True, False), repeat=len(conditions))
            ]
            if len(conditions) <= _MOST_CONDITIONS
            else [None]
        )
        cases = []
        for way in ways:
            truth = circuit.all_of(
                [c if is_on else circuit.negate(c) for c, is_on in (way or {}).items()]
            )
            cases.append(
                (
                    truth,
                    [
                        self._near(own, way is not None)
                        for own in connected(self._rows(group, way), lambda row: row.factors)
                    ],
                )
            )
        exact = frozenset(2 * index for index, linear in enumerate(group) if linear.is_exact)

        def finish(steps: dict[int, Point]) -> dict[Place, Node]:
            points = [
                (
                    truth,
                    self.values
                    | {
                        k: v
                        for part in parts
                        for k, v in (steps[part] if isinstance(part, int) else part).items()
                    },
                )
                for truth, parts in cases
            ]
            near = {
                place: circuit.first([(truth, point[place]) for truth, point in points])
                for place in places
            }
            is_ordered = (
                all(not isinstance(p, int) for p in cases[0][1])
                and all(
                    len(r.factors) == 2 and not (r.margins or r.bound or r.is_equality)
                    for r in rows
                )
                and len(rows) > 1
            )
            settled = near if is_ordered else arithmetic.settled(eliminated, near, exact)
            is_kept = circuit.any_of([is_met, circuit.negate(is_possible)])
            return {
                place: circuit.select(is_kept, self.own[place], settled[place]) for place in places
            }

        return finish

    def _near(self, rows: list[Row], is_certain: bool) -> Point | int:
        """Give the nearest point if it has a closed form, and else the number of a system to solve."""
        circuit, arithmetic = self.circuit, self.arithmetic
        if is_certain and (ordered := nearness.in_order(arithmetic, rows, self.values)) is not None:
            return ordered
        if len(rows) == 1 and len(rows[0].factors) <= 3:
            factors = {
                place: circuit.constant(float(factor)) for place, factor in rows[0].factors.items()
            }
            room = circuit.total(arithmetic.room(rows[0], self.values))
            return nearness.onto_one(circuit, factors, room, rows[0].is_equality, self.values)
        self._systems.append(rows)
        return len(self._systems) - 1

    def _steps(self) -> dict[int, Point]:
        circuit, emit, found = self.circuit, self.emit, list[Point]()
        batches: list[list[list[Row]]] = []
        for system in self._systems:
            if not batches or sum(map(len, batches[-1])) + len(system) > _SHARED_ROWS:
                batches.append([])
            batches[-1].append(system)
        for batch in batches:
            rows = [row for system in batch for row in system]
            block = self.lower(
                [circuit.total(self.arithmetic.room(row, self.values)) for row in rows], "float32"
            )
            if any(row.bound.keys() - {None} for row in rows):
                # A row that is off has infinite room, or NaN if that is why it is off.
                block = emit.instead_of_nan(
                    emit.clip(block, -_HUGE, _HUGE, "float32"), 0, "float32"
                )
            places, steps = nearness.steps_toward(emit, batch, block)
            columns = self._read(steps, sum(map(len, places)), "float32")
            found += [
                {p: circuit.total([self.values[p], columns[row]]) for p, row in own.items()}
                for own in places
            ]
        return dict(enumerate(found))

    def _with_varying_factors(self, group: list[Linear]) -> dict[Place, Node]:
        circuit, linear = self.circuit, group[0]
        if group[1:]:
            varying = next(
                g for g in group if any(self.rules.value(f) is None for f in g.factors.values())
            )
            hint = "Guarantees that share outputs may multiply them by numbers only."
            raise self.guardings[0].theory.error(
                varying.rule, "a feature multiplies an output that other guarantees also read", hint
            )
        factors, bound = (
            {place: self._given[node] for place, node in linear.factors.items()},
            self._given[linear.bound],
        )

        def terms(values: dict[Place, Node]) -> list[Node]:
            return [
                bound,
                *[
                    circuit.calculate("neg", circuit.calculate("mul", f, values[p]))
                    for p, f in factors.items()
                ],
            ]

        room, zero = circuit.total(terms(self.own)), circuit.constant(0)
        is_met = circuit.compare("less" if linear.is_strict else "at_most", zero, room)
        moved = dict(self.values)
        for _ in range(1 if linear.is_equality else 2):
            # The second pass takes its margin from the size of the terms once they have moved.
            margin = (
                zero
                if linear.is_equality
                else circuit.total(
                    [self.arithmetic.size(terms(moved), 2), circuit.constant(self.arithmetic.tiny)]
                )
            )
            moved = nearness.onto_one(
                circuit,
                factors,
                circuit.minus(circuit.total(terms(moved)), margin),
                linear.is_equality,
                moved,
            )
        if linear.is_equality:
            is_met = circuit.compare(
                "at_most", circuit.calculate("abs", room), self.arithmetic.size(terms(self.own), 4)
            )
        is_void = circuit.all_of(
            [circuit.compare("equal", factor, zero) for factor in factors.values()]
        )
        is_kept = circuit.any_of([is_met, is_void, circuit.negate(self._holds(linear))])
        is_stuck = circuit.all_of([is_void, self._holds(linear), circuit.negate(is_met)])
        self.possible = circuit.unless(self.possible, is_stuck)
        return {place: circuit.select(is_kept, self.own[place], moved[place]) for place in factors}
