"""Runs a model on any number of rows, whatever batch size it was exported with."""

import time
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.graph.model import Model
from onnx_ski.options import Device
from onnx_ski.runtime.sessions import blaming, device_index, open_session

Feeds = Mapping[str, Array]

# A batch should keep its widest tensor near this many numbers, so that it stays in the cache.
_NUMBERS = 2**21
_MOST_ROWS, _FEW_ROWS = 2048, 32
_LARGE_MODEL = 5_000_000


def row_count(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def take(feeds: Feeds, rows: Array | slice) -> dict[str, Array]:
    return {name: values[rows] for name, values in feeds.items()}


def agree(new: Array, old: Array, tolerance: float) -> Array:
    """Compare labels exactly, and numbers to within a share of their size."""
    if old.dtype.kind != "f":
        return np.asarray(new == old)
    size = max(1.0, float(np.abs(old[np.isfinite(old)]).max(initial=0)))
    return np.isclose(new, old, rtol=0, atol=tolerance * size, equal_nan=True)


def mixes_rows(model: Model) -> bool:
    """Whether one row's output depends on the rest of its batch, as with dynamic int8."""
    return any(node.op_type.startswith("DynamicQuantize") for node in model.proto.graph.node)


def with_free_batch(model: Model, batch: int) -> Model:
    """Let the batch size vary, in the inputs and in each Reshape that starts with it.

    A graph may hide the size elsewhere too, so check the result before relying on it.
    """
    free = model.copy()
    graph = Graph(free)
    emit = Emitter(prefix=graph.free_prefix("batch"))
    for given in graph.inputs:
        for axis in given.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
    for node in graph.nodes:
        shape = graph.value(node.input[1]) if node.op_type == "Reshape" else None
        if shape is not None and node.input[0] in graph.live and shape[:1].tolist() == [batch]:
            node.input[1] = emit.constant(
                np.array([0 if -1 in shape else -1, *shape[1:]], np.int64)
            )
            del node.attribute[:]  # Only allowzero, under which 0 would not copy the size.
    free.proto.graph.initializer.extend(emit.initializers)
    return free


class Runner:
    """Runs a model that `cut` made. Every input and output has a row for each example."""

    def __init__(self, model: Model, device: Device = "cpu") -> None:
        self.model, self.device = model, device
        self.outputs = [output.name for output in model.proto.graph.output]
        self._session = open_session(model, device)
        self.inputs = {given.name for given in self._session.get_inputs()}
        # A converter may have changed an input's float type since the model was patched.
        floats = {
            "tensor(float16)": np.float16,
            "tensor(float)": np.float32,
            "tensor(double)": np.float64,
        }
        self._types = {
            g.name: floats[g.type] for g in self._session.get_inputs() if g.type in floats
        }
        self.fixed_batch = fixed_batch(Graph(model))
        self._may_free = bool(self.fixed_batch) and not mixes_rows(model)
        self._has_run = False
        weights = model.proto.graph.initializer
        # A Gather with stored indices makes that many numbers for each row.
        picks = {node.input[1] for node in model.proto.graph.node if node.op_type == "Gather"}
        self._widest = max([1, *(prod(tensor.dims) for tensor in weights if tensor.name in picks)])
        self._is_heavy = mixes_rows(model) or sum(prod(t.dims) for t in weights) > _LARGE_MODEL

    def run(self, feeds: Feeds) -> dict[str, Array]:
        count = row_count(feeds)
        if missing := self.inputs - feeds.keys():
            raise ModelError(
                f"the data have nothing for the input '{min(missing)}' of {self.model.name}."
            )
        if not self.inputs:
            with blaming(self.model.name, "run", self.device):
                return dict(zip(self.outputs, self._session.run(self.outputs, {})))
        feeds = self._typed(feeds)
        if self._may_free and count > 8 * (self.fixed_batch or 0):
            self.try_free_batch(feeds)
        step = self.step(feeds)
        try:
            parts = [self._run(take(feeds, slice(at, at + step))) for at in range(0, count, step)]
        except ModelError:
            if self.fixed_batch or count == 1 or self._has_run:
                raise
            # The inputs take any batch, but an export may have built a batch of one into a Reshape.
            self._run(take(feeds, slice(1)))
            self.fixed_batch, self._may_free = 1, not mixes_rows(self.model)
            return self.run(feeds)
        self._has_run |= count > 1
        return {
            name: columns[0]
            if len(columns) == 1
            else np.concatenate([np.atleast_1d(c) for c in columns])
            for name, columns in zip(self.outputs, zip(*parts))
        }

    def _typed(self, feeds: Feeds) -> Feeds:
        with np.errstate(over="ignore"):
            return {
                name: feeds[name].astype(self._types.get(name, feeds[name].dtype), copy=False)
                for name in self.inputs
            }

    def step(self, feeds: Feeds) -> int:
        """How many of these rows are run at once."""
        if self.fixed_batch or self._is_heavy:
            return self.fixed_batch or _FEW_ROWS
        widest = max([self._widest, *(values[:1].size for values in feeds.values())])
        return max(8, min(_MOST_ROWS, _NUMBERS // widest))

    def seconds(self, feeds: Feeds) -> float:
        """Time one call of the session itself."""
        rows = np.arange(self.fixed_batch or row_count(feeds)) % row_count(feeds)
        feeds, start = take(self._typed(feeds), rows), time.perf_counter()
        self._session.run(self.outputs, feeds)
        return time.perf_counter() - start

    def try_free_batch(self, feeds: Feeds) -> None:
        """Switch to large batches if they give what the fixed ones do."""
        self._may_free, batch = False, self.fixed_batch or 1
        sample = take(feeds, np.linspace(0, row_count(feeds) - 1, 5 * batch).astype(int))
        expected = self.run(sample)
        try:
            free = Runner(with_free_batch(self.model, batch), self.device)
            found = free.run(sample)
        except ModelError:
            return
        if not free.fixed_batch and all(
            found[name].shape == values.shape and agree(found[name], values, 1e-3).all()
            for name, values in expected.items()
        ):
            self._session, self.fixed_batch = free._session, None

    def _run(self, feeds: Feeds) -> list[Array]:
        count = row_count(feeds)
        if self.fixed_batch and count < self.fixed_batch:
            padded = take(feeds, np.arange(self.fixed_batch) % count)
            return [values[:count] for values in self._run(padded)]
        with blaming(self.model.name, "run", self.device):
            has_text = any(values.dtype == object for values in feeds.values())
            if self.device == "cpu" or has_text:
                return list(self._session.run(self.outputs, feeds))
            return run_bound(self._session, feeds, self.outputs, self.device)


def run_bound(session: Any, feeds: Feeds, outputs: list[str], device: Device) -> list[Array]:
    """Run with IOBinding, so that each tensor crosses to the device once. It cannot carry text."""
    binding = session.io_binding()
    contiguous = {name: np.ascontiguousarray(values) for name, values in feeds.items()}
    for name, values in contiguous.items():
        binding.bind_cpu_input(name, values)
    for name in outputs:
        binding.bind_output(name, device, device_index(device))
    session.run_with_iobinding(binding)
    return list(binding.copy_outputs_to_cpu())
