"""Guards heads whose answers rules tie to each other."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_ski.circuit.theory import GUARANTEED
from onnx_ski.constraints.decoding import Decoder
from onnx_ski.constraints.logits import Side
from onnx_ski.constraints.parts import Parts, compile_parts
from onnx_ski.constraints.relations import Relations
from onnx_ski.constraints.repair import Repair
from onnx_ski.errors import ModelError
from onnx_ski.host.head import Head
from onnx_ski.patch.scoring import Scoring, as_block
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.task import Guarding


def related(
    scoring: Scoring, guardings: list[Guarding], asks_possible: bool
) -> tuple[list[str], list[str], bool]:
    """Give the parts of a `Guarded`, with each head's logits as a block."""
    emit, theory, heads = scoring.emit, scoring.patch.theory, scoring.heads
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
    return blocks, possible, is_exact


def _resolution(head: Head) -> float:
    """How near two logits may be and yet be served as equal. Log-probabilities are the coarsest."""
    if head.is_plain and not head.activation and head.narrowest == head.dtype:
        return 0.0
    return 2 * float(np.finfo(head.narrowest).eps) * (1 + math.log(head.width))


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
