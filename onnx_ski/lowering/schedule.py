"""Orders rows into few groups, each of which one ONNX operator computes at once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from onnx_ski.circuit.operations import Node
from onnx_ski.lowering.kernels import REDUCTIONS
from onnx_ski.lowering.rows import Rows

Operands = dict[Node, tuple[Node, ...]]
Edges = dict[Node, list[Node]]


def flattened(rows: Rows, roots: Sequence[Node]) -> Operands:
    """Give each needed node its operands, with a min inside a min dissolved, and so for max.

    A shared inner node stays, since dissolving it would repeat its work.
    """
    nodes = rows.reachable(roots)
    uses = Counter([operand for node in nodes for operand in rows.args[node]])
    uses.update(roots)
    operands: Operands = {}
    for node in nodes:
        op, args = rows.ops[node], rows.args[node]
        if op in ("min", "max", "least", "greatest"):
            inner = [operands.pop(a) if rows.ops[a] == op and uses[a] == 1 else (a,) for a in args]
            args = tuple([operand for part in inner for operand in part])
        operands[node] = args
    return operands


def _kind(rows: Rows, node: Node, args: tuple[Node, ...]) -> Hashable:
    """Nodes are alike if their operands, slot by slot, have the same type and extent."""
    op, dtypes, extents = rows.ops[node], rows.dtypes, rows.extents
    if op in REDUCTIONS:
        return op, dtypes[node], extents[node], len(args) if op == "sum" else 0
    data = None if op == "affine" else rows.data[node]
    return op, data, *[(dtypes[arg], extents[arg]) for arg in args]


def schedule(rows: Rows, operands: Operands, is_late: bool) -> list[list[Node]]:
    """List groups of like nodes, each after all that it reads.

    A node with time to spare joins the first group that can take it or, if `is_late`, the last.
    """
    needs = {
        node: [arg for arg in args if operands[arg]] for node, args in operands.items() if args
    }
    readers: dict[Node, list[Node]] = {node: [] for node in needs}
    for node, args in needs.items():
        for arg in args:
            readers[arg].append(node)
    kinds = {node: _kind(rows, node, operands[node]) for node in needs}
    if is_late:
        found = list(_greedy(list(reversed(needs)), readers, needs, kinds))[::-1]
    else:
        found = list(_greedy(list(needs), needs, readers, kinds))
    return [
        part
        for group in found
        for part in (
            _by_fan_in(group, operands) if rows.ops[group[0]] in ("min", "max") else [group]
        )
    ]


def _greedy(
    order: list[Node], before: Edges, after: Edges, kinds: dict[Node, Hashable]
) -> Iterator[list[Node]]:
    """The kind of node with the longest way to go runs next, and takes along all that are ready."""
    height = dict.fromkeys(order, 0)
    for node in reversed(order):
        above = height[node] + 1
        for other in before[node]:
            if height[other] < above:
                height[other] = above
    waiting = {node: len(before[node]) for node in order}
    ready: dict[Hashable, list[Node]] = defaultdict(list)
    urgency: dict[Hashable, int] = defaultdict(int)
    released = [node for node in order if not waiting[node]]
    while released or ready:
        for node in released:
            kind = kinds[node]
            ready[kind].append(node)
            if urgency[kind] < height[node]:
                urgency[kind] = height[node]
        kind = max(urgency, key=urgency.__getitem__)
        del urgency[kind]
        group, released = ready.pop(kind), []
        yield group
        for node in group:
            for other in after[node]:
                waiting[other] -= 1
                if not waiting[other]:
                    released.append(other)


def _by_fan_in(group: list[Node], operands: Operands) -> Iterator[list[Node]]:
    """A narrow min is padded by repeating an operand. Split where that adds over a quarter."""
    by_width: dict[int, list[Node]] = defaultdict(list)
    for node in group:
        by_width[len(operands[node])].append(node)
    part: list[Node] = []
    for width in sorted(by_width, reverse=True):
        count = len(by_width[width])
        if part and (len(operands[part[0]]) - width) * count > max(32, width * count // 4):
            yield part
            part = []
        part += by_width[width]
    yield part
