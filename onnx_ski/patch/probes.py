"""Runs parts of the rules beside the host, to see their values on data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.operations import Array, Node, Stage
from onnx_ski.circuit.schema import Column, Input
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import declared
from onnx_ski.graph.model import Model
from onnx_ski.lowering.lower import Lowered, lower_crisp, lower_fuzzy
from onnx_ski.lowering.readings import Sources
from onnx_ski.options import Device
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.scoring import Scoring
from onnx_ski.runtime.runner import Feeds, Runner, row_count
from onnx_ski.tasks.task import Answers

_POSITIONS = "probe positions"


def _answers_name(head: int) -> str:
    return f"probe answers {head}"


class Probe:
    """Gives a matrix with a row for each of some nodes, and a column for each answer."""

    def __init__(self, patch: Patch, model: Model | None, count: int, device: Device) -> None:
        self.patch, self._count = patch, count
        self._runner = Runner(model, device) if model else None

    def read(
        self, feeds: Feeds, present: Array | None = None, answers: Sequence[Answers] = ()
    ) -> Array:
        """With `present`, there is a column for each position that it marks."""
        if self._runner is None:
            return np.zeros((0, row_count(feeds) if present is None else int(present.sum())), bool)
        feeds = dict(feeds)
        if present is not None:
            feeds[_POSITIONS] = present
        for index, (head, own) in enumerate(zip(self.patch.host.heads, answers)):
            if _answers_name(index) in self._runner.inputs:
                given = head.task.given(own.decisions).astype(
                    np.float64 if head.task.gives_values else bool
                )
                if own.present is not None:
                    given, rows = np.zeros((*own.present.shape, given.shape[1]), given.dtype), given
                    given[own.present] = rows
                feeds[_answers_name(index)] = given
        (values,) = self._runner.run(feeds).values()
        if present is None:
            return values.reshape(-1, self._count).T
        values = values.reshape(len(values), -1, self._count)
        return np.broadcast_to(values, (*present.shape, self._count))[present].T


def _probe(
    patch: Patch, model: Model, emit: Emitter, lowered: Lowered, count: int, device: Device
) -> Probe:
    output = emit.op("Transpose", lowered.blocks[0], perm=[*range(1, lowered.rank), 0])
    inputs = [*patch.theory.schema.fed, Input(_POSITIONS, "bool", (None,))]
    for index, head in enumerate(patch.host.heads):
        shape = (None,) * head.has_positions + (head.task.classes.count,)
        inputs.append(
            Input(_answers_name(index), "float64" if head.task.gives_values else "bool", shape)
        )
    own = {given.name for given in model.proto.graph.input} if _reads_host(patch, emit) else set()
    fed = [declared(given) for given in inputs if given.name not in own]
    return Probe(patch, cut(model, [output], emit, fed), count, device)


def _reads_host(patch: Patch, emit: Emitter) -> bool:
    """Whether the host must run, and so keep its inputs as it declares them."""
    graph = patch.host.graph
    return any(
        name in graph.maker or "/host_" in name for node in emit.nodes for name in node.input
    )


def _sources(patch: Patch) -> Sources:
    sources = patch.plan.sources
    return replace(sources, positions=sources.positions or Column(_POSITIONS, 0, "bool", "whole"))


def crisp_probe(
    patch: Patch,
    circuit: Circuit | Builder,
    nodes: Sequence[Node],
    dtype: str = "bool",
    device: Device = "cpu",
) -> Probe:
    """`circuit` is the patch's own, or has more nodes on top of it."""
    if not nodes:
        return Probe(patch, None, 0, device)
    circuit = circuit.frozen() if isinstance(circuit, Builder) else circuit
    model, emit, scored = patch.host.graph.model, patch.host.graph.emitter("probe"), None
    is_late = any(circuit.types[node].stage for node in nodes)
    if is_late and any(
        circuit.types[node].stage == Stage.SCORES for node in circuit.reachable(nodes)
    ):
        scored = Scoring(patch)
        emit = scored.emit

    def result(op: str, label: str | None) -> Column:
        if scored and op in ("probability", "confidence"):
            return scored.result(op, label)
        index, column = patch.theory.places.get(label or "", (0, 0))
        head = patch.host.heads[index]
        return Column(
            _answers_name(index),
            column,
            "float64" if head.task.gives_values else "bool",
            "last" if head.has_positions else "",
        )

    lowered = lower_crisp(emit, circuit, [(nodes, dtype)], replace(_sources(patch), result=result))
    if scored:
        model = scored.unguarded()
    return _probe(patch, model, emit, lowered, len(nodes), device)


def fuzzy_probe(
    patch: Patch,
    circuit: Circuit,
    truths: Sequence[Node],
    scales: Mapping[Node, float],
    numbers: Array | None = None,
    device: Device = "cpu",
) -> Probe:
    if not truths:
        return Probe(patch, None, 0, device)
    emit = patch.host.graph.emitter("probe")
    trained = emit.constant(numbers) if numbers is not None and len(numbers) else ""
    lowered = lower_fuzzy(emit, circuit, truths, _sources(patch), scales, trained)
    return _probe(patch, patch.host.graph.model, emit, lowered, len(truths), device)
