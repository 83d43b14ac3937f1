from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted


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
    features: options.Features = None,
    classes: options.Classes = None,
    head: options.Head = None,
    task: options.Task = None,
    target: options.Target = None,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    json: options.Json = False,
) -> None:
    """Find dead, shadowed and repeated clauses, and guarantees that conflict."""
    result = onnx_ski.check(**options.keywords(locals(), "strict"))
    if json:
        printing.print_json(result)
    else:
        for finding in result.findings:
            print(printing.inert(finding))
        found = counted(len(result.findings), "finding")
        print(printing.inert(f"{result.file}: {counted(result.clause_count, 'clause')}, {found}."))
        if result.clauses:
            printing.print_clauses(result.clauses, ("holds", "decides", "right"))
        if result.classes and result.confusion:
            concluded = [*result.classes, "(none)"]
            printing.print_confusion(
                "What the rules conclude", result.classes, concluded, result.confusion
            )
    raise Exit(int(strict and bool(result.findings)))
