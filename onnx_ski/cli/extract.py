from typing import Any

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.cli.suggest import show
from onnx_ski.options import Drawing


@options.shared(Drawing)
def run(
    model: options.Model,
    data: options.Data,
    output: options.Printed = None,
    max_rules: options.MaxRules = 20,
    rules: options.BorrowedRules = None,
    json: options.Json = False,
    **drawing: Any,
) -> None:
    """Write rules that imitate a model. The data need no labels."""
    with printing.progress_bar() as progress:
        result = onnx_ski.extract(
            model, data, output, max_rules=max_rules, rules=rules, progress=progress, **drawing
        )
    show(
        result,
        json,
        result.after.headline().replace("accuracy", "fidelity"),
        printing.command("inject", model, output),
    )
