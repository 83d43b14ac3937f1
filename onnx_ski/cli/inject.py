from pathlib import Path
from typing import Annotated

from typer import Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import listing


def run(
    model: options.Model,
    rules: options.Rules,
    at: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="hiddenN, output, or a layer, node or tensor. By default, the last hidden layer.",
        ),
    ] = None,
    output: options.Output = None,
    data: Annotated[Path | None, Option(help="Fine-tune the learned rules on these rows.")] = None,
    enforce: options.Enforce = False,
    features: options.Features = None,
    classes: options.Classes = None,
    head: options.Head = None,
    task: options.Task = None,
    positional: options.Positional = False,
    paper: Annotated[
        bool, Option("--paper", help="KINS as published: class truths only, joined at --at only.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Take out the rules that the model already holds.")
    ] = False,
    seed: options.Seed = 0,
    target: options.Target = None,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    verify: options.Verify = True,
    json: options.Json = False,
) -> None:
    """Put rules into a model."""
    output = output or options.beside(model, "ski")
    keywords = options.keywords(locals())
    with printing.progress_bar(bool(data)) as progress:
        result = onnx_ski.inject(**keywords, progress=progress)
    if json:
        return printing.print_json(result)
    site = f"{result.at} ({result.tensor}), as {result.truths} truths"
    review = printing.command("evaluate", output, "DATA", "--against", model)
    return printing.print_facts(
        {
            "Rules": listing(f"{count:,} {kind}" for kind, count in result.rules.items()),
            f"Bound by {result.bound_by}": printing.bound(result.binding) or "no feature",
            "Head": f"{result.head} ({result.task})"
            + (f": {listing(result.classes)}" if result.classes else ""),
            "Went in at": site if result.truths else "the scores",
            "Nodes": "{:,} → {:,}".format(*result.nodes),
            "Size": " → ".join(map(printing.size, result.bytes)),
            **(printing.training_facts(result.training) if result.training else {}),
            "Verified": "\n".join(result.verified),
            "Wrote": output,
            "Note": result.needs_training and "learned rules change nothing until they are trained",
            "Next": printing.command("finetune", output, "DATA")
            if result.needs_training
            else review,
        }
    )
