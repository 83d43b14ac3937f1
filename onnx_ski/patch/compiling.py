"""Reads a host as a rule file describes it, and compiles the rules against that."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_ski.errors import ModelError, RuleError
from onnx_ski.graph.index import Graph
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Head
from onnx_ski.host.heads import choose_head, has_outputs, named_heads
from onnx_ski.host.host import Host
from onnx_ski.host.inputs import interface
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.language.compiler import compile_program
from onnx_ski.language.context import Context, Target
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import Program
from onnx_ski.patch.parameters import untrained
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices, Plan


def target_of(head: Head) -> Target:
    return Target(
        head.name, head.task.classes, head.task.gives_values, head.dtype, head.scores.axes.positions
    )


def with_declared(asked: Asked, program: Program) -> Asked:
    """Add what the rules declare to what the options say. The two must not disagree."""
    declared = program.declarations
    names = tuple(declared.classes or declared.outputs or ()) or None
    if names and asked.names and names != asked.names:
        raise RuleError("--classes differs from the rules' classes. Give them in one place.")
    if declared.threshold and asked.threshold not in (None, declared.threshold):
        raise RuleError("--threshold differs from the rules' threshold. Give it in one place.")
    return asked._replace(
        names=names or asked.names,
        threshold=declared.threshold or asked.threshold,
        expects_values=program.is_regression and not (asked.names and not declared.outputs),
    )


def read_heads(graph: Graph, program: Program, asked: Asked) -> tuple[Head, ...]:
    declared, asked = program.declarations, with_declared(asked, program)
    if declared.heads:
        heads = named_heads(graph, declared.heads, asked)
    elif (
        declared.outputs
        and has_outputs(graph, declared.outputs)
        and (declared.outputs[1:] or not asked.output)
    ):
        heads = named_heads(graph, {name: [name] for name in declared.outputs}, asked)
    else:
        heads = (choose_head(graph, asked),)
    for head in (head for head in heads if head.is_settled):
        head.task.classes.require_fit(head.task.gives_values)
        if head.task.gives_values != bool(declared.outputs) and (
            declared.outputs or declared.heads
        ):
            raise ModelError(
                f"'{head.name}' is a {head.task.name} head, "
                "which the rules' declarations do not fit."
            )
    return heads


def host_of(
    graph: Graph, heads: tuple[Head, ...], program: Program, features: Sequence[str | None] | None
) -> Host:
    changed = [head.linear or head.scores.tensor for head in heads]
    return Host(graph, heads, lay_out(program, interface(graph, changed), features))


def patch_of(host: Host, program: Program, choices: Choices, context: Context) -> Patch:
    """Compile rules for a host. `context` needs only its tables and its tokenizer."""
    host.require_settled()
    targets = [target_of(head) for head in host.heads]
    context = replace(
        context,
        targets=targets,
        enforce=choices.enforce,
        positional=choices.positional,
        paper=choices.paper,
    )
    theory = compile_program(program, host.schema, context)
    for rule in theory.rules:
        place = theory.places.get(rule.label or "")
        head = host.heads[place.head] if place else None
        if head and rule.kind in ("floor", "ceiling") and not head.is_exact:
            message = (
                f"'{head.name}' is not a sigmoid or a softmax of its scores, "
                "so its probability cannot be set"
            )
            raise theory.error(rule, message, "Use always(c) or never(c).")
    plan = Plan(host, theory, choices)
    return Patch(plan, untrained(plan))


def refuse_guessed_binding(patch: Patch, program: Program) -> None:
    if patch.theory.is_positional and not patch.plan.choices.positional:
        listing_features = {clause.start for clause in program.rules if len(clause.head.args) > 1}
        for rule in patch.theory.rules:
            if rule.kind != "learned" and rule.clause.start in listing_features:
                message = "no names say which column each argument is, and this rule acts untrained"
                hint = f"{NAME_THE_FEATURES} If the head is in that order, give --positional."
                raise patch.theory.error(rule, message, hint)
