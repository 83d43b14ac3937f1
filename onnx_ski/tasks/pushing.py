"""The nodes that move the logits of exclusive classes: out of the way, or to a probability.

A class moves by an amount that follows the size of the example's own logits. So no huge constant
decides anything, and a conversion to float16 leaves the guarantee as it was.
"""

import math
from collections.abc import Sequence

import numpy as np

from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Node
from onnx_ski.tasks.bounds import Range
from onnx_ski.tasks.classifier import largest, margin
from onnx_ski.tasks.task import Guarding

# Logits are clipped at this fraction of their type's range, whatever type a converter gives them.
# That leaves room to move them, and then to divide them by a temperature of 0.1.
_HEADROOM = 32
# A logit must cross from one end of the others to past the other end, by more than it rounds.
_CROSSING = 2.0625


def tamed(guarding: Guarding, logits: str) -> str:
    """Make logits finite, and leave any of a sane size exactly as they are."""
    emit, dtype, limit = guarding.emit, guarding.dtype, largest(guarding.narrowest)
    clipped = emit.clip(emit.op("Mul", logits, np.array(_HEADROOM, dtype)), -limit, limit, dtype)
    return emit.op("Mul", emit.instead_of_nan(clipped, 0, dtype), np.array(1 / _HEADROOM, dtype))


def push(guarding: Guarding, logits: str, down: list[Node], up: Sequence[list[Node]]) -> str:
    """Put classes far below zero and the others, or far above: each list in `up` one step more."""
    circuit, emit, dtype = guarding.builder, guarding.emit, guarding.dtype
    moves = [
        (op, truths)
        for op, truths in [("Sub", down), *[("Add", t) for t in up]]
        if set(truths) != {FALSE}
    ]
    if not moves:
        return logits
    touched = circuit.any_of([truth for _, truths in moves for truth in truths])
    # onnxruntime is slow on a lone column, and in a Where that broadcasts, so both are avoided.
    is_touched, *counts = guarding.lower(
        [([touched] * len(down), "bool"), *[(truths, dtype) for _, truths in moves]]
    )
    steps = emit.op("Neg", counts[0]) if moves[0][0] == "Sub" else counts[0]
    for count in counts[1:]:
        steps = emit.op("Add", steps, count)
    finite = tamed(guarding, logits)
    sizes = emit.op("Mul", emit.op("Abs", finite), np.array(_CROSSING, dtype))
    far = emit.reduce(
        "ReduceMax", emit.op("Add", sizes, np.array(guarding.reach, dtype)), [0], keep=True
    )
    return emit.op("Where", is_touched, emit.op("Add", finite, emit.op("Mul", steps, far)), logits)


def share_out(guarding: Guarding, logits: str, barred: list[Node], bounds: list[Range]) -> str:
    """Keep probabilities within bounds. The other classes share the rest in their own proportions.

    Each round pegs the classes that overshoot to their bounds, on whichever side overshoots more,
    which is exact after one round for each bounded class (Bitran and Hax, 1981).
    """
    circuit, emit, dtype = guarding.builder, guarding.emit, guarding.dtype
    inward = margin(guarding.narrowest)
    floors = [circuit.times(bound.floor, 1 + inward) for bound in bounds]
    ceilings = [circuit.times(bound.ceiling, 1 - inward) for bound in bounds]
    is_open = [circuit.negate(truth) for truth in barred]
    free, low, high = guarding.lower([(is_open, "bool"), (floors, dtype), (ceilings, dtype)])
    zero, finite = np.zeros((), dtype), tamed(guarding, logits)
    low, high = emit.clip(low, 0, 1, dtype), emit.clip(high, 0, 2, dtype)
    pegged, was_free = emit.op("Mul", finite, zero), free

    def total(x: str) -> str:
        return emit.reduce("ReduceSum", x, [0], keep=True)

    def logarithms() -> str:
        """The log-probabilities of the free classes, once the pegged have had theirs."""
        candidates = emit.op("Where", free, finite, np.array(-math.inf, dtype))
        gaps = emit.op("Sub", finite, emit.reduce("ReduceMax", candidates, [0], keep=True))
        powers = total(emit.op("Where", free, emit.op("Exp", gaps), zero))
        left = emit.op("Relu", emit.op("Sub", np.ones((), dtype), total(pegged)))
        return emit.op("Add", gaps, emit.op("Log", emit.op("Div", left, powers)))

    for _ in range(sum(bound.touched != FALSE for bound in bounds)):
        shares = emit.op("Exp", logarithms())
        over, under = [
            emit.op("Where", free, emit.op("Relu", emit.op("Sub", *pair)), zero)
            for pair in ((shares, high), (low, shares))
        ]
        is_over = emit.op("Greater", total(over), total(under))
        pegs = emit.op("Greater", emit.op("Where", is_over, over, under), zero)
        pegged = emit.op("Where", pegs, emit.op("Where", is_over, high, low), pegged)
        free = emit.op("And", free, emit.op("Not", pegs))
    shared = emit.op("Where", free, logarithms(), emit.op("Log", pegged))
    shared = emit.op(
        "Max",
        shared,
        emit.op("Sub", emit.op("Neg", emit.op("Abs", finite)), np.array(guarding.reach, dtype)),
    )
    is_pegged = emit.connect("ReduceMax", emit.op("Xor", free, was_free), [0], keep=True)
    (is_bounded,) = guarding.lower([([circuit.any_of(b.touched for b in bounds)], "bool")])
    return emit.op("Where", is_pegged, shared, emit.op("Where", is_bounded, finite, logits))
