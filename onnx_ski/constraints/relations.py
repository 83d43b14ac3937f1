"""Reads the guarantees that tie a classifier's answers together, and parts them into groups."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE, TRUE
from onnx_ski.circuit.operations import SHIFTS, Node, Stage
from onnx_ski.circuit.theory import REQUIREMENTS, Rule, Theory
from onnx_ski.constraints.diagram import Diagrams
from onnx_ski.tasks.task import Task

T = TypeVar("T")


class Variable(NamedTuple):
    """One part of an answer: a separate label, or which class an exclusive head gives."""

    head: int
    # None for a head's one class.
    column: int | None
    size: int

    def order(self) -> tuple[int, int]:
        return self.head, self.column or 0


class Relation(NamedTuple):
    rule: Rule
    # A truth that must not hold, and the parts of the answer that it reads, each at some offset.
    broken: Node
    reads: frozenset[tuple[Variable, int]]

    @property
    def variables(self) -> set[Variable]:
        return {variable for variable, _ in self.reads}


def connected(items: Sequence[T], keys: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Group items that share a key, directly or through others."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while leaders.setdefault(key, key) != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    for index, item in enumerate(items):
        for key in keys(item):
            leaders[leader(("key", key))] = leader(index)
    groups: dict[Hashable, list[T]] = {}
    for index, item in enumerate(items):
        groups.setdefault(leader(index), []).append(item)
    return list(groups.values())


class Relations:
    def __init__(self, circuit: Builder, theory: Theory, tasks: Sequence[Task]) -> None:
        self.circuit, self.theory, self.tasks = circuit, theory, tasks
        self._reads: dict[Node, frozenset[tuple[Variable, int]]] = {}
        self.all = [self._relation(rule) for rule in theory.rules if theory.is_relation(rule)]
        self._on_inputs: dict[Variable, list[Rule]] = {}
        for rule in theory.of_kind("always", "never"):
            if rule.value is None and not theory.is_relation(rule):
                self._on_inputs.setdefault(self.literal(rule.label or "")[0], []).append(rule)

    def groups(self) -> list[list[Relation]]:
        return connected(self.all, lambda relation: relation.variables)

    def on_inputs(self, group: Sequence[Relation]) -> list[Relation]:
        """Give the other guarantees about a group's variables, in the same form."""
        variables = sorted(
            {v for relation in group for v in relation.variables}, key=Variable.order
        )
        return [self._relation(rule) for v in variables for rule in self._on_inputs.get(v, ())]

    def _relation(self, rule: Rule) -> Relation:
        broken = self._broken(rule)
        return Relation(rule, broken, self._read_by(broken))

    def _broken(self, rule: Rule) -> Node:
        circuit = self.circuit
        if rule.kind in REQUIREMENTS:
            return circuit.unless(rule.holds, TRUE if rule.value is None else rule.value)
        given = circuit.node("predicted", (), rule.label)
        return circuit.all_of(
            [rule.holds, given if rule.kind == "never" else circuit.negate(given)]
        )

    def literal(self, label: str) -> tuple[Variable, int]:
        """Give the variable that a class belongs to, and its value when the class is given."""
        head, column = self.theory.places[label]
        task = self.tasks[head]
        if task.gives_one:
            return Variable(head, None, task.classes.count), column
        return Variable(head, column, 2), 1

    def _is_given(self, node: Node) -> bool:
        """Whether the inputs and the scores settle a node, whatever the answers."""
        return self.circuit.type(node).stage < Stage.ANSWERS

    def _read_by(self, node: Node) -> frozenset[tuple[Variable, int]]:
        circuit = self.circuit
        if self._is_given(node):
            return frozenset()
        if circuit.ops[node] == "predicted":
            return frozenset([(self.literal(circuit.data[node])[0], 0)])
        if node not in self._reads:
            shift = SHIFTS.get(circuit.ops[node], 0)
            self._reads[node] = frozenset(
                [
                    (v, offset + shift)
                    for arg in circuit.args[node]
                    for v, offset in self._read_by(arg)
                ]
            )
        return self._reads[node]

    def expanded(
        self, store: Diagrams, relation: Relation, levels: Mapping[tuple[Variable, int], float]
    ) -> int:
        """Decide a relation by the answers. Each leaf holds where it is then broken, as a node."""
        circuit, known = self.circuit, dict[tuple[Node, int], int]()

        def leaf(node: Node) -> int:
            return store.leaf(("node", node))

        def visit(node: Node, offset: int) -> int:
            op, args = circuit.ops[node], circuit.args[node]
            if self._is_given(node):
                return leaf(node)
            if op == "predicted":
                variable, value = self.literal(circuit.data[node])
                children = [leaf(TRUE if v == value else FALSE) for v in range(variable.size)]
                return store.decision(levels[variable, offset], children)
            if (node, offset) not in known:
                parts = [visit(arg, offset + SHIFTS.get(op, 0)) for arg in args]

                def joined(*diagrams: int) -> int:
                    return store.combined(
                        lambda *leaves: leaf(circuit.rebuilt(node, [n for _, n in leaves])),
                        *diagrams,
                    )

                is_chain = op in ("and", "or", "sum")
                known[node, offset] = (
                    reduce(joined, sorted(parts, key=store.levels.__getitem__, reverse=True))
                    if is_chain
                    else joined(*parts)
                )
            return known[node, offset]

        return visit(relation.broken, 0)

    def implication(self, relation: Relation) -> tuple[Variable, Variable] | None:
        """Give the two labels, if a relation says just that the first needs the second."""
        if len(relation.reads) != 2 or any(
            offset or v.column is None for v, offset in relation.reads
        ):
            return None
        store, pair = Diagrams(), sorted(relation.reads)
        diagram = self.expanded(store, relation, {read: level for level, read in enumerate(pair)})
        table = [
            store.below[store.child(store.child(diagram, 0, a), 1, b)][0][1]
            for a in (0, 1)
            for b in (0, 1)
        ]
        orders = {
            (FALSE, FALSE, TRUE, FALSE): (pair[0][0], pair[1][0]),
            (FALSE, TRUE, FALSE, FALSE): (pair[1][0], pair[0][0]),
        }
        return orders.get(tuple(table))
