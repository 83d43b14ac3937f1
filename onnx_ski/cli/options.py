"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from onnx_ski.errors import SkiError

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX model.")]
Rules = Annotated[Path, Argument(metavar="RULES", help="A rule file.")]
Data = Annotated[Path, Argument(metavar="DATA", help="A CSV, TSV, Parquet, .npy or .npz file.")]

Output = Annotated[
    Path | None, Option("--output", "-o", help="Where to write. By default, beside the input.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verify = Annotated[bool, Option(help="Run the result before writing it.")]
Enforce = Annotated[bool, Option("--enforce", help="Read each class clause as 'always'.")]
Positional = Annotated[
    bool, Option("--positional", help="The heads list the model's columns in order.")
]
BorrowedRules = Annotated[
    Path | None,
    Option("--rules", help="For a model with no rules: a rule file that declares its features."),
]
Device = Annotated[Literal["cpu", "cuda"], Option(help="Where to run.")]

Features = Annotated[
    str | None, Option(metavar="A,B,…", help="The model's input columns, in order.")
]
Classes = Annotated[str | None, Option(metavar="a,b,…", help="The model's classes, in order.")]
Head = Annotated[
    str | None, Option(metavar="OUTPUT", help="The head to use, by one of its outputs.")
]
Task = Annotated[
    Literal["multiclass", "binary", "multilabel", "regression"] | None,
    Option(help="What the scores mean, where the model cannot say."),
]

Target = Annotated[
    str | None, Option(metavar="NAME", help="The label column, by name or by position from 1.")
]
Columns = Annotated[
    str | None, Option(metavar="A,B,…", help="Names for the data's columns. _ skips one.")
]
Header = Annotated[
    bool | None, Option(help="Whether a text file has a header, where that is unclear.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="The decimal mark, where that is unclear.")
]

Engine = Annotated[Literal["auto", "ort", "torch"], Option(help="What to train on.")]
Epochs = Annotated[int | None, Option(help="The most epochs. Training stops early by itself.")]
Seed = Annotated[int, Option(help="One seed gives one result.")]
LearningRate = Annotated[float | None, Option(help="Adam's rate. New weights get ten times this.")]
BatchSize = Annotated[int | None, Option(help="Rows in a step.")]
Dropout = Annotated[float | None, Option(help="The share of hidden units dropped in training.")]
ClassWeights = Annotated[
    str | None, Option(metavar="balanced|a=2,…", help="Weights on the classes' losses.")
]


def keywords(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """Pass a command's arguments on by name, but for those that concern the command line alone."""
    passed = {name: value for name, value in arguments.items() if name not in ("json", *own)}
    weights = passed.get("class_weights")
    if weights not in (None, "balanced"):
        try:
            pairs = [pair.rpartition("=") for pair in str(weights).split(",")]
            passed["class_weights"] = {name.strip(): float(weight) for name, _, weight in pairs}
        except ValueError:
            raise SkiError(
                "--class-weights is 'balanced', or pairs such as deny=2,approve=1."
            ) from None
    return passed


def beside(model: Path, mark: str) -> Path:
    """Name an output after its input: model.onnx becomes model.ski.onnx."""
    return model.parent / f"{model.stem if model.suffix == '.onnx' else model.name}.{mark}.onnx"
