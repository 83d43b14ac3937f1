"""The circuit in which a repair is worked out, and the numbers that it starts from.

The rules' own numbers are worked out first, as everywhere else. The repair is then a circuit of
its own in float64, so that its rounding stays below that of the outputs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import FLOATS, Column
from onnx_ski.circuit.theory import Place
from onnx_ski.constraints.arithmetic import Arithmetic
from onnx_ski.constraints.columns import picked
from onnx_ski.constraints.linear import Linear, is_plain
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.lowering.readings import Sources
from onnx_ski.tasks.task import Guarding

HUGE = 1e30

Point = dict[Place, Node]


class Moved(NamedTuple):
    """What a group of guarantees does to the values that it reads."""

    point: Point
    # Where the host's own values stay, and where the guarantees leave any answer.
    is_kept: Node
    is_possible: Node


class Operands:
    """`blocks` are the heads' values, each [columns, answers].

    `flat` gives one of the rules' blocks a column for each answer.
    """

    def __init__(
        self,
        guardings: Sequence[Guarding],
        linears: Sequence[Linear],
        widths: Sequence[int],
        blocks: Sequence[str],
        flat: Callable[[str], str],
    ) -> None:
        first = guardings[0]
        self.emit, self.theory, self.rules = first.emit, first.theory, first.builder
        self.circuit = Builder()
        self.circuit.precision = _precision(guardings, linears)
        narrowest = min(["float32", *[g.narrowest for g in guardings]], key=FLOATS.index)
        self.arithmetic = Arithmetic(self.circuit, narrowest)
        self._widths: dict[str, int] = {}
        # The values as the host gives them, and as finite numbers to start from.
        self.own: Point = {}
        self.values: Point = {}
        # For each head that guarantees read: which columns, and a block of just those.
        self.picked: dict[int, tuple[list[int], str]] = {}
        read = sorted({place for linear in linears for place in linear.factors})
        limit = min(HUGE, float(np.finfo(narrowest).max) / 16)
        for head in dict.fromkeys(place.head for place in read):
            places, dtype = [p for p in read if p.head == head], guardings[head].dtype
            columns = [place.column for place in places]
            block = picked(self.emit, blocks[head], columns, widths[head])
            finite = self.emit.instead_of_nan(self.emit.clip(block, -limit, limit, dtype), 0, dtype)
            self.picked[head] = columns, block
            self.own.update(zip(places, self.read(block, len(places), dtype)))
            self.values.update(zip(places, self.read(finite, len(places), dtype)))
        self._anchor: Column = self.circuit.data[self.own[read[0]]]
        # For each of the rules' numbers, the same in this circuit.
        self.given = self._numbers(first, linears, flat)

    def _numbers(
        self, guarding: Guarding, linears: Sequence[Linear], flat: Callable[[str], str]
    ) -> dict[Node, Node]:
        rules, numbers = self.rules, list[Node]()
        for linear in linears:
            numbers += [rules.as_number(linear.holds), linear.bound, *linear.factors.values()]
        given = {n: self.circuit.constant(v) for n in numbers if (v := rules.value(n)) is not None}
        if varying := [node for node in dict.fromkeys(numbers) if node not in given]:
            (block,) = guarding.lower([(varying, rules.precision)])
            given.update(zip(varying, self.read(flat(block), len(varying), rules.precision)))
        return given

    def holds(self, linear: Linear) -> Node:
        if linear.holds == TRUE:
            return TRUE
        return self.circuit.as_truth(self.given[self.rules.as_number(linear.holds)])

    def read(self, block: str, count: int, dtype: str) -> list[Node]:
        """Each block is cast by itself, as lowering would first copy them all into one."""
        circuit = self.circuit
        block = self.emit.cast(block, dtype, circuit.precision)
        self._widths[block] = count
        columns = [Column(block, row, circuit.precision) for row in range(count)]
        return [circuit.node("column", (), column) for column in columns]

    def lower(self, outputs: Sequence[tuple[Sequence[Node], str]]) -> list[str]:
        sources = Sources(self._anchor, self._widths, blocks=frozenset(self._widths))
        return lower_crisp(self.emit, self.circuit.frozen(), outputs, sources).blocks


def _precision(guardings: Sequence[Guarding], linears: Sequence[Linear]) -> str:
    rules = guardings[0].builder
    # Orderings and bounds are met by picking among values, which rounds nothing.
    is_picked = all(is_plain(rules, x) and not (x.is_strict or x.is_equality) for x in linears)
    types = ["float32" if is_picked else "float64", rules.precision, *[g.dtype for g in guardings]]
    return max(types, key=FLOATS.index)
