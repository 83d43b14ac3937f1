"""Edits a copy of the host so that the edit can be undone exactly.

A host node changes only in which names it reads and writes. All else is added under a prefix.
"""

import base64
import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from onnx_ski.circuit.schema import Input
from onnx_ski.graph.index import Graph, declared, rename_reads, topological_order
from onnx_ski.graph.model import Model, Raise
from onnx_ski.graph.shapes import is_stale, layout_of


@dataclass(frozen=True)
class Undo:
    """All that it takes to get the host back."""

    prefix: str
    renamed: dict[str, str]
    added_inputs: list[str]
    # How many opsets were added at the end of the host's own.
    added_opset: int
    # Where each remaining node stood in the host, if the host's nodes were not sorted.
    positions: list[int]
    # The stale shapes that were taken out, each with its position.
    stale: list[tuple[int, str]]
    host_digest: str
    added_outputs: list[str] = field(default_factory=list)
    # What raising the host's opset changed, if that was needed.
    raised: Raise | None = None


def _digest(nodes: Iterable[NodeProto]) -> str:
    wiring = [(node.op_type, list(node.input), list(node.output)) for node in nodes]
    return hashlib.sha256(ascii(wiring).encode()).hexdigest()[:16]


def _clone(node: NodeProto) -> NodeProto:
    clone = NodeProto()
    clone.CopyFrom(node)
    return clone


class Splice:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.emit = graph, graph.emitter("ski")
        self._nodes = [_clone(node) for node in graph.nodes]
        self._renamed: dict[str, str] = {}
        # The patched head's own copies of nodes, and of tensors, that it used to share.
        self._own_nodes: dict[int, NodeProto] = {}
        self._own_names: dict[str, str] = {}

    def node(self, index: int) -> NodeProto:
        return self._own_nodes.get(index, self._nodes[index])

    def unshare(self, changed: Collection[int], scores: str, kept: Collection[str]) -> None:
        """Give the head its own copy of the changing nodes that the `kept` tensors also need."""
        graph, emit = self.graph, self.emit
        trunk = graph.upstream([scores])
        moving = {*changed} | graph.downstream(n for i in changed for n in graph.nodes[i].output)
        shared = moving & trunk & graph.upstream(kept) - {graph.maker[scores]}
        for index in sorted(shared):
            clone = self._own_nodes[index] = _clone(graph.nodes[index])
            clone.name = emit.fresh(f"unshared/{clone.op_type}")
            for slot, name in enumerate(clone.output):
                clone.output[slot] = self._own_names[name] = name and f"{clone.name}:{slot}"
            emit.nodes.append(clone)
        self._own_names.pop("", None)
        self._renamed |= {own: name for name, own in self._own_names.items()}
        for index in moving & trunk:
            rename_reads(self.node(index), self._own_names)

    def redirect(self, index: int, slot: int, name: str) -> None:
        """Make a host node read a new tensor."""
        self._renamed[name] = self.graph.nodes[index].input[slot]
        self.node(index).input[slot] = name

    def detach(self, tensor: str) -> tuple[str, Callable[[str], None]]:
        """Take a tensor from its readers. Give its new name, and a call that feeds them another."""
        index, public = self.graph.maker[tensor], self._own_names.get(tensor, tensor)
        private = self.emit.fresh("host")
        self._renamed[private] = tensor
        self.node(index).output[list(self.graph.nodes[index].output).index(tensor)] = private

        def attach(replacement: str) -> None:
            if self.emit.nodes and self.emit.nodes[-1].output[0] == replacement:
                self.emit.nodes[-1].output[0] = public
            else:
                self.emit.op("Identity", replacement, out=public)

        return private, attach

    def rewired(self) -> Model:
        """Give the host's own nodes as they now read and write, without those that were added."""
        model = self.graph.model.copy()
        del model.proto.graph.node[:]
        model.proto.graph.node.extend(self._nodes)
        return model

    def finish(
        self, side_inputs: Collection[Input] = (), outputs: Collection[Input] = ()
    ) -> tuple[Model, Undo]:
        source, emit = self.graph, self.emit
        model = replace(source.model.copy(), raised=None)
        axis = next(iter(source.inputs[0].type.tensor_type.shape.dim), None)
        batch = (axis.dim_value or axis.dim_param or None) if axis else None
        graph, added = model.proto.graph, list(emit.nodes)
        if model.proto.ir_version < 4:
            # Here an initializer would have to be listed as an input, and inputs must not change.
            added += [
                helper.make_node("Constant", [], [t.name], t.name, value=t)
                for t in emit.initializers
            ]
        else:
            graph.initializer.extend(emit.initializers)
        nodes = [*self._nodes, *added]
        order = topological_order(nodes)
        positions = [source.order[index] for index in order if index < len(self._nodes)]
        del graph.node[:]
        graph.node.extend(nodes[index] for index in order)
        graph.input.extend(declared(given, batch) for given in side_inputs)
        graph.output.extend(declared(given, batch) for given in outputs)
        opsets = emit.imports(model.proto)[len(model.proto.opset_import) :]
        model.proto.opset_import.extend(opsets)
        return model, Undo(
            emit.prefix,
            self._renamed,
            [given.name for given in side_inputs],
            len(opsets),
            [] if positions == sorted(positions) else positions,
            _drop_stale_shapes(graph, source),
            _digest(source.model.proto.graph.node),
            [given.name for given in outputs],
            source.model.raised,
        )


def _drop_stale_shapes(graph: GraphProto, source: Graph) -> list[tuple[int, str]]:
    stale = [
        (position, base64.b64encode(info.SerializeToString()).decode())
        for position, info in enumerate(graph.value_info)
        if is_stale(layout_of(info), source.inferred.get(info.name))
    ]
    for position, _ in reversed(stale):
        del graph.value_info[position]
    return stale


def undo_splice(patched: Model, undo: Undo) -> Model | None:
    """Give the host back, or None if another tool has rewritten the graph since."""
    host = patched.copy()
    graph = host.proto.graph
    nodes = [_clone(node) for node in graph.node if not node.name.startswith(undo.prefix)]
    for node in nodes:
        rename_reads(node, undo.renamed)
        node.output[:] = [undo.renamed.get(name, name) for name in node.output]
    if len(undo.positions) == len(nodes):
        nodes = [node for _, node in sorted(zip(undo.positions, nodes), key=lambda pair: pair[0])]
    if _digest(nodes) != undo.host_digest:
        return None
    del graph.node[:]
    graph.node.extend(nodes)
    for values in (graph.initializer, graph.value_info, graph.input, graph.output):
        for position in reversed(range(len(values))):
            name = values[position].name
            if name.startswith(undo.prefix) or name in (*undo.added_inputs, *undo.added_outputs):
                del values[position]
    for position, info in undo.stale:
        graph.value_info.insert(position, ValueInfoProto.FromString(base64.b64decode(info)))
    del host.proto.opset_import[len(host.proto.opset_import) - undo.added_opset :]
    return replace(host, raised=undo.raised and Raise(*undo.raised))
