"""The objective: one ONNX graph from what is frozen to a loss, which either engine can run.

Whatever no trained weight affects is computed once, by onnxruntime, and fed in as data.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from onnx_ski.circuit.operations import Array
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import element_type
from onnx_ski.graph.model import Model
from onnx_ski.runtime.runner import Runner, row_count, take
from onnx_ski.tasks.task import Loss, row_sums
from onnx_ski.training.examples import Examples
from onnx_ski.training.float_twin import Tap, emit_twin
from onnx_ski.training.ridge import OperatingPoint
from onnx_ski.training.trunk import Trunk, as_float32

# Dropout masks are drawn from a pool of this many, whose first leaves everything in.
NOISE_ROWS = 1024
# Weights that have never been trained, a KBANN's among them, learn this much faster than a host's.
NEW_WEIGHT_RATE = 10.0
# With more weights than this, a network counts as a pretrained backbone.
HEAVY = 1_000_000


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

    @property
    def is_heavy(self) -> bool:
        return sum(prod(tensor.dims) for tensor in self.model.graph.initializer) > HEAVY

    def logits(self, rows: Array) -> Array:
        """Run the weights as they start, with no dropout."""
        feeds = take(self.data, rows) | take(self.noise, 0 * rows)
        return Runner(cut(Model(self.model), self.outputs[2:])).run(feeds)[self.outputs[2]]

    def weights(self) -> dict[str, Array]:
        stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        return {name: numpy_helper.to_array(stored[name]) for name in self.rates}


class Assembly:
    """Puts an objective together from the host, new weights and a loss."""

    def __init__(self, trunk: Trunk, examples: Examples, seed: int) -> None:
        self.trunk = trunk
        self.examples = examples
        self.emit = trunk.host.graph.emitter("objective")
        self._random = np.random.default_rng([seed, NOISE_ROWS])
        self._rates: dict[str, float] = {}
        self._data: dict[str, Array] = {}
        self._noise: dict[str, Array] = {}
        self._penalties: list[str] = []
        self._is_batch_bound = False

    def given(self, values: Array) -> str:
        """Make an input that has these values, a row for each example."""
        name = self.emit.fresh("data")
        self._data[name] = np.ascontiguousarray(values, np.float32)
        return name

    def spread(self, values: Array) -> str:
        """Make an input from a row for each labelled answer. It is zero for the others."""
        count, positions = row_count(self.examples.feeds), self.examples.positions
        if len(values) < count * (positions or 1):
            values, own = np.zeros((count * (positions or 1), values.shape[1]), np.float32), values
            values[self.examples.cells] = own
        return self.given(values.reshape(count, positions, -1) if positions else values)

    def feed(self, values: Array) -> str:
        """The same, as a matrix with a row for each position."""
        name = self.spread(values)
        return self.emit.reshape(name, -1, values.shape[1]) if self.examples.positions else name

    def frozen(self, names: Collection[str]) -> None:
        """Make host tensors available under their own names."""
        self._data |= self.trunk.values(names)

    def parameter(self, name: str, start: Array, rate: float, ridges: Array | None = None) -> str:
        emit = self.emit
        name = emit.weight(name, start.astype(np.float32))
        self._rates[name] = rate
        if ridges is not None:
            squares = emit.op("Mul", emit.op("Mul", name, name), (ridges / 2).astype(np.float32))
            self._penalties.append(emit.reduce("ReduceSum", squares, [0, 1], keep=True))
        return name

    def _dropout(self, tensor: str, width: int, share: float) -> str:
        masks = (self._random.random((NOISE_ROWS, width)) >= share) / np.float32(1 - share)
        masks[0] = 1
        name = self.emit.fresh("noise")
        self._noise[name] = masks.astype(np.float32)
        return self.emit.op("Mul", tensor, name)

    def host(
        self,
        trained: Mapping[str, float],
        taps: Mapping[str, Tap],
        dropout: float,
        start: str | None,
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
                    inputs[0] = self._dropout(inputs[0], noisy[index], dropout)
                emit_twin(emit, graph, node, inputs, taps.get(node.output[0]))
        for name in dict.fromkeys(name for index in nodes for name in graph.reads[index]):
            if name in graph.stored:
                emit.initializers.append(
                    numpy_helper.from_array(as_float32(graph.model.array(graph.stored[name])), name)
                )
                if name in trained:
                    self._rates[name] = trained[name]
        return self.trunk.logits

    def _dense_inputs(self, seeds: set[int], start: str | None) -> dict[int, int]:
        """Find the dense layers that read a hidden layer's matrix, with the width of each."""
        graph = self.trunk.graph
        within = seeds | graph.downstream(
            [*(n for i in seeds for n in graph.nodes[i].output), start or ""]
        )
        products = self.trunk.host.layers[self.trunk.index].dense_products()
        found = {index: products.get(graph.nodes[index].output[0]) for index in sorted(within)}
        return {index: width for index, width in found.items() if width}

    def _losses(self, logits: str, point: OperatingPoint, loss: Loss) -> str:
        emit, examples = self.emit, self.examples
        logits = (
            emit.op("Mul", logits, np.array(point.gain, np.float32)) if point.gain != 1 else logits
        )
        logits = (
            emit.op("Add", logits, point.shift.astype(np.float32)) if point.shift.any() else logits
        )
        if not examples.positions:
            return loss(self, logits)
        each = emit.reshape(
            loss(self, emit.reshape(logits, -1, examples.task.width)), -1, examples.positions
        )
        return emit.op(
            "Mul",
            row_sums(emit, each),
            np.array(len(np.unique(examples.owners)) / len(examples), np.float32),
        )

    def finish(self, scores: str, point: OperatingPoint, loss: Loss | None = None) -> Objective:
        """Take scores on to the served logits, and those to a loss: by default the task's."""
        emit, examples, logits = self.emit, self.examples, scores
        if examples.squash:
            logits = examples.squash.emitted(emit, logits)
        if examples.offsets is not None:
            logits = emit.op("Add", logits, self.spread(examples.offsets))
        total = fit = self._losses(
            logits, point, loss or examples.task.loss(examples.labels, examples.weights)
        )
        for penalty in self._penalties:
            total = emit.op("Add", total, penalty)
        outputs = [emit.op("Identity", name) for name in (total, fit, logits)]
        batch = self.trunk.batch if self._is_batch_bound else None
        source = self.trunk.graph.model.proto
        inputs = [
            helper.make_tensor_value_info(
                name, element_type(values.dtype), [batch or "batch", *values.shape[1:]]
            )
            for name, values in (self._data | self._noise).items()
        ]
        model = cut(
            Model(ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)),
            outputs,
            emit,
            inputs,
        ).proto
        used = {value.name for value in model.graph.input} | {
            value.name for value in model.graph.initializer
        }
        rates = {name: rate for name, rate in self._rates.items() if name in used}
        data, noise = [
            {name: own[name] for name in own if name in used} for own in (self._data, self._noise)
        ]
        return Objective(model, rates, data, noise, batch)
