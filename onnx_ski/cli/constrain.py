from pathlib import Path
from typing import Annotated, Any

from typer import Option

import onnx_ski
from onnx_ski.cli import options, outputs, printing
from onnx_ski.cli.finetune import show
from onnx_ski.options import Descent, Method


@options.shared(Descent)
def run(
    model: options.Model,
    rules: options.Rules,
    data: options.Data,
    output: options.Output = None,
    method: Annotated[Method, Option(help="How the rules enter the loss.")] = "semantic",
    unlabelled: Annotated[
        Path | None, Option(help="More rows, on which the rules alone teach.")
    ] = None,
    positional: options.Positional = False,
    verify: options.Verify = True,
    json: options.Json = False,
    **descent: Any,
) -> None:
    """Train a model's own weights under rules, adding no node."""
    given = {
        "method": method,
        "unlabelled": unlabelled,
        "positional": positional,
        "verify": verify,
        **descent,
    }
    with printing.progress_bar() as progress:
        result = outputs.made(
            lambda path: onnx_ski.constrain(model, rules, data, path, progress=progress, **given),
            output,
            outputs.beside(model, "constrained"),
            model,
            rules,
            data,
            unlabelled,
        )
    show(result, json, "--against", model, "--rules", rules)
