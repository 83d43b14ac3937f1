"""The features that a rule file appears to use, for checking it with no model at hand."""

import re

from onnx_ski.language.context import Context
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Compound, Quoted, Variable, constant, subterms, variables


def apparent_features(program: Program) -> list[str]:
    """List the variables of the longest head, then those that nothing in their clause can bind."""
    names: list[str] = []
    for position in range(max([len(clause.head.args) for clause in program.rules], default=0) - 1):
        terms = [c.head.args[position] for c in program.rules if position < len(c.head.args) - 1]
        names += [t.name for t in terms if isinstance(t, Variable) and t.name != "_"][:1]
    suffixes = {re.sub(r"^.*?([_\d]*)$", r"\1", name) for name in names}
    if len(names) > 1 and len(suffixes) == 1:
        names = [name.removesuffix(min(suffixes)) for name in names]
    for clauses in program.predicates.values():
        for clause in clauses:
            is_rule = clause.predicate == program.outer or clause.head.name in ("always", "never")
            own = {*variables(*clause.head.args[: -1 if is_rule else None]), "_"}
            for goal in subterms(*clause.goals):
                if isinstance(goal, Compound) and goal.name == "is":
                    own.update(variables(*goal.args[:1]))
                elif isinstance(goal, Compound) and goal.name in program.declarations.tables:
                    # The first column is taken for the key, and the others for what it gives.
                    own.update(variables(*goal.args[1:]))
                elif (
                    isinstance(goal, Compound) and (goal.name, len(goal.args)) in program.predicates
                ):
                    own.update(_outputs(program, goal))
                elif isinstance(goal, Compound) and goal.name == "predicted":
                    own.update(variables(*goal.args))
            if is_rule and isinstance(clause.head.args[-1], Variable):
                own.add(clause.head.args[-1].name)
            names += [name for name in variables(clause.head, *clause.goals) if name not in own]
    declared = program.declarations
    others = {
        *declared.side_inputs,
        *declared.tensors,
        *declared.sequences,
        *(declared.outputs or ()),
    }
    return [name for name in dict.fromkeys(names) if name not in others]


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
            found.update(
                variables(
                    *[
                        arg
                        for column, arg in enumerate(goal.args)
                        if _holds_text(context, tables[goal.name], column)
                    ]
                )
            )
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
