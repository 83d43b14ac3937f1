"""Max-sum over labels that only imply others, in as many steps as the hierarchy is deep.

A label's gain is its own margin, plus that of each child that is worth having. It is on if that
is above zero and its parents are on. On a tree this is exact. A label with several parents
shares its gain among them, which is coherent but may miss the most probable answer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from onnx_ski.constraints.relations import Variable
from onnx_ski.graph.emitter import Emitter, indices

# Adding up this many rows in vain costs about as much as one more node.
_SPARE_ROWS = 64


class Hierarchy(NamedTuple):
    """Each label's parents. A label comes after all of them."""

    parents: dict[Variable, list[Variable]]

    @property
    def is_tree(self) -> bool:
        return all(len(own) < 2 for own in self.parents.values())

    def children(self) -> dict[Variable, list[Variable]]:
        found: dict[Variable, list[Variable]] = {label: [] for label in self.parents}
        for label, parents in self.parents.items():
            for parent in parents:
                found[parent].append(label)
        return found

    def levels(self) -> list[list[Variable]]:
        depths: dict[Variable, int] = {}
        levels: dict[int, list[Variable]] = defaultdict(list)
        for label, parents in self.parents.items():
            depths[label] = 1 + max((depths[parent] for parent in parents), default=-1)
            levels[depths[label]].append(label)
        return [levels[depth] for depth in range(len(levels))]


def hierarchy_of(implications: Iterable[tuple[Variable, Variable]]) -> Hierarchy | None:
    """Keep the implications that no others amount to. Labels that imply each other make none."""
    needs: dict[Variable, dict[Variable, None]] = defaultdict(dict)
    for child, parent in implications:
        needs[child][parent] = None
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        return None
    above: dict[Variable, set[Variable]] = {}
    parents = {}
    for label in order:
        indirect = set[Variable]().union(*[above[parent] for parent in needs[label]])
        parents[label] = [parent for parent in needs[label] if parent not in indirect]
        above[label] = indirect.union(needs[label])
    return Hierarchy(parents)


def switched_on(
    emit: Emitter, hierarchy: Hierarchy, margins: str, rows: Mapping[Variable, int]
) -> str:
    """Give which labels are on, in the order of `rows`. `margins` has a last row of zeros."""
    levels, children, zero = hierarchy.levels(), hierarchy.children(), len(rows)
    # Each level ends in a row that gains nothing, which pads the lists of children.
    places = {
        label: (depth, place)
        for depth, level in enumerate(levels)
        for place, label in enumerate(level)
    }

    def gathered(
        blocks: Mapping[int, str], lists: Sequence[Sequence[Variable]], pads_with_zero: bool
    ) -> str:
        depths = sorted({places[label][0] for own in lists for label in own})
        starts = dict(
            zip(depths, np.cumsum([0, *[len(levels[depth]) + 1 for depth in depths]]).tolist())
        )
        pool = (
            emit.op("Concat", *[blocks[d] for d in depths], axis=0)
            if depths[1:]
            else blocks[depths[0]]
        )
        found = [[starts[places[label][0]] + places[label][1] for label in own] for own in lists]
        width, blank = max(map(len, found)), len(levels[depths[0]])
        padded = np.array(
            [
                own + ([blank] if pads_with_zero or not own else own[:1]) * (width - len(own))
                for own in found
            ]
        )
        if width == 1:
            return emit.op("Gather", pool, padded[:, 0])
        return emit.reduce(
            "ReduceSum" if pads_with_zero else "ReduceMin", emit.op("Gather", pool, padded), [1]
        )

    gains, offered = dict[int, str](), dict[int, str]()
    for depth, level in reversed(list(enumerate(levels))):
        gains[depth] = emit.op("Gather", margins, indices(*[rows[label] for label in level], zero))
        lists = [*[children[label] for label in level], []]
        if busy := [own for own in lists if own]:
            if (len(lists) - len(busy)) * max(map(len, busy)) > _SPARE_ROWS:
                spread = np.where(
                    [bool(own) for own in lists],
                    np.cumsum([bool(own) for own in lists]) - 1,
                    len(busy),
                )
                below = emit.op("Gather", gathered(offered, [*busy, []], True), spread)
            else:
                below = gathered(offered, lists, True)
            gains[depth] = emit.op("Add", gains[depth], below)
        if depth:
            offered[depth] = emit.op("Relu", gains[depth])
            shares = np.array(
                [*[1 / len(hierarchy.parents[label]) for label in level], 1], np.float32
            )
            if shares.min() < 1:
                offered[depth] = emit.op("Mul", offered[depth], shares[:, None])
    for depth, level in enumerate(levels[1:], 1):
        above = gathered(gains, [*[hierarchy.parents[label] for label in level], []], False)
        gains[depth] = emit.op("Min", gains[depth], above)
    is_on = emit.op(
        "Greater",
        emit.op("Concat", *[gains[d] for d in range(len(levels))], axis=0),
        np.zeros((), np.float32),
    )
    starts = np.cumsum([0, *[len(level) + 1 for level in levels]])
    return emit.op(
        "Gather", is_on, indices(*[starts[places[label][0]] + places[label][1] for label in rows])
    )
