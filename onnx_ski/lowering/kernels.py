"""Each operator on rows, once: its value on constants, and its ONNX form on blocks of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_ski.circuit.circuit import ARITHMETIC
from onnx_ski.graph.emitter import Array, Emitter

# Takes the emitter, the working type, and a tensor for each operand.
Form = Callable[..., str]


class Kernel(NamedTuple):
    value: Callable[..., Any]
    form: Form


def _plain(op_type: str) -> Form:
    return lambda emit, dtype, *operands: emit.op(op_type, *operands)


def _test(form: Callable[..., str]) -> Form:
    return lambda emit, dtype, *operands: emit.cast(form(emit, *operands), bool, dtype)


def _select(emit: Emitter, dtype: str, truth: str, then: str, otherwise: str) -> str:
    return emit.op("Where", emit.op("Cast", truth, to=TensorProto.BOOL), then, otherwise)


KERNELS = {
    "add": Kernel(np.add, _plain("Add")),
    "sub": Kernel(np.subtract, _plain("Sub")),
    "mul": Kernel(np.multiply, _plain("Mul")),
    "div": Kernel(np.divide, _plain("Div")),
    "abs": Kernel(np.abs, _plain("Abs")),
    "floor": Kernel(np.floor, _plain("Floor")),
    "least": Kernel(ARITHMETIC["least"], _plain("Min")),
    "greatest": Kernel(ARITHMETIC["greatest"], _plain("Max")),
    "select": Kernel(np.where, _select),
    "ramp": Kernel(lambda x: x if x > 0 else 0, lambda emit, dtype, x: emit.above(x, 0, dtype)),
    "clip": Kernel(lambda x: np.clip(x, 0, 1), lambda emit, dtype, x: emit.clip(x, 0, 1, dtype)),
    "less": Kernel(np.less, _test(lambda emit, a, b: emit.op("Less", a, b))),
    "at_most": Kernel(np.less_equal, _test(Emitter.at_most)),
    "equal": Kernel(np.equal, _test(Emitter.equal)),
    "is_nan": Kernel(np.isnan, _test(Emitter.is_nan)),
}
TESTS = ("less", "at_most", "equal", "is_nan")

# These take one gathered tensor of shape [nodes, fan-in, batch], so any fan-in is two nodes.
# ONNX leaves ReduceMin and ReduceMax undefined on NaN, which no truth ever is.
REDUCTIONS = {"min": "ReduceMin", "max": "ReduceMax", "sum": "ReduceSum"}


def affine(emit: Emitter, x: str, slopes: Array, shifts: Array) -> str:
    if (slopes == -1).all():
        return emit.op("Sub", shifts, x)
    if (slopes != 1).any():
        x = emit.op("Mul", x, slopes)
    return emit.op("Add", x, shifts) if shifts.any() else x
