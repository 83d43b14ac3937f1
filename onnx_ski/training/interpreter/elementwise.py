"""Arithmetic, logic, casts and activations.

Ties are the norm in rule graphs, and both engines must treat them alike: Min and Max share the
gradient evenly, Clip passes half at a bound, and Relu, ThresholdedRelu and Abs pass none at a kink.
"""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from onnx_ski.training.interpreter.row import Attributes, Kernel, Operator
from onnx_ski.training.interpreter.tensors import as_tensors, torch_type


def _extreme(of_pair: Kernel, of_stack: Kernel, *terms: Tensor) -> Tensor:
    # A chain of pairs would share a three-way tie as ¼, ¼ and ½.
    if len(terms) > 2:
        alike = torch.broadcast_tensors(*terms)  # type: ignore[no-untyped-call]
        terms = (of_stack(torch.stack(alike), 0),)
    return reduce(of_pair, terms)


def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    # torch.clamp would pass the whole gradient at a bound.
    x = x if min is None else torch.maximum(x, min.to(x.dtype))
    return x if max is None else torch.minimum(x, max.to(x.dtype))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _where_finite(function: Kernel, x: Tensor) -> Tensor:
    """Pass no gradient where the result is not finite.

    A guard computes such results and then discards them, and zero times infinity would be NaN.
    """
    plain = function(x.detach())
    is_finite = plain.isfinite()
    return torch.where(is_finite, function(torch.where(is_finite, x, 1)), plain)


def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)


def _cast_target(given: Attributes) -> Attributes:
    # A sample of the type, unlike its name, widens with the weights under `module.double()`.
    return {"like": torch.zeros((), dtype=torch_type(given["to"]))}


def _dropout(x: Tensor, *_: Tensor, outputs: int, **__: float) -> tuple[Tensor, ...]:
    return (x,) if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))


def _selu(x: Tensor, alpha: float = 1.6732631921768, gamma: float = 1.0507010221481) -> Tensor:
    return gamma * functional.elu(x, alpha)


ELEMENTWISE = {
    "Abs": Operator(torch.abs),
    "Add": Operator(torch.add),
    "Ceil": Operator(torch.ceil),
    "Clip": Operator(_clip, prepare=as_tensors),
    "Cos": Operator(torch.cos),
    "Div": Operator(_divide),
    "Erf": Operator(torch.erf),
    "Exp": Operator(partial(_where_finite, torch.exp)),
    "Floor": Operator(torch.floor),
    "Log": Operator(partial(_where_finite, torch.log)),
    "Max": Operator(partial(_extreme, torch.maximum, torch.amax)),
    "Mean": Operator(lambda *terms: reduce(torch.add, terms) / len(terms)),
    "Min": Operator(partial(_extreme, torch.minimum, torch.amin)),
    "Mod": Operator(lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b)),
    "Mul": Operator(torch.mul),
    "Neg": Operator(torch.neg),
    "Pow": Operator(lambda base, power: torch.pow(base, power).to(base.dtype)),
    "Reciprocal": Operator(torch.reciprocal),
    "Round": Operator(torch.round),
    "Sign": Operator(torch.sign),
    "Sin": Operator(torch.sin),
    "Sqrt": Operator(torch.sqrt),
    "Sub": Operator(torch.sub),
    "Sum": Operator(lambda *terms: reduce(torch.add, terms)),
    # Logic
    "And": Operator(torch.logical_and),
    "Equal": Operator(torch.eq),
    "Greater": Operator(torch.gt),
    "GreaterOrEqual": Operator(torch.ge),
    "IsInf": Operator(_is_inf),
    "IsNaN": Operator(torch.isnan),
    "Less": Operator(torch.lt),
    "LessOrEqual": Operator(torch.le),
    "Not": Operator(torch.logical_not),
    "Or": Operator(torch.logical_or),
    "Where": Operator(torch.where),
    "Xor": Operator(torch.logical_xor),
    # Copies
    "Cast": Operator(lambda x, like: x.to(like.dtype), prepare=_cast_target),
    "CastLike": Operator(lambda x, like, **_: x.to(like.dtype)),
    "Dropout": Operator(_dropout, counts_outputs=True),
    "Identity": Operator(lambda x: x),
}

ACTIVATIONS = {
    "Celu": Operator(functional.celu),
    "Elu": Operator(functional.elu),
    "Gelu": Operator(lambda x, approximate="none": functional.gelu(x, approximate=approximate)),
    "HardSigmoid": Operator(lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1)),
    "HardSwish": Operator(functional.hardswish),
    "LeakyRelu": Operator(lambda x, alpha=0.01: functional.leaky_relu(x, alpha)),
    "Mish": Operator(functional.mish),
    "PRelu": Operator(lambda x, slope: torch.where(x > 0, x, slope * x)),
    "Relu": Operator(torch.relu),
    "Selu": Operator(_selu),
    "Sigmoid": Operator(torch.sigmoid),
    # torch turns linear at 20 by default, where float64 can still see the difference.
    "Softplus": Operator(lambda x: functional.softplus(x, threshold=40)),
    "Softsign": Operator(functional.softsign),
    "Swish": Operator(lambda x, alpha=1.0: x * torch.sigmoid(alpha * x)),
    "Tanh": Operator(torch.tanh),
    "ThresholdedRelu": Operator(lambda x, alpha=1.0: torch.where(x > alpha, x, 0)),
}
