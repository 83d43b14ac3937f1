"""Joins the truths of learned rules to the host's layers, and reads their weights back."""

from dataclasses import replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Column
from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.model import Model, stored_tensors
from onnx_ski.host.layers import Join
from onnx_ski.lowering.lower import lower_fuzzy
from onnx_ski.patch.parameters import Parameters, Readout
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Plan
from onnx_ski.patch.splice import Splice

_NUMBERS = "rule_numbers"


def _name(what: str, head: int) -> str:
    return f"{what}_{head + 1}" if head else what


def _is_transposed(graph: Graph, join: Join) -> bool:
    return join.node is not None and bool(attribute(graph.nodes[join.node], "transB"))


def _factor(join: Join, say: float) -> float:
    """The host's say multiplies the output layer's whole product, so its new columns undo that."""
    return say if join.role == "output" and say else 1.0


def with_say(emit: Emitter, logits: str, say: float, dtype: str) -> str:
    # Zero times an infinite logit would be NaN.
    return (
        emit.op("Mul", logits, np.array(say, dtype))
        if say
        else emit.spread(np.zeros((), dtype), logits)
    )


class Graft:
    def __init__(self, patch: Patch, splice: Splice, head: int) -> None:
        self.patch, self.splice, self.emit, self.index = patch, splice, splice.emit, head
        self.head, self.readout = patch.host.heads[head], patch.parameters.readouts[head]
        self.joins = patch.plan.joins[head]
        self._truths: dict[str, str] = {}

    def join_layers(self) -> None:
        """Feed each join but a side product on the scores."""
        host, graph = self.patch.host, self.patch.host.graph
        entries = [
            graph.maker[join.product] if join.node is None else join.node
            for join in self.joins
            if join.role == "hidden" or join.node is not None
        ]
        self.splice.unshare(entries, self.head.scores.tensor, host.protected())
        for join in self.joins:
            if join.node is not None:
                self._widen(join, join.node)
            elif join.role == "hidden":
                self._add_beside(join)

    def finish(self, logits: str) -> str:
        emit, say = self.emit, self.readout.say
        for join in (join for join in self.joins if join.role == "output"):
            if not say:
                return emit.op(
                    "Add", with_say(emit, logits, 0, join.dtype), self._product(join, logits)
                )
            logits = (
                logits
                if join.node is not None
                else emit.op("Add", logits, self._product(join, logits))
            )
            return emit.op(
                "Mul",
                logits,
                emit.weight(_name("host_say", self.index), np.array([say], join.dtype)),
            )
        return logits

    def _operands(self, join: Join, beside: str = "") -> tuple[str, str]:
        """Give the truths, with a 1 for the bias, and their weights. `beside` has the positions."""
        emit, patch = self.emit, self.patch
        if not self._truths:
            emit.scope, numbers, sources = "", patch.parameters.numbers, patch.plan.sources
            trained = emit.table(_NUMBERS, numbers) if len(numbers) else ""
            if self.head.has_positions and sources.positions is None:
                sources = replace(
                    sources,
                    positions=Column(beside, 0, join.dtype, "first" if join.is_first else "last"),
                )
            emit.scope, nodes = "truths/", [truth.node for truth in self.readout.truths]
            lowered = lower_fuzzy(
                emit, patch.theory.circuit, nodes, sources, patch.parameters.scales, trained
            )
            emit.scope, emit.doc, rank = "graft/", "", 2 + self.head.has_positions
            # A truth that always holds carries each join's bias, so no host bias is touched.
            (block,) = lowered.at_rank(emit, rank)
            rows = emit.pad(block, [0] * rank, [1, 0, 0][:rank], 1.0)
            self._truths["float32"] = emit.op("Transpose", rows, perm=[*range(1, rank), 0])
        if join.dtype not in self._truths:
            self._truths[join.dtype] = emit.cast(self._truths["float32"], "float32", join.dtype)
        columns = self.readout.weights[join.role] / _factor(join, self.readout.say)
        columns = columns.T if _is_transposed(patch.host.graph, join) else columns
        name = emit.weight(
            _name(f"{join.role}_weights", self.index), np.ascontiguousarray(columns, join.dtype)
        )
        return self._truths[join.dtype], name

    def _widen(self, join: Join, index: int) -> None:
        node, (truths, columns) = self.splice.node(index), self._operands(join)
        axis = int(_is_transposed(self.patch.host.graph, join))
        self.splice.redirect(index, 0, self.emit.op("Concat", node.input[0], truths, axis=1))
        self.splice.redirect(index, 1, self.emit.op("Concat", node.input[1], columns, axis=axis))

    def _product(self, join: Join, beside: str) -> str:
        return self.emit.op("MatMul", *self._operands(join, beside))

    def _add_beside(self, join: Join) -> None:
        emit, graph = self.emit, self.patch.host.graph
        product, attach = self.splice.detach(join.product)
        total = added_at_positions(
            emit, join, product, self._product(join, product), self.head.has_positions
        )
        source = graph.nodes[graph.maker[join.product]]
        if source.op_type == "DequantizeLinear" and not source.domain and len(source.input) > 2:
            # Rounding again keeps the next layer an integer kernel, and changes nothing at zero.
            for step in ("QuantizeLinear", "DequantizeLinear"):
                total = emit.op(step, total, *source.input[1:])
        attach(total)


def added_at_positions(
    emit: Emitter, join: Join, product: str, side: str, has_positions: bool
) -> str:
    """Add [examples, positions, units] to a layer's product, whatever axes that has."""
    if not has_positions:
        return emit.op("Add", product, side)
    flat = emit.reshape(product, *((0, join.units, -1) if join.is_first else (0, -1, join.units)))
    total = emit.op(
        "Add", flat, emit.op("Transpose", side, perm=[0, 2, 1]) if join.is_first else side
    )
    return emit.op("Reshape", total, emit.op("Shape", product))


def parameter_names(prefix: str, heads: int) -> list[str]:
    names = [
        _name(what, head)
        for head in range(heads)
        for what in ("hidden_weights", "output_weights", "host_say")
    ]
    return [prefix + name for name in (*names, _NUMBERS)]


def with_stored_weights(plan: Plan, blank: Parameters, patched: Model, prefix: str) -> Parameters:
    """Read a patch's weights back out of the graph that holds them."""
    stored = stored_tensors(patched.proto.graph)

    def array(name: str) -> Array | None:
        tensor = stored.get(prefix + name)
        return None if tensor is None else patched.array(tensor).astype(np.float32)

    def read(head: int, readout: Readout) -> Readout:
        found = array(_name("host_say", head))
        say, weights = readout.say if found is None else float(found[0]), dict(readout.weights)
        for join in plan.joins[head] if readout.truths else ():
            if (columns := array(_name(f"{join.role}_weights", head))) is not None:
                columns = columns.T if _is_transposed(plan.host.graph, join) else columns
                if columns.shape != weights[join.role].shape:
                    raise ModelError(
                        f"the weights of the rules in {patched.name} do not fit their record."
                    )
                weights[join.role] = columns * _factor(join, say)
        return Readout(readout.truths, weights, say)

    numbers = array(_NUMBERS)
    readouts = tuple(read(head, readout) for head, readout in enumerate(blank.readouts))
    return replace(blank, readouts=readouts, numbers=blank.numbers if numbers is None else numbers)
