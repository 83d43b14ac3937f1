"""Compiled rules: a circuit, and what each clause says in it. This is what a model saves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.operations import Node, Stage
from onnx_ski.circuit.schema import Column, Schema
from onnx_ski.errors import RuleError
from onnx_ski.source import Source

RuleKind = Literal[
    "learned", "weighted", "always", "never", "floor", "ceiling", "linear", "at_most", "at_least"
]
# The kinds whose `value` is a truth about the answers, which must hold wherever the rule does.
REQUIREMENTS = ("linear", "at_most", "at_least")
GUARANTEED = ("always", "never", "floor", "ceiling", *REQUIREMENTS)


class Written(NamedTuple):
    """Where a clause stands in the text, and what its head is."""

    line: int
    start: int
    end: int
    name: str
    weight: float | None = None
    is_fact: bool = False


class Rule(NamedTuple):
    """What one clause says of one class, or of one value. With no label, of every value."""

    clause: Written
    kind: RuleKind
    label: str | None
    value: Node | None
    holds: Node
    # The same as `holds`, but in a decision list it also needs every earlier clause to fail.
    decides: Node
    # The same as `holds`, but only where it would hold whatever the missing values were.
    outright: Node


class Place(NamedTuple):
    head: int
    column: int


class Truth(NamedTuple):
    """A fuzzy truth that learned rules offer to the network."""

    node: Node
    name: str
    label: str | None = None  # the class, for a class's own truth


class Trainable(NamedTuple):
    """A number that training may move, and the term that it belongs to."""

    node: Node
    start: int
    end: int
    role: str
    written: float


@dataclass(frozen=True, eq=False)
class Theory:
    source: Source
    schema: Schema
    circuit: Circuit
    rules: tuple[Rule, ...]
    # The output that each label means. A learned rule's may be unknown.
    places: Mapping[str, Place]
    offered: tuple[Truth, ...]
    numbers: tuple[Trainable, ...]
    exposed: Mapping[str, Node]
    # Each feature that the rules read, under the name that they use, and its columns.
    binding: Mapping[str, str]
    is_positional: bool
    is_ordered: bool
    say: float

    def of_kind(self, *kinds: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.kind in kinds]

    def about(self, head: int, *kinds: str) -> list[Rule]:
        """List one head's rules of these kinds, but for those that read the answers."""
        return [
            rule
            for rule in self.of_kind(*kinds)
            if (rule.label not in self.places or self.places[rule.label or ""].head == head)
            and not self.is_relation(rule)
        ]

    def column(self, rule: Rule) -> int | None:
        return self.places[rule.label or ""].column if rule.label in self.places else None

    def place(self, rule: Rule) -> tuple[int, object]:
        """A rule's head, and what it is about there: a column, or else just its label."""
        return self.places.get(rule.label or "", (0, rule.label))

    def is_relation(self, rule: Rule) -> bool:
        """Whether a guarantee ties answers to each other, and not to the inputs alone."""
        return rule.kind in REQUIREMENTS or self.circuit.types[rule.holds].stage == Stage.ANSWERS

    def text(self, rule: Rule) -> str:
        return self.source.text[rule.clause.start : rule.clause.end]

    def error(self, rule: Rule, message: str, hint: str) -> RuleError:
        return self.source.error(rule.clause.start, message, hint)

    def read_by(self, rules: "list[Rule] | tuple[Rule, ...]") -> list[Column]:
        values = [rule.value for rule in rules if rule.value is not None]
        return self.circuit.leaves("column", *[rule.holds for rule in rules], *values)

    def roots(self) -> list[Node]:
        nodes = [n for r in self.rules for n in (r.value, r.holds, r.decides, r.outright) if n]
        named = [truth.node for truth in self.offered] + [entry.node for entry in self.numbers]
        return [*nodes, *named, *self.exposed.values()]

    def renumbered(self, circuit: Circuit, new: Callable[[Node], Node]) -> "Theory":
        """Give the same rules in a circuit whose nodes have other numbers."""
        rules = [
            Rule(clause, kind, label, None if value is None else new(value), *map(new, truths))
            for clause, kind, label, value, *truths in self.rules
        ]
        return replace(
            self,
            circuit=circuit,
            rules=tuple(rules),
            offered=tuple(truth._replace(node=new(truth.node)) for truth in self.offered),
            numbers=tuple(number._replace(node=new(number.node)) for number in self.numbers),
            exposed={name: new(node) for name, node in self.exposed.items()},
        )
