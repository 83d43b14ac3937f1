"""Writes what training found back into the text of the rules."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_ski.circuit.operations import COMPARISONS, Node
from onnx_ski.circuit.theory import Theory
from onnx_ski.language.compiler import subject_of
from onnx_ski.language.printer import named, number, print_declaration, term
from onnx_ski.language.program import read_program
from onnx_ski.language.syntax import Term

_SYMBOLS = {"less": "<", "at_most": "=<", "equal": "=", "differ": "\\=", "sum": "+", "neg": "-"}
_SYMBOLS |= {"mul": "*", "div": "/", "pow": "**", "least": "min", "greatest": "max"}
_SYMBOLS |= {name: name for name in ("abs", "floor", "log", "exp", "sqrt", "mod")}


def _short(value: float) -> float:
    return float(f"{value:.6g}")


def with_trained_numbers(
    theory: Theory, numbers: Sequence[float], scales: Mapping[Node, float]
) -> str:
    """Comments and layout stay as the user wrote them."""
    text, edits, notes = theory.source.text, [], []
    fixed = read_program(theory.source).read_as_written() if numbers else []
    for own, value in zip(theory.numbers, numbers):
        written = " ".join(text[own.start : own.end].split())
        if value == np.float32(own.written):
            continue
        where = f"% On line {theory.source.line_of(own.start)},"
        if own.role == "goal":
            notes.append(f"{where} the goal {written} weighs {value:.3g}.")
        elif any(clause.start <= own.start < clause.end for clause in fixed):
            notes.append(
                f"{where} learned rules took {value:.6g} for {written}, "
                "which the other rules read as written."
            )
        elif own.role == "number":
            edits.append(
                (
                    own.start,
                    own.end,
                    f"({_short(value)!r})"
                    if value < 0 and text[own.start - 1] in "-+*/<>="
                    else repr(_short(value)),
                )
            )
        else:
            edits += [(own.start, own.start, f"({_short(value)!r} * "), (own.end, own.end, ")")]
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    # One declaration sets the width of all comparisons of the same things.
    widths = {
        subject_of(theory.circuit, node): (node, width)
        for node, width in scales.items()
        if theory.circuit.ops[node] in COMPARISONS
    }
    values = {own.node: _short(value) for own, value in zip(theory.numbers, numbers)}
    declared = [
        print_declaration(term("scale", goal, number(width)))
        for node, width in widths.values()
        if (goal := _term(theory, node, values))
    ]
    added = [*["% The scales that training chose."] * bool(declared), *declared, *notes]
    return "\n".join([text.rstrip("\n"), "", *added, ""]) if added else text


def _term(theory: Theory, node: Node, numbers: Mapping[Node, float]) -> Term | None:
    """Write arithmetic over named features. Anything else has no form outside its clause."""
    circuit = theory.circuit
    op, args = circuit.ops[node], circuit.args[node]
    if op in ("constant", "parameter"):
        value = numbers.get(node, circuit.data[node])
        return number(int(value) if float(value).is_integer() else value)
    if op == "unscaled":
        return _term(theory, args[0], numbers)
    if op == "column":
        names = [
            f.name
            for f in theory.schema.features
            if f.reads == (circuit.data[node],) and f.encoding == "number"
        ]
        return named(names[0]) if names and names[0] else None
    parts = [part for arg in args if (part := _term(theory, arg, numbers))]
    if op not in _SYMBOLS or len(parts) < len(args):
        return None
    if op in ("less", "at_most") and circuit.ops[args[0]] in ("constant", "parameter"):
        return term(">" if op == "less" else ">=", *parts[::-1])
    return term(_SYMBOLS[op], *parts)
