from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.cli.finetune import show


def run(
    model: options.Model,
    rules: options.Rules,
    data: options.Data,
    output: options.Output = None,
    method: Annotated[
        Literal["semantic", "kill"], Option(help="How the rules enter the loss.")
    ] = "semantic",
    unlabelled: Annotated[
        Path | None, Option(help="More rows, on which the rules alone teach.")
    ] = None,
    engine: options.Engine = "auto",
    epochs: options.Epochs = None,
    seed: options.Seed = 0,
    learning_rate: options.LearningRate = None,
    batch_size: options.BatchSize = None,
    dropout: options.Dropout = None,
    class_weights: options.ClassWeights = None,
    device: options.Device = "cpu",
    positional: options.Positional = False,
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
    """Train a model's own weights under rules, adding no node."""
    output = output or options.beside(model, "constrained")
    keywords = options.keywords(locals())
    with printing.progress_bar() as progress:
        result = onnx_ski.constrain(**keywords, progress=progress)
    show(result, json, "--against", model, "--rules", rules)
