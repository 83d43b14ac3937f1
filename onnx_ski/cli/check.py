from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted
from onnx_ski.options import Reading


@options.shared(Reading)
def run(
    rules: options.Rules,
    data: Annotated[
        Path | None, Option(help="Also count how each clause fares on these rows.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="The model, for what only it knows of its features.")
    ] = None,
    enforce: options.Enforce = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 if anything is found.")] = False,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Find dead, shadowed and repeated clauses, and guarantees that conflict."""
    result = onnx_ski.check(rules, data, model=model, enforce=enforce, **reading)
    if json:
        printing.print_json(result)
    else:
        for finding in result.findings:
            print(printing.inert(finding))
        found = counted(len(result.findings), "finding")
        print(printing.inert(f"{result.file}: {counted(result.clause_count, 'clause')}, {found}."))
        if result.clauses:
            printing.print_clauses(result.clauses, ("holds", "decides", "right"))
        if result.classes and result.confusion and any(any(r[:-1]) for r in result.confusion):
            concluded = [*result.classes, "(none)"]
            printing.print_confusion(
                "What the rules conclude", result.classes, concluded, result.confusion
            )
    raise Exit(int(strict and bool(result.findings)))
