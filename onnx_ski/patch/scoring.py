"""The first half of a patch: each head's logits, with learned and weighted rules in them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import Column
from onnx_ski.circuit.theory import Theory
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.model import Model
from onnx_ski.host import logits as host_logits
from onnx_ski.host.head import Head
from onnx_ski.host.wiring import linear_classifier
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.lowering.readings import Sources
from onnx_ski.patch.graft import Graft, with_say
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.splice import Splice


def offset_nodes(circuit: Builder, theory: Theory, head: int, found: Head) -> list[Node]:
    """What the weighted rules add to each logit, or nothing if there are none."""
    terms: dict[int | None, list[Node]] = {}
    for rule in theory.about(head, "weighted"):
        terms.setdefault(theory.column(rule), []).append(
            circuit.either(rule.decides, rule.clause.weight or 0.0, 0.0)
        )
    if not terms:
        return []
    shared = terms.get(None, [])
    totals = [
        circuit.total([*shared, *terms.get(column, ())])
        for column in range(found.task.classes.count)
    ]
    # A lone logit is the second class less the first.
    return totals if len(totals) == found.width else [circuit.minus(totals[1], totals[0])]


def as_block(emit: Emitter, head: Head, logits: str) -> str:
    return emit.op("Transpose", logits, perm=[2, 0, 1] if head.has_positions else [1, 0])


def from_block(emit: Emitter, head: Head, block: str) -> str:
    return emit.op("Transpose", block, perm=[1, 2, 0] if head.has_positions else [1, 0])


class Scoring:
    def __init__(self, patch: Patch) -> None:
        self.patch, self.splice = patch, Splice(patch.host.graph)
        self.emit, self.builder = self.splice.emit, Builder(patch.theory.circuit)
        self.heads = patch.host.heads
        # For each head: the host's own scores, a call that replaces them, and its own logits.
        self.scores = list[str]()
        self.attach = list[Callable[[str], None]]()
        self.before = list[str]()
        self.logits: list[str] = []
        # Gives a head's answers, once the guard has settled them.
        self.answers: Callable[[int], str] | None = None
        self._results: dict[tuple[str, int], str] = {}
        for index in range(len(self.heads)):
            self._score(index)

    def _score(self, index: int) -> None:
        emit = self.emit
        graph = self.patch.host.graph
        head = self.heads[index]
        theory = self.patch.theory
        graft = (
            Graft(self.patch, self.splice, index)
            if self.patch.parameters.readouts[index].truths
            else None
        )
        if graft:
            graft.join_layers()
        if graft and head.linear:
            linear, attach = self.splice.detach(head.linear)
            attach(
                host_logits.laid_out(
                    emit,
                    graph,
                    head,
                    graft.finish(host_logits.in_order(emit, graph, head, linear)),
                    linear,
                )
            )
        scores, attach = self.splice.detach(head.scores.tensor)
        logits = before = host_logits.open_logits(emit, graph, head, scores)
        self.scores.append(scores)
        self.attach.append(attach)
        self.before.append(before)
        if graft and not head.linear:
            logits = graft.finish(logits)
        elif not graft and theory.say != 1:
            logits = with_say(emit, logits, theory.say, head.dtype)
        if offsets := offset_nodes(self.builder, theory, index, head):
            emit.scope = "weighted/"
            (added,) = self.lower(index, [(offsets, head.dtype)])
            logits = emit.op("Add", logits, from_block(emit, head, added))
        self.logits.append(logits)

    def sources(self, index: int) -> Sources:
        head, sources = self.heads[index], self.patch.plan.sources
        positions = (
            Column(self.before[index], 0, head.dtype, "last") if head.has_positions else None
        )
        return replace(sources, positions=sources.positions or positions, result=self.result)

    def lower(self, index: int, outputs: Sequence[tuple[Sequence[Node], str]]) -> list[str]:
        lowered = lower_crisp(self.emit, self.builder.frozen(), outputs, self.sources(index))
        return lowered.at_rank(self.emit, 2 + self.heads[index].has_positions)

    def result(self, op: str, label: str | None) -> Column:
        index, column = self.patch.theory.places.get(label or "", (0, 0))
        head, kind = self.heads[index], op if op in ("probability", "confidence") else "answers"
        if (kind, index) not in self._results:
            make = {"probability": self._probabilities, "confidence": self._confidence}.get(
                kind, self.answers
            )
            assert make, "answers are read only once the guard has settled them"
            self._results[kind, index] = make(index)
        dtype = "bool" if op == "predicted" else head.dtype
        return Column(
            self._results[kind, index], column, dtype, "last" if head.has_positions else ""
        )

    def unguarded(self) -> Model:
        """Give the host's part of a probe, whose other nodes are in `emit`."""
        for attach, scores in zip(self.attach, self.scores):
            attach(self.emit.op("Identity", scores))
        return self.splice.rewired()

    def _probabilities(self, index: int) -> str:
        """Give a column for each class, exactly as the host serves it where no rule has acted."""
        emit = self.emit
        graph = self.patch.host.graph
        head = self.heads[index]
        logits = self.logits[index]
        axis, form = 1 + head.has_positions, head.scores
        is_shared = head.task.gives_one and head.width > 1
        found = emit.op("Softmax", logits, axis=axis) if is_shared else emit.op("Sigmoid", logits)
        is_served = (
            graph.has_values_of(head.shown.tensor, form.tensor) and form.columns == head.width
        )
        if (
            form.link != "logits"
            and is_served
            and not (is_shared and linear_classifier(graph.producer(form.tensor)))
        ):
            own = host_logits.in_order(emit, graph, head, self.scores[index])
            moved = logits != self.before[index] and host_logits.changed(
                emit, head, self.before[index], logits
            )
            found = emit.op("Where", moved, found, own) if moved else own
        if head.task.classes.count == head.width:
            return found
        return emit.op("Concat", emit.op("Sub", np.ones((), head.dtype), found), found, axis=axis)

    def _confidence(self, index: int) -> str:
        """The probability of the likeliest class or, of separate labels, of the least sure one."""
        emit, head = self.emit, self.heads[index]
        shares, axes = self._probabilities(index), [1 + head.has_positions]
        if head.task.gives_one:
            best = emit.reduce("ReduceMax", shares, axes, keep=True)
        else:
            sure = emit.op("Max", shares, emit.op("Sub", np.ones((), head.dtype), shares))
            best = emit.reduce("ReduceMin", sure, axes, keep=True)
        # ONNX leaves those undefined on NaN, and a sum is not.
        return emit.op(
            "Add",
            best,
            emit.op(
                "Mul", emit.reduce("ReduceSum", shares, axes, keep=True), np.zeros((), head.dtype)
            ),
        )
