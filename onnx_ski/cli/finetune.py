from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import onnx_ski
from onnx_ski.cli import options, outputs, printing
from onnx_ski.options import Scope, Tuning

if TYPE_CHECKING:
    from onnx_ski.api.training import Trained


@options.shared(Tuning)
def run(
    model: options.Model,
    data: options.Data,
    output: options.Output = None,
    train: Annotated[
        Scope | None, Option(help="The new weights (the default), all after --at, or every weight.")
    ] = None,
    rules: options.BorrowedRules = None,
    verify: options.Verify = True,
    json: options.Json = False,
    **tuning: Any,
) -> None:
    """Train a patched model on data."""
    given = {"train": train, "rules": rules, "verify": verify, **tuning}
    with printing.progress_bar() as progress:
        result = outputs.made(
            lambda path: onnx_ski.finetune(model, data, path, progress=progress, **given),
            output,
            outputs.beside(model, "tuned"),
            model,
            data,
            rules,
        )
    show(result, json, "--against", model)


def show(result: "Trained", json: bool, *review: object) -> None:
    if result.output is None:  # Under torchrun, the first process alone writes and reports.
        return None
    if json:
        return printing.print_json(result)
    return printing.print_facts(
        {
            **printing.training_facts(result.training),
            "Verified": "\n".join(result.verified),
            "Wrote": result.output,
            "Next": printing.command("evaluate", result.output, "DATA", *review),
        }
    )
