"""Whether a host copes with a missing value or an unseen text, found by giving it one."""

import math
from functools import cached_property

import numpy as np

from onnx_ski.circuit.schema import TEXT, Column
from onnx_ski.errors import ModelError
from onnx_ski.graph.cut import cut
from onnx_ski.graph.index import Graph
from onnx_ski.host.operators import MODELS, is_layer
from onnx_ski.host.tail import FREE_SIZES, random_feeds, served
from onnx_ski.runtime.runner import Runner


class Tolerance:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._known: dict[tuple[Column, bool], bool] = {}

    @cached_property
    def _runner(self) -> Runner:
        """Runs the host up to its first layers. Trees have a branch for NaN, and are left out."""
        graph = self.graph
        layers = [
            i
            for i, node in enumerate(graph.nodes)
            if node.op_type in MODELS or is_layer(graph, node)
        ]
        later = graph.downstream(name for index in layers for name in graph.nodes[index].output)
        first = [graph.nodes[index] for index in layers if index not in later]
        ends = [
            node.output[-1] if node.op_type.startswith("Tree") else node.input[0] for node in first
        ]
        return Runner(cut(graph.model, ends or [served(graph, name) for name in graph.outputs]))

    def takes(self, column: Column, is_missing: bool) -> bool:
        """Whether a missing value, or else an unseen text, leaves the host free of NaN."""
        if column.dtype != TEXT and "float" not in column.dtype:
            return False
        if (column, is_missing) not in self._known:
            self._known[column, is_missing] = self._tried(column, is_missing)
        return self._known[column, is_missing]

    def _tried(self, column: Column, is_missing: bool) -> bool:
        runner = self._runner
        if column.tensor not in runner.inputs:
            return True
        feeds = random_feeds(self.graph, FREE_SIZES[0], 1)
        odd = math.nan if column.dtype != TEXT else "" if is_missing else "\x01unseen"
        try:
            usual = runner.run(feeds)
            feeds[column.tensor] = feeds[column.tensor].copy()
            feeds[column.tensor].reshape(1, -1)[:, column.position] = odd
            found = runner.run(feeds)
        except ModelError:
            return False
        floats = [name for name, values in found.items() if values.dtype.kind == "f"]
        return not any((np.isnan(found[name]) & ~np.isnan(usual[name])).any() for name in floats)
