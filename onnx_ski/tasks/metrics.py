"""Accuracy and its kin, added up batch by batch, in memory that does not grow with the rows."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from onnx_ski.circuit.operations import Array

# Past this many classes a confusion matrix is too large to keep, let alone to read.
_MOST_CONFUSED = 1000
# AUC comes from a histogram of each class's logits, with this many cells in all.
_RANKING_CELLS, _FINEST, _COARSEST = 2**22, 2**14, 2**6
_RELIABILITY_BINS = 10


@dataclass(frozen=True)
class ClassFigures:
    name: str
    rows: int
    precision: float
    recall: float
    f1: float
    auc: float | None = None


@dataclass(frozen=True)
class Reliability:
    """Of the rows that were given about this probability, the share that came true."""

    rows: int
    probability: float
    observed: float


@dataclass(frozen=True)
class Metrics:
    """A classifier's figures or a regression's. The others are None.

    Accuracy on several labels is the share of rows with all of them right. Macro-F1 is over the
    classes that occur or are predicted, and AUC the mean of each class against the rest. The
    confusion matrix has a row for each true class.
    """

    loss: float
    accuracy: float | None = None
    macro_f1: float | None = None
    classes: list[ClassFigures] = field(default_factory=list)
    confusion: list[list[int]] | None = None
    mean_absolute_error: float | None = None
    root_mean_squared_error: float | None = None
    r2: float | None = None
    auc: float | None = None
    calibration_error: float | None = None
    reliability: list[Reliability] = field(default_factory=list)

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


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


class Tally(Protocol):
    def add(self, values: Array, decisions: Array, labels: Array) -> None: ...

    def metrics(self) -> Metrics: ...


class ValueTally:
    def __init__(self) -> None:
        self._rows = 0
        self._loss = self._absolute = self._squares = 0.0
        self._mean: Array = np.zeros(1)

    def add(self, values: Array, decisions: Array, labels: Array) -> None:
        count, errors, shift = len(labels), decisions - labels, labels.mean(axis=0) - self._mean
        self._loss += float((errors**2).mean(axis=1).sum())
        self._absolute += float(np.abs(errors).mean(axis=1).sum())
        between = shift**2 * self._rows * count / (self._rows + count)
        self._squares += float(np.mean(count * labels.var(axis=0) + between))
        self._mean = self._mean + shift * count / (self._rows + count)
        self._rows += count

    def metrics(self) -> Metrics:
        loss = self._loss / self._rows
        r2 = 1 - self._loss / self._squares if self._squares else None
        return Metrics(loss, None, None, [], None, self._absolute / self._rows, loss**0.5, r2)


class Ranking:
    """How each class's probability ranks the rows that have it against those that do not."""

    def __init__(self, count: int) -> None:
        self.cells = int(np.clip(_RANKING_CELLS // count, _COARSEST, _FINEST))
        self._counts = np.zeros((2, count, self.cells), np.int64)

    def _cell(self, probabilities: Array) -> Array:
        # Cells are even in the logit, as far as float32 tells a probability from 1.
        shares = np.fmin(np.fmax(probabilities, 1e-8, dtype=np.float32), 1 - 2**-24)
        places = np.log(shares / (1 - shares))
        places += 19
        places *= self.cells / 36
        return places.astype(np.int32)

    def add(self, values: Array, rows: Array, classes: Array) -> None:
        """`rows` and `classes` list the labels that are on."""
        cells = self._cell(values)
        cells += np.arange(values.shape[1], dtype=np.int32) * self.cells
        for counts, own in zip(self._counts, (cells.ravel(), cells[rows, classes])):
            counts += np.bincount(own, minlength=counts.size).reshape(counts.shape)

    def areas(self) -> Array:
        """Each class's AUC, or NaN if the rows all have it or all lack it."""
        everyone, positive = self._counts
        negative = everyone - positive
        beaten = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
        with np.errstate(invalid="ignore"):
            return beaten / (positive.sum(axis=1) * negative.sum(axis=1).astype(float))


class ClassTally:
    def __init__(self, names: tuple[str, ...], is_exclusive: bool) -> None:
        self.names, self.is_exclusive, count = names, is_exclusive, len(names)
        self._rows = self._right = 0
        self._loss = 0.0
        # For each class: the rows that have it, those given it, and those rightly given it.
        self._counts = np.zeros((3, count), np.int64)
        # The last column is for rows whose scores are NaN.
        is_confusable = is_exclusive and count <= _MOST_CONFUSED
        self._confusion = np.zeros((count, count + 1), np.int64) if is_confusable else None
        self._ranking, self._reliability = Ranking(count), np.zeros((3, _RELIABILITY_BINS))

    def add(self, values: Array, decisions: Array, labels: Array) -> None:
        count, rows = len(self.names), np.arange(len(labels))
        if self.is_exclusive:
            is_right = decisions == labels
            parts = labels, decisions[decisions >= 0], labels[is_right]
            self._counts += [np.bincount(part, minlength=count) for part in parts]
            likelihoods, (on_rows, on_classes) = values[rows, labels], (rows, labels)
            # Of two classes the second's probability is judged, and of more the answer's.
            claims, facts = (
                (values[:, 1], labels == 1) if count == 2 else (values[rows, decisions], is_right)
            )
        else:
            on = labels > 0
            is_right = (on == decisions).all(axis=1)
            self._counts += [on.sum(axis=0), decisions.sum(axis=0), (on & decisions).sum(axis=0)]
            likelihoods, (on_rows, on_classes) = np.where(on, values, 1 - values), np.nonzero(on)
            claims, facts = values.ravel(), on.ravel()
        if self._confusion is not None:
            cells = np.bincount(
                labels * (count + 1) + decisions % (count + 1), minlength=self._confusion.size
            )
            self._confusion += cells.reshape(count, -1)
        self._rows, self._right = self._rows + len(labels), self._right + int(is_right.sum())
        # A guarantee makes a probability exactly zero, and one such row must not be all the loss.
        self._loss -= float(np.log(np.fmax(likelihoods, 1e-12)).sum(dtype=np.float64))
        self._ranking.add(values, on_rows, on_classes)
        claims = np.fmin(np.fmax(claims, 0), 1)
        bins = np.minimum((claims * _RELIABILITY_BINS).astype(int), _RELIABILITY_BINS - 1)
        self._reliability += [
            np.bincount(bins, w, _RELIABILITY_BINS) for w in (None, claims, facts)
        ]

    def metrics(self) -> Metrics:
        areas = self._ranking.areas()
        classes = [
            ClassFigures(
                name,
                true,
                ratio(hits, given),
                ratio(hits, true),
                ratio(2 * hits, true + given),
                None if math.isnan(area) else area,
            )
            for name, (true, given, hits), area in zip(
                self.names, self._counts.T.tolist(), areas.tolist()
            )
        ]
        scores = [classes[seen].f1 for seen in np.flatnonzero(self._counts.any(axis=0))]
        sizes, claimed, observed = self._reliability
        return Metrics(
            self._loss / self._rows,
            self._right / self._rows,
            ratio(sum(scores), len(scores)),
            classes,
            None if self._confusion is None else self._confusion[:, :-1].tolist(),
            auc=None if np.isnan(areas).all() else float(np.nanmean(areas)),
            calibration_error=ratio(np.abs(claimed - observed).sum(), sizes.sum()),
            reliability=[
                Reliability(int(n), p / n, o / n) for n, p, o in self._reliability.T.tolist() if n
            ],
        )
