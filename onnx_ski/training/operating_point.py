"""Finds how far a model's scores are from calibrated, so that training can leave that as it is.

Class weights, resampling and a quantile loss all shift every score alike. That is the owner's
choice, and no error for rules to put right.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from onnx_ski.circuit.operations import Array
from onnx_ski.training import ridge
from onnx_ski.training.examples import CERTAIN, Examples, frequencies
from onnx_ski.training.ridge import Linear, OperatingPoint

# A forest's scores may need sharpening many times over, and those of a host that knows the rows
# without end.
_GAINS = ridge.SAYS[0], 100.0
# Any training leaves a small shift by accident, so only one this unlikely is the owner's.
_ACCIDENT = 0.001


def as_given(examples: Examples, spares: bool = True) -> OperatingPoint:
    """Take the scores as calibrated. Data with no row of a class say nothing against it."""
    task, shift = examples.task, np.zeros(examples.task.width, np.float32)
    if spares and not task.gives_values:
        shift[frequencies(task, examples.labels)[-task.width :] == 0] = -CERTAIN
    return OperatingPoint(1.0, shift)


def _plain(examples: Examples) -> tuple[Examples, Array]:
    return replace(examples, scores=examples.served, offsets=None, squash=None), np.ones(
        (len(examples), 1), np.float32
    )


def recalibration(examples: Examples, point: OperatingPoint) -> Linear:
    """Fit a factor and a bias to the logits as they are served, with no rule."""
    return ridge.fit(*_plain(examples), point, 1.0, _GAINS)


def recalibrated(examples: Examples, fitted: Linear) -> Array:
    return fitted.scores(*_plain(examples))


def _fitted_loss(examples: Examples, point: OperatingPoint, has_bias: bool) -> tuple[Linear, float]:
    plain, ones = _plain(replace(examples, task=replace(examples.task, cuts=(0.0,))))
    fitted = ridge.fit(plain, ones * has_bias, point, 1.0, _GAINS)
    return fitted, float(
        point.losses(plain, fitted.scores(plain, ones * has_bias))[0].sum(dtype=np.float64)
    )


def _point(examples: Examples, spared: OperatingPoint) -> OperatingPoint:
    task = examples.task
    if task.gives_values:
        return OperatingPoint(1.0, (examples.labels - examples.served).mean(axis=0))
    (shifted, better), (unshifted, worse) = [
        _fitted_loss(examples, spared, has_bias) for has_bias in (True, False)
    ]
    is_meant = (
        special.chdtrc(task.classes.count - task.gives_one, max(0, 2 * (worse - better)))
        < _ACCIDENT
    )
    say, (bias,) = shifted if is_meant else unshifted
    # Scores that are too sure are tempered by the host's say. Those not sure enough stay so.
    gain = max(say, 1.0)
    return OperatingPoint(gain, bias * is_meant + (say - gain) * ridge.pivot(examples))


def operating_point(
    examples: Examples, is_covered: Array, is_training: bool = False
) -> OperatingPoint:
    """A fault on the rows that rules cover looks like a shift too, so the others must show it."""
    spared = as_given(examples)
    gain, shift = _point(examples, spared)
    if is_covered.any() and not is_covered.all():
        elsewhere = _point(examples.part(~is_covered), spared).shift
        shift = np.clip(elsewhere, np.minimum(shift, 0), np.maximum(shift, 0))
    if is_training:
        # A host whose own weights move would only spend a gain on sharpening itself.
        return OperatingPoint(1.0, (shift / gain).astype(np.float32))
    return OperatingPoint(gain, (shift + spared.shift).astype(np.float32))


def is_outgrown(examples: Examples, logits: Array, point: OperatingPoint) -> bool:
    """Whether training taught a host more than it knew, so that it had no point worth keeping."""
    guess = np.broadcast_to(examples.served.mean(axis=0), examples.served.shape)
    blind, before, after = [
        point.losses(examples, own)[0].mean() for own in (guess, examples.served, logits)
    ]
    return bool(before - after > blind - before)
