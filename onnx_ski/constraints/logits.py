"""The heads' logits as a decoder has them: what each says, and how to make it say otherwise."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array, Node
from onnx_ski.constraints.columns import picked, put_back
from onnx_ski.constraints.relations import Variable
from onnx_ski.graph.emitter import Emitter
from onnx_ski.tasks import pushing
from onnx_ski.tasks.task import Guarding, Task

# A moved logit lands at most this far past its threshold. That is far enough to show in float16,
# and near enough to rank it after nearly all that were there already.
_NUDGE = 0.008


def number(value: float) -> Array:
    """With a block's two axes. On a lone answer, a bare scalar sends onnxruntime row by row."""
    return np.full((1, 1), value, np.float32)


class Side(NamedTuple):
    task: Task
    guarding: Guarding
    # For each class or label, where a guarantee on the inputs rules it out, and where in.
    barred: list[Node]
    forced: list[Node]
    # Logits nearer than this may be served as a tie.
    resolution: float


class Lead(NamedTuple):
    """A head of exclusive classes: its logits made finite, their best, and which class has it."""

    finite: str
    top: str
    is_own: str


class Logits:
    """`blocks` are [columns, answers]. A switch is a variable that one logit decides.

    Switches are always listed in the order of their heads.
    """

    def __init__(self, sides: Sequence[Side], blocks: Sequence[str]) -> None:
        self.sides, self.blocks = sides, list(blocks)
        self.emit: Emitter = sides[0].guarding.emit

    def is_switch(self, variable: Variable) -> bool:
        return variable.column is not None or self.sides[variable.head].task.width == 1

    def _by_head(self, switches: Sequence[Variable]) -> dict[int, list[int]]:
        by_head = groupby(switches, lambda switch: switch.head)
        return {head: [switch.column or 0 for switch in own] for head, own in by_head}

    def _cuts(self, head: int, columns: Sequence[int]) -> Array:
        task = self.sides[head].task
        cuts = np.broadcast_to(task.cuts, task.width)[columns, None].astype(np.float32)
        return cuts[:1] if (cuts == cuts[0]).all() else cuts

    def _picked(self, head: int, columns: Sequence[int]) -> str:
        return picked(self.emit, self.blocks[head], columns, self.sides[head].task.width)

    def margins(self, switches: Sequence[Variable]) -> str:
        """How far each switch's logit is above its threshold. NaN is off, and free to change."""
        emit, blocks = self.emit, []
        for head, columns in self._by_head(switches).items():
            dtype, cuts = self.sides[head].guarding.dtype, self._cuts(head, columns)
            block = emit.cast(self._picked(head, columns), dtype, "float32")
            blocks.append(emit.op("Sub", block, cuts) if cuts.any() else block)
        block = joined(emit, blocks)
        return emit.op("Where", emit.is_nan(block), number(0), block)

    def switch(
        self, switches: Sequence[Variable], margins: str, is_on: str, is_possible: str | None
    ) -> None:
        """Move each label that changes just across its threshold, the less sure of them further."""
        emit, heads, start = self.emit, self._by_head(switches), 0
        is_moved = emit.op("Xor", is_on, emit.op("Greater", margins, number(0)))
        is_moved = emit.op("And", is_moved, is_possible) if is_possible else is_moved
        # Softsign keeps their order, and the step across takes it to the other side.
        order = emit.op("Softsign", emit.clip(margins, -1e4, 1e4, "float32"))
        step = emit.op("Where", is_on, number(_NUDGE), number(-_NUDGE))
        landed = emit.op("Add", step, emit.op("Mul", order, number(_NUDGE / 2)))
        for head, columns in heads.items():
            side, cuts, end = self.sides[head], self._cuts(head, columns), start + len(columns)
            mask, new = is_moved, landed
            if len(heads) > 1:
                mask, new = emit.slice(mask, start, end, 0), emit.slice(new, start, end, 0)
            new = emit.op("Add", new, cuts) if np.abs(cuts).max() > _NUDGE / 100 else new
            new = emit.cast(new, "float32", side.guarding.dtype)
            new = emit.op("Where", mask, new, self._picked(head, columns))
            self.blocks[head] = put_back(emit, new, columns, self.blocks[head], side.task.width)
            start = end

    def _offsets(self, head: int) -> Array | None:
        """What the second of two classes must lead by, if it has a threshold."""
        cuts = self.sides[head].task.cuts
        return np.array([[0], cuts[:1]], np.float32) if any(cuts) else None

    def lead(self, variable: Variable) -> Lead:
        emit, guarding = self.emit, self.sides[variable.head].guarding
        finite = pushing.tamed(guarding, self.blocks[variable.head])
        finite = emit.cast(finite, guarding.dtype, "float32")
        if (offsets := self._offsets(variable.head)) is not None:
            finite = emit.op("Sub", finite, offsets)
        top = emit.reduce("ReduceMax", finite, [0], keep=True)
        return Lead(finite, top, self._is_first_best(variable, finite))

    def _is_first_best(self, variable: Variable, logits: str) -> str:
        best = self.emit.op("ArgMax", logits, axis=0)
        return self.emit.op("Equal", best, np.arange(variable.size)[:, None])

    def choose(self, variable: Variable, lead: Lead, value: str, is_possible: str) -> None:
        """Raise the class that `value` numbers just above the best, unless it is that one."""
        emit, head = self.emit, variable.head
        classes = emit.constant(np.arange(variable.size, dtype=np.float32)[:, None])
        is_served = lead.is_own
        if resolution := self.sides[head].resolution:
            # A tie goes to the first class, so the best must be clear of any that come before it.
            blurred = emit.op("Min", lead.finite, emit.op("Sub", lead.top, number(resolution)))
            is_served = emit.op("And", is_served, self._is_first_best(variable, blurred))
        is_new = emit.op("And", emit.equal(value, classes), emit.op("Not", is_served))
        is_raised = emit.op("And", is_new, is_possible)
        rounding = emit.op("Mul", emit.op("Abs", lead.top), number(_NUDGE / 2))
        above = emit.op("Add", lead.top, emit.op("Add", rounding, number(_NUDGE)))
        moved = emit.op("Where", is_raised, above, lead.finite)
        if (offsets := self._offsets(head)) is not None:
            moved = emit.op("Add", moved, offsets)
        moved = emit.cast(moved, "float32", self.sides[head].guarding.dtype)
        is_changed = emit.connect("ReduceMax", is_raised, [0], keep=True)
        self.blocks[head] = emit.op("Where", is_changed, moved, self.blocks[head])


def joined(emit: Emitter, blocks: Sequence[str]) -> str:
    return emit.op("Concat", *blocks, axis=0) if blocks[1:] else blocks[0]
