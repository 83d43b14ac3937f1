from typing import Annotated, Literal

from typer import Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import listing


def run(
    rules: options.Rules,
    output: options.Output = None,
    logic: Annotated[
        Literal["fuzzy", "crisp", "kbann"], Option(help="How to read the rules.")
    ] = "fuzzy",
    omega: Annotated[float | None, Option(help="KBANN's link weight.")] = None,
    features: options.Features = None,
    classes: options.Classes = None,
    task: options.Task = None,
    json: options.Json = False,
) -> None:
    """Write the rules alone as a model."""
    output = output or rules.parent / f"{rules.stem}.{logic}.onnx"
    result = onnx_ski.compile(**options.keywords(locals()))
    if json:
        return printing.print_json(result)
    return printing.print_facts(
        {
            "Features": printing.bound(result.binding),
            "Truth": f"{logic}: {listing(result.classes or ['the value'])}",
            "Nodes": f"{result.nodes:,}",
            "Size": printing.size(result.bytes),
            "Verified": "\n".join(result.verified),
            "Wrote": output,
            "Next": printing.command("finetune" if logic == "kbann" else "predict", output, "DATA"),
        }
    )
