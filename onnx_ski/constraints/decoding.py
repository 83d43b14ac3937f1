"""Serves the most probable answer that the relations allow, and moves as few logits as it can."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Node
from onnx_ski.constraints import chain, hierarchy, max_sum
from onnx_ski.constraints.hierarchy import Hierarchy
from onnx_ski.constraints.logits import Lead, Logits, Side, joined, number
from onnx_ski.constraints.parts import Parts
from onnx_ski.constraints.relations import Variable
from onnx_ski.constraints.stages import Condition, Stage
from onnx_ski.graph.emitter import Emitter, indices

# Any change costs at least this, so that an answer which is allowed stays, even at a tie.
_LEAST_COST = number(1e-30)
_INFINITE = number(1e30)
_ZERO, _INF = number(0), number(math.inf)


class _Costs(NamedTuple):
    block: str
    # The row of each variable's values, and a row of zeros.
    rows: dict[Variable | Condition, Sequence[int]]
    zero: int
    margins: str
    leads: dict[Variable, Lead]


class Decoder:
    """Works on blocks of [rows, answers], in which positions count as more answers."""

    def __init__(self, sides: Sequence[Side], logits: Sequence[str], has_positions: bool) -> None:
        self.sides, self.has_positions, self._shaped = sides, has_positions, logits[0]
        self.emit: Emitter = sides[0].guarding.emit
        self.circuit: Builder = sides[0].guarding.builder
        # Unless a node stops it, onnxruntime moves the Transpose that made a block past the first
        # few operators, and then has to repeat it on each of their results.
        self.logits = Logits(sides, [self.emit.op("Flatten", block) for block in logits])
        # Blocks that are false where some group allows no answer.
        self.possible: list[str] = []

    def decode(self, parts: Parts) -> list[str]:
        if parts.hierarchies:
            self._hierarchies(parts.hierarchies)
        if parts.diagrams:
            self._diagrams(parts.diagrams)
        for one in parts.chains:
            self._chain(one)
        return [self._unflat(block) for block in self.logits.blocks]

    def _flat(self, block: str) -> str:
        return self.emit.reshape(block, 0, -1) if self.has_positions else block

    def _unflat(self, block: str) -> str:
        if not self.has_positions:
            return block
        emit = self.emit
        shape = emit.slice(emit.op("Shape", self._shaped), 1, 3, 0)
        return emit.op("Reshape", block, emit.op("Concat", indices(-1), shape, axis=0))

    def _for_each_answer(self, block: str) -> str:
        if self.has_positions:
            block = self.emit.spread(block, self.emit.slice(self._shaped, 0, 1, 0))
        return self._flat(block)

    def _truths(self, nodes: Sequence[Node]) -> str:
        return self._for_each_answer(self.sides[0].guarding.lower([(nodes, "bool")])[0])

    def _forbidden(self, variable: Variable | Condition) -> list[Node]:
        """For each of a variable's values, where the inputs rule it out."""
        if isinstance(variable, Condition):
            return [variable.truth, self.circuit.negate(variable.truth)]
        side = self.sides[variable.head]
        if variable.column is None:
            return side.barred
        return [side.forced[variable.column], side.barred[variable.column]]

    def _ceiling(self, sizes: str) -> str:
        """Stand in for infinity with more than all else together, so that small costs count."""
        emit = self.emit
        finite = emit.op("Where", emit.op("Less", sizes, _INFINITE), sizes, _ZERO)
        total = emit.reduce("ReduceSum", finite, [0], keep=True)
        return emit.op("Add", emit.op("Add", total, total), number(1))

    def _hierarchies(self, trees: Sequence[Hierarchy]) -> None:
        emit, trees = self.emit, [*trees, self._strays(trees)]
        whole = Hierarchy({label: own for tree in trees for label, own in tree.parents.items()})
        labels = sorted(whole.parents)
        margins, is_possible = self.logits.margins(labels), None
        ceiling = self._ceiling(emit.op("Abs", margins))
        gains = emit.op("Max", emit.op("Min", margins, ceiling), emit.op("Neg", ceiling))
        forced, barred = zip(*map(self._forbidden, labels))
        if set(forced + barred) != {FALSE}:
            free = {v: truth for tree in trees for v, truth in self._is_possible(tree).items()}
            is_possible = self._truths([free[label] for label in labels])
            gains = emit.op("Where", self._truths(barred), -_INF, gains)
            gains = emit.op("Where", self._truths(forced), _INF, gains)
            self.possible.append(is_possible)
        is_on = hierarchy.switched_on(emit, whole, gains, labels)
        self.logits.switch(labels, margins, is_on, is_possible)

    def _strays(self, trees: Sequence[Hierarchy]) -> Hierarchy:
        """Take a head's few other labels along unchanged, which is faster than parting them."""
        related, strays = {label for tree in trees for label in tree.parents}, list[Variable]()
        for head in sorted({label.head for label in related}):
            every = [Variable(head, column, 2) for column in range(self.sides[head].task.width)]
            others = [label for label in every if label not in related]
            strays += others if 4 * len(others) < len(every) else []
        return Hierarchy({label: [] for label in strays})

    def _is_possible(self, tree: Hierarchy) -> dict[Variable, Node]:
        """A tree has an answer unless the inputs bar a label above one that they force."""
        circuit, children = self.circuit, tree.children()
        needed, clashes = dict[Variable, Node](), []
        for label in reversed(tree.parents):
            forced, barred = self._forbidden(label)
            needed[label] = circuit.any_of([forced, *[needed[child] for child in children[label]]])
            clashes.append(circuit.all_of([needed[label], barred]))
        return dict.fromkeys(needed, circuit.negate(circuit.any_of(clashes)))

    def _costs(self, variables: Sequence[Variable | Condition]) -> _Costs:
        emit, logits = self.emit, self.logits
        answers = sorted((v for v in variables if isinstance(v, Variable)), key=Variable.order)
        switches = [variable for variable in answers if logits.is_switch(variable)]
        leads = {v: logits.lead(v) for v in answers if not logits.is_switch(v)}
        conditions = [variable for variable in variables if isinstance(variable, Condition)]
        blocks, margins = [], ""
        if switches:
            margins = logits.margins(switches)
            blocks += [emit.op("Relu", x) for x in (margins, emit.op("Sub", _LEAST_COST, margins))]
        for finite, top, is_own in leads.values():
            least = emit.op("Where", is_own, _ZERO, _LEAST_COST)
            blocks.append(emit.op("Add", emit.op("Sub", top, finite), least))
        rows: dict[Variable | Condition, Sequence[int]] = {
            switch: (row, len(switches) + row) for row, switch in enumerate(switches)
        }
        count = 2 * len(switches)
        for variable in list[Variable | Condition]([*leads, *conditions]):
            rows[variable], count = range(count, count + variable.size), count + variable.size
        block = joined(emit, blocks)
        block = emit.op("Min", block, self._ceiling(block))
        block = emit.pad(block, [0, 0], [2 * len(conditions) + 1, 0])
        forbidden = [FALSE] * (count + 1)
        for variable, own in rows.items():
            for row, truth in zip(own, self._forbidden(variable)):
                forbidden[row] = truth
        if set(forbidden) != {FALSE}:
            block = emit.op("Where", self._truths(forbidden), _INF, block)
        return _Costs(block, rows, count, margins, leads)

    def _settle(
        self, costs: _Costs, variables: list[Variable], values: str, is_possible: str
    ) -> None:
        """Move the logits to give these values. The variables are in the order of their heads."""
        emit, logits = self.emit, self.logits
        self.possible.append(is_possible)
        if places := [place for place, v in enumerate(variables) if logits.is_switch(v)]:
            own, allowed = [
                emit.op("Gather", x, indices(*places)) if costs.leads else x
                for x in (values, is_possible)
            ]
            is_on = emit.op("Greater", own, number(0.5))
            logits.switch([variables[place] for place in places], costs.margins, is_on, allowed)
        for variable, lead in costs.leads.items():
            place = variables.index(variable)
            value, allowed = [emit.slice(x, place, place + 1, 0) for x in (values, is_possible)]
            logits.choose(variable, lead, value, allowed)

    def _diagrams(self, groups: Sequence[Sequence[Stage]]) -> None:
        variables = [v for stages in groups for stage in stages for v in stage.variables]
        costs = self._costs(list(dict.fromkeys(variables)))
        found = max_sum.cheapest(self.emit, groups, costs.block, costs.rows, costs.zero)
        self._settle(costs, *found)

    def _chain(self, one: chain.Chain) -> None:
        emit, costs = self.emit, self._costs(one.variables)
        rows = [
            [costs.rows[v][value] for v, value in zip(one.variables, symbol)]
            for symbol in one.symbols.tolist()
        ]
        joint = self._unflat(max_sum.joint_costs(emit, costs.block, rows, costs.zero))
        (barred,) = self.sides[0].guarding.lower([(one.barring, "bool")])
        symbols, is_possible = chain.cheapest_sequence(emit, one, joint, barred)
        strides, sizes = max_sum.strides_of(one.variables), [v.size for v in one.variables]
        values = max_sum.digits(emit, self._flat(symbols), strides, sizes)
        is_possible = emit.spread(self._for_each_answer(is_possible), values)
        self._settle(costs, one.variables, values, is_possible)
