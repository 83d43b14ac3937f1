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

from onnx_ski.constraints.logits import number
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
    emit: Emitter, hierarchy: Hierarchy, margins: str, labels: Sequence[Variable]
) -> str:
    """Give which labels are on. `labels` says what each row of `margins`, and of that, is."""
    levels, children = hierarchy.levels(), hierarchy.children()
    own = _Rows(emit)
    own.add(margins, labels)
    # A row that gains nothing pads the lists of children, and stands in for those of a leaf.
    zeros = emit.spread(np.zeros((), np.float32), emit.slice(margins, 0, 1, 0))
    offered, gains = _Rows(emit, zeros), []
    for level in reversed(levels):
        gain = own.gather([[label] for label in level])
        if busy := [label for label in level if children[label]]:
            sums = _Rows(emit, zeros)
            for alike in _by_length(busy, children):
                sums.add(offered.gather([children[label] for label in alike], "ReduceSum"), alike)
            gain = emit.op("Add", gain, sums.gather([[v] * bool(children[v]) for v in level]))
        gains.append(gain)
        if level is not levels[0]:
            offer = emit.op("Relu", gain)
            counts = np.array([[len(hierarchy.parents[label])] for label in level], np.float32)
            offered.add(emit.op("Div", offer, counts) if counts.max() > 1 else offer, level)
    settled = _Rows(emit)
    for level, gain in zip(levels, reversed(gains)):
        if level is not levels[0]:
            above = settled.gather([hierarchy.parents[label] for label in level], "ReduceMin")
            gain = emit.op("Min", gain, above)
        settled.add(gain, level)
    block, rows = settled.pool(labels)
    is_on = emit.op("Greater", block, number(0))
    return emit.op("Gather", is_on, indices(*[rows[label] for label in labels]))


def _by_length(
    labels: Sequence[Variable], lists: Mapping[Variable, list[Variable]]
) -> list[list[Variable]]:
    """Part labels where padding their lists to one length would waste too much."""
    ordered = sorted(labels, key=lambda label: -len(lists[label]))
    parts = [ordered[:1]]
    for done, label in enumerate(ordered[1:], 1):
        waste = (len(lists[parts[-1][0]]) - len(lists[label])) * (len(ordered) - done)
        is_much_shorter = 2 * len(lists[label]) <= len(lists[parts[-1][0]])
        if waste > _SPARE_ROWS and is_much_shorter:
            parts.append([])
        parts[-1].append(label)
    return parts


class _Rows:
    """A row for each label, in several blocks. Lists are padded with `zeros`, or by repeats."""

    def __init__(self, emit: Emitter, zeros: str = "") -> None:
        self.emit, self.zeros = emit, zeros
        self._labels: dict[str, Sequence[Variable]] = {}
        self._blocks: dict[Variable, str] = {}
        self._pools: dict[tuple[str, ...], str] = {}

    def add(self, block: str, labels: Sequence[Variable]) -> None:
        self._labels[block] = labels
        self._blocks.update(dict.fromkeys(labels, block))

    def pool(self, labels: Iterable[Variable]) -> tuple[str, dict[Variable, int]]:
        """Give one block that has these labels and ends in any zeros, and each label's row."""
        needed = {self._blocks[label] for label in labels}
        blocks = [block for block in self._labels if block in needed]
        listed = [label for block in blocks for label in self._labels[block]]
        parts = (*blocks, self.zeros) if self.zeros else tuple(blocks)
        if parts not in self._pools:
            self._pools[parts] = self.emit.op("Concat", *parts, axis=0) if parts[1:] else parts[0]
        return self._pools[parts], {label: row for row, label in enumerate(listed)}

    def gather(self, lists: Sequence[Sequence[Variable]], reduction: str = "") -> str:
        block, rows = self.pool(label for own in lists for label in own)
        found = np.empty((len(lists), max(map(len, lists))), np.int64)
        for padded, own in zip(found, lists):
            padded[:] = len(rows) if self.zeros else rows[own[0]]
            padded[: len(own)] = [rows[label] for label in own]
        if found.shape[1] == 1:
            return self.emit.op("Gather", block, found[:, 0])
        return self.emit.reduce(reduction, self.emit.op("Gather", block, found), [1])
