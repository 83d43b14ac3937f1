"""Turns one clause into rules: what its head concludes, and where its body holds."""

from collections.abc import Iterator

import numpy as np

from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.missing import Doubts
from onnx_ski.circuit.operations import Node, Stage
from onnx_ski.circuit.theory import Rule, RuleKind, Written
from onnx_ski.language.binding import Binding
from onnx_ski.language.declarations import Count
from onnx_ski.language.lookups import Cell
from onnx_ski.language.resolver import Resolver
from onnx_ski.language.solutions import Bindings, Solution
from onnx_ski.language.syntax import Clause, Compound, Quoted, Term, Variable, constant, variables
from onnx_ski.language.terms import Unbound

_BOUNDS: dict[str, RuleKind] = {">=": "floor", ">": "floor", "=<": "ceiling", "<": "ceiling"}
_BOUNDS["="] = "always"
_MIRRORED = {">=": "=<", ">": "<", "=<": ">=", "<": ">", "=": "="}


class Conclusions:
    def __init__(self, resolver: Resolver, binding: Binding) -> None:
        self.resolver, self.binding = resolver, binding
        self.circuit, self.source = resolver.circuit, resolver.source
        self.context, self.doubts = resolver.context, Doubts(resolver.circuit)

    def of_clause(self, clause: Clause) -> list[Rule]:
        head, conclusion = clause.head, clause.head.args[-1]
        kind: RuleKind = "learned" if clause.weight is None else "weighted"
        if head.name == "never":
            kind = "never"
        elif head.name == "always" or self.context.enforce:
            kind = "always"
        line = self.source.line_of(clause.start)
        written = Written(
            line, clause.start, clause.end, head.name, clause.weight, not clause.goals
        )
        blank = Rule(written, kind, None, None, TRUE, TRUE, TRUE)
        if isinstance(conclusion, Compound) and conclusion.args and head.name == "always":
            return list(self._bounds(blank, clause, conclusion))
        if self.context.gives_values:
            return [self._value(blank, clause)]
        return list(self._classes(blank, clause))

    def of_count(self, count: Count) -> Rule:
        circuit, term = self.circuit, count.term
        answers = [
            self.resolver.result("predicted", self.resolver.label(c, {}), c) for c in count.classes
        ]
        sides = circuit.total(map(circuit.as_number, answers)), circuit.constant(count.limit)
        kind: RuleKind = "at_most" if term.name == "at_most" else "at_least"
        required = circuit.compare("at_most", *sides[:: 1 if kind == "at_most" else -1])
        written = Written(
            self.source.line_of(term.start), term.start, term.end, term.name, None, True
        )
        return Rule(written, kind, None, required, TRUE, TRUE, TRUE)

    def _solutions(self, clause: Clause, term: Term, label: str | None = None) -> list[Solution]:
        features = self.binding.positions[clause.predicate]
        arguments = [None if f is None else self.resolver.values.feature(f) for f in features]
        return self.resolver.enter(clause, (*arguments, label), [term])

    def _holding(self, rule: Rule, truth: Node) -> Rule:
        return rule._replace(holds=truth, decides=truth, outright=truth)

    def _classes(self, blank: Rule, clause: Clause) -> Iterator[Rule]:
        for label, truths in self._by_class(clause).items():
            self.resolver.mentioned.setdefault(label, clause.head.args[-1])
            with self.resolver.inside(clause):
                yield self.concluding(blank._replace(label=str(label)), self.circuit.any_of(truths))

    def concluding(self, rule: Rule, truth: Node) -> Rule:
        """A `never` holds unless its body is false whatever the missing values are."""
        if rule.kind not in ("always", "never"):
            return self._holding(rule, truth)
        holds = self.doubts.possibly(truth) if rule.kind == "never" else truth
        return self._holding(rule, holds)._replace(outright=self.doubts.certainly(truth))

    def _by_class(self, clause: Clause) -> dict[str, list[Node]]:
        resolver, term = self.resolver, clause.head.args[-1]
        if not isinstance(term, Variable):
            solutions = self._solutions(clause, term)
            with resolver.inside(clause):
                labels = (
                    self._tokens(resolver.label(term, {}), term)
                    if constant(term) is not None
                    else ()
                )
                if labels:
                    return {label: [resolver.holds(solutions)] for label in labels}
                return self._labelled(term, solutions)
        if term.name != "_" and variables(clause.head, *clause.goals).count(term.name) == 1:
            hint = "A class starts in lower case, or is quoted, as in class('Setosa')."
            raise self.source.error(term.start, "unbound variable where the class belongs", hint)
        resolver.seeks_class = True
        try:
            solutions = self._solutions(clause, term)
            with resolver.inside(clause):
                return self._labelled(term, solutions)
        except Unbound:
            resolver.seeks_class = False
            return self.over_all_classes(clause, term)
        finally:
            resolver.seeks_class = False

    def over_all_classes(self, clause: Clause, term: Term) -> dict[str, list[Node]]:
        """A class that nothing binds is each class in turn."""
        found = {name: self._solutions(clause, term, name) for name in self.resolver.classes(term)}
        return {name: [self.resolver.holds(ways)] for name, ways in found.items() if ways}

    def _labelled(self, term: Term, solutions: list[Solution]) -> dict[str, list[Node]]:
        resolver, labelled = self.resolver, dict[str, list[Node]]()
        for truths, bindings in solutions:
            value = resolver.evaluate(term, bindings)
            ways: dict[str, list[Node]]
            if isinstance(value, Cell):
                texts = dict.fromkeys(map(Quoted, value.texts))
                ways = {text: [resolver.values.lookups.same(value, text)] for text in texts}
            else:
                ways = {resolver.label(term, bindings): []}
            for text, more in ways.items():
                for label in self._tokens(text, term):
                    labelled.setdefault(label, []).append(self.circuit.all_of([*truths, *more]))
        return labelled

    def _tokens(self, label: str, at: Term) -> list[str]:
        """Over a vocabulary, a quoted word is each token that spells it alone."""
        tokens, classes = self.context.tokens, self.context.targets[0].classes
        is_word = isinstance(label, Quoted) and not label.isdecimal()
        if not (tokens and classes and is_word) or classes.is_worded:
            return [label]
        if not (found := [str(run[0]) for run in tokens(label) if len(run) == 1]):
            hint = "An answer is one token. Write the number of the token that it starts with."
            raise self.source.error(at.start, f'"{label}" is not one token', hint)
        return found

    def _output(self, term: Term, bindings: Bindings) -> tuple[bool, str | None]:
        """Whether a term is just one of a regression's values, and its name unless it is all."""
        node = self.resolver.operand(term, bindings)
        if isinstance(node, int) and self.circuit.ops[node] == "output":
            return True, self.circuit.data[node]
        return False, None

    def _value(self, blank: Rule, clause: Clause) -> Rule:
        resolver, circuit, term = self.resolver, self.circuit, clause.head.args[-1]
        label = None
        with resolver.inside(clause):
            if isinstance(term, Compound) and (term.name, len(term.args)) == ("=", 2):
                is_named, label = self._output(term.args[0], {})
                term = term.args[1] if is_named else term
            is_added = clause.weight is not None and not resolver.is_free(term, {})
            if is_added:
                is_added, label = self._output(term, {})
        if blank.kind == "never" or (clause.weight is not None and not is_added):
            hint = "Bound it with always(output >= …), or add to it with 2.5 :: output :- …"
            message = "a regression has no classes to favour or rule out"
            raise self.source.error(clause.start, message, hint)
        solutions = self._solutions(clause, term)
        with resolver.inside(clause):
            if is_added:
                added = blank._replace(kind="weighted", label=label)
                return self._holding(added, resolver.holds(solutions))
            cases = [(circuit.all_of(truths), resolver.number(term, b)) for truths, b in solutions]
            holds = circuit.any_of([truth for truth, _ in cases])
            value = circuit.first(cases) if cases else circuit.constant(0)
        return self._holding(blank._replace(label=label, value=value), holds)

    def _bounds(self, blank: Rule, clause: Clause, term: Compound) -> Iterator[Rule]:
        resolver, circuit = self.resolver, self.circuit
        hint = "Write always(a) for a class, or a bound such as always(output >= 0)."
        if term.name not in _BOUNDS or len(term.args) != 2:
            raise self.source.error(term.start, "this is neither a class nor a bound", hint)
        if not self.context.gives_values and "output" in map(constant, term.args):
            hint = "Use always(a) or never(a) on a classifier, or give --task regression."
            raise self.source.error(term.start, "only a regression's output has bounds", hint)
        demands: dict[tuple[Node, ...], list[Solution]] = {}
        solutions = self._solutions(clause, term)
        with resolver.inside(clause):
            for solution in solutions:
                sides = tuple(resolver.number(side, solution.bindings) for side in term.args)
                demands.setdefault(sides, []).append(solution)
            for (left, right), ways in demands.items():
                rule = self._holding(blank, resolver.holds(ways))
                if (bound := self._bound(rule, term.name, left, right)) is not None:
                    yield bound
                elif max(circuit.type(left).stage, circuit.type(right).stage) == Stage.ANSWERS:
                    required = resolver.values.compare(term.name, left, right, term.args)
                    yield rule._replace(kind="linear", value=required)
                else:
                    raise self.source.error(term.start, "this is neither a class nor a bound", hint)

    def _bound(self, rule: Rule, symbol: str, left: Node, right: Node) -> Rule | None:
        circuit = self.circuit
        for subject, value, sign in ((left, right, symbol), (right, left, _MIRRORED[symbol])):
            op = circuit.ops[subject]
            if (
                op not in ("output", "probability")
                or circuit.type(value).stage >= circuit.type(subject).stage
            ):
                continue
            if op == "probability" and sign == "=":
                return None
            if sign in ("<", ">"):
                value = self._beyond(value, 1 if sign == ">" else -1)
            return rule._replace(kind=_BOUNDS[sign], label=circuit.data[subject], value=value)
        return None

    def _beyond(self, value: Node, direction: int) -> Node:
        """Step past a strict bound, by enough to show in the output's type."""
        circuit, limits = (
            self.circuit,
            np.finfo(np.float16 if self.context.targets[0].dtype == "float16" else np.float32),
        )
        step = circuit.times(circuit.calculate("abs", value), 2 * float(limits.eps))
        step = circuit.calculate("greatest", step, circuit.constant(float(limits.tiny)))
        return circuit.total([value, circuit.times(step, direction)])
