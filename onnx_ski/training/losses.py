"""The losses, as ONNX nodes. Each gives one number for each row."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from onnx_ski.errors import TrainingError, suggestion
from onnx_ski.graph.emitter import Array, Emitter
from onnx_ski.patch.patch import Patch
from onnx_ski.training.settings import Settings


class Feeding(Protocol):
    emit: Emitter

    def feed(self, values: Array) -> str:
        """Make an input of the objective that has these values, a row for each example."""


# Takes the objective under construction and its logits.
Loss = Callable[[Feeding, str], str]


def cross_entropy(targets: Array) -> Loss:
    """`targets` has each row's weight at its true class, and zeros elsewhere."""

    def loss(into: Feeding, logits: str) -> str:
        logarithms = into.emit.op("LogSoftmax", logits, axis=1)
        return row_sums(into.emit, into.emit.op("Mul", logarithms, into.feed(-targets)))

    return loss


def binary_cross_entropy(targets: Array, weights: Array) -> Loss:
    def loss(into: Feeding, logits: str) -> str:
        emit = into.emit
        against = emit.op("Softplus", emit.op("Mul", logits, into.feed(1 - 2 * targets)))
        return row_sums(emit, emit.op("Mul", against, into.feed(weights)))

    return loss


def squared_error(targets: Array, unit: float) -> Loss:
    def loss(into: Feeding, values: str) -> str:
        emit = into.emit
        errors = emit.op(
            "Mul", emit.op("Sub", values, into.feed(targets)), np.array(1 / unit, np.float32)
        )
        return row_sums(emit, emit.op("Mul", errors, errors))

    return loss


def row_sums(emit: Emitter, matrix: str) -> str:
    return emit.reduce("ReduceSum", matrix, [1], keep=True)


def spread_of(values: Array) -> float:
    """The unit in which a regression's errors are measured."""
    return float(values.std()) or 1.0


def label_matrix(patch: Patch, labels: Array) -> Array:
    """Give the labels a column for each class, label or value."""
    return (
        labels
        if labels.ndim == 2
        else (labels[:, None] == np.arange(patch.classes.count)).astype(np.float32)
    )


def class_weights(patch: Patch, labels: Array, settings: Settings) -> Array:
    """Give a weight for each class, or for each label where it is on."""
    chosen, count = settings.class_weights, patch.classes.count
    if chosen is None:
        return np.ones(count)
    if patch.task == "regression":
        raise TrainingError("a regression has no classes to weigh. Leave --class-weights out.")
    if chosen == "balanced":
        shares = label_matrix(patch, labels).mean(axis=0).clip(1 / len(labels))
        return (1 - shares) / shares if patch.task == "multilabel" else 1 / (count * shares)
    if isinstance(chosen, str):
        raise TrainingError("--class-weights is 'balanced', or pairs such as deny=2,approve=1.")
    weights, places = np.ones(count), patch.classes.indices([str(name) for name in chosen])
    for name, weight in chosen.items():
        if str(name) not in places:
            raise TrainingError(
                f"unknown class '{name}' in --class-weights. "
                + suggestion(str(name), patch.classes.names)
            )
        if not 0 <= weight < 1e30:
            raise TrainingError(f"the weight of '{name}' must be zero or more, not {weight}.")
        weights[places[str(name)]] = weight
    return weights


def sparing(loss: Loss, absent: Array) -> Loss:
    """Leave classes out of a loss. Data with no row of a class say nothing against it."""

    def without(into: Feeding, logits: str) -> str:
        return loss(into, into.emit.op("Add", logits, np.where(absent, -1e4, 0).astype(np.float32)))

    return without


def supervised(patch: Patch, labels: Array, settings: Settings) -> Loss:
    """The usual loss for the patch's task."""
    weights, targets = class_weights(patch, labels, settings), label_matrix(patch, labels)
    if patch.task == "regression":
        return squared_error(labels, spread_of(labels))
    if patch.task == "binary":
        return binary_cross_entropy(targets[:, 1:], weights[labels, None])
    if patch.task == "multilabel" or patch.head.activation == "Sigmoid":
        return binary_cross_entropy(targets, 1 + targets * (weights - 1))
    return cross_entropy(targets * weights)
