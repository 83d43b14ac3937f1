"""A rule file resolved against features: the circuit, and what each rule says in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnx_ski.circuit.circuit import Circuit, Node
from onnx_ski.circuit.classes import NAME_THE_CLASSES, Classes
from onnx_ski.circuit.schema import Column, Schema
from onnx_ski.errors import RuleError, suggestion
from onnx_ski.language import limits
from onnx_ski.language.binding import Binding, bind
from onnx_ski.language.program import Program
from onnx_ski.language.resolver import Resolver
from onnx_ski.language.solutions import Solution
from onnx_ski.language.syntax import Clause, Compound, Term, Variable, constant, spelled
from onnx_ski.language.terms import is_declared_by

Kind = Literal["learned", "weighted", "always", "never", "floor", "ceiling"]
GUARANTEED = ("always", "never", "floor", "ceiling")
_BOUNDS: dict[str, Kind] = {">=": "floor", "=<": "ceiling", "=": "always"}


class Rule(NamedTuple):
    """What one clause says of one class, or of the value of a regression."""

    clause: Clause
    kind: Kind
    label: str | None
    value: Node | None
    holds: Node
    # The same as `holds`, but in a decision list it also needs every earlier clause to fail.
    decides: Node


@dataclass(frozen=True)
class Theory:
    program: Program
    schema: Schema
    binding: Binding
    circuit: Circuit
    rules: list[Rule]
    is_ordered: bool
    origins: dict[Node, Term]
    # Each trainable number's node, by the span of its term and its role there.
    parameters: dict[tuple[int, int, str], Node]

    def of_kind(self, *kinds: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.kind in kinds]

    def line(self, rule: Rule) -> int:
        return self.program.source.line_of(rule.clause.start)

    def text(self, rule: Rule) -> str:
        return self.program.text_of(rule.clause)

    def columns(self, *roots: Node) -> list[Column]:
        """List the columns that these nodes read."""
        circuit = self.circuit
        return [circuit.data[n] for n in circuit.reachable(roots) if circuit.ops[n] == "column"]

    def read_by(self, rules: list[Rule]) -> list[Column]:
        values = [rule.value for rule in rules if rule.value is not None]
        return self.columns(*[rule.holds for rule in rules], *values)

    def bindings(self) -> dict[str, str]:
        """Say which columns each feature that the rules read is, under the name that they use."""
        read, names = set(self.read_by(self.rules)), dict[int | None, str]()
        for predicate, features in self.binding.positions.items():
            for clause in self.program.predicates[predicate][:1] if features else ():
                names |= {
                    f: t.name for f, t in zip(features, clause.head.args) if isinstance(t, Variable)
                }
        found: dict[str, list[Column]] = {}
        for index, feature in enumerate(self.schema.features):
            if read.intersection(feature.reads) or feature.run:
                name = feature.run or feature.name or names.get(index, "_")
                found.setdefault(name, []).extend(feature.columns or feature.reads)
        return {name: _span(columns[0], columns[-1]) for name, columns in found.items()}

    def place(self, classes: Classes, rules: list[Rule]) -> dict[str, int]:
        """Find the output that each of the rules' classes means, or say which cannot be told."""
        found = classes.indices({rule.label for rule in self.rules if rule.label is not None})
        for rule in rules:
            if rule.label is not None and rule.label not in found:
                start, source = rule.clause.head.args[-1].start, self.program.source
                if classes.is_worded:
                    hint = suggestion(rule.label, classes.names)
                    raise source.error(start, f"unknown class '{rule.label}'", hint)
                raise source.error(start, f"which output is '{rule.label}'?", NAME_THE_CLASSES)
        return found


def _span(first: Column, last: Column) -> str:
    end = "" if first == last else f":{last.position + 1}"
    return f"{first.tensor}[{first.position}{end}]"


def resolve(
    program: Program,
    schema: Schema,
    *,
    regression: bool = False,
    enforce: bool = False,
    positional: bool = False,
) -> Theory:
    binding, circuit = bind(program, schema, positional), Circuit()
    resolver = Resolver(program, schema, circuit)
    _check_trainable(program)
    with limits.room_to_compile():
        try:
            rules = [
                rule
                for clause in program.rules
                for rule in _rules(resolver, binding, clause, regression, enforce)
            ]
        except RecursionError:
            raise RuleError(
                f"{program.source.name}: terms and helpers together nest too deeply, or a helper "
                "is passed to itself. Flatten them."
            ) from None
        circuit.owner = ", ".join(dict.fromkeys(clause.head.name for clause in program.rules))
        listed = _decision_list(program, rules, regression)
        earlier = circuit.any_before([rules[index].holds for index in listed])
        for index, before in zip(listed, earlier):
            decides = circuit.all_of([rules[index].holds, circuit.negate(before)])
            rules[index] = rules[index]._replace(decides=decides)
    circuit.written = len(circuit.ops)
    return Theory(
        program,
        schema,
        binding,
        circuit,
        rules,
        bool(listed),
        resolver.origins,
        resolver.parameters,
    )


def _check_trainable(program: Program) -> None:
    for declared in program.declarations.trainable:
        clauses = (clause for group in program.predicates.values() for clause in group)
        if not any(is_declared_by(declared, clause) for clause in clauses):
            names = {name for name, _ in program.predicates} - {declared.name}
            hint = suggestion(
                declared.name, names, "Name a helper or a class. Guarantees never train."
            )
            raise program.source.error(declared.start, "no trainable clause has this head", hint)


def _decision_list(program: Program, rules: list[Rule], regression: bool) -> list[int]:
    """Pick the rules among which the first that holds decides."""
    declared = program.declarations.ordered
    outer = [index for index, rule in enumerate(rules) if rule.clause.predicate == program.outer]
    if declared is not None:
        return outer if declared else []
    plain = [index for index in outer if rules[index].clause.weight is None]
    if plain and (regression or rules[plain[-1]].holds == Circuit().true):
        return plain
    return []


def _rules(
    resolver: Resolver, binding: Binding, clause: Clause, regression: bool, enforce: bool
) -> Iterator[Rule]:
    circuit, head = resolver.circuit, clause.head
    kind: Kind = "learned" if clause.weight is None else "weighted"
    if head.name == "never":
        kind = "never"
    elif head.name == "always" or enforce:
        kind = "always"
    conclusion = head.args[-1]
    if isinstance(conclusion, Compound) and conclusion.args and head.name == "always":
        kind, conclusion = _bound(resolver, conclusion, regression)
    if regression and (kind == "never" or clause.weight is not None):
        hint = "Bound a regression with always(output >= …) or always(output =< …)."
        raise resolver.source.error(
            clause.start, "a regression has no classes to favour or rule out", hint
        )
    features = binding.positions[clause.predicate]
    arguments = tuple([None if f is None else resolver.values.feature(f) for f in features])
    solutions = resolver.enter(clause, arguments, [conclusion])
    with resolver.inside(clause):
        if regression:
            cases = [
                (circuit.all_of(truths), resolver.number(conclusion, b)) for truths, b in solutions
            ]
            holds = circuit.any_of([truth for truth, _ in cases])
            value = circuit.first(cases) if cases else circuit.constant(0)
            yield Rule(clause, kind, None, value, holds, holds)
            return
        labelled = _by_label(resolver, conclusion, solutions)
    for label, found in labelled.items():
        holds = resolver.holds(found)
        if kind == "never":
            read = [n for n in circuit.reachable([holds]) if circuit.ops[n] == "column"]
            holds = circuit.any_of([holds, *[circuit.node("is_nan", (node,)) for node in read]])
        yield Rule(clause, kind, label, None, holds, holds)


def _bound(resolver: Resolver, term: Compound, regression: bool) -> tuple[Kind, Term]:
    if term.name not in _BOUNDS or len(term.args) != 2 or constant(term.args[0]) != "output":
        hint = "Write always(a) for a class, or always(output >= …) or always(output =< …)."
        raise resolver.source.error(term.start, "this is neither a class nor a bound", hint)
    if not regression:
        hint = "Use always(a) or never(a) on a classifier, or give --task regression."
        raise resolver.source.error(term.start, "only a regression's output has bounds", hint)
    return _BOUNDS[term.name], term.args[1]


def _by_label(
    resolver: Resolver, conclusion: Term, solutions: list[Solution]
) -> dict[str, list[Solution]]:
    if (written := constant(conclusion)) is not None:
        return {spelled(written): solutions}
    labelled: dict[str, list[Solution]] = {}
    for solution in solutions:
        if resolver.is_free(conclusion, solution.bindings):
            hint = "A class starts in lower case, or is quoted, as in class('Setosa')."
            raise resolver.source.error(
                conclusion.start, "unbound variable where the class belongs", hint
            )
        value = resolver.evaluate(conclusion, solution.bindings)
        label = resolver.circuit.value(value) if isinstance(value, int) else value
        if not isinstance(label, str | float | int):
            hint = "A class is a constant. For a computed value, give --task regression."
            raise resolver.source.error(conclusion.start, "this class depends on the row", hint)
        labelled.setdefault(spelled(label), []).append(solution)
    return labelled
