"""The nearest point that satisfies a linear system, or a near one where no closed form gives it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.arithmetic import Arithmetic
from onnx_ski.constraints.elimination import Row
from onnx_ski.graph.emitter import Emitter

_MOST_SETS, _MOST_POOLS = 256, 20_000
# Each round takes about a third off what is left of the way.
_ROUNDS = 10


def _closed_sets(
    order: Sequence[Place], needs: Mapping[Place, set[Place]]
) -> list[frozenset[Place]] | None:
    """List the sets that hold all that their members need, unless there are too many."""
    found = [frozenset[Place]()]
    for place in order:
        found += [members | {place} for members in found if needs[place] <= members]
        if len(found) > _MOST_SETS:
            return None
    return found


def _offsets(pairs: Sequence[Row]) -> dict[Place, Row] | None:
    """Shift each value so that no ordering has a gap, if the gaps allow that."""
    offsets, todo = {min(pairs[0].factors): Row({}, {})}, list(pairs)
    while todo:
        row = next(row for row in todo if not offsets.keys().isdisjoint(row.factors))
        todo.remove(row)
        low, high = sorted(row.factors, key=row.factors.__getitem__, reverse=True)
        gap = Row({}, row.bound).scaled(1 / row.factors[low])
        if low in offsets:
            wanted = offsets[low].plus(gap.scaled(Fraction(-1)))
            if offsets.setdefault(high, wanted).bound != wanted.bound:
                return None
        else:
            offsets[low] = offsets[high].plus(gap)
    return offsets


def in_order(
    arithmetic: Arithmetic, rows: Sequence[Row], values: Mapping[Place, Node]
) -> dict[Place, Node] | None:
    """Solve orderings and bounds by isotonic regression's formula, or give None for other rows.

    Each value is the greatest, over the upper sets that hold it, of the least, over such lower
    sets, of the mean of what the two share.
    """
    circuit, pairs = arithmetic.circuit, [row for row in rows if len(row.factors) > 1]
    if any(r.is_equality for r in rows) or any(
        len(r.factors) > 2 or sum(r.factors.values()) for r in pairs
    ):
        return None
    places = sorted({place for row in rows for place in row.factors})
    if (offsets := _offsets(pairs) if pairs else dict.fromkeys(places, Row({}, {}))) is None:
        return None
    below: dict[Place, set[Place]] = {place: set() for place in places}
    for row in pairs:
        below[min(row.factors, key=row.factors.__getitem__)].add(
            max(row.factors, key=row.factors.__getitem__)
        )
    try:
        order = list(TopologicalSorter(below).static_order())
    except CycleError:
        return None
    lowers = _closed_sets(order, below)
    if lowers is None or len(lowers) ** 2 > 2 * _MOST_POOLS:
        return None
    shifts = {place: circuit.total(arithmetic.room(offsets[place], values)) for place in places}
    shifted = {
        place: circuit.total([values[place], circuit.times(shifts[place], -1)])
        if offsets[place].bound
        else values[place]
        for place in places
    }
    ends: dict[tuple[Place, bool], list[Node]] = {}
    for row in (row for row in rows if len(row.factors) == 1):
        ((place, factor),) = row.factors.items()
        end = Row({}, row.bound).scaled(1 / factor).plus(offsets[place].scaled(Fraction(-1)))
        ends.setdefault((place, factor > 0), []).append(circuit.total(arithmetic.room(end, values)))
    sums: dict[frozenset[Place], Node] = {}

    def level(pool: frozenset[Place]) -> Node:
        members = [place for place in order if place in pool]
        if pool not in sums:
            smaller = sums.get(pool - {members[-1]}) if len(members) > 8 else None
            sums[pool] = circuit.total(
                [smaller, shifted[members[-1]]] if smaller else [shifted[p] for p in members]
            )
        mean = circuit.times(sums[pool], 1 / len(members))
        for is_upper, op in ((False, "greatest"), (True, "least")):
            mean = circuit.calculate(
                op, mean, *dict.fromkeys(e for p in members for e in ends.get((p, is_upper), ()))
            )
        return mean

    found: dict[Place, list[Node]] = {place: [] for place in places}
    for upper in (frozenset(places) - lower for lower in lowers):
        levels = {lower & upper: level(lower & upper) for lower in lowers if lower & upper}
        least: dict[Place, tuple[Node, set[frozenset[Place]]]] = {}
        for place in (place for place in reversed(order) if place in upper):
            pools = {pool for pool in levels if place in pool}
            # What is above a value has some of the same pools, whose least is already known.
            known, covered = next(
                (least[p] for p in least if place in below[p] and len(least[p][1]) > 4),
                (None, set()),
            )
            terms = [levels[pool] for pool in levels if pool in pools - covered]
            terms += [] if known is None else [known]
            least[place] = circuit.calculate("least", *terms), pools
            found[place].append(least[place][0])
    tops = {
        place: circuit.calculate("greatest", *dict.fromkeys(own)) for place, own in found.items()
    }
    return {place: circuit.total([top, shifts[place]]) for place, top in tops.items()}


def onto_one(
    circuit: Builder,
    factors: Mapping[Place, Node],
    room: Node,
    is_equality: bool,
    values: Mapping[Place, Node],
) -> dict[Place, Node]:
    """Project onto one equality or inequality. `room` is its bound less its sum."""
    length = circuit.total(circuit.calculate("mul", factor, factor) for factor in factors.values())
    step = room if is_equality else circuit.calculate("least", room, circuit.constant(0))
    return {
        place: circuit.total(
            [
                values[place],
                circuit.calculate("mul", step, circuit.calculate("div", factor, length)),
            ]
        )
        for place, factor in factors.items()
    }


def steps_toward(
    emit: Emitter, systems: Sequence[Sequence[Row]], rooms: str
) -> tuple[list[dict[Place, int]], str]:
    """Give how far to move each value of each system, and where each value is in that block.

    `rooms` has each row's bound less its sum. Equalities are met exactly. For inequalities, the
    multipliers λ = |z| + z of the nearest point are found by the modulus method, z ← M|z| + r,
    which takes two nodes a round.
    """
    rows, places, count = [row for system in systems for row in system], list[dict[Place, int]](), 0
    for system in systems:
        read = sorted({place for row in system for place in row.factors})
        places.append({place: count + offset for offset, place in enumerate(read)})
        count += len(read)
    matrix = np.zeros((len(rows), count))
    for index, (row, own) in enumerate(
        (row, own) for system, own in zip(systems, places) for row in system
    ):
        matrix[index, [own[place] for place in row.factors]] = [
            float(f) for f in row.factors.values()
        ]
    is_equality = np.array([row.is_equality for row in rows])
    onto = np.zeros(matrix.T.shape)
    onto[:, is_equality] = np.linalg.pinv(matrix[is_equality])
    normals = matrix[~is_equality] - matrix[~is_equality] @ onto @ matrix
    lengths = np.linalg.norm(normals, axis=1)
    is_free = lengths > 1e-9 * np.linalg.norm(matrix[~is_equality], axis=1)
    if not is_free.any():
        return places, emit.op("MatMul", onto.astype(np.float32), rooms)
    normals, lengths = normals[is_free] / lengths[is_free, None], lengths[is_free, None]
    # What each inequality is short by once the equalities are met, in units of distance.
    short = (matrix[~is_equality] @ onto - np.eye(len(rows))[~is_equality])[is_free] / lengths
    gram, one = normals @ normals.T, np.eye(len(normals))
    inverse = np.linalg.inv(one + gram)
    excess = emit.op("MatMul", short.astype(np.float32), rooms)
    # A row with room to spare would only slow the others down, however much room it has.
    worst = emit.reduce("ReduceMax", emit.op("Relu", excess), [0], keep=True)
    excess = emit.op("Max", excess, emit.op("Mul", worst, np.array(-4, np.float32)))
    z = start = emit.op("MatMul", inverse.astype(np.float32), excess)
    for _ in range(_ROUNDS if not np.allclose(gram, one) else 0):
        z = emit.op("Gemm", (inverse @ (one - gram)).astype(np.float32), emit.op("Abs", z), start)
    steps = emit.op("MatMul", (-2 * normals.T).astype(np.float32), emit.op("Relu", z))
    return places, emit.op(
        "Gemm", onto.astype(np.float32), rooms, steps
    ) if is_equality.any() else steps
