"""Runs parts of the rules beside the host's frozen tensors, to see their values on data."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnx_ski.circuit.circuit import Node
from onnx_ski.graph.emitter import Array, Emitter
from onnx_ski.lowering.lower import lower_crisp, lower_fuzzy
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.splice import emitter_for
from onnx_ski.runtime.runner import Feeds, Runner, row_count
from onnx_ski.runtime.sessions import Device


class Probe:
    """Gives a matrix with a column for each of some nodes of the rules' circuit."""

    def __init__(self, patch: Patch, emit: Emitter, output: str | None, device: Device) -> None:
        self._runner = None
        if output:
            self._runner = Runner(patch.graph.cut([output], emit, patch.schema.side_inputs), device)

    def read(self, feeds: Feeds) -> Array:
        if self._runner is None:
            return np.zeros((row_count(feeds), 0), bool)
        (values,) = self._runner.run(feeds).values()
        return values


def crisp_probe(
    patch: Patch, nodes: Sequence[Node], dtype: str = "bool", device: Device = "cpu"
) -> Probe:
    emit, output = emitter_for(patch.graph, "probe"), None
    if nodes:
        (output,) = lower_crisp(emit, patch.theory.circuit, [(nodes, dtype)], patch.tensors())
    return Probe(patch, emit, output, device)


def fuzzy_probe(
    patch: Patch,
    truths: Sequence[Node],
    scales: Mapping[Node, float],
    numbers: Array | None = None,
    device: Device = "cpu",
) -> Probe:
    emit, output = emitter_for(patch.graph, "probe"), None
    if truths:
        trained = emit.constant(numbers) if numbers is not None and len(numbers) else ""
        rows = lower_fuzzy(emit, patch.theory.circuit, truths, patch.tensors(), scales, trained)
        output = emit.op("Transpose", rows)
    return Probe(patch, emit, output, device)
