"""Binds the argument positions of a rule's head to features, once for the whole predicate."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ski.circuit.schema import Names, Schema
from onnx_ski.errors import counted, suggestion
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Clause, Predicate, Term, Variable, variables

NAME_THE_FEATURES = "Name the model's columns, in order, with ':- features([…]).' or --features."


@dataclass(frozen=True)
class Binding:
    # For each predicate, the feature at each position but the last, or None where none is needed.
    positions: dict[Predicate, list[int | None]]
    by_position: bool


def bind(program: Program, schema: Schema, positional: bool) -> Binding:
    by_position = positional or not schema.is_named
    positions: dict[Predicate, list[int | None]] = {}
    for predicate in dict.fromkeys(clause.predicate for clause in program.rules):
        clauses = program.predicates[predicate]
        if predicate[1] == 1:
            positions[predicate] = []
        elif by_position:
            positions[predicate] = _by_position(program, schema, clauses[0])
        else:
            positions[predicate] = _by_name(program, schema, clauses)
    return Binding(positions, by_position and any(positions.values()))


def _by_position(program: Program, schema: Schema, clause: Clause) -> list[int | None]:
    listed, available = len(clause.head.args) - 1, len(schema.own_features)
    if listed != available:
        message = f"this head lists {counted(listed, 'feature')}, but the model takes {available}"
        raise program.source.error(clause.head.start, message, NAME_THE_FEATURES)
    return list(range(listed))


def _by_name(program: Program, schema: Schema, clauses: list[Clause]) -> list[int | None]:
    bound: list[int | None] = [None] * (len(clauses[0].head.args) - 1)
    seen = set()
    for clause in clauses:
        names = tuple(_variable_name(term) for term in clause.head.args[:-1])
        if names in seen:
            continue
        seen.add(names)
        for position, match in enumerate(_matches(names, schema.names)):
            # A repeated variable says that two columns are equal, not which the second is.
            if match is None or names.count(names[position]) > 1:
                continue
            if (earlier := bound[position]) not in (None, match):
                raise program.source.error(
                    clause.head.args[position].start,
                    f"this argument is {schema.features[earlier or 0].name} in an earlier clause",
                    "List the features in the same order in every head.",
                )
            bound[position] = match
    if None in bound:
        for clause in clauses:
            _refuse_unbound(program, schema, clause, bound)
    return bound


def _variable_name(term: Term) -> str:
    return term.name if isinstance(term, Variable) and term.name != "_" else ""


def _matches(names: Sequence[str], features: Names) -> list[int | None]:
    """Match a head's variables, less whichever shared suffix lets the most of them match."""
    given = {name for name in names if name}
    shared = os.path.commonprefix([name[::-1] for name in given])[::-1]  # noqa: RUF071 (not paths)
    suffixes = [shared[start:] for start in range(len(shared), -1, -1)]
    if len(given) == 1:
        # A lone variable shares all of its name, and `AgeGroup` must not be taken for `Age`.
        suffixes = [suffix for suffix in suffixes if re.fullmatch(r"[_\d]*", suffix)]
    attempts = [
        [features.find(name.removesuffix(suffix)) if name else None for name in names]
        for suffix in suffixes
    ]
    return max(attempts, key=lambda matches: len(set(matches) - {None}))


def _refuse_unbound(
    program: Program, schema: Schema, clause: Clause, bound: list[int | None]
) -> None:
    occurrences = variables(clause.head, *clause.goals)
    for term, feature in zip(clause.head.args, bound):
        if feature is not None:
            continue
        if not isinstance(term, Variable):
            hint = "Write the feature's name here, and compare it in the body."
            raise program.source.error(term.start, "no clause names this argument", hint)
        if term.name in (program.declarations.outputs or ()):
            hint = f"To give it a value, write {clause.head.name}({term.name} = …)."
            raise program.source.error(term.start, "this is an output, not a feature", hint)
        if term.name != "_" and occurrences.count(term.name) > 1:
            hint = suggestion(term.name, schema.names.exact)
            raise program.source.error(term.start, f"unknown feature '{term.name}'", hint)
