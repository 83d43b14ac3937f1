"""Trains through torch, in one process or under torchrun, by interpreting the objective."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import SkiError
from onnx_ski.options import Device
from onnx_ski.runtime.cuda import cuda_index
from onnx_ski.runtime.runner import take
from onnx_ski.training.interpreter import GraphModule
from onnx_ski.training.objective import Objective
from onnx_ski.training.ort_engine import BETAS
from onnx_ski.training.processes import is_distributed

_EVALUATED_NUMBERS = 2**20


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SkiError(
            "the GPU is out of memory. Free it, lower --batch-size, or use --device cpu."
        ) from error


class TorchEngine:
    name = "torch"

    @_within_memory()
    def __init__(self, objective: Objective, device: Device) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            cause = (
                "it finds no GPU" if torch.version.cuda else "the installed torch is the CPU build"
            )
            raise SkiError(f"CUDA is not in use by torch: {cause}. Use --device cpu.")
        if device == "cuda":
            # TF32 keeps ten bits, and torch turns it on for convolutions unless it is told not to.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._objective = objective
        self._device = (
            torch.device(device, cuda_index()) if device == "cuda" else torch.device(device)
        )
        self._module = GraphModule(objective.model, objective.rates, objective.batch).to(
            self._device
        )
        self._shared: torch.nn.Module = self._module
        self._rank, self._processes = 0, 1
        if is_distributed():
            self._join_processes()
        parameters = dict(self._module.named_parameters())
        groups = [
            {
                "params": [
                    parameters[name] for name, own in objective.rates.items() if own == rate
                ],
                "factor": rate,
            }
            for rate in sorted(set(objective.rates.values()))
        ]
        # This epsilon is what the ort engine's floor under its squares comes to.
        self._optimiser = torch.optim.Adam(groups, betas=BETAS, eps=3e-10, fused=True)

    def _join_processes(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if self._device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)
        self._rank, self._processes = distributed.get_rank(), distributed.get_world_size()
        self._module.settle()
        self._shared = DistributedDataParallel(self._module)

    def _feeds(self, rows: Array, noise: Array) -> list[torch.Tensor]:
        feeds = take(self._objective.data, rows) | take(self._objective.noise, noise)
        names = [given.name for given in self._objective.model.graph.input]
        return [torch.from_numpy(feeds[name]).to(self._device) for name in names]

    @_within_memory()
    def step(self, rows: Array, noise: Array, rate: float) -> None:
        # Every process draws the same batch and takes its own share. One whose share is empty
        # must still join the exchange of gradients, so it takes a row and gives it no weight.
        share = np.arange(len(rows))[self._rank :: self._processes]
        weight = self._processes / len(rows) if len(share) else 0.0
        share = share if len(share) else np.zeros(1, int)
        self._optimiser.zero_grad()
        (self._shared(*self._feeds(rows[share], noise[share]))[0].sum() * weight).backward()
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        self._optimiser.step()

    def gradients(self, rows: Array) -> dict[str, Array]:
        parameters = dict(self._module.named_parameters())
        loss = self._module(*self._feeds(rows, 0 * rows))[0].mean()
        found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        return {name: gradient.cpu().numpy() for name, gradient in zip(parameters, found)}

    @_within_memory()
    def evaluate(self, rows: Array) -> tuple[Array, Array]:
        width = sum(values[0].size for values in self._objective.data.values())
        size = sum(parameter.numel() for parameter in self._module.parameters())
        step = max(8, min(_EVALUATED_NUMBERS // width, 32 if size > _EVALUATED_NUMBERS else 2048))
        with torch.no_grad():
            chunks = (rows[start : start + step] for start in range(0, len(rows), step))
            parts = [self._module(*self._feeds(chunk, 0 * chunk))[1:] for chunk in chunks]
        losses, logits = [torch.cat(column).cpu().numpy() for column in zip(*parts)]
        return losses.ravel(), logits

    def restore(self, weights: dict[str, Array]) -> None:
        self._module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    def weights(self) -> dict[str, Array]:
        return {name: weight.copy() for name, weight in self._module.weights().items()}
