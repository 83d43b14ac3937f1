"""An index over a model's nodes: who makes each tensor, who reads it, and in what order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Input
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import ML, OWN_ML_OPSET, OWN_OPSET, Emitter, element_type
from onnx_ski.graph.model import Model, stored_tensors, subgraphs
from onnx_ski.graph.shapes import Layout, infer_layouts, layout_of

RANDOM = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
SAME_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Transpose")


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Read an attribute, with text decoded."""
    for found in node.attribute:
        if found.name == name:
            if found.strings:
                return [text.decode(errors="replace") for text in found.strings]
            value = helper.get_attribute_value(found)
            return value.decode(errors="replace") if isinstance(value, bytes) else value
    return default


def declared(given: Input, batch: int | str | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(
        given.name, element_type(given.dtype), [batch, *given.shape]
    )


def reads(node: NodeProto) -> list[str]:
    """List a node's inputs, and the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {value.name for value in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(out.name for out in graph.output)) if name not in own]
    return names


def rename_reads(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        for inner in graph.node:
            rename_reads(inner, names)


def all_names(graph: GraphProto) -> Iterator[str]:
    for values in (graph.input, graph.initializer, graph.value_info):
        yield from (value.name for value in values)
    for node in graph.node:
        yield from (node.name, *node.output)
        for inner in subgraphs(node):
            yield from all_names(inner)


def topological_order(nodes: Sequence[NodeProto]) -> list[int]:
    """Order the nodes so that each follows what it reads. Sorted nodes keep their order."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    order: dict[int, None] = {}
    started: set[int] = set()
    stack = list(reversed(range(len(nodes))))
    while stack:
        index = stack[-1]
        missing = [] if index in order else [maker.get(name) for name in reads(nodes[index])]
        pending = [other for other in missing if other is not None and other not in order]
        if not pending:
            order[stack.pop()] = None
        elif index in started:
            raise ModelError(f"the model's graph has a cycle at node '{nodes[index].name}'.")
        else:
            started.add(index)
            stack += reversed(pending)
    return list(order)


class Graph:
    """A read-only view. Nodes are known by their position in `nodes`, which is sorted."""

    def __init__(self, model: Model) -> None:
        self.model = model
        graph = model.proto.graph
        self.order = topological_order(graph.node)
        self.nodes = [graph.node[index] for index in self.order]
        self.reads = [reads(node) for node in self.nodes]
        self.stored = stored_tensors(graph)
        self.inputs = [given for given in graph.input if given.name not in self.stored]
        self.outputs = [output.name for output in graph.output]
        self.opset = max(
            (o.version for o in model.proto.opset_import if o.domain in ("", "ai.onnx")), default=0
        )
        self.maker: dict[str, int] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        # The tensors that depend on what is fed in.
        self.live = {given.name for given in self.inputs}
        # Those that depend on its values, and not just on its shape.
        self.valued = set(self.live)
        for index, node in enumerate(self.nodes):
            self.maker.update(dict.fromkeys(filter(None, node.output), index))
            for name in dict.fromkeys(self.reads[index]):
                self.readers[name].append(index)
            if not self.live.isdisjoint(self.reads[index]):
                self.live.update(filter(None, node.output))
            if not self.valued.isdisjoint(self.reads[index]) and node.op_type not in (
                "Shape",
                "Size",
            ):
                self.valued.update(filter(None, node.output))

    @cached_property
    def inferred(self) -> dict[str, Layout]:
        return infer_layouts(self.model, self.nodes)

    @cached_property
    def _recorded(self) -> dict[str, Layout | None]:
        graph = self.model.proto.graph
        return {info.name: layout_of(info) for info in [*graph.value_info, *graph.output]}

    def layout(self, name: str) -> Layout | None:
        """Give what inference finds, or the recorded layout where that says more."""
        inferred, recorded = self.inferred.get(name), self._recorded.get(name)
        if inferred and inferred.shape is not None and None not in inferred.shape[1:]:
            return inferred
        return recorded if recorded and (recorded.shape or not inferred) else inferred

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        layout = self.layout(name)
        return layout.shape if layout else None

    def producer(self, name: str) -> NodeProto | None:
        return self.nodes[self.maker[name]] if name in self.maker else None

    def only_reader(self, name: str, *op_types: str) -> NodeProto | None:
        readers = self.readers[name]
        if len(readers) == 1 and name not in self.outputs:
            node = self.nodes[readers[0]]
            return node if node.op_type in op_types else None
        return None

    def value(self, name: str) -> Array | None:
        while (node := self.producer(name)) is not None and node.op_type == "Identity":
            name = node.input[0]
        return self.model.array(self.stored[name]) if name in self.stored else None

    def has_values_of(self, name: str, source: str) -> bool:
        """Whether a tensor is another, but for its shape or its type."""
        while name != source and (node := self.producer(name)) and node.op_type in SAME_VALUES:
            name = node.input[0]
        return name == source

    def upstream(self, names: Iterable[str], until: Collection[str] = ()) -> set[int]:
        """Find the nodes that these tensors need, looking no further back than `until`."""
        found: set[int] = set()
        stack = list(names)
        while stack:
            name = stack.pop()
            if name in self.maker and name not in until and self.maker[name] not in found:
                found.add(self.maker[name])
                stack += self.reads[self.maker[name]]
        return found

    def downstream(self, names: Iterable[str]) -> set[int]:
        found: set[int] = set()
        stack = list(names)
        while stack:
            fresh = [index for index in self.readers[stack.pop()] if index not in found]
            found.update(fresh)
            stack += [name for index in fresh for name in self.nodes[index].output]
        return found

    @cached_property
    def _folders(self) -> set[str]:
        return {name.partition("/")[0] for name in all_names(self.model.proto.graph)}

    def free_prefix(self, stem: str) -> str:
        """Choose a prefix that no name in the model starts with."""
        taken = self._folders
        stems = (f"{stem}{number if number > 1 else ''}" for number in range(1, len(taken) + 2))
        return next(candidate for candidate in stems if candidate not in taken) + "/"

    def emitter(self, stem: str) -> Emitter:
        """Make an emitter whose nodes can join this graph."""
        imports = self.model.proto.opset_import
        ml_opset = max((o.version for o in imports if o.domain == ML), default=OWN_ML_OPSET)
        return Emitter(self.opset or OWN_OPSET, self.free_prefix(stem), ml_opset)


def fixed_batch(graph: Graph) -> int | None:
    """Give the batch size that the model's inputs insist on, if any."""
    shapes = [layout.shape for layout in map(layout_of, graph.inputs) if layout and layout.shape]
    return next((shape[0] for shape in shapes if shape[0]), None)
