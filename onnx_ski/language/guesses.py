"""The features that a rule file appears to use, for checking it with no model at hand."""

import re

from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Compound, Variable, subterms, variables


def apparent_features(program: Program) -> list[str]:
    """List the variables of the longest head, then those that nothing in their clause can bind."""
    names: list[str] = []
    for position in range(max(len(clause.head.args) for clause in program.rules) - 1):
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
                elif (
                    isinstance(goal, Compound) and (goal.name, len(goal.args)) in program.predicates
                ):
                    own.update(_outputs(program, goal))
            names += [name for name in variables(clause.head, *clause.goals) if name not in own]
    declared = program.declarations
    return [
        n
        for n in dict.fromkeys(names)
        if n not in declared.side_inputs and n not in declared.tensors
    ]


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
