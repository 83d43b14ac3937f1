"""Evaluates the terms inside goals: variables, features, arithmetic and trainable numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from onnx_ski import limits
from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import Schema
from onnx_ski.errors import RuleError, closest, suggestion
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.language.context import Context
from onnx_ski.language.program import GUARANTEES, Program
from onnx_ski.language.solutions import Bindings, Solution
from onnx_ski.language.syntax import (
    ARITHMETIC,
    FUNCTIONS,
    LIST,
    Clause,
    Compound,
    Number,
    Term,
    Variable,
    constant,
    spelled,
    variables,
)
from onnx_ski.language.values import Category, Value, Values

# Each arithmetic form, by its name and number of arguments. None is any number.
_OPERATORS: dict[tuple[str, int | None], str] = {
    ("+", None): "sum",
    ("-", 1): "neg",
    ("*", 2): "mul",
    ("/", 2): "div",
    ("abs", 1): "abs",
    ("min", None): "least",
    ("max", None): "greatest",
    ("mod", 2): "mod",
    ("**", 2): "pow",
    **{(name, 1): name for name in ("floor", "log", "exp", "sqrt")},
}


class Unbound(RuleError):
    """A variable is read before anything gives it a value."""


class Terms(ABC):
    def __init__(
        self, program: Program, schema: Schema, circuit: Builder, context: Context
    ) -> None:
        self.program, self.source = program, program.source
        self.schema, self.circuit = schema, circuit
        self.context, self.values = context, Values(program, schema, circuit, context)
        # Each class or output that a term names, and the first term that does.
        self.mentioned: dict[str, Term] = {}
        self._outputs = frozenset(program.declarations.outputs or ())
        self.clause: Clause | None = None
        self.is_trainable = False
        # Each trainable number, by the term that it belongs to and its role there.
        self.parameters: dict[tuple[int, int, str], Node] = {}
        self._steps = limits.EXPANSION_STEPS + len(program.source.text)

    @abstractmethod
    def truth(self, goal: Term, bindings: Bindings) -> Node:
        """Give the truth of a goal that stands where a term belongs."""

    @abstractmethod
    def solve(self, goal: Term, bindings: Bindings) -> list[Solution]:
        """List the ways in which a goal holds."""

    def spend(self, term: Term, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise self.source.error(
                term.start,
                f"the rules expand past the limit of {limits.EXPANSION_STEPS:,} steps",
                "Helpers multiply here. Make their clauses exclude each other, or call them less.",
            )

    @contextmanager
    def inside(self, clause: Clause | None) -> Iterator[None]:
        before = self.clause, self.is_trainable, self.circuit.owner
        self.clause = clause
        self.circuit.owner = clause.head.name if clause else self.circuit.owner
        self.is_trainable = clause is not None and any(
            is_declared_by(declared, clause) for declared in self.program.declarations.trainable
        )
        try:
            yield
        finally:
            self.clause, self.is_trainable, self.circuit.owner = before

    def _feature(self, name: str, exactly: bool = False) -> int | None:
        """Find the feature that an unbound variable means. A helper's arguments hide features."""
        found = self.schema.names.exact.get(name) if exactly else self.schema.names.find(name)
        if found is not None and self.clause is not None:
            head = self.clause.head
            is_rule = head.name in GUARANTEES or self.clause.predicate == self.program.outer
            for term in head.args[-1:] if is_rule else head.args:
                if isinstance(term, Variable) and term.name == name:
                    return None
        return found

    def is_free(self, term: Term, bindings: Bindings, exactly: bool = False) -> bool:
        if not isinstance(term, Variable) or term.name in bindings or term.name in self._outputs:
            return False
        return term.name == "_" or self._feature(term.name, exactly) is None

    def refuse_dead_end(self, target: Term) -> None:
        """Catch `Sexx = female`, which in Prolog binds a variable that nothing reads, and holds."""
        if self.clause is None or not isinstance(target, Variable) or target.name[0] == "_":
            return
        self.spend(target, len(self.clause.goals) // 8)
        if variables(self.clause.head, *self.clause.goals).count(target.name) == 1:
            raise self.unbound(target)

    def unbound(self, variable: Variable) -> RuleError:
        names = self.schema.names.exact
        in_head = self.clause is not None and variable.name in variables(self.clause.head)
        if not in_head and (closest(variable.name, names) or not self.schema.is_named):
            hint = suggestion(variable.name, names, NAME_THE_FEATURES)
            return self.source.error(variable.start, f"unknown feature '{variable.name}'", hint)
        hint = "Bind it first with 'is' or a helper, or use a feature's name."
        if in_head:
            hint = "The call gives it no value. Check the call's variables, or bind it with 'is'."
        others = set(variables(self.clause.head, *self.clause.goals)) if self.clause else set()
        hint = hint if in_head else suggestion(variable.name, others - {variable.name}, hint)
        return self.source.error(variable.start, f"unbound variable '{variable.name}'", hint)

    def evaluate(self, term: Term, bindings: Bindings) -> Value:
        if isinstance(term, Variable):
            if term.name in bindings:
                return bindings[term.name]
            if term.name in self._outputs:
                return self.result("output", term.name, term)
            if (feature := self._feature(term.name)) is None:
                raise Unbound(str(self.unbound(term)))
            return self.values.feature(feature)
        if isinstance(term, Number):
            return self.circuit.constant(term.value)
        self.spend(term)
        if term.name == LIST:
            items = tuple([self.evaluate(item, bindings) for item in term.args])
            if any(isinstance(item, tuple) for item in items):
                raise self.source.error(
                    term.start, "a list cannot hold a list", "Write a fact for each."
                )
            return items
        if not term.args:
            return term.name
        is_function = term.name in FUNCTIONS and not self.program.defines(term.name)
        if is_function and (term.name, len(term.args)) == ("probability", 1):
            return self.result("probability", self.label(term.args[0], bindings), term.args[0])
        if term.name not in ARITHMETIC and not is_function:
            return self.truth(term, bindings)
        return self._arithmetic(term, bindings)

    def label(self, term: Term, bindings: Bindings) -> str:
        """Read a term that names a class."""
        value = self.evaluate(term, bindings)
        label = self.circuit.value(value) if isinstance(value, int) else value
        if not isinstance(label, str | float | int):
            hint = "A class is a constant. For a computed value, give --task regression."
            raise self.source.error(term.start, "this class depends on the row", hint)
        return label if isinstance(label, str) else spelled(label)

    def result(self, op: str, label: str, at: Term) -> Node:
        """Read one of the model's own results."""
        if self.context.gives_values != (op == "output"):
            kind = "a regression" if self.context.gives_values else "a classifier"
            raise self.source.error(at.start, f"{kind} has no {op} of this kind", "Check --task.")
        self.mentioned.setdefault(label, at)
        return self.circuit.node(op, (), str(label))

    def operand(self, term: Term, bindings: Bindings) -> Value:
        """Evaluate a side of a comparison, where a helper with no arguments may be counted."""
        value = self.evaluate(term, bindings)
        if type(value) is not str:
            return value
        is_helper = (value, 0) in self.program.predicates
        is_special = is_helper or value in ("confidence", "output", *self._outputs)
        if not is_special or any(value in feature.values for feature in self.schema.features):
            return value
        if is_helper:
            return self.truth(Compound(value, (), term.start, term.end), bindings)
        if value in self._outputs:
            return self.result("output", value, term)
        if value in self.schema.names.exact or self.context.gives_values != (value == "output"):
            return value
        if value == "confidence" and len(self.context.targets) > 1:
            raise self.source.error(term.start, "of which head?", "Use probability(c) instead.")
        return self.circuit.node(value)

    def number(self, term: Term, bindings: Bindings) -> Node:
        node = self.values.number(self.operand(term, bindings), term)
        self.values.require_exact(None, node, term)
        if self.is_trainable and self.circuit.ops[node] == "count":
            return self.circuit.calculate("mul", node, self._parameter(term, "weight", 1.0))
        return self._tuned(node, term)

    def _arithmetic(self, term: Compound, bindings: Bindings) -> Node:
        circuit = self.circuit
        operands = [self.number(arg, bindings) for arg in term.args]
        if (term.name, len(operands)) == ("-", 2):
            return circuit.calculate("sum", operands[0], circuit.calculate("neg", operands[1]))
        op = _OPERATORS.get((term.name, len(operands))) or _OPERATORS.get((term.name, None))
        if op is None:
            raise self.source.error(term.start, f"wrong number of arguments for '{term.name}'")
        return circuit.calculate(op, *operands)

    def _parameter(self, term: Term, role: str, written: float) -> Node:
        key = (term.start, term.end, role)
        if key not in self.parameters:
            operands = (self.circuit.constant(written),)
            self.parameters[key] = self.circuit.node("parameter", operands, len(self.parameters))
        return self.parameters[key]

    def _tuned(self, node: Node, term: Term) -> Node:
        if self.is_trainable and isinstance(term, Number):
            return self._parameter(term, "number", term.value)
        return node

    def tuned_sides(
        self, symbol: str, sides: tuple[Value, Value], terms: tuple[Term, ...]
    ) -> tuple[Value, Value]:
        """Make a threshold trainable. The constant of an equality is a name, not a threshold."""
        if symbol in ("=", "\\=") or any(isinstance(side, Category) for side in sides):
            return sides
        left, right = [
            self._tuned(side, term) if isinstance(side, int) else side
            for side, term in zip(sides, terms)
        ]
        return left, right

    def weighed(self, truth: Node, goal: Term) -> Node:
        if truth == TRUE or (self.clause and len(self.clause.goals) < 2):
            return truth
        return self.circuit.node("weigh", (truth, self._parameter(goal, "goal", 1.0)))


def is_declared_by(declared: Compound, clause: Clause) -> bool:
    """Whether `trainable(declared)` covers the clause: all of a predicate, or one class of it."""
    head = clause.head
    if declared.name != head.name or head.name in GUARANTEES:
        return False
    if not declared.args:
        return True
    return bool(head.args) and constant(declared.args[-1]) == constant(head.args[-1])
