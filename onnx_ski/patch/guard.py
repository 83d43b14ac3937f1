"""Applies weighted and guaranteed rules to a head's logits."""

import numpy as np

from onnx_ski.circuit.circuit import Node
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.language import verdicts
from onnx_ski.language.theory import GUARANTEED
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.patch.patch import Patch


def offset_nodes(patch: Patch) -> list[Node]:
    """What the weighted rules add to each logit, or nothing if there are none."""
    theory = patch.theory
    if not (weighted := theory.of_kind("weighted")):
        return []
    place = theory.place(patch.classes, weighted)
    return verdicts.offsets(theory, place, patch.classes.count, patch.task == "binary")


def _limit(patch: Patch) -> float:
    """The largest logit on a guarded row. Less twice itself, it is still finite in a softmax."""
    types = ("float32", patch.head.dtype, *patch.head.later_types)
    exponent = min(np.finfo(dtype).maxexp for dtype in types)
    # A power of two makes the arithmetic that selects it exact.
    return float(2.0 ** (exponent - (1 if patch.task == "regression" else 2)))


def _verdict(patch: Patch, limit: float) -> verdicts.Verdict:
    theory, count = patch.theory, patch.classes.count
    if patch.task == "regression":
        return verdicts.bounds_verdict(theory, limit)
    place = theory.place(patch.classes, theory.of_kind(*GUARANTEED))
    if patch.task == "binary":
        return verdicts.binary_verdict(theory, place, limit)
    if patch.task == "multilabel":
        return verdicts.label_verdict(theory, place, count, limit)
    if patch.head.activation == "Sigmoid":
        raise ModelError("a sigmoid for each class cannot keep one class. Use --task multilabel.")
    return verdicts.exclusive_verdict(theory, place, count, limit)


def apply_weights(emit: Emitter, patch: Patch, logits: str) -> str:
    if not (offsets := offset_nodes(patch)):
        return logits
    emit.scope, dtype = "weighted/", patch.head.dtype
    (added,) = lower_crisp(emit, patch.theory.circuit, [(offsets, dtype)], patch.tensors())
    return emit.op("Add", logits, added)


def apply_guarantees(emit: Emitter, patch: Patch, logits: str) -> str:
    """Bound the logits where a guarantee holds, and pass the others through bit for bit."""
    if not patch.theory.of_kind(*GUARANTEED):
        return logits
    emit.scope, dtype, limit = "guard/", patch.head.dtype, _limit(patch)
    verdict = _verdict(patch, limit)
    # Where is several times faster with a full mask than with one that it must broadcast.
    outputs = [([verdict.touched] * patch.head.width, "bool"), (verdict.ceilings, dtype)]
    outputs += [(verdict.floors, dtype)] if verdict.floors else []
    touched, ceilings, *floors = lower_crisp(emit, patch.theory.circuit, outputs, patch.tensors())
    bounded = emit.above(emit.clip(logits, -limit, limit, dtype), -1.5 * limit, dtype)
    for floor in floors:
        bounded = emit.op("Max", bounded, floor)
    return emit.op("Where", touched, emit.op("Min", bounded, ceilings), logits)
