import sys
from contextlib import nullcontext
from typing import Annotated, Any

from typer import Option

import onnx_ski
from onnx_ski.cli import options
from onnx_ski.files import atomic_write, refuse_overwrite
from onnx_ski.options import Reading


@options.shared(Reading, "device")
def run(
    model: options.Model,
    data: options.Data,
    output: options.Printed = None,
    explain: Annotated[
        bool,
        Option("--explain", help="Add the host's answer, and the clauses behind the final one."),
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Carry this column through, such as an id.")
    ] = None,
    rules: options.BorrowedRules = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Write a model's answer for each row, as CSV."""
    from onnx_ski.api.opening import refuse_overwriting_model
    from onnx_ski.cli.predictions import write_csv, write_json

    refuse_overwrite(output, data, rules, reading.get("classes"), reading.get("tokenizer"))
    refuse_overwriting_model(output, model)
    batches = onnx_ski.predict_batches(
        model, data, explain=explain, keep=",".join(keep) if keep else None, rules=rules, **reading
    )
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        if json:
            write_json(batches, file)
        else:
            write_csv(batches, file, probabilities)
        file.flush()
