"""A parsed rule file as a whole: its predicates, its outer relation, and no recursion."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from onnx_ski import limits
from onnx_ski.errors import RuleError, closest, counted, listing, suggestion
from onnx_ski.language.declarations import Declarations, read_declarations
from onnx_ski.language.parser import parse
from onnx_ski.language.syntax import (
    AND,
    ARITHMETIC,
    COMPARISONS,
    FUNCTIONS,
    IF_THEN,
    LIST,
    NOT,
    OR,
    Clause,
    Compound,
    Predicate,
    Variable,
    constant,
    spelled,
    subterms,
)
from onnx_ski.source import Source

OUTER = ("class", "output")
GUARANTEES = ("always", "never")
CONNECTIVES = frozenset({AND, OR, NOT, IF_THEN})
# The goals that need no clause, with the number of arguments that each takes.
BUILT_IN = {"true": 0, "false": 0, "fail": 0, "call": 1, "is": 2, "in": 2, "not_in": 2, "member": 2}
BUILT_IN |= dict.fromkeys(COMPARISONS, 2)
_RESERVED = {*BUILT_IN, *CONNECTIVES, *ARITHMETIC, LIST}
# These yield to a helper or a table of the same name.
YIELDING = {"missing": 1, "predicted": 1, "contains": 2, "last": 2, "previous": 1, "next": 1}


@dataclass(frozen=True)
class Program:
    source: Source = field(default_factory=lambda: Source("", ""))
    declarations: Declarations = field(default_factory=Declarations)
    predicates: dict[Predicate, list[Clause]] = field(default_factory=dict)
    outer: Predicate | None = None
    # The clauses of the outer relation and the guarantees, in the file's order.
    rules: list[Clause] = field(default_factory=list)
    # The first clause of each helper that no rule reaches.
    unused: list[Clause] = field(default_factory=list)

    def read_as_written(self) -> list[Clause]:
        """List the helpers' clauses that a guarantee, a weighted clause or an output calls."""
        calls = _calls(self)
        fixed = {c.start for c in self.rules if c.head.name in GUARANTEES or c.weight is not None}
        roots = {
            _predicate(call)
            for made in calls.values()
            for caller, call in made
            if caller.start in fixed
        }
        roots |= {(helper.name, 0) for helper in self.declarations.exposed}
        return [
            clause
            for predicate in _reached(roots, calls)
            for clause in self.predicates.get(predicate, ())
        ]

    @property
    def is_regression(self) -> bool:
        """Whether the heads are values or bounds. This matters only where no model can tell."""
        declared = self.declarations
        if declared.classes or declared.heads:
            return False
        return bool(declared.outputs) or any(map(_gives_value, self.rules))

    @property
    def has_rules(self) -> bool:
        declared = self.declarations
        return bool(self.rules or declared.counts or declared.exposed or declared.say is not None)

    def defines(self, name: str) -> bool:
        return name in self.declarations.tables or name in self._names

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.predicates)

    def require_rules(self) -> None:
        if not self.has_rules:
            name = self.source.name
            raise RuleError(f"{name} has no rule. Write one, as in  class(a) :- X > 1.")

    def undefined(self, call: Compound) -> RuleError:
        """Explain a call that no clause answers."""
        arities = [arity for name, arity in self.predicates if name == call.name]
        if arities or call.name in BUILT_IN | YIELDING:
            arity = arities[0] if arities else (BUILT_IN | YIELDING)[call.name]
            message = f"'{call.name}' takes {counted(arity, 'argument')}, not {len(call.args)}"
            hint = f"Call it as {call.name}/{arity}, or define {call.name}/{len(call.args)}."
            return self.source.error(call.start, message, hint)
        known = [*self._names, *self.declarations.tables, "member", "abs", "min", "max"]
        known += [*YIELDING, *FUNCTIONS]
        hint = suggestion(call.name, known, "Define it with a clause of its own.")
        return self.source.error(call.start, f"undefined predicate '{call.name}'", hint)


def read_program(source: Source) -> Program:
    with limits.room_to_compile():
        clauses, terms = parse(source)
        declarations = read_declarations(source, terms)
        predicates: dict[Predicate, list[Clause]] = {}
        clauses = [_spelt_out(clause) for clause in clauses]
        for clause in clauses:
            _check_head(source, clause, declarations)
            predicates.setdefault(clause.predicate, []).append(clause)
        calls = _calls(Program(source, declarations, predicates))
    outer = _outer_relation(source, predicates, calls)
    _refuse_recursion(source, predicates, calls, outer)
    rules = [c for c in clauses if c.predicate == outer or c.head.name in GUARANTEES]
    exposed = {(helper.name, 0) for helper in declarations.exposed}
    used = _reached({clause.predicate for clause in rules} | exposed, calls)
    for clause in clauses:
        if clause.weight is not None and clause.predicate != outer:
            hint = "Only a clause of the outer relation, such as class(a), takes one."
            raise source.error(clause.start, "this clause cannot have a weight", hint)
    unused = [group[0] for predicate, group in predicates.items() if predicate not in used]
    return Program(source, declarations, predicates, outer, rules, unused)


def _spelt_out(clause: Clause) -> Clause:
    """`2 :: output :- …` adds to each value, and is short for `2 :: output(output) :- …`."""
    head = clause.head
    if clause.weight is None or head.args or head.name != "output":
        return clause
    return clause._replace(head=head._replace(args=(head,)))


def _check_head(source: Source, clause: Clause, declared: Declarations) -> None:
    head = clause.head
    if head.name in declared.tables:
        raise source.error(head.start, f"'{head.name}' is a table", "Add the row to its file.")
    if head.name in _RESERVED:
        raise source.error(head.start, f"'{head.name}' is built in", "Choose another name.")
    if head.name in ("features", "classes") and not clause.goals and len(head.args) == 1:
        raise source.error(
            head.start, "a declaration starts with ':-'", f"Write :- {head.name}(…)."
        )
    if head.name in (*OUTER, *GUARANTEES) and not head.args:
        raise source.error(head.start, "this head names no class", f"Write {head.name}(a).")


def _gives_value(clause: Clause) -> bool:
    last = clause.head.args[-1]
    if isinstance(last, Variable):
        goals = [goal for goal in subterms(*clause.goals) if isinstance(goal, Compound)]
        results = [goal.args[0] for goal in goals if goal.name == "is" and goal.args]
        return any(isinstance(result, Variable) and result.name == last.name for result in results)
    if any(isinstance(term, Compound) and term.name == "probability" for term in subterms(last)):
        return False
    value = constant(last)
    return value in (None, "output") or (isinstance(value, float) and not value.is_integer())


Calls = dict[Predicate, list[tuple[Clause, Compound]]]


def _predicate(call: Compound) -> Predicate:
    return call.name, len(call.args)


def _calls(program: Program) -> Calls:
    """Find every call, checking on the way that each is to something defined."""
    calls: Calls = defaultdict(list)
    known = {*_RESERVED, *program.declarations.tables}
    known |= {name for name in (*YIELDING, *FUNCTIONS) if not program.defines(name)}
    for predicate, clauses in program.predicates.items():
        for clause in clauses:
            stack = [(goal, True) for goal in clause.goals]
            if clause.head.name == "always":
                stack.append((clause.head.args[-1], False))
            while stack:
                term, is_goal = stack.pop()
                if not isinstance(term, Compound):
                    continue
                if _predicate(term) in program.predicates:
                    # An atom in an argument may be a goal that is passed on, or just a value.
                    if term.args or is_goal or term.name != clause.head.name:
                        calls[predicate].append((clause, term))
                elif term.args and term.name not in known:
                    raise program.undefined(term)
                inside = is_goal and term.name in (*CONNECTIVES, "previous", "next")
                stack += [(arg, inside) for arg in term.args if isinstance(arg, Compound)]
    return calls


def _reached(roots: set[Predicate], calls: Calls) -> set[Predicate]:
    stack = list(roots)
    while stack:
        fresh = {_predicate(call) for _, call in calls[stack.pop()]} - roots
        roots |= fresh
        stack += fresh
    return roots


def _outer_relation(
    source: Source, predicates: dict[Predicate, list[Clause]], calls: Calls
) -> Predicate | None:
    called = {_predicate(c) for p, made in calls.items() for _, c in made if _predicate(c) != p}
    free = [p for p in predicates if p not in called and p[1] and p[0] not in GUARANTEES]
    for predicate in free:
        # Left alone, a misspelt `never` would be dropped, or become a rule for the class.
        meant = closest(predicate[0], [*OUTER, *GUARANTEES], cutoff=0.8)
        if meant and meant != predicate[0] and (meant in GUARANTEES or len(predicates) > 1):
            is_rival = meant in GUARANTEES or any(name == meant for name, _ in predicates)
            if is_rival:
                start = predicates[predicate][0].head.start
                raise source.error(
                    start, f"nothing calls '{predicate[0]}'", f"Did you mean '{meant}'?"
                )
    candidates = [p for p in predicates if p[0] in OUTER]
    if not candidates:
        candidates = free
        if len(free) > 1 or any(name in GUARANTEES for name, _ in predicates):
            candidates = [p for p in free if all(map(_concludes, predicates[p]))]
    if len(candidates) > 1:
        names = listing(f"{name}/{arity}" for name, arity in candidates)
        hint = "There can be one. Call it 'class', with the same arguments in every clause."
        start = predicates[candidates[1]][0].head.start
        raise source.error(start, f"the outer relation could be any of {names}", hint)
    return candidates[0] if candidates else None


def _concludes(clause: Clause) -> bool:
    return not isinstance(clause.head.args[-1], Variable) or _gives_value(clause)


def _refuse_recursion(
    source: Source, predicates: dict[Predicate, list[Clause]], calls: Calls, outer: Predicate | None
) -> None:
    """The outer relation counts as one predicate for each class, so classes may call each other."""
    Vertex = tuple[Predicate, str | None]

    def vertex(term: Compound) -> Vertex:
        label = constant(term.args[-1]) if _predicate(term) == outer else None
        return _predicate(term), None if label is None else spelled(label)

    classes = {vertex(clause.head) for clause in predicates[outer]} if outer else set()
    edges: dict[Vertex, dict[Vertex, Compound]] = defaultdict(dict)
    for made in calls.values():
        for clause, call in made:
            callee = vertex(call)
            callees = [callee]
            if callee[0] == outer:
                callees = list(classes) if callee[1] is None else [callee, (callee[0], None)]
            for target in callees:
                edges[vertex(clause.head)].setdefault(target, call)
    try:
        order = list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = listing(name + (f"({label})" if label else "") for (name, _), label in cycle)
        hint = "A network has a fixed depth. Write the cases out, or use min, max or a sum."
        start = edges[cycle[-2]][cycle[-1]].start
        raise source.error(start, f"recursion: {path.replace(', ', ' → ')}", hint) from None
    depth: dict[Vertex, int] = {}
    for caller in order:
        depth[caller] = 1 + max((depth[callee] for callee in edges[caller]), default=0)
        if depth[caller] > limits.HELPER_DEPTH:
            message = f"helpers call each other deeper than the limit of {limits.HELPER_DEPTH:,}"
            raise source.error(predicates[caller[0]][0].start, message, "Flatten the chain.")
