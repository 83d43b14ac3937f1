"""The goals that a search may use: each feature's rows, sorted into bins at round numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Feature
from onnx_ski.runtime.runner import Feeds

# Thresholds lie between this many quantiles of the rows, and as many of the different values.
_QUANTILES = 48
_MOST_VALUES = 255


class Goal(NamedTuple):
    """That a feature is in one of some bins. A number's last bin is for where it is missing."""

    feature: int
    bins: frozenset[int]
    # What it takes to say which goal this is, in nats.
    cost: float


@dataclass(frozen=True)
class Binned:
    feature: Feature
    # Either the thresholds between a number's bins, or a category's value in each bin.
    thresholds: Array | None
    values: tuple[str, ...]
    # Each row's bin. A one-hot feature may have several on, so it has a column for each.
    codes: Array
    is_whole: bool = False
    is_flag: bool = False

    @property
    def size(self) -> int:
        """A category's last bin is for any other value, and that before it for none."""
        return 2 + (len(self.values) if self.thresholds is None else len(self.thresholds))

    def holds(self, bins: frozenset[int]) -> Array:
        chosen = np.isin(np.arange(self.size), list(bins))
        if self.codes.ndim == 1:
            return chosen[self.codes]
        is_outside = bool(chosen[-1])
        return np.asarray(self.codes[:, chosen != is_outside].any(axis=1) != is_outside)

    def indicators(self) -> tuple[Array, Array, int]:
        """List each row and bin that go together, but for the fullest bin, which is the rest."""
        if self.codes.ndim == 2:
            rows, bins = np.nonzero(self.codes)
            return rows, bins, -1
        fullest = int(np.bincount(self.codes).argmax())
        rows = np.flatnonzero(self.codes != fullest)
        return rows, self.codes[rows], fullest


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0.0
    first = math.ceil(math.log10(max(abs(low), abs(high))))
    for step in (
        factor * 10.0**power for power in range(first, first - 18, -1) for factor in (1, 0.5)
    ):
        near = round((low + high) / 2 / step)
        for multiple in (near, near + 1):
            if low < (number := float(f"{multiple * step:.15g}")) <= high:
                return number
    return high


def digits(number: float) -> int:
    return len(f"{abs(number):.14e}".partition("e")[0].replace(".", "").rstrip("0"))


def _number(feature: Feature, values: Array) -> Binned:
    if feature.scaler:
        # Rules undo a scaler, and round its error away.
        values = values.astype(np.float64) * feature.scaler[1] + feature.scaler[0]
        values = values.round(5 - math.ceil(math.log10(abs(feature.scaler[0]) + feature.scaler[1])))
    known = np.sort(values[np.isfinite(values)])
    distinct = np.unique(known)
    parts = [(known, _QUANTILES), (distinct, _MOST_VALUES - _QUANTILES - 4)]
    marks = (
        np.unique(
            np.concatenate(
                [own[np.linspace(0, len(own) - 1, count).astype(int)] for own, count in parts]
            )
        )
        if len(known)
        else known
    )
    # The shortest text that gives each value back is the number that it was written as.
    written = [float(str(mark)) for mark in marks]
    thresholds = np.array([roundest(*pair) for pair in pairwise(written) if pair[0] < pair[1]])
    if values.dtype.kind == "f":
        thresholds = thresholds[np.abs(thresholds) < 2 ** np.finfo(values.dtype).nmant]
    ends = thresholds.astype(values.dtype) if values.dtype.kind == "f" else thresholds
    codes = np.where(np.isnan(values), len(thresholds) + 1, np.searchsorted(ends, values, "right"))
    return Binned(
        feature,
        thresholds,
        (),
        codes.astype(np.uint8),
        bool((distinct % 1 == 0).all()),
        distinct.tolist() == [0, 1],
    )


def binned(feature: Feature, feeds: Feeds) -> Binned:
    first, *_ = columns = [
        feeds[c.tensor].reshape(len(feeds[c.tensor]), -1)[:, c.position] for c in feature.columns
    ]
    if feature.is_text:
        numbers: dict[str, int] = {}
        codes = np.array([numbers.setdefault(text, len(numbers)) for text in first.tolist()])
        counts = dict(zip(numbers, np.bincount(codes)))
        values = sorted(
            sorted(filter(None, numbers), key=lambda text: -counts[text])[:_MOST_VALUES]
        )
        places = {text: place for place, text in enumerate([*values, ""])}
        return Binned(
            feature,
            None,
            tuple(values),
            np.array([places.get(text, len(places)) for text in numbers])[codes],
        )
    if feature.encoding == "number":
        return _number(feature, first.astype(np.int64) if first.dtype == bool else first)
    is_on = (
        np.column_stack(columns) >= 0.5
        if feature.encoding == "one_hot"
        else first[:, None] == np.array(feature.codes)
    )
    is_on = np.column_stack([~is_on.any(axis=1), is_on]) if feature.drops_first else is_on
    is_on = np.column_stack([is_on, np.zeros(len(is_on), bool), ~is_on.any(axis=1)])
    return Binned(
        feature, None, feature.values, is_on.argmax(axis=1) if is_on.sum() == len(is_on) else is_on
    )


class Bins:
    """All features' bins side by side, so that one product sums any columns over each."""

    def __init__(self, features: Sequence[Feature], feeds: Feeds) -> None:
        self.features = [binned(feature, feeds) for feature in features]
        self.starts = np.cumsum([0, *(own.size for own in self.features)])
        rows, bins, fullest = zip(*(own.indicators() for own in self.features))
        places = (
            np.concatenate([start + own for start, own in zip(self.starts, bins)]),
            np.concatenate(rows),
        )
        self.count = len(self.features[0].codes)
        self._matrix = sparse.csc_array(
            (np.ones(len(places[0]), np.float32), places), (self.starts[-1], self.count)
        )
        self._left = np.flatnonzero(np.array(fullest) >= 0)
        self._fullest = (self.starts[:-1] + fullest)[self._left]

    def sums(self, columns: Array) -> Array:
        sums = (self._matrix @ columns).astype(np.float64)
        sums[self._fullest] = (
            columns.sum(axis=0, dtype=np.float64)
            - np.add.reduceat(sums, self.starts[:-1])[self._left]
        )
        return sums

    def opposite(self, goal: Goal) -> Goal | None:
        """Give the goal that holds on just the other rows, if there is one."""
        own = self.features[goal.feature]
        rest = frozenset(range(own.size - (own.thresholds is not None))) - goal.bins
        is_sayable = own.thresholds is None or own.size - 1 not in goal.bins
        is_exact = is_sayable and (own.holds(rest) != own.holds(goal.bins)).all()
        return goal._replace(bins=rest) if is_exact else None

    def holds(self, goals: Sequence[Goal]) -> Array:
        found = np.ones(self.count, bool)
        for goal in goals:
            found &= self.features[goal.feature].holds(goal.bins)
        return found
