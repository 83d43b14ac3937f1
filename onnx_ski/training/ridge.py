"""The convex fit: say × the host's scores + weights × features, with a ridge on the weights."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
from scipy import optimize
from threadpoolctl import threadpool_limits

from onnx_ski.circuit.operations import Array
from onnx_ski.training.examples import Examples

# The range of a fitted say. The least keeps the host's own order wherever the rules are silent.
SAYS = 0.01, 1.0
# From a ridge that leaves the host as it is, to one that lets exact rules overrule it.
RIDGES = tuple(4.0**power for power in range(5, -5, -1))
# Past this many scores a fit is in single precision, which halves its memory. Below, it is not,
# since that stalls early on a clean split.
_WIDE = 2**22
# Rounding can leave the products of repeated features with no Cholesky factor, without this.
_JITTER = 1e-6
# scipy's own tolerance takes half as many steps again, to gain far less than a nat.
_TOLERANCE = 1e-6
_BLOCK = 2**19


def one_blas_thread() -> AbstractContextManager[object]:
    """numpy and scipy each have a pool of threads, and on small matrices the two only fight."""
    return threadpool_limits(1, user_api="blas")


class OperatingPoint(NamedTuple):
    """Served logits times `gain`, plus `shift`, are calibrated. Losses are taken on those."""

    gain: float
    shift: Array

    def losses(self, examples: Examples, logits: Array) -> tuple[Array, Array]:
        """Give each answer's loss, and its gradient with respect to the calibrated logits."""
        calibrated = logits * self.gain
        calibrated += self.shift
        return examples.task.losses(calibrated, examples.labels, examples.weights)


class Linear(NamedTuple):
    say: float
    # A row for each feature, in the scores' own units. The last feature is the constant 1.
    weights: Array

    def scores(self, examples: Examples, features: Array) -> Array:
        return self.say * examples.scores + features @ self.weights.astype(features.dtype)


def unit(examples: Examples, point: OperatingPoint) -> Array:
    """A change in each score that matters about as much as one nat."""
    if examples.task.gives_values and not examples.squash:
        return np.where(examples.labels.std(axis=0) > 0, examples.labels.std(axis=0), 1)
    return np.full(examples.task.width, 1 / point.gain)


def pivot(examples: Examples) -> Array:
    """The scores that a change of say leaves where they are: the threshold, or the mean value."""
    task = examples.task
    if task.gives_values:
        return examples.scores.mean(axis=0, dtype=np.float64)
    return np.array(
        [0, *task.cuts]
        if task.gives_one and task.width == 2
        else np.broadcast_to(task.cuts, task.width)
    )


def fit(
    examples: Examples,
    features: Array,
    point: OperatingPoint,
    ridge: float,
    says: tuple[float, float] = SAYS,
    centre: Array | float = 0.0,
    start: Linear | None = None,
) -> Linear:
    """Minimise the summed loss, plus `ridge` / 2 times the squared distance from `centre`."""
    size, middle, width = unit(examples, point), pivot(examples), examples.task.width
    dtype = np.float32 if examples.scores.size > _WIDE else np.float64
    centre = np.broadcast_to(centre, (features.shape[1], width))
    features = features.astype(dtype, copy=False)
    spread = np.var(examples.scores, axis=0).astype(dtype)
    # The bias is held only as much as a class with a handful of rows needs.
    ridges = np.append(np.full(features.shape[1] - 1, ridge), min(ridge, 1.0))[:, None]
    # L-BFGS works in coordinates in which the loss is about round.
    root = np.linalg.cholesky(
        (features.T @ features).astype(np.float64) + np.diag(ridges[:, 0] + _JITTER * len(features))
    ).T
    inverse = np.linalg.inv(root)
    step = 1 / np.sqrt(1 + np.sum(spread / size**2) * len(examples) / width)

    # A block of rows at a time keeps the temporaries of a wide head small.
    height = max(1, _BLOCK // width)
    slices = [slice(at, at + height) for at in range(0, len(examples), height)]
    blocks = [(rows, examples.part(rows)) for rows in slices]

    def unpacked(x: Array) -> tuple[float, Array]:
        return float(x[0] * step), inverse @ x[1:].reshape(-1, width)

    def objective(x: Array) -> tuple[float, Array]:
        say, change = unpacked(x)
        weights = centre + change * size
        weights[-1] += middle
        total, by_say, by_weight = (ridges * change**2).sum() / 2, 0.0, ridges * change
        for rows, part in blocks:
            scores = features[rows] @ weights.astype(dtype)
            host = part.scores - middle.astype(dtype)
            scores += say * host
            logits, slope = part.logits(scores)
            losses, slopes = point.losses(part, logits)
            slopes = slopes.astype(dtype, copy=False)
            slopes *= slope * point.gain
            total += losses.sum(dtype=np.float64)
            by_say += float(np.vdot(slopes, host))
            by_weight += (features[rows].T @ slopes) * size
        return total, np.append(by_say * step, inverse.T @ by_weight)

    say, weights = start or Linear(min(says[1], 1.0), centre + 0.0)
    change = weights - centre
    change[-1] -= (1 - say) * middle * bool(start)
    first = np.append(say / step, root @ (change / size))
    lows, highs = np.full(len(first), -np.inf), np.full(len(first), np.inf)
    lows[0], highs[0] = says[0] / step, says[1] / step
    with np.errstate(over="ignore", invalid="ignore"):
        found = optimize.minimize(
            objective,
            first,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lows, highs),
            options={"ftol": _TOLERANCE},
        )
    say, change = unpacked(found.x)
    weights = centre + change * size
    weights[-1] += (1 - say) * middle
    return Linear(say, weights)
