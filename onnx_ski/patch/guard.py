"""The second half of a patch: makes every head's logits obey the guarantees."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.theory import GUARANTEED, Place
from onnx_ski.constraints.decoding import Decoder
from onnx_ski.constraints.logits import Side
from onnx_ski.constraints.parts import Parts, compile_parts
from onnx_ski.constraints.relations import Relations
from onnx_ski.constraints.repair import Repair
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import indices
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
    emit.scope, related = "guard/", any(map(theory.is_relation, theory.rules))
    guardings = [_guarding(scoring, index) for index in range(len(heads))]
    if not related:
        return Guarded(
            [_alone(scoring, g, logits) for g, logits in zip(guardings, scoring.logits)], []
        )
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
        found = Guarded(on_inputs(blocks), possible)
    else:
        parts = relation_parts(scoring)
        sides = [
            Side(h.task, g, *h.task.settled(g.builder, theory, g.head))
            for h, g in zip(heads, guardings)
        ]
        decoder = Decoder(sides, on_inputs(blocks), heads[0].has_positions)
        found = Guarded(
            decoder.decode(parts), decoder.possible, all(tree.is_tree for tree in parts.hierarchies)
        )
    return found._replace(
        logits=[from_block(emit, head, block) for head, block in zip(heads, found.logits)]
    )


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
    if isinstance(task, Exclusive) and task.is_open and not (heads[1:] or is_sequence):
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


def _alone(scoring: Scoring, guarding: Guarding, logits: str) -> str:
    emit, head, theory = scoring.emit, scoring.heads[guarding.head], guarding.theory
    if not (rules := theory.about(guarding.head, *GUARANTEED)):
        return logits
    task, columns = head.task, sorted({theory.column(rule) or 0 for rule in rules})
    is_sparse = (
        isinstance(task, Exclusive) and task.is_open and task.width > max(_WIDE, 8 * len(columns))
    )
    if not is_sparse or emit.opset < 11 or any(rule.value is not None for rule in rules):
        return from_block(emit, head, task.guard(guarding, as_block(emit, head, logits)))
    # One more column stands for all the others, by holding the size of the largest.
    axis, places = 1 + head.has_positions, {column: place for place, column in enumerate(columns)}
    high, low = [emit.reduce(op, logits, [axis], keep=True) for op in ("ReduceMax", "ReduceMin")]
    named = emit.op("Gather", logits, indices(*columns), axis=axis)
    few = emit.op("Concat", named, emit.op("Max", high, emit.op("Neg", low)), axis=axis)
    own = {r.label or "": Place(guarding.head, places[theory.column(r) or 0]) for r in rules}
    smaller = replace(task, classes=Classes(len(columns) + 1), width=len(columns) + 1)
    block = smaller.guard(
        guarding._replace(theory=replace(theory, places={**theory.places, **own})),
        as_block(emit, head, few),
    )
    moved = from_block(emit, head, emit.slice(block, 0, len(columns), 0))
    return emit.op(
        "ScatterElements", logits, emit.spread(indices(*columns), moved), moved, axis=axis
    )
