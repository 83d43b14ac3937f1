"""Operators that combine the values along an axis."""

import math
from functools import partial

import torch
from torch import Tensor

from onnx_ski.training.interpreter.row import Ints, Kernel, Operator
from onnx_ski.training.interpreter.tensors import widened


def limit(dtype: torch.dtype, highest: bool) -> float:
    """Give the highest or lowest value of a type."""
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    if dtype == torch.bool:
        return highest
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def _reduction(combine: Kernel) -> Operator:
    """Make a Reduce operator of a function of (x, axes, keep)."""

    def kernel(
        x: Tensor, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or x.ndim == 0):
            # Reducing no axis still squares the values, or takes their magnitude.
            x, axes, keepdims = x.unsqueeze(0), [0], 0
        result: Tensor = combine(x, axes or list(range(x.ndim)), bool(keepdims))
        return result.to(x.dtype)

    return Operator(kernel, plain_from=1)


def _extreme(x: Tensor, axes: Ints, keep: bool, least: bool) -> Tensor:
    if x.numel() == 0:
        return torch.full_like(x.sum(axes, keep), limit(x.dtype, least), dtype=x.dtype)
    # These share a tie's gradient evenly, where torch.min gives it all to one.
    return x.amin(axes, keep) if least else x.amax(axes, keep)


def _mean(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    return (x if x.is_floating_point() else x.double()).mean(axes, keep)


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


def _position(
    find: Kernel, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    found: Tensor = find(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _cumulative_sum(x: Tensor, axis: int | Ints, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive:
        zeros = torch.zeros_like(x.narrow(axis, 0, 1))
        sums = torch.cat([zeros, sums], axis).narrow(axis, 0, x.shape[axis])
    return sums.flip(axis) if reverse else sums


def _softmax(function: Kernel) -> Operator:
    def flattened(x: Tensor, axis: int = 1) -> Tensor:
        return torch.reshape(function(x.flatten(axis), -1), x.shape)

    return Operator(lambda x, axis=-1: function(x, axis), before=(13, flattened))


REDUCTIONS = {
    "ArgMax": Operator(partial(_position, torch.argmax)),
    "ArgMin": Operator(partial(_position, torch.argmin)),
    "CumSum": Operator(_cumulative_sum, plain_from=1),
    "LogSoftmax": _softmax(torch.log_softmax),
    "ReduceL1": _reduction(lambda x, axes, keep: x.abs().sum(axes, keep)),
    "ReduceL2": _reduction(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep)),
    "ReduceLogSumExp": _reduction(lambda x, axes, keep: widened(x).logsumexp(axes, keep)),
    "ReduceMax": _reduction(partial(_extreme, least=False)),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(partial(_extreme, least=True)),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: x.square().sum(axes, keep)),
    "Softmax": _softmax(torch.softmax),
}
