"""Accuracy and its kin, added up batch by batch."""

import math
from dataclasses import dataclass, field

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.host.head import Task
from onnx_ski.patch.answers import Answers


@dataclass(frozen=True)
class ClassFigures:
    name: str
    rows: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Metrics:
    """A classifier's figures or a regression's. The others are None.

    Accuracy on several labels is the share of rows with all of them right. Macro-F1 is over the
    classes that occur or are predicted. The confusion matrix has a row for each true class.
    """

    loss: float
    accuracy: float | None = None
    macro_f1: float | None = None
    classes: list[ClassFigures] = field(default_factory=list)
    confusion: list[list[int]] | None = None
    mean_absolute_error: float | None = None
    root_mean_squared_error: float | None = None
    r2: float | None = None

    def headline(self) -> str:
        if self.accuracy is None:
            return f"RMSE {self.root_mean_squared_error:.4g}"
        return f"accuracy {percent(self.accuracy)}"

    def change_to(self, after: "Metrics") -> str:
        return f"{self.headline()} → {after.headline().partition(' ')[2]}"


def percent(share: float) -> str:
    """Write a percentage with enough digits that an imperfect score never reads as 100."""
    digits = 2 if share == 1 else min(6, max(2, -math.floor(math.log10(100 * (1 - share)))))
    return f"{100 * share:.{digits}f}%"


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


class Tally:
    def __init__(self, task: Task, names: tuple[str, ...]) -> None:
        self.task, self.names = task, names
        self._rows = self._right = 0
        self._loss = self._absolute = self._squares = 0.0
        self._mean: Array = np.zeros(1)
        # For each class: the rows that have it, those given it, and those rightly given it.
        self._counts = np.zeros((3, len(names)), np.int64)
        # The last column is for rows whose scores are NaN.
        self._confusion = np.zeros((len(names), len(names) + 1), np.int64)

    def add(self, answers: Answers, labels: Array) -> None:
        decisions, values, count = answers.decisions, answers.values, len(labels)
        if self.task == "regression":
            errors, shift = decisions - labels, labels.mean(axis=0) - self._mean
            self._loss += float((errors**2).mean(axis=1).sum())
            self._absolute += float(np.abs(errors).mean(axis=1).sum())
            self._squares += float(
                np.mean(
                    count * labels.var(axis=0)
                    + shift**2 * self._rows * count / (self._rows + count)
                )
            )
            self._mean = self._mean + shift * count / (self._rows + count)
        elif self.task == "multilabel":
            on = labels > 0
            self._counts += [on.sum(axis=0), decisions.sum(axis=0), (on & decisions).sum(axis=0)]
            self._right += int((on == decisions).all(axis=1).sum())
            self._add_likelihoods(np.where(on, values, 1 - values))
        else:
            width = self._confusion.shape[1]
            cells = np.bincount(labels * width + decisions % width, minlength=self._confusion.size)
            self._confusion += cells.reshape(-1, width)
            self._add_likelihoods(values[np.arange(count), labels])
        self._rows += count

    def _add_likelihoods(self, likelihoods: Array) -> None:
        # A guarantee makes a probability exactly zero, and one such row must not be all the loss.
        self._loss -= float(np.log(np.fmax(likelihoods, 1e-12)).sum(dtype=np.float64))

    def metrics(self) -> Metrics:
        loss = self._loss / self._rows
        if self.task == "regression":
            r2 = 1 - self._loss / self._squares if self._squares else None
            return Metrics(loss, None, None, [], None, self._absolute / self._rows, loss**0.5, r2)
        counts, right, confusion = self._counts, self._right, None
        if self.task != "multilabel":
            square = self._confusion[:, :-1]
            counts = np.array([self._confusion.sum(axis=1), square.sum(axis=0), square.diagonal()])
            right, confusion = int(square.trace()), square.tolist()
        classes = [
            ClassFigures(
                name,
                int(true),
                _ratio(hits, given),
                _ratio(hits, true),
                _ratio(2 * hits, true + given),
            )
            for name, (true, given, hits) in zip(self.names, counts.T)
        ]
        scores = [figures.f1 for figures, seen in zip(classes, counts.T) if seen.any()]
        return Metrics(
            loss, right / self._rows, _ratio(sum(scores), len(scores)), classes, confusion
        )


def is_at_chance(answers: Answers, labels: Array) -> bool:
    """Whether answers are no better than they would be if dealt to the rows at random."""
    decisions, count = answers.decisions, len(labels)
    if answers.task == "regression":
        return not ((decisions - labels) ** 2).mean() < labels.var() and bool(labels.var())
    width = answers.values.shape[1]
    if labels.ndim == 1:
        labels, decisions = (
            labels[:, None] == np.arange(width),
            decisions[:, None] == np.arange(width),
        )
    labels, decisions = labels - labels.mean(axis=0), decisions - decisions.mean(axis=0)
    agreement = (labels * decisions).sum(axis=1)
    return bool(labels.any() and agreement.mean() <= 2 * agreement.std() / count**0.5)


def sign_test(better: int, worse: int) -> float:
    """McNemar's exact test: how likely so lopsided a split is if both models are equally good."""
    count, fewer = better + worse, min(better, worse)
    first = math.lgamma(count + 1) - math.lgamma(fewer + 1) - math.lgamma(count - fewer + 1)
    taken = np.arange(fewer, 0, -1)
    tail = 1 + np.cumprod(taken / (count - taken + 1)).sum()
    return min(1.0, float(2 * math.exp(first - count * math.log(2)) * tail))
