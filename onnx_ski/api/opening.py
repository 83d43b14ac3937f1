"""Turns the arguments that several functions share into the stages' own objects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from onnx import ModelProto

from onnx_ski.api.results import Made
from onnx_ski.errors import ModelError, SkiError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.model import load_model
from onnx_ski.host.head import Task
from onnx_ski.language.program import Program, read_program
from onnx_ski.language.source import read_source
from onnx_ski.patch.build import Opened, open_model
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import Choices

ModelLike = PathLike | ModelProto | Made
# The path of a rule file, or the rules as text.
RulesLike = PathLike
Names = str | Sequence[str]
T = TypeVar("T")


class Naming(TypedDict, total=False):
    """What the model's columns and outputs are, where neither it nor the rules say."""

    features: Names | None
    classes: Names | None
    head: str | None
    task: Task | None


class Reading(Naming, total=False):
    """How to read a data file. See `DataOptions`."""

    target: Names | None
    columns: Names | None
    header: bool | None
    decimal: str | None


def refuse_unknown(keywords: Any, kind: Any) -> None:
    for name in keywords.keys() - kind.__optional_keys__:
        raise TypeError(f"unexpected keyword argument '{name}'")


def names_in(names: Names | None) -> list[str] | None:
    """Take a list, or text with commas as on the command line."""
    if names is None:
        return None
    listed = [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]
    if not listed or not all(listed):
        raise SkiError(f"'{names}' has an empty name. List names with commas between, as in a,b,c.")
    return listed


def open_any(model: ModelLike) -> Opened:
    return open_model(model._model if isinstance(model, Made) else load_model(model))


def refuse_overwriting_model(output: PathLike | None, *models: ModelLike | None) -> None:
    """Keep a report or a table from replacing a model, or the weights beside it."""
    if output is not None and Path(output).exists():
        for model in (model for model in models if model is not None):
            loaded = open_any(model).model
            refuse_overwrite(output, model, *{loaded.extent(t)[0] for t in loaded.external()})


def read_rules(rules: RulesLike) -> Program:
    program = read_program(read_source(rules))
    program.require_rules()
    return program


def with_naming(choices: Choices, naming: Naming) -> Choices:
    """Add what the user says now to what a model has recorded. The two must not disagree."""
    features = names_in(naming.get("features"))
    given: dict[str, Any] = {
        "features": features and [None if name == "_" else name for name in features],
        "classes": names_in(naming.get("classes")),
        "head": naming.get("head"),
        "task": naming.get("task"),
    }
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        recorded = getattr(choices, name)
        if recorded and any(recorded) and recorded != value:
            raise ModelError(
                f"--{name} differs from what the model records, {recorded}. Leave it out."
            )
    return replace(choices, **given)


def patch_of(opened: Opened, rules: RulesLike | None, naming: Naming) -> Patch:
    """Give the patch in a model. A model with none may borrow `rules`, to read data by."""
    patch = opened.patch()
    if rules is not None:
        if opened.record:
            raise ModelError(f"{opened.model.name} holds its own rules. Leave --rules out.")
        patch = replace(patch, program=read_program(read_source(rules)))
    choices = with_naming(patch.choices, naming)
    if opened.record and opened.record.undo and choices.features != patch.choices.features:
        # The graph has its binding already. Names given now only serve to read data.
        choices = replace(
            choices, positional=choices.positional or patch.theory.binding.by_position
        )
    return replace(patch, choices=choices)
