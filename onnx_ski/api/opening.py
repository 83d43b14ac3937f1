"""Turns the arguments that several functions share into the stages' own objects."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from onnx import ModelProto

from onnx_ski.api.results import Made
from onnx_ski.circuit.schema import Names
from onnx_ski.data.class_names import class_names
from onnx_ski.errors import ModelError, listing, suggestion
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.cut import exported
from onnx_ski.graph.model import load_model
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Head
from onnx_ski.host.heads import choose_head
from onnx_ski.host.host import Host
from onnx_ski.language.context import Context, Facts
from onnx_ski.language.program import Program, read_program
from onnx_ski.language.reading import is_text, read_source
from onnx_ski.options import Naming, names_in
from onnx_ski.patch.compiling import host_of, read_heads
from onnx_ski.patch.opening import Opened, open_model
from onnx_ski.patch.patch import Patch

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph as SurgeonGraph

ModelLike = Union[PathLike, ModelProto, Made, "SurgeonGraph"]
# The path of a rule file, or the rules as text.
RulesLike = PathLike


def open_any(model: ModelLike) -> Opened:
    if isinstance(model, Made):
        return open_model(model._model)
    if not isinstance(model, str | os.PathLike | ModelProto):
        model = exported(model)
    return open_model(load_model(model))


def refuse_overwriting_model(output: PathLike | None, *models: ModelLike | None) -> None:
    """Keep a report or a table from replacing a model, or the weights beside it."""
    if output is not None and Path(output).exists():
        for model in (model for model in models if model is not None):
            loaded = open_any(model).model
            refuse_overwrite(output, model, *{loaded.extent(t)[0] for t in loaded.external()})


@dataclass(frozen=True)
class RuleFile:
    program: Program
    # Reads the tables beside the file, and the words that it quotes.
    context: Context
    # The file itself and its tables, which no output may replace.
    paths: tuple[Any, ...] = ()


def read_rules(rules: RulesLike | None, naming: Naming, is_borrowed: bool = False) -> RuleFile:
    """A borrowed file may be declarations alone."""
    if rules is None:
        return RuleFile(Program(), Context(()))
    program = read_program(read_source(rules))
    folder = Path() if is_text(rules) else Path(rules).parent
    if not is_borrowed:
        program.require_rules()

    @cache
    def facts(name: str) -> Facts:
        from onnx_ski.data.facts import TableFile

        return TableFile(folder / name)

    tokens: Callable[[str], list[tuple[int, ...]]] | None = None
    if tokenizer := naming.get("tokenizer"):
        from onnx_ski.data.words import Words

        tokens = Words(tokenizer).runs
    tables = [folder / name for name in program.declarations.tables.values()]
    return RuleFile(
        program,
        Context((), facts=facts, tokens=tokens),
        (rules, *tables, tokenizer, naming.get("classes")),
    )


def features_in(naming: Naming) -> list[str | None] | None:
    names = names_in(naming.get("features"))
    return names and [None if name == "_" else name for name in names]  # type: ignore[return-value]


def asked_in(naming: Naming) -> Asked:
    names = class_names(naming.get("classes"))
    return Asked(
        naming.get("head"),
        naming.get("task"),
        names,
        naming.get("class_axis"),
        naming.get("threshold"),
    )


@dataclass(frozen=True)
class Subject:
    """A model that is to be run on data."""

    opened: Opened
    host: Host
    # The patch that it holds, or else the rule file that it borrows.
    patch: Patch | None
    rules: RuleFile
    # Which of the heads `--head` names.
    head: int = 0


def subject_of(opened: Opened, rules: RulesLike | None, naming: Naming) -> Subject:
    borrowed = read_rules(rules, naming, is_borrowed=True)
    if (patch := opened.patch()) is None:
        graph, declared, asked = opened.graph(), borrowed.program.declarations, asked_in(naming)
        heads = read_heads(graph, borrowed.program, asked)
        host = host_of(graph, heads, borrowed.program, features_in(naming))
        return Subject(
            opened, host, None, borrowed, _head_named(host, asked.output) if declared.heads else 0
        )
    if rules is not None:
        raise ModelError(f"{opened.model.name} holds its own rules. Leave --rules out.")
    index = _head_named(patch.host, naming.get("head"))
    heads = tuple(
        _as_asked(patch.host, own, asked_in(naming)) if k == index else own
        for k, own in enumerate(patch.host.heads)
    )
    host = replace(_with_features(patch.host, features_in(naming)), heads=heads)
    plan = replace(patch.plan, host=host, theory=replace(patch.theory, schema=host.schema))
    return Subject(opened, host, replace(patch, plan=plan), borrowed, index)


def _head_named(host: Host, name: str | None) -> int:
    outputs = [(output, index) for index, head in enumerate(host.heads) for output in head.outputs]
    if (found := Names(output for output, _ in outputs).find(name or outputs[0][0])) is None:
        raise ModelError(
            f"the rules are for no head with the output '{name}'. "
            f"{suggestion(name or '', dict(outputs))}"
        )
    return outputs[found][1]


def _differs(option: str, recorded: object) -> ModelError:
    return ModelError(f"--{option} differs from what the model records, {recorded}. Leave it out.")


def _as_asked(host: Host, head: Head, asked: Asked) -> Head:
    """Add what the user says now to what a model has recorded. The two must not disagree."""
    task, threshold = head.task, getattr(head.task, "threshold", None)
    if asked.task not in (None, task.name):
        raise _differs("task", task.name)
    if asked.names and task.classes.declared not in (None, asked.names):
        raise _differs("classes", listing(task.classes.names))
    if asked.threshold not in (None, threshold):
        if threshold != 0.5:
            raise _differs("threshold", threshold)
        task = choose_head(
            host.graph,
            Asked(head.name, task.name, task.classes.declared, asked.class_axis, asked.threshold),
        ).task
    classes = replace(task.classes, declared=asked.names or task.classes.declared)
    classes.require_fit()
    return replace(head, task=replace(task, classes=classes))


def _with_features(host: Host, names: list[str | None] | None) -> Host:
    """The graph has its binding already. Names that are given now only serve to read data."""
    recorded = [feature.run or feature.name for feature in host.schema.own_features]
    recorded = [
        name
        for k, name in enumerate(recorded)
        if name is None or name not in recorded[max(0, k - 1) : k]
    ]
    if names is None or (
        len(names) == len(recorded)
        and any(recorded)
        and all(n is None or Names(recorded).find(n) == k for k, n in enumerate(names))
    ):
        return host
    if any(recorded):
        raise _differs("features", listing(name or "_" for name in recorded))
    if len(names) != len(recorded):
        raise ModelError(
            f"--features lists {len(names)} columns, but the model takes {len(recorded)}."
        )
    return replace(host, schema=host.schema.renamed(names))
