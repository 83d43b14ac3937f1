from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import onnx_ski
from onnx_ski.cli import options, printing

if TYPE_CHECKING:
    from onnx_ski.api.finetune import Trained


def run(
    model: options.Model,
    data: options.Data,
    output: options.Output = None,
    train: Annotated[
        Literal["rules", "head", "all"] | None,
        Option(help="The new weights (the default), all after --at, or every weight."),
    ] = None,
    say: Annotated[
        float | None, Option(help="Fix the factor on the host's scores, from 0.01 to 1.")
    ] = None,
    engine: options.Engine = "auto",
    epochs: options.Epochs = None,
    seed: options.Seed = 0,
    learning_rate: options.LearningRate = None,
    batch_size: options.BatchSize = None,
    dropout: options.Dropout = None,
    class_weights: options.ClassWeights = None,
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
    verify: options.Verify = True,
    json: options.Json = False,
) -> None:
    """Train a patched model on data."""
    output = output or options.beside(model, "tuned")
    keywords = options.keywords(locals())
    with printing.progress_bar() as progress:
        result = onnx_ski.finetune(**keywords, progress=progress)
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
