"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, Option

from onnx_ski.errors import SkiError
from onnx_ski.options import About, Descent, choices_of, declared

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX model.")]
Rules = Annotated[Path, Argument(metavar="RULES", help="A rule file.")]
Data = Annotated[Path, Argument(metavar="DATA", help="A CSV, TSV, Parquet, .npy or .npz file.")]
Output = Annotated[
    Path | None, Option("--output", "-o", help="Where to write. By default, beside the input.")
]
Printed = Annotated[
    Path | None, Option("--output", "-o", help="Write here, and not to standard output.")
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
MaxRules = Annotated[int, Option(help="The most clauses to write.")]

Command = Callable[..., None]


def _parameter(name: str, hint: Any, about: About) -> inspect.Parameter:
    kinds = (hint, *get_args(hint))
    kind: Any = (
        Literal[choices_of(hint)]
        if choices_of(hint)
        else next((k for k in (bool, int, float) if k in kinds), str)
    )
    flags = [f"--{name.replace('_', '-')}"] if hint is bool else []
    annotation = Annotated[
        kind | None, Option(*flags, help=about.help, metavar=about.metavar, show_default=False)
    ]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def shared(group: Any, *names: str) -> Callable[[Command], Command]:
    """Give a command a group's options, and others by name. Those given go to its `**`."""
    own = declared(group) | {name: declared(Descent)[name] for name in names}

    def decorate(run: Command) -> Command:
        @wraps(run)
        def command(**given: Any) -> None:
            if given.get("class_weights") not in (None, "balanced"):
                given["class_weights"] = _pairs(given["class_weights"])
            run(
                **{
                    name: value
                    for name, value in given.items()
                    if name not in own or value is not None
                }
            )

        *first, _ = inspect.signature(run).parameters.values()
        parameters = [*first, *(_parameter(name, *described) for name, described in own.items())]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _pairs(text: str) -> dict[str, float]:
    try:
        return {
            name.strip(): float(weight)
            for name, _, weight in (pair.rpartition("=") for pair in text.split(","))
        }
    except ValueError:
        raise SkiError(
            "--class-weights is 'balanced', or pairs such as deny=2,approve=1."
        ) from None
