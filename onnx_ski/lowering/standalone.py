"""The rules alone as a model: features in, a truth for each class out."""

import math
from dataclasses import replace

from onnx import ModelProto, helper

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.schema import Column, Input
from onnx_ski.circuit.theory import Theory
from onnx_ski.circuit.truths import conclusions, rule_value
from onnx_ski.errors import RuleError
from onnx_ski.graph.emitter import OWN_IR_VERSION, Emitter
from onnx_ski.graph.index import declared
from onnx_ski.lowering.kbann import lower_kbann
from onnx_ski.lowering.lower import lower_crisp, lower_fuzzy
from onnx_ski.lowering.readings import Sources

OUTPUT = "truth"


def compile_theory(
    theory: Theory, width: int, gives_values: bool, logic: str, omega: float | None
) -> ModelProto:
    """A regression's value is NaN where no clause holds. Rules that need a head are skipped."""
    builder, inputs, emit = Builder(theory.circuit), theory.schema.fed, Emitter()
    types = theory.circuit.types
    free = [
        rule for rule in theory.rules if not types[rule.holds].stage and not types[rule.holds].axes
    ]
    theory = replace(theory, rules=tuple(free))
    if gives_values and logic == "kbann":
        raise RuleError("KBANN builds a classifier, and these rules give a value.")
    if gives_values:
        rules = theory.about(0, "learned", "always")
        own = [[r for r in rules if theory.column(r) in (None, column)] for column in range(width)]
        nodes = [rule_value(builder, group, math.nan) for group in own]
    else:
        nodes = conclusions(builder, theory, width)
    anchor = Column(inputs[0].name, 0, inputs[0].dtype)
    sources = Sources(anchor, {given.name: given.width for given in inputs if given.width})
    circuit = builder.frozen()
    if logic == "kbann":
        lower_kbann(emit, circuit, nodes, inputs, sources, omega)
    elif logic == "crisp":
        emit.op(
            "Transpose", *lower_crisp(emit, circuit, [(nodes, "float32")], sources).at_rank(emit, 2)
        )
    else:
        emit.op("Transpose", *lower_fuzzy(emit, circuit, nodes, sources, {}).at_rank(emit, 2))
    emit.nodes[-1].output[0] = OUTPUT
    graph = helper.make_graph(
        emit.nodes,
        "rules",
        [declared(given, "N") for given in inputs],
        [declared(Input(OUTPUT, "float32", (width,)), "N")],
        emit.initializers,
    )
    return helper.make_model(
        graph,
        ir_version=OWN_IR_VERSION,
        opset_imports=emit.imports(ModelProto()),
        producer_name="onnx-ski",
    )
