"""Which of a host's stored tensors training may change."""

import logging

from onnx import TensorProto

from onnx_ski.errors import TrainingError, listing
from onnx_ski.graph.index import Graph
from onnx_ski.host.layers import WEIGHTED
from onnx_ski.patch.patch import Patch
from onnx_ski.training.settings import Scope, require_choice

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


def weights_to_train(patch: Patch, scope: Scope) -> list[str]:
    """List the host's weights in a scope, less those that another head or a rule depends on."""
    require_choice("--train", scope, Scope)
    if scope == "rules":
        return []
    graph, nodes = patch.graph, patch.graph.upstream([patch.head.scores])
    if scope == "head" and patch.layers.hidden:
        _, tensor = patch.layers.find(patch.choices.at)
        is_output = tensor == patch.head.scores
        nodes &= graph.downstream([patch.layers.hidden[-1].activation if is_output else tensor])
    needed = {name for index in graph.upstream(patch.protected()) for name in graph.reads[index]}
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
