"""KILL's lambda layer, as published: Y′ = Y × (1 + cost), where cost = η(p(X) − (1 − Y)).

The slides' penalty p is 0 for true and 1 for false. For every operator in their table it is one
less the KINS truth at a scale of 1, so it comes from the same compiler.
"""

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.graph.emitter import Emitter
from onnx_ski.tasks.exclusive import cross_entropy
from onnx_ski.tasks.task import Feeding, Loss

_ONE = np.ones((), np.float32)


def cost(emit: Emitter, penalties: str, probabilities: str) -> str:
    return emit.clip(
        emit.op("Sub", penalties, emit.op("Sub", _ONE, probabilities)), 0, 1, "float32"
    )


def kill_loss(penalties: Array, targets: Array) -> Loss:
    """Cross-entropy on Y′, which is normalised first, as Keras does with probabilities."""

    def loss(into: Feeding, logits: str) -> str:
        emit = into.emit
        factor = emit.op(
            "Add", _ONE, cost(emit, into.feed(penalties), emit.op("Softmax", logits, axis=1))
        )
        # The softmax of these logits is Y′ over its sum, with no logarithm of a zero.
        return cross_entropy(targets)(into, emit.op("Add", logits, emit.op("Log", factor)))

    return loss
