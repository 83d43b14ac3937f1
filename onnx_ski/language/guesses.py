"""The features that a rule file appears to use, for checking it with no model at hand."""

import re
from collections.abc import Iterable, Sequence

from onnx_ski.language.context import Context
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import (
    Clause,
    Compound,
    Quoted,
    Variable,
    constant,
    subterms,
    variables,
)


def apparent_features(program: Program) -> list[str]:
    """List the variables of the longest head, then those that nothing in their clause can bind."""
    names, declared = _head_variables(program.rules), program.declarations
    for clauses in program.predicates.values():
        for clause in clauses:
            bound = _bound(program, clause)
            names += [name for name in variables(clause.head, *clause.goals) if name not in bound]
    others = {*declared.side_inputs, *declared.tensors, *declared.sequences}
    others.update(declared.outputs or ())
    return [name for name in dict.fromkeys(names) if name not in others]


def _head_variables(rules: Sequence[Clause]) -> list[str]:
    """The first name given to each argument before the class, less any suffix that all share."""
    names: list[str] = []
    for position in range(max([len(clause.head.args) for clause in rules], default=0) - 1):
        terms = [c.head.args[position] for c in rules if position < len(c.head.args) - 1]
        names += [t.name for t in terms if isinstance(t, Variable) and t.name != "_"][:1]
    suffixes = {re.sub(r"^.*?([_\d]*)$", r"\1", name) for name in names}
    if len(names) > 1 and len(suffixes) == 1:
        return [name.removesuffix(min(suffixes)) for name in names]
    return names


def _bound(program: Program, clause: Clause) -> set[str]:
    """Find the variables to which a clause itself gives values."""
    args = clause.head.args
    is_rule = clause.predicate == program.outer or clause.head.name in ("always", "never")
    # The last argument of a rule may be a bound, which reads features.
    is_bound = is_rule and not isinstance(args[-1], Variable)
    bound = {*variables(*args[: -1 if is_bound else None]), "_"}
    for goal in subterms(*clause.goals):
        if isinstance(goal, Compound):
            bound.update(_given_by(program, goal))
    return bound


def _given_by(program: Program, goal: Compound) -> Iterable[str]:
    if goal.name == "is":
        return variables(*goal.args[:1])
    if goal.name in program.declarations.tables:
        # The first column is taken for the key, and the others for what it gives.
        return variables(*goal.args[1:])
    if (goal.name, len(goal.args)) in program.predicates:
        return _outputs(program, goal)
    return variables(*goal.args) if goal.name == "predicted" else ()


def apparent_texts(program: Program, context: Context) -> set[str]:
    """Find the variables that some goal sets beside a double-quoted string, or a table's text."""
    goals = [goal for group in program.predicates.values() for c in group for goal in c.goals]
    found, tables = set[str](), program.declarations.tables
    for goal in (goal for goal in subterms(*goals) if isinstance(goal, Compound)):
        if goal.name in ("=", "\\=", "member", "in", "not_in") and any(
            isinstance(constant(term), Quoted) for term in subterms(*goal.args)
        ):
            found.update(variables(*goal.args))
        elif goal.name in tables and context.facts:
            for column, arg in enumerate(goal.args):
                if _holds_text(context, tables[goal.name], column):
                    found.update(variables(arg))
    return found


def _holds_text(context: Context, file: str, column: int) -> bool:
    try:
        facts = context.facts(file)  # type: ignore[misc]
        texts = facts.texts(column)[:100] if column < facts.width else ()
    except FileNotFoundError:
        return False
    # A bad cell among numbers is for the compiler to report.
    return 2 * sum(not re.fullmatch(r"[-+\d.,eE]+", text) for text in texts) > len(texts)


def _outputs(program: Program, call: Compound) -> list[str]:
    """Find the arguments to which every clause of the helper gives a value of its own."""
    found = []
    for position, arg in enumerate(call.args):
        is_given = []
        for clause in program.predicates[call.name, len(call.args)]:
            term = clause.head.args[position]
            goals = [
                g for g in subterms(*clause.goals) if isinstance(g, Compound) and g.name == "is"
            ]
            set_here = variables(*[goal.args[0] for goal in goals if goal.args])
            is_last = position == len(call.args) - 1 > 0
            is_given.append(term.name in set_here if isinstance(term, Variable) else is_last)
        if isinstance(arg, Variable) and all(is_given):
            found.append(arg.name)
    return found
