"""Moves a regression's values to a near point that the linear guarantees allow."""

from collections.abc import Callable, Sequence

from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints import nearness
from onnx_ski.constraints.columns import put_back
from onnx_ski.constraints.elimination import Row
from onnx_ski.constraints.linear import with_bounds
from onnx_ski.constraints.operands import HUGE, Moved, Operands, Point
from onnx_ski.constraints.relations import connected
from onnx_ski.constraints.system import System
from onnx_ski.constraints.varying import has_varying_factors, projected
from onnx_ski.tasks.task import Guarding

# Systems share their matrices up to this many rows, past which the zeros cost more than nodes do.
_SHARED_ROWS = 96


class Repair:
    """`blocks` are the heads' values, each [columns, answers].

    `flat` gives one of the rules' blocks a column for each answer.
    """

    def __init__(
        self,
        guardings: Sequence[Guarding],
        widths: list[int],
        blocks: Sequence[str],
        flat: Callable[[str], str],
    ) -> None:
        self.guardings, self.widths, self.blocks = guardings, widths, blocks
        linears = with_bounds(guardings, widths)
        self.operands = operands = Operands(guardings, linears, widths, blocks, flat)
        self.moves: list[Moved] = []
        systems, unsolved = list[System](), list[list[Row]]()
        for group in connected(linears, lambda linear: linear.factors):
            if any(has_varying_factors(operands, linear) for linear in group):
                self.moves.append(projected(operands, group))
            else:
                systems.append(System(operands, group, unsolved))
        solved = _solved(operands, unsolved)
        self.moves += [system.moved(solved) for system in systems]

    def repaired(self) -> list[str]:
        operands, emit, found = self.operands, self.operands.emit, list(self.blocks)
        moves, wanted = {place: move for move in self.moves for place in move.point}, []
        for head, (columns, _) in operands.picked.items():
            places = [Place(head, column) for column in columns]
            kept = [moves[place].is_kept for place in places]
            wanted.append((kept if len(set(kept)) > 1 else kept[:1], "bool"))
            values = [self._rounded(moves[place].point[place]) for place in places]
            wanted.append((values, self.guardings[head].dtype))
        lowered = iter(operands.lower(wanted))
        for head, (columns, own) in operands.picked.items():
            new = emit.op("Where", next(lowered), own, next(lowered))
            found[head] = put_back(emit, new, columns, found[head], self.widths[head])
        return found

    def _rounded(self, value: Node) -> Node:
        """Values keep their order only if all are rounded alike, so heads of two types need it."""
        is_alike = len({guarding.narrowest for guarding in self.guardings}) == 1
        return value if is_alike else self.operands.arithmetic.rounded(value)

    def possible(self) -> str:
        """Give a block that is false where the guarantees allow no values."""
        is_possible = self.operands.circuit.all_of(move.is_possible for move in self.moves)
        return self.operands.lower([([is_possible], "bool")])[0]


def _batches(systems: Sequence[list[Row]]) -> list[list[list[Row]]]:
    batches: list[list[list[Row]]] = []
    for system in systems:
        if not batches or sum(map(len, batches[-1])) + len(system) > _SHARED_ROWS:
            batches.append([])
        batches[-1].append(system)
    return batches


def _solved(operands: Operands, systems: Sequence[list[Row]]) -> list[Point]:
    circuit, emit, values = operands.circuit, operands.emit, operands.values
    batches, found = _batches(systems), list[Point]()
    rows = [[row for system in batch for row in system] for batch in batches]
    rooms = [[circuit.total(operands.arithmetic.room(row, values)) for row in own] for own in rows]
    blocks = operands.lower([(own, "float32") for own in rooms]) if systems else []
    for batch, own, block in zip(batches, rows, blocks):
        if any(row.bound.keys() - {None} for row in own):
            # A row that is off has infinite room, or NaN if that is why it is off.
            block = emit.instead_of_nan(emit.clip(block, -HUGE, HUGE, "float32"), 0, "float32")
        places, block = nearness.steps_toward(emit, batch, block)
        steps = operands.read(block, sum(map(len, places)), "float32")
        for system in places:
            found.append({p: circuit.total([values[p], steps[row]]) for p, row in system.items()})
    return found
