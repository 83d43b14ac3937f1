"""Decides whether a fit is better than the model as it was, on answers that it did not see."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.patch.patch import Patch
from onnx_ski.tasks.chance import CLEARLY, ClassChanges, deviations, is_at_chance
from onnx_ski.tasks.metrics import Metrics
from onnx_ski.training.examples import Examples
from onnx_ski.training.operating_point import recalibrated, recalibration
from onnx_ski.training.ridge import Linear, OperatingPoint

# A fall in loss of one standard error is enough, since the tests for harm stand beside it.
LIKELY = 1.0
# A share of errors that is suspect on any number of rows. On few rows, so is a count of errors
# that it would be within chance to put right.
_FEW = 0.01
STAYS = "Training did worse on held-back rows than the model does now, so the model stays as it is."


class Held(NamedTuple):
    """Some answers, and the logits that a model gave which was not trained on them."""

    examples: Examples
    logits: Array

    def metrics(self) -> Metrics:
        task = self.examples.task
        tally = task.tally()
        tally.add(task.values(self.logits), task.decide(self.logits), self.examples.labels)
        return tally.metrics()


class Outcome(NamedTuple):
    patch: Patch
    held: Held
    engine: str = "none"
    epochs: int = 0
    # Whether out-of-fold scores stood in for the host's own.
    is_out_of_fold: bool = False


def is_too_good(examples: Examples) -> bool:
    """Whether so few answers are wrong that the host may have learned the rows by heart."""
    task = examples.task
    wrong = task.changed(task.decide(examples.served), examples.labels).sum()
    return bool(wrong < max(_FEW * len(examples), CLEARLY**2))


def knows_nothing(examples: Examples) -> bool:
    return is_at_chance(examples.task, examples.task.decide(examples.served), examples.labels)


def by_example(examples: Examples, gains: Array) -> float:
    """By how many standard errors gains are above zero. One example's positions count as one."""
    return float(deviations(np.bincount(examples.owners, gains.astype(np.float64))))


@dataclass(frozen=True)
class Acceptance:
    """If `keeps_point`, a mere recalibration is no gain, and no class may pay for the others."""

    examples: Examples
    point: OperatingPoint
    keeps_point: bool

    @cached_property
    def _recalibrations(self) -> list[tuple[int, Linear]]:
        examples = self.examples
        return [
            (examples.folds[held][0], recalibration(examples.part(rows), self.point))
            for rows, held in examples.splits()
        ]

    def gain(self, held: Held, other: Array | None = None) -> float:
        """Test the fall in loss from `other` logits, or else from the model's with no new rule."""
        examples = held.examples
        if other is None:
            other = examples.served.copy()
            for fold, fitted in self._recalibrations if self.keeps_point else ():
                other[examples.folds == fold] = recalibrated(
                    examples.part(examples.folds == fold), fitted
                )
        before, after = [self.point.losses(examples, logits)[0] for logits in (other, held.logits)]
        return by_example(examples, before - after)

    def is_harmless(self, held: Held) -> bool:
        """Whether accuracy and each class's F1 are no worse in what is served, beyond chance."""
        (examples, logits), task = held, held.examples.task
        if not self.keeps_point:
            return self.gain(held) > -CLEARLY
        before, after, labels = task.decide(examples.served), task.decide(logits), examples.labels
        if task.gives_values:
            return by_example(examples, task.gains(before, after, labels)) > -CLEARLY
        gains = task.changed(before, labels).astype(int) - task.changed(after, labels)
        return by_example(examples, gains) > -CLEARLY and not len(
            ClassChanges(task).add(before, after, labels).fallen()
        )
