"""Serves the most probable answer that the relations allow, by moving as few logits as that takes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Node
from onnx_ski.constraints import chain, hierarchy, max_sum
from onnx_ski.constraints.diagram import TooLarge
from onnx_ski.constraints.hierarchy import Hierarchy
from onnx_ski.constraints.relations import Relation, Relations, Variable
from onnx_ski.constraints.stages import Condition, Stage, compile_group
from onnx_ski.graph.emitter import Emitter, indices
from onnx_ski.limits import room_to_compile
from onnx_ski.tasks import pushing
from onnx_ski.tasks.task import Guarding, Task

# A moved logit lands at most this far past its threshold. That is far enough to show in float16,
# and near enough to rank it after nearly all that were there already.
_NUDGE = 0.008
# Any change costs at least this, so that an answer which is allowed stays, even at a tie.
_LEAST_COST = 1e-30
_INFINITE = 1e30
_ZERO, _INF = np.zeros((), np.float32), np.array(math.inf, np.float32)


class Parts(NamedTuple):
    """The independent groups of relations, each in the form that decides it."""

    hierarchies: list[Hierarchy]
    diagrams: list[list[Stage]]
    chains: list[chain.Chain]


def compile_parts(relations: Relations, real: Callable[[], Node]) -> Parts:
    parts = Parts([], [], [])
    with room_to_compile():
        for group in relations.groups():
            try:
                _add(parts, relations, group, real)
            except TooLarge:
                message = f"this guarantee and {len(group) - 1:,} others tie too many answers together to decode exactly"
                hint = "List related classes next to each other, or leave out rules that join distant ones."
                raise relations.theory.error(
                    group[0].rule, f"{message}, past the size limit", hint
                ) from None
    return parts


def _add(
    parts: Parts, relations: Relations, group: list[Relation], real: Callable[[], Node]
) -> None:
    if any(offset for relation in group for _, offset in relation.reads):
        parts.chains.append(chain.compile_chain(relations, group, real()))
        return
    implications = []
    for relation in group:
        if (pair := relations.implication(relation)) is None:
            break
        implications.append(pair)
    ordered = hierarchy.hierarchy_of(implications) if len(implications) == len(group) else None
    if ordered and ordered.is_tree:
        parts.hierarchies.append(ordered)
        return
    try:
        parts.diagrams.append(compile_group(relations, group))
    except TooLarge:
        if ordered is None:
            raise
        parts.hierarchies.append(ordered)


class Side(NamedTuple):
    """A head as the decoder has it."""

    task: Task
    guarding: Guarding
    # For each class or label, where a guarantee on the inputs rules it out, and where in.
    barred: list[Node]
    forced: list[Node]


class Decoder:
    """Works on blocks of [rows, answers], in which positions count as more answers."""

    def __init__(self, sides: Sequence[Side], logits: Sequence[str], has_positions: bool) -> None:
        self.sides, self.has_positions, self._shaped = sides, has_positions, list(logits)
        self.emit: Emitter = sides[0].guarding.emit
        self.circuit: Builder = sides[0].guarding.builder
        self.logits = [self._flat(block) for block in logits]
        # Blocks that are false where some group allows no answer.
        self.possible: list[str] = []

    def _flat(self, block: str) -> str:
        return self.emit.reshape(block, 0, -1) if self.has_positions else block

    def _spread(self, block: str) -> str:
        """Give a block a value at each position."""
        return (
            self.emit.spread(block, self.emit.slice(self._shaped[0], 0, 1, 0))
            if self.has_positions
            else block
        )

    def _truths(self, nodes: Sequence[Node]) -> str:
        return self._flat(self._spread(self.sides[0].guarding.lower([(nodes, "bool")])[0]))

    def _unflat(self, block: str, rows: int = -1) -> str:
        shape = self.emit.slice(self.emit.op("Shape", self._shaped[0]), 1, 3, 0)
        return self.emit.op("Reshape", block, self.emit.op("Concat", indices(rows), shape, axis=0))

    def decode(self, parts: Parts) -> list[str]:
        if parts.hierarchies:
            self._hierarchies(parts.hierarchies)
        if parts.diagrams:
            self._diagrams(parts.diagrams)
        for one in parts.chains:
            self._chain(one)
        return [self._unflat(block) if self.has_positions else block for block in self.logits]

    def _is_switch(self, variable: Variable) -> bool:
        """Whether one logit decides a variable."""
        return variable.column is not None or self.sides[variable.head].task.width == 1

    def _forbidden(self, variable: Variable | Condition) -> list[Node]:
        """For each of a variable's values, where the inputs rule it out."""
        if isinstance(variable, Condition):
            return [variable.truth, self.circuit.negate(variable.truth)]
        side = self.sides[variable.head]
        return (
            side.barred
            if variable.column is None
            else [side.forced[variable.column], side.barred[variable.column]]
        )

    def _by_head(self, variables: Sequence[Variable]) -> list[tuple[int, list[int], slice]]:
        """For switches in the order of their heads: each head, its columns, and their places."""
        heads = [variable.head for variable in variables]
        spans = [
            (head, slice(heads.index(head), heads.index(head) + heads.count(head)))
            for head in dict.fromkeys(heads)
        ]
        return [(head, [v.column or 0 for v in variables[span]], span) for head, span in spans]

    def _cuts(self, head: int, columns: Sequence[int]) -> np.ndarray:  # type: ignore[type-arg]
        task = self.sides[head].task
        return np.broadcast_to(task.cuts, task.width)[columns, None]

    def _picked(self, head: int, columns: list[int]) -> str:
        is_all = columns == list(range(self.sides[head].task.width))
        return (
            self.logits[head]
            if is_all
            else self.emit.op("Gather", self.logits[head], indices(*columns))
        )

    def _joined(self, blocks: Sequence[str]) -> str:
        return self.emit.op("Concat", *blocks, axis=0) if blocks[1:] else blocks[0]

    def _margins(self, switches: Sequence[Variable]) -> str:
        """How far each label's logit is above its threshold. NaN is off, and free to change."""
        emit, blocks = self.emit, []
        for head, columns, _ in self._by_head(switches):
            block = emit.cast(
                self._picked(head, columns), self.sides[head].guarding.dtype, "float32"
            )
            cuts = self._cuts(head, columns).astype(np.float32)
            blocks.append(emit.op("Sub", block, cuts) if cuts.any() else block)
        return emit.instead_of_nan(self._joined(blocks), 0, "float32")

    def _ceiling(self, sizes: str) -> str:
        """Stand in for infinity with more than all else together, which leaves small costs their say."""
        emit = self.emit
        finite = emit.op(
            "Where", emit.op("Less", sizes, np.array(_INFINITE, np.float32)), sizes, _ZERO
        )
        total = emit.reduce("ReduceSum", finite, [0], keep=True)
        return emit.op("Add", emit.op("Add", total, total), np.ones((), np.float32))

    def _switch(
        self, switches: Sequence[Variable], margins: str, is_on: str, is_possible: str | None
    ) -> None:
        """Move each label that changes just across its threshold, the less sure of them further."""
        emit = self.emit
        is_moved = emit.op("Xor", is_on, emit.op("Greater", margins, _ZERO))
        is_moved = emit.op("And", is_moved, is_possible) if is_possible else is_moved
        # Softsign keeps their order, and the step across takes it to the other side.
        step = emit.op("Where", is_on, np.array(_NUDGE, np.float32), np.array(-_NUDGE, np.float32))
        landed = emit.op(
            "Add",
            step,
            emit.op(
                "Mul",
                emit.op("Softsign", emit.clip(margins, -1e4, 1e4, "float32")),
                np.array(_NUDGE / 2, np.float32),
            ),
        )
        heads = self._by_head(switches)
        for head, columns, span in heads:
            mask, new = [
                emit.slice(x, span.start, span.stop, 0) if heads[1:] else x
                for x in (is_moved, landed)
            ]
            cuts, width = self._cuts(head, columns).astype(np.float32), self.sides[head].task.width
            new = emit.op("Add", new, cuts) if np.abs(cuts).max() > _NUDGE / 100 else new
            block = emit.op(
                "Where",
                mask,
                emit.cast(new, "float32", self.sides[head].guarding.dtype),
                self._picked(head, columns),
            )
            if columns != list(range(width)):
                order = np.arange(width) + len(columns)
                order[columns] = np.arange(len(columns))
                block = emit.op(
                    "Gather", emit.op("Concat", block, self.logits[head], axis=0), order
                )
            self.logits[head] = block

    def _hierarchies(self, trees: Sequence[Hierarchy]) -> None:
        emit, circuit = self.emit, self.circuit
        whole = Hierarchy({label: own for tree in trees for label, own in tree.parents.items()})
        labels, children = sorted(whole.parents), whole.children()
        margins = self._margins(labels)
        ceiling = self._ceiling(emit.op("Abs", margins))
        gains, is_possible = (
            emit.op("Max", emit.op("Min", margins, ceiling), emit.op("Neg", ceiling)),
            None,
        )
        forced, barred = zip(*map(self._forbidden, labels))
        if set(forced + barred) != {FALSE}:
            stuck = {}
            for tree in trees:
                needed: dict[Variable, Node] = {}
                for label in reversed(tree.parents):
                    needed[label] = circuit.any_of(
                        [self._forbidden(label)[0], *[needed[c] for c in children[label]]]
                    )
                clash = circuit.any_of(
                    [circuit.all_of([t, self._forbidden(v)[1]]) for v, t in needed.items()]
                )
                stuck |= dict.fromkeys(needed, circuit.negate(clash))
            is_possible = self._truths([stuck[label] for label in labels])
            gains = emit.op(
                "Where",
                self._truths(forced),
                _INF,
                emit.op("Where", self._truths(barred), -_INF, gains),
            )
            self.possible.append(is_possible)
        rows = {label: row for row, label in enumerate(labels)}
        is_on = hierarchy.switched_on(emit, whole, emit.pad(gains, [0, 0], [1, 0]), rows)
        self._switch(labels, margins, is_on, is_possible)

    def _costs(self, variables: Sequence[Variable | Condition]) -> "_Costs":
        emit = self.emit
        answers = sorted(
            (v for v in variables if isinstance(v, Variable)), key=lambda v: (v.head, v.column or 0)
        )
        switches, least = (
            [v for v in answers if self._is_switch(v)],
            np.array(_LEAST_COST, np.float32),
        )
        rows: dict[Variable | Condition, Sequence[int]] = {
            v: (k, len(switches) + k) for k, v in enumerate(switches)
        }
        blocks, margins, leads, count = [], "", {}, 2 * len(switches)
        if switches:
            margins = self._margins(switches)
            blocks = [emit.op("Relu", margins), emit.op("Relu", emit.op("Sub", least, margins))]
        for variable in (v for v in answers if not self._is_switch(v)):
            side = self.sides[variable.head]
            finite = emit.cast(
                pushing.tamed(side.guarding, self.logits[variable.head]),
                side.guarding.dtype,
                "float32",
            )
            finite = (
                emit.op("Sub", finite, self._offsets(variable)) if any(side.task.cuts) else finite
            )
            top = emit.reduce("ReduceMax", finite, [0], keep=True)
            is_own = emit.op(
                "Equal", emit.op("ArgMax", finite, axis=0), np.arange(variable.size)[:, None]
            )
            blocks.append(
                emit.op("Add", emit.op("Sub", top, finite), emit.op("Where", is_own, _ZERO, least))
            )
            leads[variable] = finite, top, is_own
            rows[variable], count = range(count, count + variable.size), count + variable.size
        conditions = [v for v in variables if isinstance(v, Condition)]
        rows |= {v: (count + 2 * k, count + 2 * k + 1) for k, v in enumerate(conditions)}
        costs = self._joined(blocks)
        costs = emit.pad(
            emit.op("Min", costs, self._ceiling(costs)), [0, 0], [2 * len(conditions) + 1, 0]
        )
        forbidden = [FALSE] * (count + 2 * len(conditions) + 1)
        for variable, own in rows.items():
            for row, truth in zip(own, self._forbidden(variable)):
                forbidden[row] = truth
        if set(forbidden) != {FALSE}:
            costs = emit.op("Where", self._truths(forbidden), _INF, costs)
        return _Costs(costs, rows, len(forbidden) - 1, margins, leads)

    def _offsets(self, variable: Variable) -> np.ndarray:  # type: ignore[type-arg]
        return np.array([[0], self.sides[variable.head].task.cuts[:1]], np.float32)

    def _settle(
        self, costs: "_Costs", variables: list[Variable], values: str, is_possible: str
    ) -> None:
        """Move the logits to give these values. The variables are in the order of their heads."""
        emit = self.emit
        self.possible.append(is_possible)
        if places := [place for place, v in enumerate(variables) if self._is_switch(v)]:
            own, allowed = [
                emit.op("Gather", x, indices(*places)) if costs.leads else x
                for x in (values, is_possible)
            ]
            is_on = emit.op("Greater", own, np.array(0.5, np.float32))
            self._switch([variables[place] for place in places], costs.margins, is_on, allowed)
        for variable, (finite, top, is_own) in costs.leads.items():
            place, dtype = variables.index(variable), self.sides[variable.head].guarding.dtype
            value, allowed = [emit.slice(x, place, place + 1, 0) for x in (values, is_possible)]
            is_chosen = emit.equal(
                value, emit.constant(np.arange(variable.size, dtype=np.float32)[:, None])
            )
            is_raised = emit.op("And", emit.op("And", is_chosen, emit.op("Not", is_own)), allowed)
            above = emit.op(
                "Add",
                emit.op("Mul", emit.op("Abs", top), np.array(_NUDGE / 2, np.float32)),
                np.array(_NUDGE, np.float32),
            )
            moved = emit.op("Where", is_raised, emit.op("Add", top, above), finite)
            moved = (
                emit.op("Add", moved, self._offsets(variable))
                if any(self.sides[variable.head].task.cuts)
                else moved
            )
            is_changed = emit.connect("ReduceMax", is_raised, [0], keep=True)
            self.logits[variable.head] = emit.op(
                "Where", is_changed, emit.cast(moved, "float32", dtype), self.logits[variable.head]
            )

    def _diagrams(self, groups: Sequence[Sequence[Stage]]) -> None:
        costs = self._costs(
            list(dict.fromkeys(v for stages in groups for stage in stages for v in stage.variables))
        )
        self._settle(
            costs, *max_sum.cheapest(self.emit, groups, costs.block, costs.rows, costs.zero)
        )

    def _chain(self, one: chain.Chain) -> None:
        emit, costs = self.emit, self._costs(one.variables)
        rows = [
            [costs.rows[v][value] for v, value in zip(one.variables, symbol)]
            for symbol in one.symbols.tolist()
        ]
        joint = self._unflat(max_sum.joint_costs(emit, costs.block, rows, costs.zero))
        (barred,) = self.sides[0].guarding.lower([(one.barring, "bool")])
        symbols, is_possible = chain.cheapest_sequence(emit, one, joint, barred)
        values = max_sum.digits(
            emit,
            self._flat(symbols),
            max_sum.strides_of(one.variables),
            [v.size for v in one.variables],
        )
        self._settle(
            costs, one.variables, values, emit.spread(self._flat(self._spread(is_possible)), values)
        )


class _Costs(NamedTuple):
    block: str
    rows: dict[Variable | Condition, Sequence[int]]
    zero: int
    margins: str
    # For each head of exclusive classes: its logits made finite, their best, and which that is.
    leads: dict[Variable, tuple[str, str, str]]
