"""Trains on stock onnxruntime: forward, backward and Adam are one plain ONNX graph.

The data, the weights and Adam's moments stay in buffers that are bound once, so a step from
Python writes a few row numbers and makes one call.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from onnx_ski.circuit.operations import Array
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import Emitter, element_type, indices
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.options import Device
from onnx_ski.runtime.runner import take
from onnx_ski.runtime.sessions import blaming, device_index, open_session, placed
from onnx_ski.training.gradients import differentiate, underivable
from onnx_ski.training.objective import Objective

BETAS = 0.9, 0.999
# Below this much work in a step, waking a second thread costs more than it saves.
_THREADED = 30_000_000
_EVALUATED_ROWS = 2048
_TIDY_STEPS = 256


def _sized(objective: Objective, batch: int) -> Graph:
    model = Model(objective.model, "the training graph").copy()
    for given in model.proto.graph.input:
        given.type.tensor_type.shape.dim[0].dim_value = batch
    return Graph(model)


def obstacles(objective: Objective, batch: int) -> list[str]:
    """List what keeps this engine from an objective."""
    if objective.batch:
        return [f"a batch size fixed at {objective.batch}"]
    if any(values.dtype == object for values in objective.data.values()):
        return ["text inputs"]
    return underivable(_sized(objective, batch), objective.rates, objective.outputs[0])


def _declared(name: str, values: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(values.dtype), values.shape)


class OrtEngine:
    name = "ort"

    def __init__(self, objective: Objective, batch: int, device: Device) -> None:
        self._objective, self._batch, self._device = objective, batch, device
        self._device_index = device_index(device)
        self._graph, self._start = _sized(objective, batch), objective.weights()
        self._prefix = self._graph.free_prefix("step")
        flat = np.concatenate([weight.ravel() for weight in self._start.values()])
        self._threads = None if flat.size * batch > _THREADED else 1
        self._steps = 0
        # What changes from step to step: the rows, the dropout masks' rows, and the rate.
        self._picks = np.zeros(batch, np.int64), np.zeros(batch, np.int64), np.zeros(1, np.float32)
        self._bound_picks = [placed(values, device) for values in self._picks]
        self._tables = {n: placed(v, device) for n, v in (objective.data | objective.noise).items()}
        # The weights and Adam's two moments. A step overwrites them in place, which is safe because
        # the nodes that write them come after, and depend on, every node that reads them.
        self._state = [placed(values, device) for values in (flat, 0 * flat, 0 * flat)]
        self._session, self._inputs, self._outputs = self._step_session(flat)
        self._binding = self._bind()

    def _model(
        self, emit: Emitter, nodes: list[Any], inputs: list[ValueInfoProto], outputs: Sequence[str]
    ) -> Model:
        """Make a model in which the trained weights are inputs."""
        source = self._objective.model
        constants = [t for t in source.graph.initializer if t.name not in self._start]
        graph = helper.make_graph(
            nodes,
            "step",
            [*inputs, *(_declared(name, weight) for name, weight in self._start.items())],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [*constants, *emit.initializers],
        )
        proto = ModelProto(
            ir_version=source.ir_version, opset_import=source.opset_import, graph=graph
        )
        return cut(Model(proto, "the training graph"), outputs)

    def _backward(self, emit: Emitter) -> list[str]:
        seed = np.full((self._batch, 1), 1 / self._batch, np.float32)
        return differentiate(emit, self._graph, self._start, self._objective.outputs[0], seed)

    def _step_session(self, flat: Array) -> tuple[Any, list[str], list[str]]:
        objective, emit = self._objective, Emitter(self._graph.opset, self._prefix)
        names = [
            emit.fresh(hint) for hint in ("rows", "noise", "rate", "weights", "mean", "square")
        ]
        rows, noise, rate, weights, mean, square = names
        examples: list[Array] = [*self._picks, flat, flat, flat]
        inputs = [_declared(name, values) for name, values in zip(names, examples)]
        for picked, tables in ((rows, objective.data), (noise, objective.noise)):
            for name, values in tables.items():
                inputs.append(_declared(self._prefix + name, values))
                emit.op("Gather", self._prefix + name, picked, out=name)
        pieces = [
            gradient if weight.ndim == 1 else emit.op("Reshape", gradient, indices(-1))
            for gradient, weight in zip(self._backward(emit), self._start.values())
        ]

        def scalar(value: float) -> Array:
            return np.array(value, np.float32)

        # Adam, with the moments' factors moved into the rate, and its epsilon left to `_tidy`.
        gradient = emit.op("Concat", *pieces, axis=0)
        mean = emit.op("Add", emit.op("Mul", mean, scalar(BETAS[0])), gradient)
        square = emit.op(
            "Add", emit.op("Mul", square, scalar(BETAS[1])), emit.op("Mul", gradient, gradient)
        )
        change = emit.op("Div", mean, emit.op("Sqrt", square))
        if set(objective.rates.values()) != {1.0}:
            sizes = [weight.size for weight in self._start.values()]
            change = emit.op(
                "Mul", change, np.repeat(list(objective.rates.values()), sizes).astype(np.float32)
            )
        outputs = [emit.op("Sub", weights, emit.op("Mul", change, rate)), mean, square]
        model = self._model(emit, [*self._graph.nodes, *emit.nodes], inputs, outputs)
        return open_session(model, self._device, self._threads), names, outputs

    def _bind(self) -> Any:
        binding = self._session.io_binding()
        taken = {given.name for given in self._session.get_inputs()}
        values = dict(zip(self._inputs, [*self._bound_picks, *self._state]))
        values |= {self._prefix + name: table for name, table in self._tables.items()}
        for name in taken & values.keys():
            binding.bind_ortvalue_input(name, values[name])
        address = self._state[0].data_ptr()
        for name, weight in self._start.items():
            if name in taken:
                binding.bind_input(
                    name, self._device, self._device_index, np.float32, weight.shape, address
                )
            address += weight.nbytes
        for name, value in zip(self._outputs, self._state):
            binding.bind_ortvalue_output(name, value)
        return binding

    def _tidy(self) -> None:
        """Do now and then what would cost two passes over the weights in every step.

        A floor under the squares is Adam's epsilon, and an idle weight's mean is set to zero
        before it decays into denormals, which are slow.
        """
        _, mean, square = self._state
        means = mean.numpy()
        mean.update_inplace(means * (np.abs(means) > 1e-20))
        square.update_inplace(np.maximum(square.numpy(), np.float32(1e-16)))

    def step(self, rows: Array, noise: Array, rate: float) -> None:
        if not self._steps % _TIDY_STEPS:
            self._tidy()
        steps = self._steps = self._steps + 1
        first, second = BETAS
        rate *= (1 - first) / (1 - first**steps) * ((1 - second**steps) / (1 - second)) ** 0.5
        picks = self._picks
        picks[0][:], picks[1][:], picks[2][0] = rows, noise, rate
        if self._device != "cpu":  # On the CPU the bound values are these very arrays.
            for bound, values in zip(self._bound_picks, picks):
                bound.update_inplace(values)
        with blaming("the training graph", "run", self._device):
            self._session.run_with_iobinding(self._binding)

    def restore(self, weights: dict[str, Array]) -> None:
        flat = np.concatenate([weights[name].ravel() for name in self._start])
        self._state[0].update_inplace(flat)

    def weights(self) -> dict[str, Array]:
        flat = self._state[0].numpy().copy()
        ends = np.cumsum([weight.size for weight in self._start.values()])
        parts = np.split(flat, ends[:-1])
        return {name: part.reshape(w.shape) for (name, w), part in zip(self._start.items(), parts)}

    def _run(
        self, model: Model, session: Any, rows: Array, weights: dict[str, Array]
    ) -> list[Array]:
        feeds = take(self._objective.data, rows) | take(self._objective.noise, 0 * rows) | weights
        with blaming(model.name, "run", self._device):
            return list(
                session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})
            )

    @cached_property
    def _forward(self) -> tuple[Model, Any]:
        graph = self._objective.model.graph
        model = self._model(
            Emitter(), list(graph.node), list(graph.input), self._objective.outputs[1:]
        )
        return model, open_session(model, self._device, self._threads)

    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        weights, starts = self.weights(), range(0, len(rows), _EVALUATED_ROWS)
        parts = [
            self._run(*self._forward, rows[at : at + _EVALUATED_ROWS], weights) for at in starts
        ]
        losses, logits = map(np.concatenate, zip(*parts))
        return losses.ravel(), logits

    def gradients(self, rows: Array) -> dict[str, Array]:
        emit = Emitter(self._graph.opset, self._prefix)
        outputs = [emit.op("Identity", gradient) for gradient in self._backward(emit)]
        model = self._model(emit, [*self._graph.nodes, *emit.nodes], self._graph.inputs, outputs)
        return dict(
            zip(
                self._start,
                self._run(model, open_session(model, self._device), rows, self.weights()),
            )
        )
