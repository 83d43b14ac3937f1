"""An ONNX graph as a torch module."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from onnx_ski.errors import listing
from onnx_ski.training.interpreter.plan import make_plan
from onnx_ski.training.interpreter.tensors import to_numpy

# Integer constants up to this size are mostly shapes and axes. They stay on the CPU, where
# reading them does not wait for the device.
_MOST_AXES = 16


class GraphModule(torch.nn.Module):
    """Run a graph whose nodes are in order, with the `trainable` weights as parameters.

    The state holds the parameters alone, under their ONNX names. BatchNormalization uses its stored
    statistics and Dropout does nothing, in training too. `batch` is a batch size that the graph
    has baked in: any number of rows is then run in chunks of that size. The `positive` outputs
    never underflow to zero, so that a loss can take their logarithms.
    """

    def __init__(
        self,
        model: ModelProto,
        trainable: Collection[str],
        batch: int | None = None,
        positive: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._plan, parameters, constants = make_plan(model, frozenset(trainable))
        self._batch, self._positive = batch, frozenset(positive)
        self._vectorises = True
        self._on_cpu: dict[str, Tensor] = {}
        self._settled: dict[str, Tensor] = {}
        self._buffer_names: dict[str, str] = {}
        for index, (name, tensor) in enumerate(constants.items()):
            if tensor.is_floating_point() or tensor.numel() > _MOST_AXES:
                self._buffer_names[name] = key = f"_constant_{index}"
                # A folded constant may be an expanded view, which cannot be written to in place.
                self.register_buffer(key, tensor.contiguous(), persistent=False)
            else:
                self._on_cpu[name] = tensor
        # register_parameter refuses names with dots.
        for name, tensor in parameters.items():
            self._parameters[name] = torch.nn.Parameter(tensor)

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        names = self._plan.inputs
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(f"pass each of the graph's inputs once: {listing(names)}")
        inputs += tuple(named[name] for name in names[len(inputs) :])
        if self._batch is None or len(inputs[0]) == self._batch:
            outputs = self._run(*inputs)
        else:
            outputs = self._run_in_chunks(inputs, self._batch)
        return outputs[0] if len(outputs) == 1 else outputs

    def settle(self) -> None:
        """Leave the constants where they are now, so that nothing copies them between processes."""
        self._settled |= {name: self._buffers.pop(key) for name, key in self._buffer_names.items()}  # type: ignore[misc]
        self._buffer_names.clear()

    def weights(self) -> dict[str, np.ndarray]:
        """Copy out the parameters' current values, by ONNX name."""
        return {name: to_numpy(parameter) for name, parameter in self.named_parameters()}

    def _run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values: dict[str, Any] = {
            name: self._buffers[key] for name, key in self._buffer_names.items()
        }
        values.update(self._settled)
        values.update(self._parameters)
        values.update(zip(self._plan.inputs, inputs))
        device = next((x.device for x in values.values() if not x.is_cpu), None)
        values.update(self._on_cpu)
        for step in self._plan.steps:
            step.run(values, device)
        for name in self._positive.intersection(self._plan.outputs):
            values[name] = values[name].clamp(min=torch.finfo(values[name].dtype).tiny)
        return tuple(values[name].to(device) for name in self._plan.outputs)

    def _run_in_chunks(self, inputs: tuple[Tensor, ...], size: int) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        # The filler repeats a real row: zeros could make a NaN, which would reach the gradients.
        filled = [torch.cat([x, x[-1:].expand(-rows % size, *x.shape[1:])]) for x in inputs]
        chunks = [torch.unflatten(x, 0, (-1, size)) for x in filled]
        if self._vectorises:
            try:
                return tuple(y.flatten(0, 1)[:rows] for y in torch.vmap(self._run)(*chunks))
            except RuntimeError:
                # vmap refuses sizes that depend on the data. Any other fault recurs in the loop.
                pass
        results = [self._run(*chunk) for chunk in zip(*chunks)]
        self._vectorises = False
        return tuple(torch.cat(parts)[:rows] for parts in zip(*results))

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        # torch loads a name with a dot, then reports it as belonging to an unknown submodule.
        _, prefix, _, _, _, unexpected, _ = args
        own = {prefix + name for name in self._parameters}
        unexpected[:] = [key for key in unexpected if key not in own]
