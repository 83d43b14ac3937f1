"""Operators that measure, make, rearrange or index tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_ski.errors import TrainingError
from onnx_ski.training.interpreter.row import Attributes, Ints, Operator
from onnx_ski.training.interpreter.tensors import widened


def _constant(given: Attributes) -> Attributes:
    ((form, value),) = given.items()
    if form == "sparse_value" or "string" in form:
        raise TrainingError(f"the model has a Constant with a {form}, which torch cannot train on.")
    return {"value": torch.as_tensor(value)}


def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


def _range(start: Tensor, limit: Tensor, delta: Tensor, **_: int) -> Tensor:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    if start.is_floating_point():
        return (start + torch.arange(count, device=start.device) * widened(delta)).to(start.dtype)
    return start + torch.arange(count, dtype=start.dtype, device=start.device) * delta


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, axes: int | Ints) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _split(x: Tensor, split: Ints | None = None, *, axis: int = 0, outputs: int, **_: int) -> Any:
    if not split:
        size = x.shape[axis]
        part = -(-size // outputs)
        split = [max(min(part, size - index * part), 0) for index in range(outputs)]
    return x.split_with_sizes(split, axis)


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim):
        size = x.shape[axis]
        start, end, _ = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # torch has no negative strides
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def pad_with(x: Tensor, widths: list[tuple[int, int]], value: float = 0) -> Tensor:
    """Pad the last axes, given in order, with a constant."""
    flat = [width for pair in reversed(widths) for width in pair]
    return functional.pad(x, flat, value=value) if any(flat) else x


def _pad(
    x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, mode: Any = "constant"
) -> Tensor:
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes or range(x.ndim), pads, pads[len(pads) // 2 :]):
        widths[axis] = (before, after)
    if mode == "constant":
        value = (value[0] if isinstance(value, list) else value) or 0
        # A negative width may cut into the other side's padding, so cut last.
        x = pad_with(x, [(max(before, 0), max(after, 0)) for before, after in widths], value)
        return pad_with(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    # torch's own modes take only some ranks, so pad the positions and gather them.
    for axis, (before, after) in enumerate(widths):
        if before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
            positions = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            x = x.index_select(axis, torch.as_tensor(positions, device=x.device))
    return x


def _from_start(indices: Tensor, size: int) -> Tensor:
    # A remainder would be quicker, but would hide an index that is out of range.
    return torch.where(indices < 0, indices + size, indices).long()


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.unbind(-1))]


def _trilu(x: Tensor, k: int | Ints | None = None, upper: int = 1) -> Tensor:
    diagonal = k[0] if isinstance(k, list) else k or 0
    return x.triu(diagonal) if upper else x.tril(diagonal)


SHAPES = {
    "Concat": Operator(lambda *parts, axis: torch.cat(parts, axis)),
    "Constant": Operator(lambda value: value, prepare=_constant),
    "ConstantOfShape": Operator(
        lambda shape, value: value.reshape(()).expand(shape),
        plain_from=0,
        prepare=lambda given: {"value": torch.zeros(())} | given,
    ),
    "Expand": Operator(lambda x, to: x.expand(np.broadcast_shapes(x.shape, to)), plain_from=1),
    "Flatten": Operator(_flatten),
    "Gather": Operator(gather),
    "GatherElements": Operator(_gather_elements),
    "GatherND": Operator(_gather_nd),
    "Pad": Operator(_pad, plain_from=1),
    "Range": Operator(_range),
    "Reshape": Operator(_reshape, plain_from=1),
    "Shape": Operator(_shape),
    "Size": Operator(lambda x: torch.tensor(x.numel())),
    "Slice": Operator(_slice, plain_from=1),
    "Split": Operator(_split, plain_from=1, counts_outputs=True),
    "Squeeze": Operator(
        lambda x, axes=None: x.squeeze() if axes in (None, []) else x.squeeze(axes), plain_from=1
    ),
    "Tile": Operator(lambda x, repeats: x.repeat(repeats), plain_from=1),
    "Transpose": Operator(lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))])),
    "Trilu": Operator(_trilu, plain_from=1),
    "Unsqueeze": Operator(_unsqueeze, plain_from=1),
}
