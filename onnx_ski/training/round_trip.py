"""A model as an ordinary torch module, and that module's weights back in the same graph."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnx_ski.errors import TrainingError, listing
from onnx_ski.graph.cut import cut
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.graph.model import Model
from onnx_ski.host.asked import Asked
from onnx_ski.host.heads import choose_head
from onnx_ski.patch.build import build
from onnx_ski.patch.graft import parameter_names
from onnx_ski.patch.opening import Opened, open_model
from onnx_ski.training.engine import require_torch
from onnx_ski.training.weights import host_weights

if TYPE_CHECKING:
    import torch


def _trainable(opened: Opened) -> tuple[list[str], list[str]]:
    """List the host's weights and the patch's. Guards, and what they read, are never among them."""
    record, host, patch = opened.record, Graph(opened.require_original()), opened.patch()
    read = (
        [column.tensor for feature in patch.theory.schema.features for column in feature.reads]
        if patch
        else []
    )
    needed = {name for index in host.upstream(read) for name in host.reads[index]}
    own = [name for name in host_weights(host, set(range(len(host.nodes)))) if name not in needed]
    added = (
        parameter_names(record.undo.prefix, len(patch.host.heads))
        if patch and record and record.undo
        else []
    )
    stored = Graph(opened.model).stored
    return own, [name for name in added if name in stored]


def as_module(opened: Opened) -> "torch.nn.Module":
    require_torch("to_torch needs torch")
    from onnx_ski.training.interpreter import GraphModule, unsupported

    graph = Graph(opened.model)
    outputs, patch = graph.outputs, opened.patch()
    if any(
        (graph.layout(name) or ("",))[0] not in ("float16", "float32", "float64")
        for name in outputs
    ):
        # Labels and ZipMap have no gradient, so the module ends at the probabilities.
        outputs = [
            head.shown.tensor
            for head in (patch.host.heads if patch else [choose_head(graph, Asked())])
        ]
    part = cut(graph.model, outputs).whole()
    del part.graph.input[:]
    part.graph.input.extend(graph.inputs)
    if unknown := unsupported(part):
        raise TrainingError(f"the torch engine cannot run {listing(unknown)}.")
    present = Graph(Model(part)).stored
    # A guarantee can take a probability to exactly zero, and its logarithm's gradient to NaN.
    shown = [head.shown for head in patch.host.heads] if patch else []
    return GraphModule(
        part,
        [name for own in _trainable(opened) for name in own if name in present],
        fixed_batch(graph),
        [form.tensor for form in shown if form.link in ("softmax", "sigmoid")],
    )


def with_module_weights(opened: Opened, module: "torch.nn.Module") -> Model:
    graph, (own, added) = Graph(opened.model), _trainable(opened)
    # DistributedDataParallel and torch.compile wrap a module, and put a prefix on its names.
    inner = next((part for part in module.modules() if type(part).__name__ == "GraphModule"), None)
    if inner is None:
        raise TrainingError("this module did not come from to_torch.")
    weights = {
        name: value.detach().cpu().double().numpy() for name, value in inner.named_parameters()
    }
    for name, value in weights.items():
        if name not in {*own, *added} or value.shape != tuple(graph.stored[name].dims):
            raise TrainingError(f"the module's '{name}' is not a weight of {opened.model.name}.")
        if not np.isfinite(value).all():
            raise TrainingError(f"the module's '{name}' is not finite. Did training diverge?")
    changed = {
        n: v
        for n, v in weights.items()
        if not np.array_equal(v, graph.model.array(graph.stored[n]))
    }
    model = opened.model.with_weights(changed)
    patch = (
        open_model(model).patch() if opened.record and not changed.keys().isdisjoint(own) else None
    )
    return build(replace(patch, host_trained=True)).model if patch else model
