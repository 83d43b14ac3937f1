"""Runs parts of a host on made-up values, to see what it does with its scores."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import TEXT
from onnx_ski.errors import ModelError
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import element_type
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.host.head import Axes, Decision
from onnx_ski.host.inputs import interface
from onnx_ski.runtime.runner import Runner

# Sizes to try for an axis that may vary: a short text, then a usual image.
FREE_SIZES = (16, 224)
_SAMPLED_NUMBERS = 2**16


def served(graph: Graph, output: str) -> str:
    """The tensor behind an output. A ZipMap only puts names on its columns."""
    node = graph.producer(output)
    return node.input[0] if node and node.op_type == "ZipMap" else output


def random_feeds(graph: Graph, size: int, count: int) -> dict[str, Array]:
    """Make up inputs on many scales. Whole numbers are 1, which any embedding or mask takes."""
    random, host, feeds = np.random.default_rng(0), interface(graph), dict[str, Array]()
    for given in host.inputs:
        shape = (count, *(length or size for length in given.shape))
        if "float" in given.dtype:
            scales = np.resize([1, 10, 0.1, 1000], count).reshape(-1, *[1] * len(given.shape))
            feeds[given.name] = (random.normal(size=shape) * scales).astype(given.dtype)
        else:
            feeds[given.name] = np.full(shape, "" if given.dtype == TEXT else 1, given.dtype)
    for column, feature in host.encoders.items():
        feeds[column.tensor].reshape(count, -1)[:, column.position] = random.choice(
            feature.values, count
        )
    return feeds


class Sample:
    """Some of the host's tensors on made-up inputs. A tail runs beside the same inputs."""

    def __init__(
        self, graph: Graph, tensors: Sequence[str], sizes: Iterable[int] = FREE_SIZES
    ) -> None:
        runner, inputs = Runner(cut(graph.model, tensors)), interface(graph).inputs
        for self.size in sizes:
            width = sum(prod(length or self.size for length in given.shape) for given in inputs)
            self.count = int(np.clip(_SAMPLED_NUMBERS // max(width, 1), 2, 64))
            try:
                self.tensors = runner.run(random_feeds(graph, self.size, self.count))
                return
            except ModelError as error:
                fault = error
        raise ModelError(f"what '{tensors[-1]}' is cannot be told, since {fault}")


class Tail:
    """The host from one tensor on. It takes and gives rows, whatever positions the tensor has."""

    def __init__(
        self,
        graph: Graph,
        start: str,
        layout: tuple[str, tuple[int, ...]],
        axes: Axes,
        wanted: Sequence[str],
        picks: Sequence[Decision] = (),
        size: int = FREE_SIZES[0],
    ) -> None:
        self.graph, self.start, (self.dtype, self.shape), self.axes = graph, start, layout, axes
        self.picks, self.size, self.wanted = picks, size, list(wanted)
        self._runner = None
        if made := [name for name in wanted if name not in (start, *[p.tensor for p in picks])]:
            fed: list[tuple[str, DTypeLike, tuple[int, ...]]] = [
                (start, self.dtype, self.shape),
                *[(p.tensor, np.array(p.values).dtype, ()) for p in picks],
            ]
            inputs = [
                helper.make_tensor_value_info(
                    name, element_type(dtype), [fixed_batch(graph), *shape]
                )
                for name, dtype, shape in fed
            ]
            self._runner = Runner(cut(graph.model, made, inputs=inputs))

    def run(self, rows: Array, winners: Array | None = None) -> tuple[dict[str, Array], int]:
        """Give the wanted tensors, and how many rows they are for, since positions come in full."""
        each = prod(self.shape) // rows.shape[1]
        count = max(2, -(-len(rows) // each))
        repeated = np.arange(count * each) % len(rows)
        with np.errstate(over="ignore"):
            feeds = {
                self.start: self.axes.tensor(rows[repeated], (count, *self.shape)).astype(
                    self.dtype
                )
            }
        if winners is not None:
            for pick in self.picks:
                labels = np.array(pick.values)
                labels = labels.astype(object if labels.dtype.kind == "U" else np.int64)
                feeds[pick.tensor] = labels[winners[repeated]]
        if self._runner is None:
            return feeds, len(repeated)
        if not self._runner.inputs <= feeds.keys():
            feeds = random_feeds(self.graph, self.size, count) | feeds
        return feeds | self._runner.run(feeds), len(repeated)
