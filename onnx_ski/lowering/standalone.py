"""The rules alone as a model: features in, a truth for each class out."""

import math
from collections.abc import Callable

from onnx import ModelProto, helper

from onnx_ski.circuit.circuit import Node
from onnx_ski.circuit.classes import Classes
from onnx_ski.errors import RuleError
from onnx_ski.graph.emitter import OWN_IR_VERSION, Emitter, element_type
from onnx_ski.language.theory import Theory
from onnx_ski.language.truths import class_truths, rule_value
from onnx_ski.lowering.kbann import lower_kbann
from onnx_ski.lowering.lower import Tensors, lower_crisp, lower_fuzzy

OUTPUT = "truth"


def conclusions(theory: Theory, classes: Classes | None) -> list[Node]:
    """Give each class's truth: a clause concludes it, and no `never` rules it out.

    Without classes, give a regression's value, which is NaN where no clause holds.
    """
    circuit = theory.circuit
    concluding = theory.of_kind("learned", "weighted", "always")
    if classes is None:
        return [rule_value(theory, concluding, math.nan)]
    place = theory.place(classes, theory.rules)
    sides: list[list[list[Node]]] = [[[] for _ in range(classes.count)] for _ in range(2)]
    for side, rules in zip(sides, (concluding, theory.of_kind("never"))):
        for label, truth in class_truths(theory, rules).items():
            side[place[label]].append(truth)
    return [
        circuit.all_of([circuit.any_of(pro), circuit.negate(circuit.any_of(contra))])
        for pro, contra in zip(*sides)
    ]


def compile_theory(
    theory: Theory, classes: Classes | None, logic: str, omega: float | None
) -> ModelProto:
    inputs = [*theory.schema.inputs, *theory.schema.side_inputs]
    tensors = Tensors(inputs[0].columns()[0], {given.name: given.width or 0 for given in inputs})
    emit, circuit, nodes = Emitter(), theory.circuit, conclusions(theory, classes)
    if classes is None and logic == "kbann":
        raise RuleError("KBANN builds a classifier, and these rules give a value.")
    lowerings: dict[str, Callable[[], str]] = {
        "crisp": lambda: lower_crisp(emit, circuit, [(nodes, "float32")], tensors)[0],
        "fuzzy": lambda: emit.op("Transpose", lower_fuzzy(emit, circuit, nodes, tensors, {})),
        "kbann": lambda: lower_kbann(emit, theory, nodes, tensors, omega),
    }
    lowerings[logic]()
    emit.nodes[-1].output[0] = OUTPUT
    graph = helper.make_graph(
        emit.nodes,
        "rules",
        [
            helper.make_tensor_value_info(g.name, element_type(g.dtype), ["N", g.width])
            for g in inputs
        ],
        [helper.make_tensor_value_info(OUTPUT, element_type("float32"), ["N", len(nodes)])],
        emit.initializers,
    )
    opsets = [helper.make_opsetid("", emit.opset)]
    return helper.make_model(
        graph, ir_version=OWN_IR_VERSION, opset_imports=opsets, producer_name="onnx-ski"
    )
