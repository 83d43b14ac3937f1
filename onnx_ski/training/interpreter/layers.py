"""Matrix products and normalisation."""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_ski.training.interpreter.row import Operator
from onnx_ski.training.interpreter.tensors import widened


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    return (y if c is None or beta == 0 else y + beta * c).to(a.dtype)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **given: float
) -> tuple[Tensor, Tensor, Tensor]:
    # Written out because torch's own has no gradient for statistics that are named as trainable.
    factor = scale * torch.rsqrt(widened(var) + given.get("epsilon", 1e-5))
    shape = (-1, *[1] * (x.ndim - 2))
    y = torch.addcmul(bias.reshape(shape), x - mean.reshape(shape), factor.reshape(shape))
    return y.to(x.dtype), mean, var


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: int,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if outputs == 1:
        return (y,)
    axes = list(range(-len(shape), 0))
    var, mean = torch.var_mean(widened(x), axes, correction=0, keepdim=True)
    return y, mean, torch.rsqrt(var + epsilon)


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, **_: int) -> Tensor:
    return functional.rms_norm(widened(x), list(x.shape[axis:]), eps=epsilon).to(x.dtype) * scale


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


LAYERS = {
    "BatchNormalization": Operator(_batch_norm),
    "Einsum": Operator(lambda *terms, equation: torch.einsum(equation, *terms)),
    "Gemm": Operator(gemm),
    "InstanceNormalization": Operator(_instance_norm),
    "LayerNormalization": Operator(_layer_norm, counts_outputs=True),
    "MatMul": Operator(torch.matmul),
    "RMSNormalization": Operator(_rms_norm),
}
