"""Tells what a tensor shows of some logits, from its values on many rows of them."""

from typing import Any, NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.host.head import Link
from onnx_ski.tasks.task import logit, softmax


class Line(NamedTuple):
    """Logits that are `gain` × the scores + `shift`, and the activation that they go through."""

    gain: float
    shift: Array
    link: Link
    is_logarithm: bool = False


def is_unit(values: Array) -> bool:
    known = values[~np.isnan(values)]
    return bool(known.size and known.min() >= -1e-6 and known.max() <= 1 + 1e-3)


def is_log_normalised(values: Array) -> bool:
    """Whether the powers add up to one along the last axis, or the one after the batch."""
    powers = np.exp(
        values[np.isfinite(values).reshape(len(values), -1).all(axis=1)].clip(max=1).astype(float)
    )
    totals = [
        powers.sum(axis=axis) for axis in (1, -1) if powers.ndim > 1 and powers.shape[axis] > 1
    ]
    return any(own.size and np.mean(np.abs(own - 1) < 0.02) > 0.9 for own in totals)


def _fitted(x: Array, y: Array, usable: Array, tolerance: float) -> tuple[float, Array] | None:
    """Find one gain, and a shift for each column, by which y is a line of x where it is usable."""
    counts = usable.sum(axis=0)
    if counts.min() < 4:
        return None
    x, y = np.where(usable, x, 0), np.where(usable, y, 0)
    with np.errstate(all="ignore"):
        across, up = [np.where(usable, v - v.sum(axis=0) / counts, 0) for v in (x, y)]
        gain = float((across * up).sum() / (across**2).sum())
    if (
        not 0 < abs(gain) < np.inf
        or np.abs(up - gain * across).max() > tolerance * np.abs(up).max()
    ):
        return None
    gain = float(np.sign(gain) if abs(abs(gain) - 1) < tolerance else gain)
    shift = (y - gain * x).sum(axis=0) / counts
    return gain, np.where(np.abs(shift) < tolerance * np.abs(up).max(), 0, shift)


def line_of(scores: Array, values: Array, tolerance: float) -> Line | None:
    """Recognise probabilities, or their logarithms, whose logits are a line of the scores."""
    is_logarithm = not is_unit(values)
    if not np.isfinite(values).any() or (is_logarithm and np.nanmax(values) > 1e-3):
        return None
    shares = np.exp(values) if is_logarithm else values
    if scores.shape[1] > 1 and np.allclose(shares.sum(axis=1), 1, atol=10 * tolerance):
        floor = tolerance / scores.shape[1]
        usable = (shares > floor) & (shares[:, :1] > floor)
        logs = np.log(shares.clip(1e-300))
        if found := _fitted(scores - scores[:, :1], logs - logs[:, :1], usable, tolerance):
            return Line(*found, "softmax", is_logarithm)
    elif found := _fitted(
        scores, logit(shares), (shares > tolerance) & (shares < 1 - tolerance), tolerance
    ):
        return Line(*found, "sigmoid", is_logarithm)
    return None


def affine_of(scores: Array, values: Array, tolerance: float) -> tuple[float, Array] | None:
    return _fitted(scores, values, np.isfinite(values), tolerance)


def direction(x: Array, y: Array, tolerance: float = 0.0) -> int:
    """Give 1 if every column of y rises with that of x, −1 if every one falls, and else 0."""
    with np.errstate(invalid="ignore"):
        steps = np.nan_to_num(
            np.diff(np.take_along_axis(y, x.argsort(axis=0), axis=0).astype(float), axis=0)
        )
    slack = tolerance * np.abs(steps).max()
    rises, falls = (steps > slack).any(axis=0), (steps < -slack).any(axis=0)
    return int(rises.all() and not falls.any()) - int(falls.all() and not rises.any())


def follows(logits: Array, values: Array, tolerance: float) -> int:
    """The direction in which each column follows its own logit, or else its own probability."""
    by_share = direction(softmax(logits), values, tolerance) if logits.shape[1] > 1 else 0
    return direction(logits, values, tolerance) or by_share


def switch_of(logits: Array, values: Array) -> tuple[Any, Any] | None:
    """If each column has one value below some logit and another above, give the two."""
    pair, codes = np.unique(values, return_inverse=True)
    if len(pair) != 2 or not (sense := direction(logits, codes.reshape(values.shape))):
        return None
    low, high = pair.tolist()[::sense]
    return low, high


def names_by_winner(winners: Array, values: Array, count: int) -> tuple[Any, ...] | None:
    """List the winning classes' values, if they differ. With few tried, only indices do."""
    values = values.ravel()
    names = dict(zip(winners.tolist(), values.tolist()))
    if len(set(names.values())) < len(names) or any(
        names[w] != v for w, v in zip(winners.tolist(), values.tolist())
    ):
        return None
    if len(names) == count:
        return tuple(names[index] for index in range(count))
    return tuple(range(count)) if all(key == name for key, name in names.items()) else ()
