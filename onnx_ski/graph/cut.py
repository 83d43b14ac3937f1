"""Cuts out the graphs that are run and thrown away: probes, tails, trunks and objectives.

onnx-graphsurgeon does the cutting. It drops metadata and shapes, so no saved model goes through it.
"""

from collections.abc import Iterable, Sequence

import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx_graphsurgeon.logger import G_LOGGER

from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import reads
from onnx_ski.graph.model import Model


def cut(
    model: Model,
    outputs: Sequence[str],
    extra: Emitter | None = None,
    inputs: Iterable[ValueInfoProto] = (),
) -> Model:
    """Make a model that gives these tensors and holds only what they need.

    `extra` adds nodes. `inputs` are fed in place of whatever made them, or are new.
    """
    source, fed = model.proto, {given.name: given for given in inputs}
    whole = ModelProto(opset_import=extra.imports(source) if extra else source.opset_import)
    graph = whole.graph
    graph.input.extend([*(g for g in source.graph.input if g.name not in fed), *fed.values()])
    graph.output.extend(map(helper.make_empty_tensor_value_info, dict.fromkeys(outputs)))
    for weights in (source.graph.initializer, extra.initializers if extra else ()):
        graph.initializer.extend(tensor for tensor in weights if tensor.name not in fed)
    graph.sparse_initializer.extend(source.graph.sparse_initializer)
    nodes = [*source.graph.node, *(extra.nodes if extra else ())]
    nodes = [node for node in nodes if fed.keys().isdisjoint(node.output)]
    graph.node.extend(_wiring(node, position) for position, node in enumerate(nodes))
    with G_LOGGER.suppress(G_LOGGER.ERROR):
        surgery = gs.import_onnx(whole).cleanup(False, False, remove_unused_graph_inputs=True)
        kept = gs.export_onnx(surgery.toposort(recurse_subgraphs=False), do_type_check=False)
    for node in kept.graph.node:
        node.CopyFrom(nodes[int(node.name)])
    del kept.graph.value_info[:], kept.opset_import[:]
    kept.opset_import.extend(whole.opset_import)
    kept.functions.extend(source.functions)
    # From IR version 4, an initializer need not be listed as an input.
    kept.ir_version = max(source.ir_version, 4)
    return Model(kept, model.name, model.folder)


def _wiring(node: NodeProto, position: int) -> NodeProto:
    """Leave attributes out, since converting a large forest's would take seconds each way."""
    return NodeProto(op_type="Node", name=str(position), input=reads(node), output=node.output)


def exported(graph: object) -> ModelProto:
    """Turn a user's graphsurgeon Graph into a model, at the IR version that its opsets need."""
    if not isinstance(graph, gs.Graph):
        raise TypeError(
            f"a model is a path, a ModelProto or a graphsurgeon Graph, not {type(graph).__name__}"
        )
    model = gs.export_onnx(graph)
    model.ir_version = max(
        helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True),
        8 if model.functions else 4,
    )
    return model
