"""The objective: one ONNX graph from what is frozen to a loss, which either engine can run.

Whatever no trained weight affects is computed once, by onnxruntime, and fed in as data.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from onnx_ski.data.batch import Batch
from onnx_ski.errors import DataError
from onnx_ski.graph.emitter import Array, element_type
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.graph.model import Model
from onnx_ski.host.sealed import open_logits
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.splice import emitter_for
from onnx_ski.runtime.runner import Runner, row_count, take, with_free_batch
from onnx_ski.runtime.sessions import Device
from onnx_ski.training.float_twin import Tap, emit_twin

# Dropout masks are drawn from a pool of this many, whose first leaves everything in.
NOISE_ROWS = 1024
# Weights that have never been trained, a KBANN's among them, learn this much faster than a host's.
NEW_WEIGHT_RATE = 10.0


@dataclass(frozen=True)
class Objective:
    """The outputs are `loss`, `fit` (the loss less its penalty) and `logits`, row by row."""

    model: ModelProto
    # The initializers to train, each with a factor on the learning rate.
    rates: dict[str, float]
    data: dict[str, Array]
    noise: dict[str, Array]
    # A batch size that the graph insists on.
    batch: int | None

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    def measure(self, rows: Array) -> tuple[Array, Array]:
        """Give each row's loss and logits with the weights as they start, and no dropout."""
        feeds = take(self.data, rows) | take(self.noise, 0 * rows)
        losses, logits = Runner(Graph(Model(self.model)).cut(self.outputs[1:])).run(feeds).values()
        return losses.ravel(), logits

    def weights(self) -> dict[str, Array]:
        stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        return {name: numpy_helper.to_array(stored[name]) for name in self.rates}


def _as_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


class Trunk:
    """A host from its inputs to its logits, and its tensors' values on the training rows."""

    def __init__(self, patch: Patch, rows: Batch, device: Device) -> None:
        self.patch, self.rows, self.device = patch, rows, device
        emit = emitter_for(patch.graph, "logits")
        self.logits = open_logits(emit, patch.graph, patch.head, patch.head.scores)
        model = patch.graph.cut([self.logits], emit)
        self.batch = fixed_batch(patch.graph)
        if self.batch:
            runner = Runner(model)
            runner.try_free_batch(rows.feeds)
            if runner.fixed_batch is None:
                model, self.batch = with_free_batch(model, self.batch), None
        self.graph = Graph(model)
        self._values: dict[str, Array] = dict(rows.feeds)

    def values(self, names: Collection[str]) -> dict[str, Array]:
        if missing := [name for name in names if name not in self._values]:
            graph = self.graph if self.graph.live.issuperset(missing) else self.patch.graph
            self._values |= Runner(graph.cut(missing), self.device).run(self.rows.feeds)
        values = {name: _as_float32(self._values[name]) for name in names}
        if (
            self.logits in values
            and not (finite := np.isfinite(values[self.logits]).all(axis=1)).all()
        ):
            row = self.rows.rows[finite.argmin()]
            raise DataError(
                f"the model's output on row {row} is not finite. Correct or remove that row."
            )
        return values

    def is_per_row(self, names: Collection[str]) -> bool:
        """Whether these tensors have one row for each example, and so can be computed ahead."""
        names = [name for name in names if name not in self._values]
        count = self.batch or 7
        sample = take(self.rows.feeds, np.arange(count) % row_count(self.rows.feeds))
        found = Runner(self.graph.cut(names)).run(sample) if names else {}
        is_shape = self.batch == 1 and any(
            v.dtype.kind == "i" and v.ndim == 1 for v in found.values()
        )
        return not is_shape and all(values.shape[:1] == (count,) for values in found.values())


class Builder:
    """Puts an objective together from the host, new weights and a loss."""

    def __init__(self, trunk: Trunk, seed: int) -> None:
        self.trunk = trunk
        self.emit = emitter_for(trunk.patch.graph, "objective")
        self._random = np.random.default_rng([seed, NOISE_ROWS])
        self._rates: dict[str, float] = {}
        self._data: dict[str, Array] = {}
        self._noise: dict[str, Array] = {}
        self._penalties: list[str] = []
        self._is_batch_bound = False

    def feed(self, values: Array) -> str:
        name = self.emit.fresh("data")
        self._data[name] = np.ascontiguousarray(values, np.float32)
        return name

    def frozen(self, names: Collection[str]) -> None:
        """Make host tensors available under their own names."""
        self._data |= self.trunk.values(names)

    def parameter(self, name: str, start: Array, rate: float, ridge: float = 0.0) -> str:
        name = self.emit.weight(name, start.astype(np.float32))
        self._rates[name] = rate
        if ridge:
            squares = self.emit.reduce(
                "ReduceSum", self.emit.op("Mul", name, name), [0, 1], keep=True
            )
            self._penalties.append(self.emit.op("Mul", squares, np.array(ridge, np.float32)))
        return name

    def dropout(self, tensor: str, width: int, share: float) -> str:
        masks = (self._random.random((NOISE_ROWS, width)) >= share) / np.float32(1 - share)
        masks[0] = 1
        name = self.emit.fresh("noise")
        self._noise[name] = masks.astype(np.float32)
        return self.emit.op("Mul", tensor, name)

    def host(
        self, trained: Collection[str], taps: dict[str, Tap], dropout: float, start: str | None
    ) -> str:
        """Emit the host's moving part and give its logits.

        That is all after a trained weight or a tapped tensor, and the dense layers after `start`,
        whose inputs get dropout.
        """
        graph, emit = self.trunk.graph, self.emit
        seeds = {index for name in trained for index in graph.readers[name]}
        seeds |= {graph.maker[name] for name in taps}
        # A DequantizeLinear's twin takes floats, so the rounding before it has to come along.
        rounded = [
            graph.nodes[i].input[0] for i in seeds if graph.nodes[i].op_type == "DequantizeLinear"
        ]
        seeds |= {graph.maker[name] for name in rounded if name in graph.maker}
        noisy = self._dense_inputs(seeds, start) if dropout else {}
        seeds |= noisy.keys()
        moving = seeds | graph.downstream(
            name for index in seeds for name in graph.nodes[index].output
        )
        read = {self.trunk.logits, *(name for index in moving for name in graph.reads[index])}
        frozen = sorted(name for name in read & graph.live if graph.maker.get(name) not in moving)
        if not self.trunk.is_per_row(frozen):
            frozen = [given.name for given in graph.inputs]
        self.frozen(frozen)
        self._is_batch_bound = bool(moving)
        nodes = sorted(graph.upstream([self.trunk.logits], until=frozen))
        for index in nodes:
            node = graph.nodes[index]
            if node.op_type != "Constant" or node.output[0] not in graph.stored:
                inputs = list(node.input)
                if index in noisy:
                    inputs[0] = self.dropout(inputs[0], noisy[index], dropout)
                emit_twin(emit, graph, node, inputs, taps.get(node.output[0]))
        for name in dict.fromkeys(name for index in nodes for name in graph.reads[index]):
            if name in graph.stored:
                value = _as_float32(graph.model.array(graph.stored[name]))
                emit.initializers.append(numpy_helper.from_array(value, name))
                if name in trained:
                    self._rates[name] = NEW_WEIGHT_RATE if self.trunk.patch.choices.logic else 1.0
        return self.trunk.logits

    def _dense_inputs(self, seeds: set[int], start: str | None) -> dict[int, int]:
        """Find the dense layers that read a hidden layer's matrix, with the width of each."""
        graph, patch = self.trunk.graph, self.trunk.patch
        within = seeds | graph.downstream(
            [*(n for i in seeds for n in graph.nodes[i].output), start or ""]
        )
        products = patch.layers.dense_products()
        found = {index: products.get(graph.nodes[index].output[0]) for index in sorted(within)}
        return {index: width for index, width in found.items() if width}

    def finish(self, logits: str, loss: Callable[["Builder", str], str]) -> Objective:
        emit, source = self.emit, self.trunk.graph.model.proto
        fit = loss(self, logits)
        total = fit
        for penalty in self._penalties:
            total = emit.op("Add", total, penalty)
        outputs = [emit.op("Identity", name) for name in (total, fit, logits)]
        batch = self.trunk.batch if self._is_batch_bound else None
        inputs = [
            helper.make_tensor_value_info(
                name, element_type(values.dtype), [batch or "batch", *values.shape[1:]]
            )
            for name, values in (self._data | self._noise).items()
        ]
        blanks = [helper.make_empty_tensor_value_info(name) for name in outputs]
        model = ModelProto(
            ir_version=source.ir_version,
            opset_import=source.opset_import,
            graph=helper.make_graph(emit.nodes, "objective", inputs, blanks, emit.initializers),
        )
        cut = Graph(Model(model)).cut(outputs).proto
        used = {value.name for value in cut.graph.input} | {
            value.name for value in cut.graph.initializer
        }
        return Objective(
            cut,
            {name: rate for name, rate in self._rates.items() if name in used},
            {name: values for name, values in self._data.items() if name in used},
            {name: masks for name, masks in self._noise.items() if name in used},
            batch,
        )
