from pathlib import Path
from typing import Annotated, Any

from typer import Option

import onnx_ski
from onnx_ski.cli import options, outputs, printing
from onnx_ski.errors import counted, listing
from onnx_ski.options import Weighing


@options.shared(Weighing)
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
    reasons: Annotated[
        bool, Option("--reasons", help="Add an output that says which clauses hold.")
    ] = False,
    positional: options.Positional = False,
    paper: Annotated[
        bool, Option("--paper", help="KINS as published: class truths only, joined at --at only.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Take out the rules that the model already holds.")
    ] = False,
    verify: options.Verify = True,
    json: options.Json = False,
    **weighing: Any,
) -> None:
    """Put rules into a model."""
    given = {
        "at": at,
        "data": data,
        "enforce": enforce,
        "reasons": reasons,
        "positional": positional,
        "paper": paper,
        "replace": replace,
        "verify": verify,
        **weighing,
    }
    with printing.progress_bar(bool(data)) as progress:
        result = outputs.made(
            lambda path: onnx_ski.inject(model, rules, path, progress=progress, **given),
            output,
            outputs.beside(model, "ski"),
            model,
            rules,
            data,
        )
    if json:
        return printing.print_json(result)

    site = f"{result.at} ({result.tensor}), as {counted(result.truths, 'truth')}"
    review = printing.command("evaluate", result.output, "DATA", "--against", model)
    head = f"{result.head} ({result.task})" + (
        f": {listing(result.classes)}" if result.classes else ""
    )
    return printing.print_facts(
        {
            "Rules": listing(f"{count:,} {kind}" for kind, count in result.rules.items()),
            f"Bound by {result.bound_by}": printing.bound(result.binding) or "no feature",
            **({"Heads": listing(result.heads)} if result.heads[1:] else {"Head": head}),
            "Went in at": site if result.truths else "the scores",
            "New inputs": listing(result.added_inputs),
            "New outputs": listing(result.added_outputs),
            "Decoding": not result.is_exact
            and "coherent, but not always the most probable: some labels have several parents",
            "Nodes": "{:,} → {:,}".format(*result.nodes),
            "Size": " → ".join(map(printing.size, result.bytes)),
            **(printing.training_facts(result.training) if result.training else {}),
            "Verified": "\n".join(result.verified),
            "Wrote": result.output,
            "Note": result.needs_training and "learned rules change nothing until they are trained",
            "Next": printing.command("finetune", result.output, "DATA")
            if result.needs_training
            else review,
        }
    )
