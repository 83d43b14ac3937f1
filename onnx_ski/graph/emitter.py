"""Writes ONNX nodes at a given opset, in forms that run on both the CPU and CUDA."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

Array = NDArray[Any]
Operand = str | Array

OLDEST_OPSET = 9
# For graphs with no host. Every onnxruntime that this package allows can load them.
OWN_OPSET, OWN_IR_VERSION = 17, 8

# The opset at which each reduction's axes stop being an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMin": 18, "ReduceMax": 18, "ReduceMean": 18}


def indices(*values: int) -> Array:
    return np.array(values, np.int64)


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Emitter:
    """Collects nodes and initializers whose names all start with `prefix`."""

    def __init__(self, opset: int = OWN_OPSET, prefix: str = "ski/") -> None:
        self.opset, self.prefix = opset, prefix
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        # The next nodes go under this folder of a model viewer, with this description.
        self.scope, self.doc = "", ""
        self._taken: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def fresh(self, hint: str) -> str:
        stem = f"{self.prefix}{self.scope}{hint}"
        self._taken[stem] += 1
        return f"{stem}_{self._taken[stem]}"

    def weight(self, name: str, value: Array) -> str:
        """Add an initializer under a name by which it can be found again."""
        self.initializers.append(numpy_helper.from_array(value, self.prefix + name))
        return self.prefix + name

    def constant(self, value: Array) -> str:
        key = (value.dtype.name, value.shape, value.tobytes())
        if key not in self._constants:
            self._constants[key] = self.fresh("constant")
            self.initializers.append(numpy_helper.from_array(value, self._constants[key]))
        return self._constants[key]

    def op(self, op_type: str, *operands: Operand, out: str = "", **attributes: Any) -> str:
        name = self.fresh(op_type)
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        outputs = [out or f"{name}:0"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, self.doc, **attributes))
        return outputs[0]

    def cast(self, x: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return x
        return self.op("Cast", x, to=element_type(target))

    def reduce(self, op_type: str, x: str, axes: Sequence[int], keep: bool = False) -> str:
        if self.opset >= _AXES_AS_INPUT[op_type]:
            return self.op(op_type, x, indices(*axes), keepdims=int(keep))
        return self.op(op_type, x, axes=list(axes), keepdims=int(keep))

    def slice(self, x: str, start: int, end: int, axis: int) -> str:
        if self.opset >= 10:
            return self.op("Slice", x, indices(start), indices(end), indices(axis))
        return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])

    def matmul(self, a: Operand, b: Operand, **transposes: int) -> str:
        bias = [] if self.opset >= 11 else [np.zeros(1, np.float32)]
        return self.op("Gemm", a, b, *bias, out="", **transposes)

    def clip(self, x: str, low: float, high: float, dtype: DTypeLike) -> str:
        ends = np.array(low, dtype), np.array(high, dtype)
        if self.opset < 12 and np.dtype(dtype) != np.float32:
            return self.op("Min", self.op("Max", x, ends[0]), ends[1])
        if self.opset < 11:
            return self.op("Clip", x, min=float(low), max=float(high))
        return self.op("Clip", x, *ends)

    def above(self, x: str, threshold: float, dtype: DTypeLike) -> str:
        """Keep what exceeds the threshold and put zero for the rest, which NaN is among."""
        if self.opset >= 10 and np.dtype(dtype) != np.float64:
            return self.op("ThresholdedRelu", x, alpha=float(threshold))
        exceeds = self.op("Greater", x, np.array(threshold, dtype))
        return self.op("Where", exceeds, x, np.array(0, dtype))

    def at_most(self, a: str, b: str) -> str:
        if self.opset >= 12:
            return self.op("LessOrEqual", a, b)
        # Not of Greater alone would be true on NaN.
        unordered = self.op("Or", self.is_nan(a), self.is_nan(b))
        return self.op("Not", self.op("Or", self.op("Greater", a, b), unordered))

    def equal(self, a: str, b: str) -> str:
        if self.opset >= 11:
            return self.op("Equal", a, b)
        return self.op("And", self.at_most(a, b), self.at_most(b, a))

    def is_nan(self, x: str) -> str:
        return self.op("IsNaN", x)
