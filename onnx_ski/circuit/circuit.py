"""One DAG of typed operations, which no later stage can change.

A node is an index, and its operands have smaller indices, so index order is evaluation order.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_ski.circuit.operations import HEAD_AXIS, OPERATIONS, Array, Kind, Node, Stage, Type
from onnx_ski.circuit.schema import TEXT


class Dag:
    """Nodes as parallel sequences: an operation, its operands, and data such as a constant."""

    ops: Sequence[str]
    args: Sequence[tuple[Node, ...]]
    data: Sequence[Any]
    # The predicate that each node was made for, which names it in a model viewer.
    owners: Sequence[str]

    def value(self, node: Node) -> float | None:
        """Give a constant's value, and None for any other node."""
        return self.data[node] if self.ops[node] == "constant" else None

    def reachable(self, roots: Iterable[Node]) -> list[Node]:
        """List the roots and all that they read, in evaluation order."""
        args, seen = self.args, set(roots)
        frontier = seen
        while frontier:
            frontier = {operand for node in frontier for operand in args[node]} - seen
            seen |= frontier
        return sorted(seen)

    def leaves(self, op: str, *roots: Node) -> list[Any]:
        """List the data of the nodes of one operation that these roots read."""
        return [self.data[node] for node in self.reachable(roots) if self.ops[node] == op]


TRUE, FALSE = 0, 1


@dataclass(frozen=True, eq=False)
class Circuit(Dag):
    ops: tuple[str, ...]
    args: tuple[tuple[Node, ...], ...]
    data: tuple[Any, ...]
    owners: tuple[str, ...]
    types: tuple[Type, ...]
    # The arrays that `find` and `entry` name.
    tables: Mapping[str, Array]
    # The type of all crisp arithmetic, so that guards and reports round alike.
    precision: str


class Malformed(Exception):
    """A circuit breaks its own rules: a fault of the compiler, or of a damaged record."""


def verified_types(dag: Dag, tables: Mapping[str, Array], known: Sequence[Type]) -> list[Type]:
    """Check each node after the `known` ones against its operation, and work out its type."""
    types = list[Type]()
    results: dict[tuple[Any, ...], Type] = {}
    start = len(known)
    for op, args, data in zip(dag.ops[start:], dag.args[start:], dag.data[start:]):
        if args and not 0 <= min(args) <= max(args) < start + len(types):
            raise Malformed(f"'{op}' reads a node that does not come before it")
        operands = [known[arg] if arg < start else types[arg - start] for arg in args]
        detail = data if op in ("column", "entry") else None
        key = (op, detail, *map(id, operands))
        if key not in results:
            results[key] = _type(op, operands, data, tables)
        types.append(results[key])
    return types


_SHARED: dict[Type, Type] = {}


def _type(op: str, operands: list[Type], data: Any, tables: Mapping[str, Array]) -> Type:
    operation = OPERATIONS[op]
    takes = operation.takes
    if takes[1:] == (...,):
        takes = takes[:1] * max(1, len(operands))
    if len(takes) != len(operands) or any(t.kind not in kinds for t, kinds in zip(operands, takes)):
        raise Malformed(f"'{op}' cannot take {[operand.kind for operand in operands]}")
    axes = frozenset[str]().union(*[operand.axes for operand in operands])
    may_be_missing = operation.stage == Stage.SCORES or any(t.may_be_missing for t in operands)
    kind: Kind | None = operation.gives
    if op == "column":
        kind = "text" if data.dtype == TEXT else "number"
        axes = frozenset([data.tensor] if data.along else [])
        may_be_missing = data.dtype == TEXT or "float" in data.dtype
    elif op == "entry":
        kinds: dict[str, Kind] = {"b": "truth", "i": "index", "f": "number"}
        kind = kinds[tables[data].dtype.kind]
    elif op in ("present", "somewhere"):
        axes = frozenset([HEAD_AXIS] if op == "present" else [])
    stage = max([operation.stage, *[operand.stage for operand in operands]])
    found = Type(kind or "number", axes, may_be_missing, stage)
    # Equal types are one object, so that the loop above can tell them by identity.
    return _SHARED.setdefault(found, found)
