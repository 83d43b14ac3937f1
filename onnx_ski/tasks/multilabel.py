"""Heads whose labels are each on or off by themselves."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Theory
from onnx_ski.options import TaskName
from onnx_ski.tasks import classifier
from onnx_ski.tasks.bounds import ranges
from onnx_ski.tasks.metrics import ClassTally, Tally
from onnx_ski.tasks.task import Answers, Demands, Firings, Guarding, Loss, Task, sigmoid


@dataclass(frozen=True)
class MultiLabel(Task):
    threshold: float = 0.5

    @property
    def name(self) -> TaskName:
        return "multilabel"

    def values(self, logits: Array) -> Array:
        return sigmoid(logits)

    def decide(self, logits: Array) -> Array:
        return logits > np.array(self.cuts)

    def decide_by_values(self, values: Array) -> Array:
        return values > self.threshold

    def spell(self, decision: Array) -> str:
        return (
            ", ".join(self.classes.names[label] for label in np.flatnonzero(decision)) or "(none)"
        )

    def tally(self) -> Tally:
        return ClassTally(self.classes.names, is_exclusive=False)

    def weights(self, labels: Array, by_class: Array) -> Array:
        return 1 + labels * (by_class - 1)

    def losses(self, logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        return classifier.separate_losses(logits, labels, weights)

    def loss(self, labels: Array, weights: Array) -> Loss:
        return classifier.separate_loss(labels, weights)

    def settled(self, circuit: Builder, theory: Theory, head: int) -> tuple[list[Node], list[Node]]:
        stands = classifier.standing(circuit, theory, head, self.width)
        return stands.barred, classifier.switched_on(circuit, stands)

    def guard(self, guarding: Guarding, logits: str) -> str:
        circuit, theory, head = guarding.builder, guarding.theory, guarding.head
        off, on = self.settled(circuit, theory, head)
        bounds = ranges(circuit, theory, head, self.width, circuit.precision)
        return classifier.switch(guarding, logits, on, off, bounds)

    def demands(self, firings: Firings) -> Demands:
        return classifier.within_reach(classifier.demanded(firings, self.width)[0])

    def breaks(self, demands: Demands, answers: Answers, precision: float) -> Array:
        is_on = answers.decisions.T
        wrong = ((demands.forced & ~is_on) | (demands.barred & is_on)).any(axis=0)
        return wrong | classifier.out_of_bounds(demands, answers.values, precision)
