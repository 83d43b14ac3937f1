"""Which of a host's stored tensors training may change."""

import logging
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from onnx_ski.errors import TrainingError, listing
from onnx_ski.graph.index import Graph, rename_reads
from onnx_ski.host.operators import WEIGHTED
from onnx_ski.options import Scope
from onnx_ski.patch.patch import Patch

log = logging.getLogger("onnx_ski")

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
# The inputs at which an operator takes weights. BatchNormalization's statistics are not among them.
_SLOTS = dict.fromkeys([*WEIGHTED, "BatchNormalization", "InstanceNormalization"], (1, 2))
_SLOTS |= dict.fromkeys(["LayerNormalization", "GroupNormalization", "PRelu", "BiasGelu"], (1, 2))
_ANY_SLOTS = {"Gather": (0,), "LSTM": (1, 2, 3), "GRU": (1, 2, 3), "RNN": (1, 2, 3)}
_ELEMENTWISE = {"Add", "Mul", "Concat", "Expand"}


def host_weights(graph: Graph, nodes: set[int]) -> list[str]:
    """List the weights of these nodes, leaving out statistics, scalars and input scaling."""
    layers = [
        i
        for i, node in enumerate(graph.nodes)
        if node.op_type in WEIGHTED or _is_embedding(graph, i)
    ]
    after_a_layer = graph.downstream(name for index in layers for name in graph.nodes[index].output)
    quantised = [
        i
        for i, node in enumerate(graph.nodes)
        if "QuantizeLinear" in node.op_type or "QLinear" in node.op_type
    ]
    found: dict[str, None] = {}
    for index in sorted(nodes.difference(quantised)):
        node = graph.nodes[index]
        slots = _ANY_SLOTS.get(node.op_type) or _SLOTS.get(node.op_type, ())
        if node.op_type in _ELEMENTWISE and index in after_a_layer:
            slots = tuple(range(len(node.input)))
        for name in (node.input[slot] for slot in slots if slot < len(node.input)):
            if name not in graph.live:
                found.update(dict.fromkeys(_sources(graph, name)))
    return list(found)


def _is_embedding(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return node.op_type == "Gather" and bool(_sources(graph, node.input[0]))


def _sources(graph: Graph, name: str) -> list[str]:
    """Find the stored float tensors behind a constant, through transposes, slices and the like."""
    nodes = (
        [graph.nodes[index] for index in sorted(graph.upstream([name]))]
        if name not in graph.live
        else []
    )
    if any(node.op_type == "DequantizeLinear" for node in nodes):
        return []
    names = [name, *(read for node in nodes for read in node.input)]
    stored = [n for n in dict.fromkeys(names) if n in graph.stored]
    return [n for n in stored if graph.stored[n].data_type in _FLOATS and graph.stored[n].dims]


def untied(patch: Patch) -> Patch:
    """Give each layer its own copy of a bias or a scale that an exporter merged for being equal.

    Weights that are tied on purpose differ within themselves, and stay tied.
    """
    model = patch.host.graph.model.copy()
    graph, copies = Graph(model), 0
    emit = graph.emitter("untied")
    for name in host_weights(graph, set(range(len(graph.nodes)))):
        if graph.readers[name][1:] and not np.ptp(value := model.array(graph.stored[name])):
            for index in graph.readers[name][1:]:
                copies += 1
                rename_reads(graph.nodes[index], {name: emit.weight(f"{copies}/{name}", value)})
    if not copies:
        return patch
    for tensor in emit.initializers:
        model.proto.graph.initializer.append(tensor)
        if model.proto.ir_version < 4:
            model.proto.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    return replace(patch, plan=replace(patch.plan, host=replace(patch.host, graph=Graph(model))))


def weights_to_train(patch: Patch, head: int, scope: Scope) -> list[str]:
    """List the host's weights in a scope, less those that another head or a rule depends on."""
    if scope == "rules":
        return []
    host, layers = patch.host, patch.host.layers[head]
    graph, nodes = host.graph, host.graph.upstream([layers.end])
    if scope == "head" and layers.hidden:
        _, tensor = layers.find(patch.plan.choices.at)
        nodes &= graph.downstream(
            [layers.hidden[-1].activation if tensor == layers.end else tensor]
        )
    kept = [
        *host.protected(),
        *(other.scores.tensor for other in host.heads if other is not host.heads[head]),
    ]
    needed = {name for index in graph.upstream(kept) for name in graph.reads[index]}
    weights = host_weights(graph, nodes)
    free = [name for name in weights if name not in needed]
    if not free:
        cause = "they are quantised, or inside an operator or a local function"
        cause = "another output or a rule depends on them all" if weights else cause
        raise TrainingError(
            f"the model's own weights cannot be trained: {cause}. "
            "Inject rules, and use --train rules."
        )
    if held := [name for name in weights if name in needed]:
        log.warning(
            "These weights stay as they are, because another output or a rule depends on them: %s",
            listing(held),
        )
    return free
