"""Reverse-mode differentiation of a dense network, written as more ONNX nodes.

Ties are the norm among truths. Min and Max split a gradient evenly among tied inputs, and Clip
passes half at a bound, which is what a central difference sees.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnx_ski.circuit.operations import Array
from onnx_ski.graph.emitter import Emitter, Operand, indices
from onnx_ski.graph.index import Graph, attribute


@dataclass(frozen=True)
class Edge:
    """One input of one node, and the gradient `g` that has reached the node's output `y`."""

    emit: Emitter
    graph: Graph
    node: NodeProto
    slot: int
    g: str

    @property
    def x(self) -> str:
        return self.node.input[self.slot]

    @property
    def y(self) -> str:
        return self.node.output[0]

    @property
    def other(self) -> str:
        return self.node.input[1 - self.slot]

    def op(self, op_type: str, *operands: Operand | float, **attributes: object) -> str:
        arrays = [np.array(x, np.float32) if isinstance(x, int | float) else x for x in operands]
        return self.emit.op(op_type, *arrays, out="", **attributes)

    def times(self, first: Operand | float, *rest: Operand | float) -> str:
        product = self.op("Mul", first, rest[0])
        return self.times(product, *rest[1:]) if rest[1:] else product

    def step(self, x: str) -> str:
        """0 below zero, ½ at zero and 1 above."""
        return self.times(self.op("Add", self.op("Sign", x), 1), 0.5)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(size or 1 for size in self.graph.shape(name) or ())

    def summed(self, gradient: str) -> str:
        """Undo the broadcasting of this input."""
        full, own = self.shape(self.y), self.shape(self.x)
        padded = (1,) * (len(full) - len(own)) + own
        if axes := [axis for axis, size in enumerate(full) if size != padded[axis]]:
            gradient = self.emit.reduce("ReduceSum", gradient, axes)
        left = tuple(size for axis, size in enumerate(full) if axis not in axes)
        return gradient if left == own else self.op("Reshape", gradient, indices(*own))

    def row_sum(self, x: str, op_type: str = "ReduceSum") -> str:
        return self.emit.reduce(op_type, x, [len(self.shape(self.y)) - 1], keep=True)


def _product(s: Edge) -> str:
    if s.slot == 2:
        beta = attribute(s.node, "beta", 1.0)
        return s.summed(s.g if beta == 1 else s.times(s.g, beta))
    own, other = [attribute(s.node, name, 0) for name in ("transA", "transB")[:: 1 - 2 * s.slot]]
    if own == s.slot:
        gradient = s.emit.matmul(s.g, s.other, transA=own, transB=int(other == own))
    else:
        gradient = s.emit.matmul(s.other, s.g, transA=int(other == own), transB=own)
    alpha = attribute(s.node, "alpha", 1.0)
    return gradient if alpha == 1 else s.times(gradient, alpha)


def _quotient(s: Edge) -> str:
    share = s.op("Div", s.g, s.node.input[1])
    return s.summed(s.op("Neg", s.times(share, s.y)) if s.slot else share)


def _extreme(s: Edge) -> str:
    hits = [s.emit.cast(s.emit.equal(x, s.y), bool, "float32") for x in s.node.input]
    return s.summed(s.op("Div", s.times(s.g, hits[s.slot]), s.op("Sum", *hits)))


def _clip(s: Edge) -> str:
    given = [*s.node.input[1:], "", ""]
    low = given[0] or attribute(s.node, "min", -math.inf)
    high = given[1] or attribute(s.node, "max", math.inf)
    return s.times(s.g, s.step(s.op("Sub", s.x, low)), s.step(s.op("Sub", high, s.x)))


def _positive(s: Edge, x: str) -> str:
    """1 above zero and else 0. A slope this steep is a step, in one node and not two."""
    return s.op("HardSigmoid", x, alpha=3e38, beta=0.0)


def _leaky(s: Edge, below: Operand | float) -> str:
    return s.times(s.g, s.op("Add", below, s.times(_positive(s, s.x), s.op("Sub", 1, below))))


def _bell(s: Edge, width: float) -> str:
    return s.op("Exp", s.times(s.x, s.x, -width))


def _gelu(s: Edge) -> str:
    if attribute(s.node, "approximate", "none") == "none":
        below = s.times(s.op("Add", s.op("Erf", s.times(s.x, 0.5**0.5)), 1), 0.5)
        return s.times(s.g, s.op("Add", below, s.times(s.x, _bell(s, 0.5), (2 * math.pi) ** -0.5)))
    root, cubic = (8 / math.pi) ** 0.5, s.times(s.x, s.x, 0.044715)
    below = s.op("Sigmoid", s.times(s.x, s.op("Add", cubic, 1), root))
    slope = s.times(below, s.op("Sub", 1, below), s.op("Add", s.times(cubic, 3), 1), root)
    return s.times(s.g, s.op("Add", below, s.times(s.x, slope)))


def _normalisation(s: Edge) -> str:
    x, scale = s.node.input[:2]
    by_row = s.node.op_type == "LayerNormalization"
    centred = s.op("Sub", x, s.row_sum(x, "ReduceMean") if by_row else s.node.input[3])
    variance = s.row_sum(s.times(centred, centred), "ReduceMean") if by_row else s.node.input[4]
    deviation = s.op("Sqrt", s.op("Add", variance, attribute(s.node, "epsilon", 1e-5)))
    normal = s.op("Div", centred, deviation)
    if s.slot:
        return s.summed(s.times(s.g, normal) if s.slot == 1 else s.g)
    gradient = s.times(s.g, scale)
    if by_row:
        along = s.times(normal, s.row_sum(s.times(gradient, normal), "ReduceMean"))
        gradient = s.op("Sub", s.op("Sub", gradient, s.row_sum(gradient, "ReduceMean")), along)
    return s.op("Div", gradient, deviation)


def _reduction(s: Edge) -> str:
    own, kept = s.shape(s.x), s.shape(s.y)
    given = s.graph.value(s.node.input[1]) if s.node.input[1:] else attribute(s.node, "axes")
    axes = range(len(own)) if given is None else [axis % len(own) for axis in given]
    column = s.op("Reshape", s.g, indices(*[1 if a in axes else n for a, n in enumerate(own)]))
    if s.node.op_type == "ReduceMean":
        column = s.times(column, math.prod(kept) / math.prod(own))
    return s.op("Expand", column, indices(*own))


def _part(s: Edge) -> str:
    axis = attribute(s.node, "axis")
    start = sum(s.shape(name)[axis] for name in s.node.input[: s.slot])
    return s.emit.slice(s.g, start, start + s.shape(s.x)[axis], axis % len(s.shape(s.x)))


def _reshaped(s: Edge) -> str:
    return s.op("Reshape", s.g, indices(*s.shape(s.x)))


RULES: dict[str, Callable[[Edge], str]] = {
    "Identity": lambda s: s.g,
    "Cast": lambda s: s.g,
    "Neg": lambda s: s.op("Neg", s.g),
    "Add": lambda s: s.summed(s.g),
    "Sum": lambda s: s.summed(s.g),
    "Sub": lambda s: s.summed(s.op("Neg", s.g) if s.slot else s.g),
    "Mul": lambda s: s.summed(s.times(s.g, s.other)),
    "Div": _quotient,
    "Pow": lambda s: s.times(s.g, s.other, s.op("Pow", s.x, s.op("Sub", s.other, 1))),
    "Sqrt": lambda s: s.op("Div", s.times(s.g, 0.5), s.y),
    "Exp": lambda s: s.times(s.g, s.y),
    "Log": lambda s: s.op("Div", s.g, s.x),
    "Abs": lambda s: s.times(s.g, s.op("Sign", s.x)),
    "Gemm": _product,
    "MatMul": _product,
    "Min": _extreme,
    "Max": _extreme,
    "Clip": _clip,
    "Relu": lambda s: s.times(s.g, _positive(s, s.y)),
    "LeakyRelu": lambda s: _leaky(s, attribute(s.node, "alpha", 0.01)),
    "Elu": lambda s: _leaky(s, s.op("Add", s.y, attribute(s.node, "alpha", 1.0))),
    "Tanh": lambda s: s.times(s.g, s.op("Sub", 1, s.times(s.y, s.y))),
    "Sigmoid": lambda s: s.times(s.g, s.y, s.op("Sub", 1, s.y)),
    "Softplus": lambda s: s.times(s.g, s.op("Sigmoid", s.x)),
    "Erf": lambda s: s.times(s.g, _bell(s, 1), 2 / math.pi**0.5),
    "Gelu": _gelu,
    "Softmax": lambda s: s.times(s.y, s.op("Sub", s.g, s.row_sum(s.times(s.g, s.y)))),
    "LogSoftmax": lambda s: s.op("Sub", s.g, s.times(s.op("Exp", s.y), s.row_sum(s.g))),
    "BatchNormalization": _normalisation,
    "LayerNormalization": _normalisation,
    "ReduceSum": _reduction,
    "ReduceMean": _reduction,
    "Concat": _part,
    "Transpose": lambda s: s.g if attribute(s.node, "perm") == [0, 1] else s.op("Transpose", s.g),
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze"], _reshaped),
}

# For these, only so many leading inputs have a rule.
_DIFFERENTIABLE_INPUTS = {"Pow": 1, "Clip": 1, "BatchNormalization": 3}


def _path(graph: Graph, weights: Collection[str], loss: str) -> tuple[list[NodeProto], set[str]]:
    """Give the nodes between the weights and the loss, and the tensors that carry a gradient."""
    nodes = [graph.nodes[i] for i in sorted(graph.downstream(weights) & graph.upstream([loss]))]
    return nodes, {*weights, *(name for node in nodes for name in node.output)}


def underivable(graph: Graph, weights: Collection[str], loss: str) -> list[str]:
    """List the operators on the way that have no rule, or work on more than matrices."""
    nodes, carried = _path(graph, weights, loss)
    found = []
    for node in nodes:
        shapes = [graph.shape(name) for name in (*node.input, node.output[0]) if name]
        is_dense = all(
            shape is not None and len(shape) <= 2 and None not in shape for shape in shapes
        )
        if node.op_type == "MatMul":
            is_dense = is_dense and all(len(shape or ()) == 2 for shape in shapes)
        if node.op_type.endswith(("Softmax", "LayerNormalization")):
            is_dense = is_dense and attribute(node, "axis", -1) in (-1, 1)
        others = node.input[_DIFFERENTIABLE_INPUTS.get(node.op_type, len(node.input)) :]
        if node.op_type not in RULES or not is_dense or not carried.isdisjoint(others):
            found.append(node.op_type)
    # An operator with no rule also hides the shapes after it, so it is the one to name.
    return list(dict.fromkeys([op for op in found if op not in RULES] or found))


def differentiate(
    emit: Emitter, graph: Graph, weights: Collection[str], loss: str, seed: Array
) -> list[str]:
    """Emit the gradient of `loss` times `seed` with respect to each weight."""
    nodes, carried = _path(graph, weights, loss)
    parts: dict[str, list[str]] = defaultdict(list, {loss: [emit.constant(seed)]})

    def total(name: str) -> str:
        if not parts[name]:
            return emit.constant(
                np.zeros([size or 1 for size in graph.shape(name) or ()], np.float32)
            )
        return parts[name][0] if len(parts[name]) == 1 else emit.op("Sum", *parts[name])

    for node in reversed(nodes):
        gradient = total(node.output[0])
        for slot, name in enumerate(node.input):
            if name in carried:
                parts[name].append(RULES[node.op_type](Edge(emit, graph, node, slot, gradient)))
    return [total(name) for name in weights]
