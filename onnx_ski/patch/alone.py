"""The rules alone as a patch, whose graph is what they compile to."""

from dataclasses import replace

from onnx_ski.circuit.classes import NAME_THE_CLASSES, Classes
from onnx_ski.errors import RuleError
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.language.layout import lay_out
from onnx_ski.language.limits import COLUMNS
from onnx_ski.language.program import Program
from onnx_ski.language.theory import Theory, resolve
from onnx_ski.lowering.standalone import compile_theory
from onnx_ski.patch.patch import Patch, class_names
from onnx_ski.patch.record import Choices


def rules_alone(program: Program, choices: Choices, omega: float | None = None) -> Patch:
    names = class_names(program, choices)
    task = choices.task or ("regression" if program.is_regression and not names else "multiclass")
    schema = lay_out(program, None, choices.features)
    theory = resolve(program, schema, regression=task == "regression", enforce=choices.enforce)
    classes = (
        None if task == "regression" else Classes(len(names), names) if names else _indexed(theory)
    )
    proto = compile_theory(theory, classes, choices.logic or "crisp", omega)
    choices = replace(choices, task="multiclass" if task == "binary" else task)
    return Patch(Graph(Model(proto, program.source.name)), program, choices).knowing(
        schema=schema, theory=theory
    )


def _indexed(theory: Theory) -> Classes:
    labels = [rule.label or "" for rule in theory.rules]
    if not labels or not all(label.isdecimal() and int(label) < COLUMNS for label in labels):
        raise RuleError(f"the order of the classes is never guessed. {NAME_THE_CLASSES}")
    return Classes(max(2, 1 + max(map(int, labels))))
