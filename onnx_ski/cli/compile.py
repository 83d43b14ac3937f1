from typing import Annotated, Any

from typer import Option

import onnx_ski
from onnx_ski.cli import options, outputs, printing
from onnx_ski.errors import listing
from onnx_ski.options import Logic, Naming


@options.shared(Naming)
def run(
    rules: options.Rules,
    output: options.Output = None,
    logic: Annotated[Logic, Option(help="How to read the rules.")] = "fuzzy",
    omega: Annotated[float | None, Option(help="KBANN's link weight.")] = None,
    json: options.Json = False,
    **naming: Any,
) -> None:
    """Write the rules alone as a model."""
    result = outputs.made(
        lambda path: onnx_ski.compile(rules, path, logic=logic, omega=omega, **naming),
        output,
        outputs.beside(rules, logic),
        rules,
    )
    if json:
        return printing.print_json(result)
    return printing.print_facts(
        {
            "Features": printing.bound(result.binding),
            "Truth": f"{logic}: {listing(result.classes or ['the value'])}",
            "Nodes": f"{result.nodes:,}",
            "Size": printing.size(result.bytes),
            "Verified": "\n".join(result.verified),
            "Wrote": result.output,
            "Next": printing.command(
                "finetune" if logic == "kbann" else "predict", result.output, "DATA"
            ),
        }
    )
