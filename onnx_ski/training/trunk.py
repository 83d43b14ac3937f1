"""A host from its inputs to one head's logits, and its tensors' values on the training rows."""

from collections.abc import Collection

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.data.batch import Batch
from onnx_ski.graph.cut import cut
from onnx_ski.graph.index import Graph
from onnx_ski.host.host import Host
from onnx_ski.host.logits import in_order, open_logits
from onnx_ski.options import Device
from onnx_ski.runtime.runner import Runner, row_count, take, with_free_batch


def as_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


class Trunk:
    """If a regression ends in Exp or the like, `logits` is the tensor before that."""

    def __init__(self, host: Host, head: int, rows: Batch, device: Device) -> None:
        self.host, self.index, self.rows, self.device = host, head, rows, device
        self.head, graph, emit = host.heads[head], host.graph, host.graph.emitter("logits")
        if self.head.linear:
            self.logits = in_order(emit, graph, self.head, self.head.linear)
        else:
            self.logits = open_logits(emit, graph, self.head, self.head.scores.tensor)
        model = cut(graph.model, [self.logits], emit)
        runner = Runner(model)
        # Running two rows shows a batch size that is hidden in a Reshape.
        runner.run(take(rows.feeds, slice(2)))
        self.batch = runner.fixed_batch
        if self.batch:
            runner.try_free_batch(rows.feeds)
            if runner.fixed_batch is None:
                model, self.batch = with_free_batch(model, self.batch), None
        self.graph = Graph(model)
        self._values: dict[str, Array] = dict(rows.feeds)

    def values(self, names: Collection[str]) -> dict[str, Array]:
        if missing := [name for name in names if name not in self._values]:
            graph = self.graph if self.graph.live.issuperset(missing) else self.host.graph
            self._values |= Runner(cut(graph.model, missing), self.device).run(self.rows.feeds)
        return {name: as_float32(self._values[name]) for name in names}

    def scores(self) -> Array:
        """Give the logits, as [examples, width] or [examples, positions, width]."""
        return self.values([self.logits])[self.logits]

    def is_per_row(self, names: Collection[str]) -> bool:
        """Whether these tensors have one row for each example, and so can be computed ahead."""
        names = [name for name in names if name not in self._values]
        count = self.batch or 7
        sample = take(self.rows.feeds, np.arange(count) % row_count(self.rows.feeds))
        found = Runner(cut(self.graph.model, names)).run(sample) if names else {}
        is_shape = self.batch == 1 and any(
            v.dtype.kind == "i" and v.ndim == 1 for v in found.values()
        )
        return not is_shape and all(values.shape[:1] == (count,) for values in found.values())
