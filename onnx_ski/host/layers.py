"""Finds a host's layers, and the dense layers at which truths can join it."""

import re
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto

from onnx_ski.circuit.schema import FLOATS
from onnx_ski.errors import ModelError, closest, listing
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.host.head import Head
from onnx_ski.host.logits import is_in_order
from onnx_ski.host.operators import DENSE, PLAIN_DENSE, RECURRENT, is_layer

_ACTIVATIONS = {
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Clip", "Tanh", "Sigmoid", "Softplus"),
    *("Softsign", "HardSigmoid", "HardSwish", "Mish", "Swish", "Erf"),
    *("Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
}
_QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
# What may stand between a layer's product and the end of its activation.
_INSIDE_A_LAYER = (
    _ACTIVATIONS
    | _QUANTISERS
    | {
        *(
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Pow",
            "Sqrt",
            "Reciprocal",
            "ReduceMean",
            "Cast",
            "Identity",
        ),
        *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "Dropout"),
    }
)


@dataclass(frozen=True)
class Join:
    """A dense layer that reads truths through new weight columns."""

    role: str  # "hidden" or "output"
    # A float tensor to which the truths' product can be added, and its width and type.
    product: str
    units: int
    dtype: str
    # The node that takes the truths by concatenation. Without one they go in as a side product.
    node: int | None = None
    # Whether the units of a product with positions are on the axis after the batch.
    is_first: bool = False


@dataclass(frozen=True)
class Layer:
    name: str  # hidden1, hidden2, …
    node: int
    activation: str
    aliases: tuple[str, ...]


class Layers:
    def __init__(self, graph: Graph, head: Head) -> None:
        self.graph, self.head = graph, head
        # The tensor that learned rules add to.
        self.end = head.linear or head.scores.tensor
        self._trunk = graph.upstream([self.end])
        self._weighted = [i for i in sorted(self._trunk) if is_layer(graph, graph.nodes[i])]
        feeding = graph.upstream(name for index in self._weighted for name in graph.reads[index])
        is_linear = graph.nodes[graph.maker[self.end]].op_type.startswith("Linear")
        self._final = set() if is_linear else set(self._weighted) - feeding
        self.hidden = [
            Layer(f"hidden{number}", index, self._activation(index), _framework_names(graph, index))
            for number, index in enumerate([i for i in self._weighted if i not in self._final], 1)
        ]
        # After a tensor with more axes, the rows of a matrix may be pixels or tokens.
        deep = [
            n for i in self._trunk for n in graph.nodes[i].output if len(graph.shape(n) or ()) > 2
        ]
        self._before_pooling = graph.upstream(deep)

    def _activation(self, index: int) -> str:
        """Follow a layer to the end of its activation, which exporters often spell out in parts."""
        graph = self.graph
        start = graph.nodes[index]
        result = next(name for name in start.output if name)
        is_done = start.op_type in RECURRENT or attribute(start, "activation") is not None
        inside, open_ends = {result}, set(graph.readers[result]) & self._trunk
        is_complete = is_done
        while open_ends and not (is_complete and len(open_ends) > 1):
            node = graph.nodes[min(open_ends)]
            others = [name for name in node.input if name in graph.live and name not in inside]
            is_scaled = node.op_type == "Mul" and all(graph.shape(n) == () for n in others)
            if node.op_type not in _INSIDE_A_LAYER or (others and not is_scaled):
                break
            if is_complete and _ends_layer(graph, node):
                break
            is_done |= node.op_type in _ACTIVATIONS
            inside.add(node.output[0])
            open_ends.remove(min(open_ends))
            if not open_ends:
                result, is_complete = node.output[0], is_done
            open_ends |= set(graph.readers[node.output[0]]) & self._trunk
        return result

    @cached_property
    def output_join(self) -> Join:
        """Join at the last dense layer if the scores are just its product and a bias."""
        head, graph = self.head, self.graph
        is_open = head.is_plain and not head.has_positions and is_in_order(graph, head)
        for index in sorted(self._final) if is_open else ():
            name = graph.nodes[index].output[0]
            while name != self.end and (node := graph.only_reader(name, "Add", "Identity")):
                name = node.output[0]
            is_linear = attribute(graph.nodes[index], "activation") is None
            if name == self.end and is_linear and self._can_widen(index):
                return Join("output", self.end, head.width, head.dtype, index)
        return Join("output", self.end, head.width, head.dtype)

    def _can_widen(self, index: int) -> bool:
        graph, node = self.graph, self.graph.nodes[index]
        sources = [graph.nodes[i].op_type for i in graph.upstream(node.input[1:2])]
        shape = graph.shape(node.input[0])
        is_matrix = node.op_type != "MatMul" or len(shape or ()) == 2
        if shape is None and not is_matrix:
            # Inference lost the shape. If nothing from here on changes the rank, the head tells it.
            is_matrix = index not in self._before_reshaping and not self.head.has_positions
        return (
            node.op_type in PLAIN_DENSE
            and is_matrix
            and len(graph.shape(node.input[1]) or ()) == 2
            and not attribute(node, "transA")
            and attribute(node, "alpha", 1.0) == 1.0
            and "DequantizeLinear" not in sources
        )

    @cached_property
    def _before_reshaping(self) -> set[int]:
        graph, keeping = self.graph, (_INSIDE_A_LAYER | PLAIN_DENSE) - {"ReduceMean"}
        nodes = [graph.nodes[i] for i in self._trunk if graph.nodes[i].op_type not in keeping]
        return graph.upstream(name for node in nodes for name in node.input)

    def dense_products(self) -> dict[str, int]:
        """For each float dense layer on a hidden matrix, its output and that matrix's width."""
        graph = self.graph
        after = graph.downstream(layer.activation for layer in self.hidden)
        nodes = [
            graph.nodes[i]
            for i in self._weighted
            if i in after and i not in self._before_pooling and self._can_widen(i)
        ]
        return {
            n.output[0]: (graph.shape(n.input[1]) or ())[attribute(n, "transB", 0)] or 0
            for n in nodes
        }

    def next_join(self, tensor: str) -> Join | None:
        """Find the first dense layer after a tensor that has a row for each answer."""
        found = [self._joins[index] for index in self.graph.readers[tensor] if index in self._joins]
        return min(found, key=lambda pair: pair[0])[1] if found else None

    @cached_property
    def _joins(self) -> dict[int, tuple[int, Join]]:
        """For each node, the first join at it or after it, found in one pass from the end."""
        graph, weighted, joins = self.graph, set(self._weighted), dict[int, tuple[int, Join]]()
        for index in sorted(self._trunk, reverse=True):
            join = self.output_join if index in self._final else None
            if index in weighted and not join and self.head.has_positions:
                join = self._join_at_positions(index)
            elif index in weighted and not join and index not in self._before_pooling:
                join = self._hidden_join(index)
            later = [
                joins[i]
                for name in graph.nodes[index].output
                for i in graph.readers[name]
                if i in joins
            ]
            last = (len(graph.nodes), self.output_join)
            joins[index] = (
                (index, join) if join else min(later, key=lambda pair: pair[0], default=last)
            )
        return joins

    def _join_at_positions(self, index: int) -> Join | None:
        """A layer takes truths if it has the head's positions, and nothing reshapes them."""
        graph, node = self.graph, self.graph.nodes[index]
        layout, scores = graph.layout(node.output[0]), graph.shape(self.end)
        if node.op_type not in ("MatMul", "Conv") or not (layout and layout.shape and scores):
            return None
        is_first = node.op_type == "Conv"
        units, positions = (
            (layout.shape[1], layout.shape[2:])
            if is_first
            else (layout.shape[-1], layout.shape[1:-1])
        )
        theirs = scores[2:] if self.head.scores.axes.is_first else scores[1:-1]
        is_alike = positions == theirs and (
            None not in positions or index not in self._before_resampling
        )
        return (
            Join("hidden", node.output[0], units, layout.dtype, None, is_first)
            if units and is_alike
            else None
        )

    @cached_property
    def _before_resampling(self) -> set[int]:
        """The nodes before any that may change how many positions there are."""
        graph = self.graph

        def keeps_positions(node: NodeProto) -> bool:
            if node.op_type != "Conv":
                return node.op_type in _INSIDE_A_LAYER or (
                    is_layer(graph, node) and node.op_type == "MatMul"
                )
            pads, kernel = attribute(node, "pads"), (graph.shape(node.input[1]) or ())[2:]
            spans = (
                [a + b + 1 for a, b in zip(pads, pads[len(kernel) :])]
                if pads
                else [1] * len(kernel)
            )
            steps = [*attribute(node, "strides", ()), *attribute(node, "dilations", ())]
            return spans == list(kernel) and set(steps) <= {1}

        nodes = [graph.nodes[i] for i in self._trunk if graph.nodes[i].output[0] in graph.valued]
        return graph.upstream(
            name for node in nodes if not keeps_positions(node) for name in node.input
        )

    def _hidden_join(self, index: int) -> Join | None:
        graph, node = self.graph, self.graph.nodes[index]
        if node.op_type not in DENSE or (
            attribute(node, "activation") and not self._can_widen(index)
        ):
            return None
        product, weights = node.output[0], graph.layout(node.input[1])
        if self._can_widen(index) and weights and weights.shape:
            units = weights.shape[1 - attribute(node, "transB", 0)]
            return Join("hidden", product, units or 1, weights.dtype, index)
        is_dynamic = node.op_type == "MatMulInteger"
        for step in ("Cast", "Mul") if is_dynamic else ("QuantizeLinear", "DequantizeLinear"):
            reader = graph.only_reader(product, step)
            product = reader.output[0] if reader else product
        layout = graph.layout(product)
        if not layout or layout.dtype not in FLOATS or len(layout.shape or ()) != 2:
            return None
        units = (layout.shape or ())[-1]
        return Join("hidden", product, units, layout.dtype) if units else None

    def find(self, at: str | None) -> tuple[str, str]:
        """Resolve `--at` to a name for it, and the tensor that it means."""
        graph = self.graph
        at = at or (self.hidden[-1].name if self.hidden else "output")
        named = [index for index, node in enumerate(graph.nodes) if node.name == at]
        owners = [layer for layer in self.hidden if at in layer.aliases or layer.node in named]
        owners = owners or [layer for layer in self.hidden if at == layer.name]
        is_final = any(at in _framework_names(graph, i) or i in named for i in self._final)
        if at in graph.live and at != "output":
            tensor = at
        elif owners:
            tensor = owners[-1].activation
        elif at == "output" or is_final:
            tensor = self.end
        elif named:
            tensor = graph.nodes[named[0]].output[0]
        else:
            raise self._unusable(f"the model has no layer, node or tensor '{at}'", at)
        if tensor == self.end or graph.maker.get(tensor) in graph.downstream([self.end]):
            return "output", self.end
        if self.next_join(tensor) is None or tensor not in graph.live:
            raise self._unusable(f"'{at}' does not lead to the head '{self.head.outputs[0]}'", "")
        return next((layer.name for layer in self.hidden if layer.activation == tensor), at), tensor

    def _unusable(self, cause: str, at: str) -> ModelError:
        names = [name for layer in self.hidden for name in (layer.name, *layer.aliases)]
        match = closest(at, [*names, "output"])
        usable = [f"{layer.name} ({layer.activation})" for layer in self.hidden]
        guess = f" Did you mean '{match}'?" if match else ""
        if self.graph.model.proto.functions:
            guess += " Layers inside local functions show only after onnx.inliner has inlined them."
        return ModelError(
            f"{cause}.{guess}\nRules can go in at: {listing([*usable[-11:], 'output'])}"
        )


def _ends_layer(graph: Graph, node: NodeProto) -> bool:
    """After an activation, only rounding and the constant factor of a GELU still belong to it."""
    scalars = [graph.shape(name) == () for name in node.input if name not in graph.live]
    return node.op_type not in _QUANTISERS and not (node.op_type == "Mul" and any(scalars))


def _framework_names(graph: Graph, index: int) -> tuple[str, ...]:
    """Recover the layer's name in Keras or torch from its node's and its weight's names."""
    node = graph.nodes[index]
    folders = [part for part in node.name.split("/")[:-1] if part]
    names = [folders[-1], ".".join(folders)] if folders else []
    for weight in node.input[1:3]:
        names += re.findall(r"^(.+)\.(?:weight|bias)", weight)
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            names += re.findall(r"'([^']+)'", entry.value)[-2:-1]
    return tuple(dict.fromkeys(names))
