"""Writes ONNX nodes at a given opset, in forms that run on both the CPU and CUDA."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, OperatorSetIdProto, TensorProto, helper, numpy_helper

from onnx_ski.circuit.operations import Array

Operand = str | Array

OLDEST_OPSET = 9
# For graphs with no host. Every onnxruntime that this package allows can load them.
OWN_OPSET, OWN_IR_VERSION = 17, 8
ML, OWN_ML_OPSET = "ai.onnx.ml", 2

# The opset at which each reduction's axes stop being an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMin": 18, "ReduceMax": 18, "ReduceMean": 18}


def indices(*values: int) -> Array:
    return np.array(values, np.int64)


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Emitter:
    """Collects nodes and initializers whose names all start with `prefix`."""

    def __init__(
        self, opset: int = OWN_OPSET, prefix: str = "ski/", ml_opset: int = OWN_ML_OPSET
    ) -> None:
        self.opset, self.prefix, self.ml_opset = opset, prefix, ml_opset
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        # The next nodes go under this folder of a model viewer, with this description.
        self.scope, self.doc = "", ""
        self._taken: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes, bool], str] = {}
        self._values: dict[str, Array] = {}
        # For each of the circuit's tables that is in the graph, the initializer or node with it.
        self.tables: dict[str, str] = {}

    def imports(self, source: ModelProto) -> list[OperatorSetIdProto]:
        """List a model's opsets, and after them any that these nodes need and it lacks."""
        present = {
            "" if opset.domain == "ai.onnx" else opset.domain for opset in source.opset_import
        }
        needed = {"": self.opset} | {
            node.domain: self.ml_opset for node in self.nodes if node.domain == ML
        }
        added = [helper.make_opsetid(*pair) for pair in needed.items() if pair[0] not in present]
        return [*source.opset_import, *added]

    @contextmanager
    def subgraph(self) -> Iterator[list[NodeProto]]:
        """Collect the next nodes apart, as the body of a loop. Constants stay outside it."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def table(self, name: str, values: Array) -> str:
        if name not in self.tables:
            self.tables[name] = self.weight(name, values)
        return self.tables[name]

    def text_index(self, texts: str, keys: Sequence[str], name: str = "") -> str:
        """Give each text's place among the keys, from 1, and 0 for any other."""
        if self.ml_opset < 2:
            places = self.op(
                "LabelEncoder", texts, domain=ML, classes_strings=keys, default_int64=-1
            )
        else:
            numbers = range(1, len(keys) + 1)
            places = self.op(
                "LabelEncoder",
                texts,
                domain=ML,
                keys_strings=keys,
                values_int64s=numbers,
                default_int64=0,
            )
        if name:
            self.tables.setdefault(name, self.nodes[-1].name)
        return self.op("Add", places, indices(1)) if self.ml_opset < 2 else places

    def fresh(self, hint: str) -> str:
        stem = f"{self.prefix}{self.scope}{hint}"
        self._taken[stem] += 1
        return f"{stem}_{self._taken[stem]}"

    def weight(self, name: str, value: Array) -> str:
        """Add an initializer under a name by which it can be found again."""
        self.initializers.append(numpy_helper.from_array(value, self.prefix + name))
        return self.prefix + name

    def constant(self, value: Array, reader: str = "") -> str:
        # One converter to float16 keeps Min and Max in float32, with any constant that they share.
        key = (value.dtype.name, value.shape, value.tobytes(), reader in ("Min", "Max"))
        if key not in self._constants:
            self._constants[key] = self.fresh("constant")
            self._values[self._constants[key]] = value
            self.initializers.append(numpy_helper.from_array(value, self._constants[key]))
        return self._constants[key]

    def _value(self, operand: Operand) -> Array | None:
        return self._values.get(operand) if isinstance(operand, str) else operand

    def op(self, op_type: str, *operands: Operand, out: str = "", **attributes: Any) -> str:
        name = self.fresh(op_type)
        inputs = [
            self.constant(value, op_type) if (value := self._value(x)) is not None else str(x)
            for x in operands
        ]
        outputs = [out or f"{name}:0"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, self.doc, **attributes))
        return outputs[0]

    def cast(self, x: str, source: DTypeLike, target: DTypeLike) -> str:
        if np.dtype(source) == np.dtype(target):
            return x
        if np.dtype(source) == bool and np.dtype(target).kind == "f":
            # Converters to float16 change constants, but some leave a Cast's type as it was.
            return self.op("Where", x, np.ones((), target), np.zeros((), target))
        if np.dtype(target) == np.float32 and self.opset >= 15:
            return self.op("CastLike", x, np.ones((), target))
        return self.op("Cast", x, to=element_type(target))

    def look_up(self, table: Array, places: str) -> str:
        """Gather small whole numbers as floats. A quantiser may leave them up to a half off."""
        if self.opset < 15 and table.max() < 250:
            return self.op("Gather", table.astype(np.float32), places)
        return self.cast(self.op("Gather", table.astype(np.int32), places), np.int32, np.float32)

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, indices(*shape))

    def spread(self, x: Operand, like: str) -> str:
        return self.op("Expand", x, self.op("Shape", like))

    def pad(self, x: str, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> str:
        """Pad a float32 tensor."""
        if self.opset < 11:
            return self.op("Pad", x, pads=[*before, *after], value=value)
        return self.op("Pad", x, indices(*before, *after), np.array(value, np.float32))

    def connect(self, op_type: str, truths: str, axes: Sequence[int], keep: bool = False) -> str:
        """Reduce booleans with ReduceMin or ReduceMax, which take them only from opset 20."""
        reduced = self.reduce(op_type, self.cast(truths, bool, np.int32), axes, keep)
        return self.cast(reduced, np.int32, bool)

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
        # From opset 22, onnxruntime has ThresholdedRelu for the CPU alone.
        if 10 <= self.opset < 22 and np.dtype(dtype) != np.float64:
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

    def instead_of_nan(self, x: str, value: float, dtype: DTypeLike) -> str:
        return self.op("Where", self.is_nan(x), np.array(value, dtype), x)
