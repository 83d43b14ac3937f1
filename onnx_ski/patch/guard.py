"""The second half of a patch: makes every head's logits obey the guarantees."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.theory import GUARANTEED, Place
from onnx_ski.graph.emitter import indices
from onnx_ski.host.head import Head
from onnx_ski.patch.scoring import Scoring, as_block, from_block
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.task import Guarding

# Over this many raw scores, a guard that names few of them leaves the rest where they lie.
_WIDE = 2048


class Guarded(NamedTuple):
    logits: list[str]
    # Blocks of [rows, answers] that are false where the relations allow no answer.
    possible: list[str]
    # Whether every relation gets the most probable answer, and not just a coherent one.
    is_exact: bool = True


def _guarding(scoring: Scoring, index: int) -> Guarding:
    head, lower = scoring.heads[index], partial(scoring.lower, index)
    return Guarding(
        scoring.emit,
        scoring.patch.theory,
        index,
        scoring.builder,
        lower,
        head.dtype,
        head.narrowest,
        head.reach,
    )


def guard(scoring: Scoring, asks_possible: bool = False) -> Guarded:
    emit, theory, heads = scoring.emit, scoring.patch.theory, scoring.heads
    emit.scope, guardings = "guard/", [_guarding(scoring, index) for index in range(len(heads))]
    if not any(map(theory.is_relation, theory.rules)):
        return Guarded([_alone(scoring, guarding) for guarding in guardings], [])
    # The compilers of relations are slow to import, and most rules have none.
    from onnx_ski.patch.relating import related

    blocks, possible, is_exact = related(scoring, guardings, asks_possible)
    logits = [
        _unpadded(scoring, head, from_block(emit, head, block), before)
        for head, block, before in zip(heads, blocks, scoring.before)
    ]
    return Guarded(logits, possible, is_exact)


def _unpadded(scoring: Scoring, head: Head, logits: str, before: str) -> str:
    """Give padding the host's own logits."""
    emit, mask = scoring.emit, scoring.patch.theory.schema.mask
    if not (mask and head.has_positions) or logits == before:
        return logits
    is_real = emit.reshape(emit.cast(mask.tensor, mask.dtype, bool), 0, -1, 1)
    return emit.op("Where", is_real, logits, before)


def _alone(scoring: Scoring, guarding: Guarding) -> str:
    """Guard a head that no rule ties to another."""
    emit, index = scoring.emit, guarding.head
    head, logits, before = scoring.heads[index], scoring.logits[index], scoring.before[index]
    rules, task = guarding.theory.about(index, *GUARANTEED), head.task
    if not rules:
        return _unpadded(scoring, head, logits, before)
    columns = sorted({guarding.theory.column(rule) or 0 for rule in rules})
    is_wide = task.width > max(_WIDE, 8 * len(columns))
    is_sparse = is_wide and isinstance(task, Exclusive) and task.is_open and emit.opset >= 11
    if is_sparse and all(rule.value is None for rule in rules):
        return _sparse(scoring, guarding, columns, _unpadded(scoring, head, logits, before))
    block = task.guard(guarding, as_block(emit, head, logits))
    return _unpadded(scoring, head, from_block(emit, head, block), before)


def _sparse(scoring: Scoring, guarding: Guarding, columns: list[int], logits: str) -> str:
    """Guard just these columns. One more stands for the others, by holding the largest's size."""
    emit, head, theory = scoring.emit, scoring.heads[guarding.head], guarding.theory
    axis, count = 1 + head.has_positions, len(columns)
    high, low = [emit.reduce(op, logits, [axis], keep=True) for op in ("ReduceMax", "ReduceMin")]
    where = emit.spread(indices(*columns), high)
    named = emit.op("GatherElements", logits, where, axis=axis)
    few = emit.op("Concat", named, emit.op("Max", high, emit.op("Neg", low)), axis=axis)
    rows = {Place(guarding.head, c): Place(guarding.head, row) for row, c in enumerate(columns)}
    places = {label: rows.get(place, place) for label, place in theory.places.items()}
    smaller = replace(head.task, classes=Classes(count + 1), width=count + 1)
    narrowed = guarding._replace(theory=replace(theory, places=places))
    block = smaller.guard(narrowed, as_block(emit, head, few))
    moved = _unpadded(scoring, head, from_block(emit, head, emit.slice(block, 0, count, 0)), named)
    return emit.op("ScatterElements", logits, where, moved, axis=axis)
