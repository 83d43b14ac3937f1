"""Each operator on rows, once: its value on constants, and its ONNX form on blocks of rows."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_ski.circuit.keys import Keys, bucket_of
from onnx_ski.circuit.operations import OPERATIONS, Array
from onnx_ski.graph.emitter import Emitter, indices


class Call(NamedTuple):
    """What a kernel needs besides its operands, which are blocks of `rank` axes."""

    emit: Emitter
    tables: Mapping[str, Array]
    rank: int
    # The type of the operands and of the result, and the data of the group's nodes.
    source: str
    dtype: str
    data: Any


class Kernel(NamedTuple):
    value: Callable[..., Any] | None
    form: Callable[..., str]


def _plain(op_type: str) -> Callable[..., str]:
    return lambda call, *operands: call.emit.op(op_type, *operands)


def _equal(call: Call, a: str, b: str) -> str:
    return call.emit.op("Equal", a, b) if call.source == "int64" else call.emit.equal(a, b)


def _find(call: Call, subject: str) -> str:
    emit, keys = call.emit, call.tables[call.data.table]
    if keys.dtype == object:
        return emit.text_index(subject, keys.tolist(), call.data.table)
    name, buckets, scale = Keys(*call.data)
    sizes = np.bincount(bucket_of(keys, buckets, scale), minlength=buckets)
    width = int(sizes.max())
    starts = np.minimum(sizes.cumsum() - sizes, len(keys) - width).astype(np.int32)
    scaled = subject if scale == 1 else emit.op("Mul", subject, np.array(scale, call.source))
    whole = emit.cast(scaled, call.source, "int64")
    if emit.opset >= 10:
        bucket = emit.op("Mod", emit.op("Abs", whole), indices(buckets))
    else:
        multiple = emit.op("Mul", emit.op("Div", whole, indices(buckets)), indices(buckets))
        bucket = emit.op("Abs", emit.op("Sub", whole, multiple))
    start = emit.op("Gather", emit.table(f"{name}_buckets", starts), bucket)
    steps = np.arange(width, dtype=np.int32).reshape(-1, *[1] * call.rank)
    # Converters round and quantise tables of float32, and leave those of other types alone.
    is_whole = scale == 1 and bool((np.abs(keys) < 2**63).all() and (keys % 1 == 0).all())
    stored = emit.table(name, keys.astype(np.int64 if is_whole else np.float64, copy=False))
    found = emit.op("Gather", stored, emit.op("Add", start, steps))
    is_key = (
        emit.op("Equal", found, whole)
        if is_whole
        else emit.equal(found, emit.cast(subject, call.source, "float64"))
    )
    places = emit.op("Mul", emit.cast(is_key, bool, "int32"), emit.op("Add", start, steps + 1))
    place = emit.reduce("ReduceMax", places, [0])
    if is_whole and call.source != "int64":
        place = emit.op(
            "Mul", place, emit.cast(emit.equal(emit.op("Floor", subject), subject), bool, "int32")
        )
    return emit.cast(place, "int32", "int64")


def _entry(call: Call, index: str) -> str:
    stored = "float64" if "float" in call.dtype else call.dtype
    table = call.emit.table(call.data, call.tables[call.data].astype(stored, copy=False))
    return call.emit.cast(call.emit.op("Gather", table, index), stored, call.dtype)


def _shift(call: Call, x: str) -> str:
    emit, is_back = call.emit, call.data < 0
    padded = emit.pad(x, [0, 0, int(is_back)], [0, 0, int(not is_back)])
    return emit.slice(padded, *((0, -1) if is_back else (1, 2**31 - 1)), axis=2)


_ARITHMETIC = {"mul": "Mul", "div": "Div", "pow": "Pow", "least": "Min", "greatest": "Max"}
_ARITHMETIC |= {op: op.title() for op in ("abs", "floor", "log", "exp", "sqrt")}

KERNELS = {
    **{op: Kernel(OPERATIONS[op].value, _plain(name)) for op, name in _ARITHMETIC.items()},
    "add": Kernel(np.add, _plain("Add")),
    "sub": Kernel(np.subtract, _plain("Sub")),
    "select": Kernel(np.where, _plain("Where")),
    "cast": Kernel(lambda x: x, lambda c, x: c.emit.cast(x, c.source, c.dtype)),
    "spread": Kernel(None, lambda c, x, like: c.emit.spread(x, like)),
    "ramp": Kernel(lambda x: x if x > 0 else 0, lambda c, x: c.emit.above(x, 0, c.dtype)),
    "clip": Kernel(lambda x: np.clip(x, 0, 1), lambda c, x: c.emit.clip(x, 0, 1, c.dtype)),
    "less": Kernel(np.less, _plain("Less")),
    "at_most": Kernel(np.less_equal, lambda c, a, b: c.emit.at_most(a, b)),
    "equal": Kernel(np.equal, _equal),
    "is_nan": Kernel(np.isnan, lambda c, x: c.emit.is_nan(x)),
    "and": Kernel(np.logical_and, _plain("And")),
    "or": Kernel(np.logical_or, _plain("Or")),
    "not": Kernel(np.logical_not, _plain("Not")),
    "find": Kernel(None, _find),
    "entry": Kernel(None, _entry),
    "shift": Kernel(None, _shift),
    "somewhere": Kernel(None, lambda c, x: c.emit.reduce("ReduceMax", x, [2], keep=True)),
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
    return emit.op("Add", x, shifts) if shifts.any() or (slopes == 1).all() else x
