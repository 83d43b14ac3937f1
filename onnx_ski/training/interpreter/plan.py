"""Turn a graph into steps, doing once all the work that no input or parameter can change."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto
from torch import Tensor

from onnx_ski.errors import TrainingError, listing, suggestion
from onnx_ski.training.interpreter.row import Kernel
from onnx_ski.training.interpreter.table import operator, unsupported
from onnx_ski.training.interpreter.tensors import attributes, to_torch

Values = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """One node, with its attributes bound."""

    label: str
    kernel: Kernel
    operands: list[str]
    # The inputs after the operands, which are passed as Python values.
    sizes: list[str]
    # Attributes that are tensors, each with the name of the constant that holds it.
    keywords: dict[str, str]
    outputs: list[str]
    # The values that no later step reads. Dropping them keeps a frozen backbone's memory small.
    spent: list[str] = field(default_factory=list)

    def reads(self) -> list[str]:
        return [name for name in (*self.operands, *self.sizes, *self.keywords.values()) if name]

    def run(self, values: Values, device: torch.device | None = None) -> None:
        operands = [values[name] if name else None for name in self.operands]
        keywords = {key: values[name] for key, name in self.keywords.items()}
        # Shape arithmetic stays on the CPU until it meets a tensor that is not there.
        if device and any(x is not None and not x.is_cpu for x in (*operands, *keywords.values())):
            operands = [x if x is None else x.to(device, non_blocking=True) for x in operands]
            keywords = {key: x.to(device, non_blocking=True) for key, x in keywords.items()}
        try:
            sizes = [values[name].tolist() if name else None for name in self.sizes]
            results = self.kernel(*operands, *sizes, **keywords)
        except Exception as error:
            error.add_note(f"in {self.label}")
            raise
        values.update(zip(self.outputs, [results] if isinstance(results, Tensor) else results))
        for name in self.spent:
            del values[name]


@dataclass(frozen=True)
class Plan:
    inputs: list[str]
    outputs: list[str]
    steps: list[Step]


def make_plan(model: ModelProto, trainable: Collection[str]) -> tuple[Plan, Values, Values]:
    """Give the plan, the starting values of its parameters, and the constants that it reads."""
    if missing := unsupported(model):
        raise TrainingError(
            f"the torch engine cannot run {listing(missing)}. Export the model in floating point, "
            "without control flow or custom operators."
        )
    graph = model.graph
    outputs = [output.name for output in graph.output]
    stored = [tensor.name for tensor in graph.initializer]
    needed = {*outputs, *trainable, *(name for node in graph.node for name in node.input)}
    known = {tensor.name: to_torch(tensor) for tensor in graph.initializer if tensor.name in needed}
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    initialized = set(stored)
    inputs = [value.name for value in graph.input if value.name not in initialized]

    steps = []
    fixed = known.keys() - set(trainable)
    for node in graph.node:
        step = _step(node, opset, known)
        fixed.update(step.keywords.values())
        if not fixed.issuperset(step.reads()):
            steps.append(step)
            continue
        step.run(known)
        fixed.update(name for name in step.outputs if name not in trainable)
        stored += step.outputs if node.op_type == "Constant" else []

    parameters = _parameters(trainable, stored, known)
    last_reader = {name: step for step in steps for name in step.reads()}
    for name in last_reader.keys() - set(outputs):
        last_reader[name].spent.append(name)
    read = {*last_reader, *outputs} - parameters.keys()
    constants = {name: tensor for name, tensor in known.items() if name in read}
    return Plan(inputs, outputs, steps), parameters, constants


def _step(node: NodeProto, opset: int, known: Values) -> Step:
    row = operator(node)
    kernel = row.before[1] if row.before and opset < row.before[0] else row.kernel
    given = row.prepare(attributes(node))
    if row.counts_outputs:
        given["outputs"] = len(node.output)
    # No ONNX name holds a NUL, so these cannot collide with one.
    owner = "\0".join(node.output)
    keywords = {key: f"{owner}\0{key}" for key, value in given.items() if torch.is_tensor(value)}
    known.update({name: given.pop(key) for key, name in keywords.items()})
    cut = len(node.input) if row.plain_from is None else row.plain_from
    label = f"the {node.op_type} node '{node.name or node.output[0]}'"
    bound = partial(kernel, **given)
    return Step(label, bound, node.input[:cut], node.input[cut:], keywords, list(node.output))


def _parameters(trainable: Collection[str], stored: list[str], known: Values) -> Values:
    if unknown := set(trainable).difference(stored):
        name = min(unknown)
        raise TrainingError(f"the model has no weight '{name}'. {suggestion(name, stored)}")
    # The graph's order, unlike a set's, is the same in every process of a distributed run.
    parameters = {name: known[name] for name in stored if name in trainable}
    for name, tensor in parameters.items():
        if not tensor.is_floating_point():
            raise TrainingError(f"'{name}' cannot be trained, as it is not floating-point.")
    return parameters
