import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

import onnx_ski
from onnx_ski.cli import options
from onnx_ski.files import atomic_write, refuse_overwrite


def run(
    model: options.Model,
    data: options.Data,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here, and not to standard output.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add the host's answer, and the clauses that changed it.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    device: options.Device = "cpu",
    rules: options.BorrowedRules = None,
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
    """Write a model's answer for each row, as CSV."""
    keywords = options.keywords(locals(), "output", "probabilities")
    from onnx_ski.api.opening import refuse_overwriting_model
    from onnx_ski.cli.predictions import write_csv, write_json

    refuse_overwrite(output, data, rules)
    refuse_overwriting_model(output, model)
    batches = onnx_ski.predict_batches(**keywords)
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        if json:
            write_json(batches, file)
        else:
            write_csv(batches, file, probabilities)
        file.flush()
