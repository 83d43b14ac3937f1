"""Convolution and pooling, which slide a window along the axes after the first two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onnx_ski.training.interpreter.reductions import limit
from onnx_ski.training.interpreter.row import Ints, Kernel, Operator
from onnx_ski.training.interpreter.shapes import pad_with

_CONVOLVE: dict[int, Kernel] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_MAX_POOL: dict[int, Kernel] = {
    1: functional.max_pool1d,
    2: functional.max_pool2d,
    3: functional.max_pool3d,
}


class Window(NamedTuple):
    kernel: Sequence[int]
    strides: Ints
    dilations: Ints
    pads: list[tuple[int, int]]
    # The pads, and whatever the last window overhangs them by when `ceil_mode` keeps it.
    reach: list[tuple[int, int]]


def _window(x: Tensor, kernel_shape: Sequence[int], **given: Any) -> Window:
    rank = len(kernel_shape)
    strides, dilations = given.get("strides", [1] * rank), given.get("dilations", [1] * rank)
    pads, auto_pad = given.get("pads", [0] * 2 * rank), given.get("auto_pad", "NOTSET")
    window = Window(kernel_shape, strides, dilations, [], [])
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides)):
        span = (kernel_shape[axis] - 1) * dilations[axis] + 1
        before, after = (0, 0) if auto_pad == "VALID" else pads[axis::rank]
        if auto_pad.startswith("SAME"):
            total = max((size - 1) // stride * stride + span - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        overhang = (span - before - size - after) % stride if given.get("ceil_mode") else 0
        starts_in_padding = after + overhang >= span
        window.pads.append((before, after))
        window.reach.append((before, after if starts_in_padding else after + overhang))
    return window


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Any:
    window = _window(x, **{"kernel_shape": weight.shape[2:]} | given)
    # torch pads both sides alike without a copy, so only the excess is padded here.
    both = [min(pair) for pair in window.pads]
    x = pad_with(x, [(before - n, after - n) for (before, after), n in zip(window.pads, both)])
    convolve = _CONVOLVE[len(both)]
    return convolve(x, weight, bias, window.strides, both, window.dilations, given.get("group", 1))


def _max_pool(x: Tensor, outputs: int, storage_order: int = 0, **given: Any) -> Any:
    window = _window(x, **given)
    padded = pad_with(x, window.reach, limit(x.dtype, highest=False))
    pool = _MAX_POOL[len(window.kernel)]
    y, found = pool(padded, window.kernel, window.strides, 0, window.dilations, return_indices=True)
    if outputs == 1:
        return y
    # torch counts within one padded plane, and ONNX through the whole unpadded tensor.
    positions = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    if storage_order:
        positions = positions.reshape(*x.shape[:2], *x.shape[:1:-1])
        positions = positions.permute(0, 1, *range(x.ndim - 1, 1, -1))
    return y, pad_with(positions, window.reach).flatten(2).gather(2, found.flatten(2)).view(y.shape)


def _window_means(x: Tensor, window: Window) -> Tensor:
    # One axis at a time, since torch's average pools have no dilation.
    for axis, (size, stride, dilation) in enumerate(zip(*window[:3]), start=2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation].mean(-1)
    return x


def _average_pool(x: Tensor, count_include_pad: int = 0, **given: Any) -> Tensor:
    window = _window(x, **given)
    counted = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    counted = pad_with(counted, window.pads, count_include_pad)
    # As in onnxruntime and torch, an overhang is never counted. onnx's reference counts it.
    counted = pad_with(counted, [(0, r[1] - p[1]) for r, p in zip(window.reach, window.pads)])
    return _window_means(pad_with(x, window.reach), window) / _window_means(counted, window)


WINDOWS = {
    "AveragePool": Operator(_average_pool),
    "Conv": Operator(_conv),
    "GlobalAveragePool": Operator(lambda x: x.mean([*range(2, x.ndim)], keepdim=True)),
    "GlobalMaxPool": Operator(lambda x: x.amax([*range(2, x.ndim)], keepdim=True)),
    "MaxPool": Operator(_max_pool, counts_outputs=True),
}
