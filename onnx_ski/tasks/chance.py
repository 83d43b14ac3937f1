"""Tests of whether a difference between two sets of answers is more than chance."""

import math
from statistics import NormalDist

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.tasks.task import Task

# A difference of this many standard errors is beyond chance, at the usual 5%.
CLEARLY = 1.96


def clearly(tries: int) -> float:
    """How many standard errors the best of so many tries passes by chance one time in twenty."""
    return NormalDist().inv_cdf(1 - 0.05 / max(tries, 2))


def deviations(gains: Array) -> Array:
    """By how many standard errors each column's sum is above zero, if signs were random."""
    spread = np.sqrt((gains**2).sum(axis=0))
    return gains.sum(axis=0) / np.where(spread > 0, spread, 1)


def sign_test(better: int, worse: int) -> float:
    """McNemar's exact test: how likely so lopsided a split is if both models are equally good."""
    count, fewer = better + worse, min(better, worse)
    first = math.lgamma(count + 1) - math.lgamma(fewer + 1) - math.lgamma(count - fewer + 1)
    taken = np.arange(fewer, 0, -1)
    tail = 1 + np.cumprod(taken / (count - taken + 1)).sum()
    return min(1.0, float(2 * math.exp(first - count * math.log(2)) * tail))


def is_at_chance(task: Task, decisions: Array, labels: Array) -> bool:
    """Whether answers are no better than they would be if dealt to the rows at random."""
    if task.gives_values:
        return not ((decisions - labels) ** 2).mean() < labels.var() and bool(labels.var())
    if task.gives_one:
        shares = [
            np.bincount(x[x >= 0], minlength=task.classes.count) / len(x)
            for x in (labels, decisions)
        ]
        agreement = (
            (labels == decisions) - shares[1][labels] - shares[0][decisions] + shares[0] @ shares[1]
        )
    else:
        agreement = ((labels - labels.mean(axis=0)) * (decisions - decisions.mean(axis=0))).sum(
            axis=1
        )
    return bool(
        np.ptp(labels, axis=0).any()
        and agreement.mean() <= 2 * agreement.std() / len(labels) ** 0.5
    )


class ClassChanges:
    """Counts, for each class, how two models' answers agree with the labels and with each other."""

    def __init__(self, task: Task) -> None:
        self.task = task
        # By whether the row has the class, whether it was given before, and whether it is now.
        self._counts = np.zeros((2, 2, 2, task.classes.count))

    def add(self, before: Array, after: Array, labels: Array) -> "ClassChanges":
        count = self.task.classes.count
        if self.task.gives_one:
            # Only a class that is the label or an answer counts, and each just once for a row.
            owners = [labels, np.where(before == labels, -1, before)]
            owners.append(np.where((after == labels) | (after == before), -1, after))
            for own in owners:
                kind = 4 * (labels == own) + 2 * (before == own) + (after == own)
                cells = np.bincount((kind * count + own)[own >= 0], minlength=8 * count)
                self._counts += cells.reshape(self._counts.shape)
        elif not self.task.gives_values:
            kind = 4 * (labels > 0) + 2 * before + after
            cells = np.bincount((kind * count + np.arange(count)).ravel(), minlength=8 * count)
            self._counts += cells.reshape(self._counts.shape)
        return self

    def f1(self) -> tuple[Array, Array, Array]:
        """Give each class's F1 before and after, and the change in standard errors."""
        has, was, now = np.indices((2, 2, 2))[..., None]
        scores, influences = [], []
        for given in (was, now):
            size = np.maximum((self._counts * (has + given)).sum(axis=(0, 1, 2)), 1)
            scores.append((self._counts * 2 * has * given).sum(axis=(0, 1, 2)) / size)
            influences.append((2 * has * given - scores[-1] * (has + given)) / size)
        error = np.sqrt((self._counts * (influences[1] - influences[0]) ** 2).sum(axis=(0, 1, 2)))
        # However the ratio's error comes out, a few changed rows are never more than chance.
        changed = (self._counts * (was != now)).sum(axis=(0, 1, 2))
        change = scores[1] - scores[0]
        size = np.minimum(np.abs(change) / np.maximum(error, 1e-12), np.sqrt(changed))
        return scores[0], scores[1], np.sign(change) * size

    def fallen(self) -> Array:
        """List the classes whose F1 clearly fell."""
        return np.flatnonzero(self.f1()[2] < -clearly(self.task.classes.count))
