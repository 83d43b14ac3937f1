"""Heads that give one class out of several. Two classes may share one logit."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Theory
from onnx_ski.options import TaskName
from onnx_ski.tasks import classifier, pushing
from onnx_ski.tasks.bounds import Range, ranges
from onnx_ski.tasks.metrics import ClassTally, Tally
from onnx_ski.tasks.task import (
    NO_ANSWER,
    Answers,
    Demands,
    Feeding,
    Firings,
    Guarding,
    Loss,
    Task,
    row_sums,
    sigmoid,
    softmax,
)


def cross_entropy(targets: Array) -> Loss:
    """`targets` has each row's weight at its true class, and zeros elsewhere."""

    def loss(into: Feeding, logits: str) -> str:
        logarithms = into.emit.op("LogSoftmax", logits, axis=1)
        return row_sums(into.emit, into.emit.op("Mul", logarithms, into.feed(-targets)))

    return loss


@dataclass(frozen=True)
class Exclusive(Task):
    threshold: float = 0.5
    # Raw scores might be separate labels after all, so their guard is right for those too.
    is_open: bool = False
    # Whether each score has a sigmoid of its own, as a KBANN's do, in place of one softmax.
    is_squashed: bool = False
    # Whether the user said that they are classes, which rules between raw scores need to know.
    is_stated: bool = False

    gives_one: ClassVar[bool] = True

    @property
    def name(self) -> TaskName:
        return "binary" if self.width == 1 else "multiclass"

    @property
    def is_coupled(self) -> bool:
        return self.width > 1 and not self.is_squashed

    def values(self, logits: Array) -> Array:
        if self.width == 1:
            return sigmoid(np.hstack([-logits, logits]))
        return sigmoid(logits) if self.is_squashed else softmax(logits)

    def decide(self, logits: Array) -> Array:
        if self.width > 2:
            return _best(logits)
        with np.errstate(invalid="ignore"):
            lead = (
                logits[:, 0]
                if self.width == 1
                else np.where(logits[:, 1] == logits[:, 0], 0, logits[:, 1] - logits[:, 0])
            )
        return np.where(np.isnan(lead), NO_ANSWER, lead > self.cuts[0])

    def decide_by_values(self, values: Array) -> Array:
        if self.threshold == 0.5:
            return _best(values)
        return np.where(np.isnan(values[:, 1]), NO_ANSWER, values[:, 1] > self.threshold)

    def spell(self, decision: Array) -> str:
        return "" if decision == NO_ANSWER else self.classes.names[int(decision)]

    def given(self, decisions: Array) -> Array:
        return decisions[:, None] == np.arange(self.classes.count)

    def has(self, decisions: Array, columns: Array) -> Array:
        return decisions == columns[:, None]

    def tally(self) -> Tally:
        return ClassTally(self.classes.names, is_exclusive=True)

    def weights(self, labels: Array, by_class: Array) -> Array:
        return by_class[labels, None]

    def _targets(self, labels: Array) -> Array:
        return self.given(labels)[:, -self.width :].astype(np.float32)

    def losses(self, logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        if not self.is_coupled:
            return classifier.separate_losses(logits, self._targets(labels), weights)
        rows, slopes = np.arange(len(labels)), softmax(logits)
        likely = slopes[rows, labels]
        # Where the softmax underflows, the gap to the best logit is the loss.
        lost = np.flatnonzero(likely < 1e-30)
        losses = -np.log(likely.clip(1e-30))
        losses[lost] = logits[lost].max(axis=1) - logits[lost, labels[lost]]
        slopes[rows, labels] -= 1
        slopes *= weights
        return losses * weights[:, 0], slopes

    def loss(self, labels: Array, weights: Array) -> Loss:
        if not self.is_coupled:
            return classifier.separate_loss(self._targets(labels), weights)
        return cross_entropy(self._targets(labels) * weights.astype(np.float32))

    def ruled_out(
        self, circuit: Builder, stands: classifier.Standing
    ) -> tuple[list[Node], list[Node]]:
        """For each class: whether guarantees bar it, and whether its `always` wins."""
        count, classes = self.classes.count, {column for _, column, _ in stands.always}
        wins = [FALSE] * count
        if len(classes) == 1:
            wins[classes.pop()] = circuit.any_of([truth for *_, truth in stands.always])
        elif classes:
            # An earlier clause has a higher rank, so "the first that stands" is one maximum.
            ranked: dict[int, list[Node]] = {}
            for position, (_, column, truth) in enumerate(stands.always):
                ranked.setdefault(column, []).append(
                    circuit.either(truth, len(stands.always) - position, 0)
                )
            ranks = {column: circuit.highest(own) for column, own in ranked.items()}
            top = circuit.calculate(
                "greatest", circuit.highest(ranks.values()), circuit.constant(1)
            )
            for column, rank in ranks.items():
                wins[column] = circuit.compare("at_most", top, rank)
        barred = stands.barred
        if (all_barred := circuit.all_of(barred)) != FALSE:
            # Then only what is barred outright stays so, and if that is every class, none does.
            nothing_left = FALSE if self.is_open else circuit.all_of(stands.surely)
            barred = [
                circuit.any_of([circuit.unless(b, all_barred), circuit.unless(sure, nothing_left)])
                for b, sure in zip(barred, stands.surely)
            ]
        if not self.is_open and (has_winner := circuit.any_of(wins)) != FALSE:
            barred = [
                circuit.any_of([b, circuit.unless(has_winner, w) if w != has_winner else FALSE])
                for b, w in zip(barred, wins)
            ]
        return barred, wins

    def settled(self, circuit: Builder, theory: Theory, head: int) -> tuple[list[Node], list[Node]]:
        stands = classifier.standing(circuit, theory, head, self.classes.count)
        return replace(self, is_open=False).ruled_out(circuit, stands)

    def guard(self, guarding: Guarding, logits: str) -> str:
        circuit, theory, head = guarding.builder, guarding.theory, guarding.head
        stands = classifier.standing(circuit, theory, head, self.classes.count)
        barred, wins = self.ruled_out(circuit, stands)
        bounds = ranges(circuit, theory, head, self.classes.count, circuit.precision)
        if self.width == 1:
            return classifier.switch(
                guarding, logits, barred[:1], barred[1:], [_on_second(circuit, *bounds)]
            )
        if any(bound.touched != FALSE for bound in bounds):
            logits = pushing.share_out(guarding, logits, barred, bounds)
        raised = [classifier.switched_on(circuit, stands), wins] if self.is_open else []
        return pushing.push(guarding, logits, barred, raised)

    def demands(self, firings: Firings) -> Demands:
        demands, surely = classifier.demanded(firings, self.classes.count)
        always, stands, barred = firings.of_kind("always"), demands.standing, demands.barred
        all_barred = barred.all(axis=0)
        barred = np.where(all_barred, surely & ~surely.all(axis=0), barred)
        conflicts = demands.conflicts | all_barred | (demands.forced.sum(axis=0) > 1)
        stands[always] &= stands[always].cumsum(axis=0) == 1
        forced = firings.by_class(always, stands, self.classes.count)
        if not self.is_open:
            barred |= forced.any(axis=0) & ~forced
        found = classifier.within_reach(
            Demands(barred, forced, demands.low, demands.high, stands, conflicts)
        )
        if found.low is None or found.high is None:
            return found
        room = np.where(barred, 0, found.high).sum(axis=0)
        is_impossible = (
            (room < 1)
            | (found.low.sum(axis=0) > 1)
            | (forced.any(axis=0) & (found.low.sum(axis=0, where=~forced) > 0))
        )
        low, high = np.where(is_impossible, 0, found.low), np.where(is_impossible, 1, found.high)
        return found._replace(low=low, high=high, conflicts=found.conflicts | is_impossible)

    def breaks(self, demands: Demands, answers: Answers, precision: float) -> Array:
        decisions, examples = answers.decisions, np.arange(len(answers.decisions))
        is_given = decisions != NO_ANSWER
        is_barred = is_given & demands.barred[decisions, examples]
        is_missed = demands.forced.any(axis=0) & ~(is_given & demands.forced[decisions, examples])
        return is_barred | is_missed | classifier.out_of_bounds(demands, answers.values, precision)


def _best(scores: Array) -> Array:
    best = scores.argmax(axis=1)
    return np.where(np.isnan(scores[np.arange(len(best)), best]), NO_ANSWER, best)


def _on_second(circuit: Builder, first: Range, second: Range) -> Range:
    """Turn bounds on both of two classes into bounds on the second."""
    if first.touched == FALSE:
        return second
    one = circuit.constant(1)
    return Range(
        circuit.any_of([first.touched, second.touched]),
        circuit.calculate("greatest", second.floor, circuit.minus(one, first.ceiling)),
        circuit.calculate("least", second.ceiling, circuit.minus(one, first.floor)),
    )
