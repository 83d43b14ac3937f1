"""Joins the truths of learned rules to the host's dense layers."""

import numpy as np

from onnx_ski.graph.emitter import Array, Emitter, indices
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.model import Model, stored_tensors
from onnx_ski.host.layers import Join
from onnx_ski.lowering.lower import lower_fuzzy
from onnx_ski.patch.patch import Learned, Patch
from onnx_ski.patch.record import Calibration
from onnx_ski.patch.splice import Splice

_SAY, _NUMBERS = "host_say", "rule_numbers"


def _is_transposed(graph: Graph, join: Join) -> bool:
    return join.node is not None and bool(attribute(graph.nodes[join.node], "transB"))


def _factor(join: Join, say: float) -> float:
    """The host's say multiplies the output layer's whole product, so its new columns undo that."""
    return say if join.role == "output" else 1.0


class Graft:
    def __init__(self, patch: Patch, splice: Splice) -> None:
        self.patch, self.splice, self.emit = patch, splice, splice.emit
        self.learned = patch.parameters
        self._truths: dict[str, str] = {}

    def join_layers(self) -> None:
        """Compute the truths, and feed each join but a side product on the scores."""
        patch, emit, learned, graph = self.patch, self.emit, self.learned, self.patch.graph
        entries = [
            graph.maker[join.product] if join.node is None else join.node
            for join in patch.joins
            if join.role == "hidden" or join.node is not None
        ]
        self.splice.unshare(entries, patch.head.scores, patch.protected())
        emit.scope = "truths/"
        numbers = emit.weight(_NUMBERS, learned.numbers) if len(learned.numbers) else ""
        nodes = [truth.node for truth in patch.truths(learned.calibration)]
        scales = patch.scales(learned.calibration)
        rows = lower_fuzzy(emit, patch.theory.circuit, nodes, patch.tensors(), scales, numbers)
        emit.scope, emit.doc = "graft/", ""
        self._truths["float32"] = emit.op("Transpose", _with_row_of_ones(emit, rows))
        for join in patch.joins:
            if join.node is not None:
                self._widen(join, join.node)
            elif join.role == "hidden":
                self._add_beside(join)

    def finish_scores(self, logits: str) -> str:
        for join in self.patch.joins:
            if join.role == "output":
                logits = logits if join.node is not None else self._side_product(join, logits)
                say = self.emit.weight(_SAY, np.array([self.learned.say], join.dtype))
                logits = self.emit.op("Mul", logits, say)
        return logits

    def _operands(self, join: Join) -> tuple[str, str]:
        if join.dtype not in self._truths:
            self._truths[join.dtype] = self.emit.cast(
                self._truths["float32"], "float32", join.dtype
            )
        columns = self.learned.weights[join.role] / _factor(join, self.learned.say)
        columns = columns.T if _is_transposed(self.patch.graph, join) else columns
        name = self.emit.weight(f"{join.role}_weights", np.ascontiguousarray(columns, join.dtype))
        return self._truths[join.dtype], name

    def _widen(self, join: Join, index: int) -> None:
        node, (truths, columns) = self.splice.node(index), self._operands(join)
        axis = int(_is_transposed(self.patch.graph, join))
        self.splice.redirect(index, 0, self.emit.op("Concat", node.input[0], truths, axis=1))
        self.splice.redirect(index, 1, self.emit.op("Concat", node.input[1], columns, axis=axis))

    def _side_product(self, join: Join, product: str) -> str:
        return self.emit.op("Add", product, self.emit.op("MatMul", *self._operands(join)))

    def _add_beside(self, join: Join) -> None:
        product, attach = self.splice.detach(join.product)
        total = self._side_product(join, product)
        source = self.patch.graph.nodes[self.patch.graph.maker[join.product]]
        if source.op_type == "DequantizeLinear" and not source.domain and len(source.input) > 2:
            # Rounding again keeps the next layer an integer kernel, and changes nothing at zero.
            for step in ("QuantizeLinear", "DequantizeLinear"):
                total = self.emit.op(step, total, *source.input[1:])
        attach(total)


def _with_row_of_ones(emit: Emitter, rows: str) -> str:
    """A truth that always holds carries each join's bias, so no host bias is touched."""
    if emit.opset < 11:
        return emit.op("Pad", rows, pads=[0, 0, 1, 0], value=1.0)
    return emit.op("Pad", rows, indices(0, 0, 1, 0), np.ones((), np.float32))


def parameter_names(prefix: str) -> list[str]:
    return [prefix + name for name in ("hidden_weights", "output_weights", _SAY, _NUMBERS)]


def read_learned(
    patch: Patch, patched: Model, prefix: str, calibration: Calibration | None
) -> Learned:
    """Read a patch's parameters back out of the graph that holds them."""
    stored = stored_tensors(patched.proto.graph)

    def array(name: str, otherwise: Array) -> Array:
        tensor = stored.get(prefix + name)
        return otherwise if tensor is None else patched.array(tensor).astype(np.float32)

    say = float(array(_SAY, np.ones(1))[0])
    weights = {}
    for join in patch.joins:
        columns = array(f"{join.role}_weights", np.zeros((1, join.units), np.float32))
        is_stored = f"{prefix}{join.role}_weights" in stored
        columns = columns.T if is_stored and _is_transposed(patch.graph, join) else columns
        weights[join.role] = columns * _factor(join, say)
    return Learned(calibration, weights, say, array(_NUMBERS, patch.parameters.numbers))
