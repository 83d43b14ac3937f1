"""Orders rows into few groups, each of which one ONNX operator computes at once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from onnx_ski.lowering.kernels import REDUCTIONS
from onnx_ski.lowering.rows import Rows
from onnx_ski.rules.circuit import Node

Operands = dict[Node, tuple[Node, ...]]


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
    op = rows.ops[node]
    if op in REDUCTIONS:
        return op, len(args) if op == "sum" else 0
    # Operands that do not vary are one column wide, so they cannot share a block with the rest.
    return op, *[rows.ops[arg] == "constant" or rows.varies(arg) + 2 for arg in args]


def groups(rows: Rows, operands: Operands) -> Iterator[list[Node]]:
    """Yield groups of like nodes, each after all that it reads.

    The kind of node with the longest way to go runs first and takes along every ready node
    of its kind. The others wait, and gather company while they do.
    """
    height = dict.fromkeys(operands, 0)
    readers: dict[Node, list[Node]] = defaultdict(list)
    waiting: dict[Node, int] = {}
    for node in reversed(operands):
        above = height[node] + 1
        pending = [arg for arg in operands[node] if operands[arg]]
        waiting[node] = len(pending)
        for arg in pending:
            readers[arg].append(node)
            if height[arg] < above:
                height[arg] = above
    ready: dict[Hashable, list[Node]] = defaultdict(list)
    urgency: dict[Hashable, int] = defaultdict(int)

    def release(node: Node) -> None:
        kind = _kind(rows, node, operands[node])
        ready[kind].append(node)
        urgency[kind] = max(urgency[kind], height[node])

    for node, args in operands.items():
        if args and not waiting[node]:
            release(node)
    while ready:
        kind = max(urgency, key=urgency.__getitem__)
        del urgency[kind]
        group = ready.pop(kind)
        yield from _by_fan_in(group, operands) if rows.ops[group[0]] in ("min", "max") else [group]
        for node in group:
            for reader in readers.pop(node, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    release(reader)


def _by_fan_in(group: list[Node], operands: Operands) -> Iterator[list[Node]]:
    """A narrow min is padded by repeating an operand. Split where that wastes too much."""
    by_width: dict[int, list[Node]] = defaultdict(list)
    for node in group:
        by_width[len(operands[node])].append(node)
    part: list[Node] = []
    for width in sorted(by_width, reverse=True):
        if part and (len(operands[part[0]]) - width) * len(by_width[width]) > 32:
            yield part
            part = []
        part += by_width[width]
    yield part
