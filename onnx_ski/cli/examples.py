from pathlib import Path
from typing import Annotated

from typer import Argument

import onnx_ski
from onnx_ski.cli import printing


def run(
    folder: Annotated[Path, Argument(help="Where to put models/ and rules/.")] = Path(),
) -> None:
    """Copy the example models, data and rules."""
    written = onnx_ski.examples(folder)
    model, rules = folder / "models" / "loan.onnx", folder / "rules" / "loan.pl"
    printing.print_facts(
        {
            "Wrote": f"{len(written)} files in {model.parent} and {rules.parent}",
            "Next": printing.command("inject", model, rules),
        }
    )
