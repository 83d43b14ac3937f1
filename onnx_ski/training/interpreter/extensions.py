"""Operators outside the default domain: skl2onnx's preprocessing and onnxruntime's fusions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnx_ski.errors import TrainingError
from onnx_ski.training.interpreter.elementwise import ACTIVATIONS
from onnx_ski.training.interpreter.layers import gemm
from onnx_ski.training.interpreter.row import Attributes, Operator
from onnx_ski.training.interpreter.shapes import gather
from onnx_ski.training.interpreter.tensors import as_tensors


def _impute(x: Tensor, **given: Tensor) -> Tensor:
    floats = x.is_floating_point()
    missing = given.get(
        "replaced_value_float" if floats else "replaced_value_int64", x.new_zeros(())
    )
    values = given["imputed_value_floats" if floats else "imputed_value_int64s"]
    return torch.where((x == missing) | (x.isnan() & missing.isnan()), values.to(x.dtype), x)


def _normalize(x: Tensor, like: Tensor, norm: str = "MAX") -> Tensor:
    x = x.to(like.dtype)
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)
    else:
        size = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, keepdim=True)
    return x / torch.where(size == 0, 1, size)


def _fused_activation(given: Attributes) -> Attributes:
    name = given.pop("activation", None)
    if name not in ACTIVATIONS:
        raise TrainingError(f"the torch engine cannot run a FusedGemm with {name}.")
    keys = [key for key in given if key.startswith("activation_")]
    options = {key.removeprefix("activation_"): given.pop(key) for key in keys}
    return given | {"activation": partial(ACTIVATIONS[name].kernel, **options)}


def _fused_matmul(a: Tensor, b: Tensor, alpha: float = 1.0, **given: Any) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        x = x.movedim(0, -2) if given.get(f"transBatch{side}") else x
        return x.mT if given.get(f"trans{side}") and x.ndim > 1 else x

    return alpha * (arranged(a, "A") @ arranged(b, "B"))


ML = {
    "ArrayFeatureExtractor": Operator(
        lambda x, indices: torch.atleast_2d(gather(x, indices.flatten(), -1))  # type: ignore[no-untyped-call]
    ),
    "Imputer": Operator(_impute, prepare=as_tensors),
    "Normalizer": Operator(_normalize, prepare=lambda given: given | {"like": torch.zeros(())}),
    "Scaler": Operator(
        lambda x, offset, scale: ((x - offset) * scale).to(scale.dtype),
        prepare=lambda given: as_tensors({"offset": 0.0, "scale": 1.0} | given),
    ),
}

MICROSOFT = {
    "BiasGelu": Operator(lambda x, bias: functional.gelu(x + bias)),
    "FastGelu": Operator(
        lambda x, bias=None: functional.gelu(x if bias is None else x + bias, approximate="tanh")
    ),
    "FusedGemm": Operator(
        lambda *inputs, activation, **given: activation(gemm(*inputs, **given)),
        prepare=_fused_activation,
    ),
    "FusedMatMul": Operator(_fused_matmul),
    "Gelu": ACTIVATIONS["Gelu"],
    "QuickGelu": Operator(lambda x, alpha=1.702: x * torch.sigmoid(alpha * x)),
}
