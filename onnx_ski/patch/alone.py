"""The rules alone as a patch, whose graph is what they compile to."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_ski.circuit.classes import NAME_THE_CLASSES, Classes
from onnx_ski.circuit.theory import Theory
from onnx_ski.errors import RuleError
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Form, Head
from onnx_ski.host.host import Host
from onnx_ski.language.compiler import compile_program
from onnx_ski.language.context import Context, Target
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import Program
from onnx_ski.language.syntax import Number
from onnx_ski.limits import COLUMNS
from onnx_ski.lowering.standalone import OUTPUT, compile_theory
from onnx_ski.options import TaskName
from onnx_ski.patch.compiling import with_declared
from onnx_ski.patch.parameters import untrained
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices, Plan
from onnx_ski.tasks.exclusive import Exclusive
from onnx_ski.tasks.multilabel import MultiLabel
from onnx_ski.tasks.regression import Regression
from onnx_ski.tasks.task import Task


def truth_head(graph: Graph, task: TaskName | None, names: tuple[str, ...] | None) -> Head:
    """A compiled model's truths are final as they stand. A KBANN's come from logits."""
    width, last = (graph.shape(OUTPUT) or (0, 1))[1] or 1, graph.nodes[graph.maker[OUTPUT]]
    classes, shown = Classes(width, names), Form(OUTPUT, "sigmoid", width)
    found: Task = Exclusive(classes, width, is_squashed=True)
    if task == "regression":
        found, shown = Regression(classes, width), shown._replace(link="logits")
    elif task == "multilabel" or width == 1:
        found = MultiLabel(classes, width)
    scores = Form(last.input[0], "logits", width) if last.op_type == "Sigmoid" else shown
    return Head(
        (OUTPUT,),
        found,
        scores,
        "float32",
        shown,
        activation="Sigmoid" if scores != shown else None,
    )


def unplaced(program: Program, features: Sequence[str | None] | None, context: Context) -> Theory:
    """Compile a classifier's rules just to see which classes they mention."""
    return compile_program(
        program, lay_out(program, None, features), replace(context, targets=[Target(OUTPUT, None)])
    )


def rules_alone(
    program: Program,
    asked: Asked,
    features: Sequence[str | None] | None,
    choices: Choices,
    context: Context,
    omega: float | None = None,
) -> Patch:
    asked, schema = with_declared(asked, program), lay_out(program, None, features)
    names = (
        asked.names
        or tuple(name for own in program.declarations.heads.values() for name in own)
        or None
    )
    task = asked.task or ("regression" if asked.expects_values else "multiclass")
    if task == "regression":
        names = tuple(program.declarations.outputs or ()) or None
        classes = Classes(len(names or (None,)), names)
    else:
        classes = (
            Classes(len(names), names)
            if names
            else _indexed(program, asked, unplaced(program, features, context))
        )
    classes.require_fit()
    target = Target(OUTPUT, classes, task == "regression")
    theory = compile_program(
        program, schema, replace(context, targets=[target], enforce=choices.enforce)
    )
    graph = Graph(
        Model(
            compile_theory(
                theory, classes.count, target.gives_values, choices.logic or "crisp", omega
            ),
            program.source.name,
        )
    )
    plan = Plan(Host(graph, (truth_head(graph, task, names),), schema), theory, choices)
    return Patch(plan, untrained(plan))


def _indexed(program: Program, asked: Asked, theory: Theory) -> Classes:
    for last in (clause.head.args[-1] for clause in program.rules if not asked.task):
        if isinstance(last, Number) and isinstance(last.value, float):
            hint = "Give --task regression or --task multiclass."
            raise program.source.error(last.start, "this could be a value or a class", hint)
    labels = [rule.label for rule in theory.rules if rule.label is not None]
    if not labels or not all(label.isdecimal() and int(label) < COLUMNS for label in labels):
        raise RuleError(f"the order of the classes is never guessed. {NAME_THE_CLASSES}")
    return Classes(max(2, 1 + max(map(int, labels))))
