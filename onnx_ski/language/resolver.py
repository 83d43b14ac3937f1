"""Unfolds goals into the circuit: Prolog's search, done once for all rows.

A goal has a list of solutions, each with the truths under which it is one. Calls are
remembered by their arguments, so a helper is unfolded once however often it is used.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.classes import NAME_THE_CLASSES
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import Schema
from onnx_ski.language import positions, syntax
from onnx_ski.language.context import Context
from onnx_ski.language.functions import is_function, selection
from onnx_ski.language.program import BUILT_IN, YIELDING, Program
from onnx_ski.language.solutions import Bindings, Solution, add_early, merged
from onnx_ski.language.syntax import Clause, Compound, Number, Quoted, Term, Variable, variables
from onnx_ski.language.tables import Tables
from onnx_ski.language.terms import Terms, Unbound
from onnx_ski.language.values import ClassName, Value

Arguments = tuple[Value | None, ...]  # None is an output argument
# Past this many items, one lookup is cheaper than a comparison for each.
_SHORT_LIST = 16


class Answer(NamedTuple):
    truth: Node
    outputs: Arguments


class Resolver(Terms):
    def __init__(
        self, program: Program, schema: Schema, circuit: Builder, context: Context
    ) -> None:
        super().__init__(program, schema, circuit, context)
        # Whether a rule's class is still unknown, so that no negation can be sure of it.
        self.seeks_class = False
        # The goal that each truth first came from, to name it in reports.
        self.origins: dict[Node, Term] = {}
        self._answers: dict[tuple[str, Arguments], list[Answer]] = {}
        self._forms: dict[str, Callable[[Compound, Bindings], list[Solution]]] = {
            syntax.AND: lambda goal, bindings: self.conjunction(goal.args, bindings, None),
            syntax.OR: lambda goal, bindings: self._disjunction(goal.args, bindings),
            syntax.IF_THEN: lambda goal, bindings: self._disjunction([goal], bindings),
            syntax.NOT: self._negation,
            "true": lambda goal, bindings: [Solution((), bindings)],
            "false": lambda goal, bindings: [],
            "fail": lambda goal, bindings: [],
            "call": lambda goal, bindings: self.solve(goal.args[0], bindings),
            "in": self._interval,
            "not_in": self._interval,
            "member": self._member,
            "is": self._comparison,
            **dict.fromkeys(syntax.COMPARISONS, self._comparison),
        }
        yielding: dict[str, Callable[[Compound, Bindings], list[Solution]]] = {
            "missing": self._missing,
            "predicted": self._predicted,
            **dict.fromkeys(("previous", "next"), partial(positions.neighbour, self)),
            **dict.fromkeys(("contains", "last"), partial(positions.occurrence, self)),
        }
        self._yielding = {
            name: form for name, form in yielding.items() if not program.defines(name)
        }
        self._forms |= dict.fromkeys(program.declarations.tables, Tables(self).solve)

    def solve(self, goal: Term, bindings: Bindings) -> list[Solution]:
        self.spend(goal)
        if isinstance(goal, Number):
            hint = "Write numbers with a point and no separators: 0.5, 50000."
            raise self.source.error(goal.start, "a number is not a goal", hint)
        if isinstance(goal, Compound):
            if BUILT_IN.get(goal.name, len(goal.args)) != len(goal.args):
                raise self.program.undefined(goal)
            if goal.name in self._forms:
                return self._forms[goal.name](goal, bindings)
            if (goal.name, len(goal.args)) in self.program.predicates:
                return self._call(goal, bindings)
            if goal.args and goal.name in self._yielding:
                if len(goal.args) != YIELDING[goal.name]:
                    raise self.program.undefined(goal)
                return self._yielding[goal.name](goal, bindings)
        value = self.values.named(self.evaluate(goal, bindings))
        if isinstance(value, str) and not isinstance(value, ClassName):
            atom = Compound(value, (), goal.start, goal.end)
            if value in self._forms or (value, 0) in self.program.predicates:
                return self.solve(atom, bindings)
            if self.schema.names.find(value) is not None:
                raise self.source.error(
                    goal.start, f"'{value}' is not a goal", self.values.atom_hint(value)
                )
            raise self.program.undefined(atom)
        return [Solution((self.circuit.as_truth(self.values.number(value, goal)),), bindings)]

    def truth(self, goal: Term, bindings: Bindings) -> Node:
        return self.holds(self.solve(goal, bindings))

    def holds(self, solutions: list[Solution]) -> Node:
        return self.circuit.any_of([self.circuit.all_of(found.truths) for found in solutions])

    def conjunction(
        self, goals: Sequence[Term], bindings: Bindings, results: Collection[str] | None
    ) -> list[Solution]:
        """Solve goals in order. `results` are the variables read afterwards, or None for all."""
        solutions, todo = [Solution((), bindings)], list(reversed(goals))
        while todo and solutions:
            goal = todo.pop()
            solutions = [
                Solution(before.truths + self._noted(goal, after.truths), after.bindings)
                for before in solutions
                for after in self.solve(goal, before.bindings)
                if FALSE not in after.truths
            ]
            if len(solutions) > 1:
                self.spend(goal, len(solutions) * (1 + len(todo) // 8))
                fresh = {name for found in solutions for name in found.bindings} - bindings.keys()
                live = fresh if results is None else fresh & {*variables(*todo), *results}
                solutions = merged(self.circuit, solutions, live)
                if len(solutions) > 4:
                    everywhere = [
                        n for n in live if all(n in found.bindings for found in solutions)
                    ]
                    todo = add_early(todo[::-1], everywhere)[::-1]
        return solutions

    def _noted(self, goal: Term, truths: tuple[Node, ...]) -> tuple[Node, ...]:
        if len(truths) == 1:
            self.origins.setdefault(truths[0], goal)
        return (
            tuple([self.weighed(truth, goal) for truth in truths]) if self.is_trainable else truths
        )

    def enter(
        self, clause: Clause, arguments: Arguments, outputs: Sequence[Term]
    ) -> list[Solution]:
        """Solve a clause whose head takes these arguments, keeping the variables of `outputs`."""
        bindings: Bindings = {}
        truths = []
        self.spend(clause.head, 1 + len(arguments) // 8)
        # Constants in a head select clauses, so they are never trained.
        with self.inside(None):
            for term, value in zip(clause.head.args, arguments):
                if value is None:
                    continue
                if not isinstance(term, Variable) or term.name in bindings:
                    truths.append(self.values.unify(value, self.evaluate(term, bindings), term))
                elif term.name != "_":
                    bindings[term.name] = value
        if FALSE in truths:
            return []
        results = variables(*outputs)
        with self.inside(clause):
            solutions = self.conjunction(clause.goals, bindings, results)
        return [Solution((*truths, *found.truths), found.bindings) for found in solutions]

    def _call(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        arguments = tuple(
            [
                None if self.is_free(arg, bindings) else self.evaluate(arg, bindings)
                for arg in goal.args
            ]
        )
        if (goal.name, arguments) not in self._answers:
            self._answers[goal.name, arguments] = self._unfold(goal, arguments)
        free = [arg for arg, value in zip(goal.args, arguments) if value is None]
        solutions = []
        for truth, outputs in self._answers[goal.name, arguments]:
            truths, extended = [truth], dict(bindings) if free else bindings
            for variable, value in zip(free, outputs):
                if isinstance(variable, Variable) and variable.name != "_" and value is not None:
                    first = extended.setdefault(variable.name, value)
                    truths.append(self.values.unify(first, value, variable))
            solutions.append(Solution((self.circuit.all_of(truths),), extended))
        return solutions

    def _unfold(self, goal: Compound, arguments: Arguments) -> list[Answer]:
        circuit = self.circuit
        guards: dict[Arguments, list[Node]] = {}
        for clause in self.program.predicates[goal.name, len(arguments)]:
            terms = [term for term, value in zip(clause.head.args, arguments) if value is None]
            for truths, bindings in self.enter(clause, arguments, terms):
                with self.inside(clause):
                    outputs = [
                        None if self.is_free(term, bindings) else self.evaluate(term, bindings)
                        for term in terms
                    ]
                guards.setdefault(tuple(outputs), []).append(circuit.all_of(truths))
        answers = [Answer(circuit.any_of(truths), outputs) for outputs, truths in guards.items()]
        if len(answers) < 2 or not all(isinstance(v, int) for outputs in guards for v in outputs):
            return answers
        truths = tuple([answer.truth for answer in answers])
        clauses = [(truth, outputs) for outputs, truths_ in guards.items() for truth in truths_]
        if not is_function(circuit, *zip(*clauses)):
            return answers
        columns = [[self.values.number(value, goal) for value in column] for column in zip(*guards)]
        if len(columns) == 1:
            truth, value = selection(circuit, list(zip(truths, columns[0])))
            return [Answer(truth, (value,))]
        chosen = [circuit.first(list(zip(truths, column))) for column in columns]
        return [Answer(circuit.any_of(truths), tuple(chosen))]

    def _disjunction(self, branches: Sequence[Term], bindings: Bindings) -> list[Solution]:
        solutions: list[Solution] = []
        unless: tuple[Node, ...] = ()
        for branch in branches:
            if isinstance(branch, Compound) and (branch.name, len(branch.args)) == (
                syntax.IF_THEN,
                2,
            ):
                condition = self.truth(branch.args[0], bindings)
                found = [
                    Solution((condition, *truths), extended)
                    for truths, extended in self.solve(branch.args[1], bindings)
                ]
                solutions += [Solution(unless + truths, extended) for truths, extended in found]
                unless += (self.circuit.negate(condition),)
                self.spend(branch, len(unless))
            elif isinstance(branch, Compound) and branch.name == syntax.IF_THEN:
                raise self.program.undefined(branch)
            else:
                found = self.solve(branch, bindings)
                solutions += [Solution(unless + truths, extended) for truths, extended in found]
        return solutions

    def _negation(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        if self.seeks_class and self.clause:
            for term in self.clause.head.args:
                if self.is_free(term, bindings) and variables(term)[0] in variables(goal):
                    raise Unbound
        inner = self.holds(self.conjunction(goal.args, bindings, ()))
        return [Solution((self.circuit.negate(inner),), bindings)]

    def _comparison(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        left, right = goal.args
        if goal.name == "is" and self.is_free(left, bindings, exactly=True):
            return [self._assign(left, self.number(right, bindings), bindings)]
        if goal.name == "=":
            for target, given in ((left, right), (right, left)):
                if self.is_free(target, bindings) and not self.is_free(given, bindings):
                    self.refuse_dead_end(target)
                    return [self._assign(target, self.evaluate(given, bindings), bindings)]
        symbol = "=" if goal.name == "is" else goal.name
        sides = self.operand(left, bindings), self.operand(right, bindings)
        if self.is_trainable:
            sides = self.tuned_sides(symbol, sides, goal.args)
        return [Solution((self.values.compare(symbol, *sides, goal.args),), bindings)]

    def _assign(self, target: Term, value: Value, bindings: Bindings) -> Solution:
        name = target.name if isinstance(target, Variable) else "_"
        return Solution((), bindings if name == "_" else {**bindings, name: value})

    def _items(self, goal: Compound, bindings: Bindings) -> tuple[Value, ...]:
        items = self.evaluate(goal.args[1], bindings)
        if not isinstance(items, tuple):
            raise self.source.error(goal.args[1].start, "expected a list", "As in [1, 2].")
        self.spend(goal, len(items))
        return items

    def _interval(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        subject, ends = self.operand(goal.args[0], bindings), self._items(goal, bindings)
        if len(ends) != 2:
            hint = "Write X in [Low, High], or member(X, […]) for a choice of values."
            raise self.source.error(goal.args[1].start, "an interval has two ends", hint)
        written = goal.args[1].args if isinstance(goal.args[1], Compound) else ()
        inside = goal.name == "in"
        tests = []
        for side, symbol in enumerate((">=", "<") if inside else ("<", ">=")):
            at = (goal.args[0], written[side] if len(written) == 2 else goal.args[1])
            tests.append(
                self.values.compare(
                    symbol, *self.tuned_sides(symbol, (subject, ends[side]), at), at
                )
            )
        connect = self.circuit.all_of if inside else self.circuit.any_of
        return [Solution((connect(tests),), bindings)]

    def _member(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        subject, items = goal.args[0], self._items(goal, bindings)
        if self.is_free(subject, bindings):
            self.refuse_dead_end(subject)
            return [self._assign(subject, item, bindings) for item in items]
        value = self.evaluate(subject, bindings)
        if (found := self.look_up(value, items, goal.args[1])) is not None:
            return [Solution((found,), bindings)]
        tests = [self.values.unify(value, item, goal.args[1]) for item in items]
        return [Solution((self.circuit.any_of(tests),), bindings)]

    def look_up(self, value: Value, items: tuple[Value, ...], at: Term) -> Node | None:
        """Test membership of a long list of constants in one step, where that is possible."""
        circuit, values = self.circuit, self.values
        if len(items) <= _SHORT_LIST or values.is_fixed(value):
            return None
        texts = [item for item in items if isinstance(item, str)]
        if (text := values.text(value)) is not None and len(texts) == len(items):
            for atom in (item for item in texts if not isinstance(item, Quoted)):
                if circuit.data[values.unify(value, atom, at)] != atom:
                    return None  # An alias stands for other values.
            return circuit.node("found", (values.lookups.find(text, np.array(texts, object))[0],))
        numbers = [item for item in items if isinstance(item, int) and values.is_fixed(item)]
        if not isinstance(value, int) or len(numbers) < len(items):
            return None
        subject = circuit.as_number(value)
        for number in numbers:
            values.require_exact(subject, number, at)
        keys = np.array([circuit.data[number] for number in numbers])
        if keys.dtype == object or not np.isfinite(keys).all():
            return None
        return circuit.node("found", (values.lookups.find(subject, keys)[0],))

    def _missing(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        truth = self.values.missing(self.operand(goal.args[0], bindings), goal.args[0])
        return [Solution((truth,), bindings)]

    def _predicted(self, goal: Compound, bindings: Bindings) -> list[Solution]:
        term = goal.args[0]
        options = [bindings]
        if self.is_free(term, bindings):
            self.refuse_dead_end(term)
            options = [self._assign(term, name, bindings).bindings for name in self.classes(term)]
        return [
            Solution((self.result("predicted", self.label(term, b), term),), b) for b in options
        ]

    def classes(self, at: Term) -> list[ClassName]:
        """List what a variable for a class ranges over."""
        if not (names := self.context.class_names()):
            raise self.source.error(at.start, "which classes are there?", NAME_THE_CLASSES)
        self.spend(at, len(names))
        return list(map(ClassName, names))
