"""The second half of a patch: makes every head's logits obey the guarantees."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.theory import GUARANTEED, Place
from onnx_ski.constraints.decoding import Decoder
from onnx_ski.constraints.logits import Side
from onnx_ski.constraints.parts import Parts, compile_parts
from onnx_ski.constraints.relations import Relations
from onnx_ski.constraints.repair import Repair
from onnx_ski.errors import ModelError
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
    if len({head.has_positions for head in heads}) > 1:
        raise ModelError("rules between answers need heads that all have positions, or none.")
    blocks = [as_block(emit, head, logits) for head, logits in zip(heads, scoring.logits)]

    def on_inputs(blocks: Sequence[str]) -> list[str]:
        return [
            h.task.guard(g, b) if theory.about(g.head, *GUARANTEED) else b
            for h, g, b in zip(heads, guardings, blocks)
        ]

    if heads[0].task.gives_values:
        blocks, possible = _repaired(scoring, guardings, blocks, asks_possible)
        blocks, is_exact = on_inputs(blocks), True
    else:
        parts = relation_parts(scoring)
        sides = [
            Side(h.task, g, *h.task.settled(g.builder, theory, g.head), _resolution(h))
            for h, g in zip(heads, guardings)
        ]
        decoder = Decoder(sides, on_inputs(blocks), heads[0].has_positions)
        blocks, possible = decoder.decode(parts), decoder.possible
        is_exact = all(tree.is_tree for tree in parts.hierarchies)
    logits = [
        _unpadded(scoring, head, from_block(emit, head, block), before)
        for head, block, before in zip(heads, blocks, scoring.before)
    ]
    return Guarded(logits, possible, is_exact)


def _resolution(head: Head) -> float:
    """How near two logits may be and yet be served as equal. Log-probabilities are the coarsest."""
    if head.is_plain and not head.activation and head.narrowest == head.dtype:
        return 0.0
    return 2 * float(np.finfo(head.narrowest).eps) * (1 + math.log(head.width))


def _unpadded(scoring: Scoring, head: Head, logits: str, before: str) -> str:
    """Give padding the host's own logits."""
    emit, mask = scoring.emit, scoring.patch.theory.schema.mask
    if not (mask and head.has_positions) or logits == before:
        return logits
    is_real = emit.reshape(emit.cast(mask.tensor, mask.dtype, bool), 0, -1, 1)
    return emit.op("Where", is_real, logits, before)


def relation_parts(scoring: Scoring) -> Parts:
    builder, theory = scoring.builder, scoring.patch.theory
    relations = Relations(builder, theory, [head.task for head in scoring.heads])
    _refuse_unclear(scoring, relations)
    mask = theory.schema.mask
    return compile_parts(
        relations,
        lambda: (
            builder.as_truth(builder.node("column", (), mask)) if mask else builder.node("present")
        ),
    )


def _refuse_unclear(scoring: Scoring, relations: Relations) -> None:
    theory, heads = scoring.patch.theory, scoring.heads
    read = {variable for relation in relations.all for variable in relation.variables}
    for rule in theory.of_kind("floor", "ceiling"):
        if relations.literal(rule.label or "")[0] in read:
            message = (
                "a bound on a probability cannot hold for a class that rules between answers move"
            )
            raise theory.error(rule, message, "Use always(c) or never(c) here.")
    task, is_sequence = heads[0].task, any(offset for r in relations.all for _, offset in r.reads)
    is_unclear = isinstance(task, Exclusive) and task.is_open and not task.is_stated
    if is_unclear and not (heads[1:] or is_sequence):
        raise ModelError(
            f"'{heads[0].name}' is raw scores, which could be classes or separate labels, and "
            "rules between answers mean something else for each. Give --task multilabel or "
            "--task multiclass."
        )


def _repaired(
    scoring: Scoring, guardings: list[Guarding], blocks: list[str], asks_possible: bool
) -> tuple[list[str], list[str]]:
    emit, has_positions = scoring.emit, scoring.heads[0].has_positions

    def flat(block: str) -> str:
        return (
            emit.reshape(emit.spread(block, emit.slice(blocks[0], 0, 1, 0)), 0, -1)
            if has_positions
            else block
        )

    widths = [head.width for head in scoring.heads]
    repair = Repair(guardings, widths, [flat(block) for block in blocks], flat)
    moved = repair.repaired()
    moved = [
        emit.op("Reshape", new, emit.op("Shape", old)) if has_positions else new
        for new, old in zip(moved, blocks)
    ]
    return moved, [repair.possible()] if asks_possible else []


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
