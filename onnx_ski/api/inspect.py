"""`inspect`: where rules can go in, and what a patched model holds."""

from dataclasses import dataclass, replace
from typing import Unpack

from onnx_ski.api.opening import ModelLike, Naming, open_any, patch_of, refuse_unknown
from onnx_ski.circuit.schema import TEXT
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.host.head import Head
from onnx_ski.host.heads import find_heads
from onnx_ski.host.inputs import interface
from onnx_ski.host.layers import Layers
from onnx_ski.patch.patch import Patch


@dataclass(frozen=True)
class Site:
    """A name for `--at`. Truths given there enter the next dense layer, which `joins` names."""

    name: str
    tensor: str
    aliases: list[str]
    joins: str


@dataclass(frozen=True)
class HeadSummary:
    outputs: list[str]
    scores: int
    activation: str | None
    labels: list[str] | None
    sites: list[Site]


@dataclass(frozen=True)
class ClauseSummary:
    line: int
    kind: str
    text: str


@dataclass(frozen=True)
class TrainedNumber:
    line: int
    text: str
    role: str
    written: float
    learned: float


@dataclass(frozen=True)
class PatchSummary:
    file: str
    at: str | None
    binding: dict[str, str]
    classes: list[str]
    clauses: list[ClauseSummary]
    is_ordered: bool
    is_trained: bool
    host_trained: bool
    say: float
    # What each truth adds to each of the head's scores where it holds in full.
    weights: dict[str, list[float]]
    numbers: list[TrainedNumber]


@dataclass(frozen=True)
class Inspection:
    model: str
    opset: int
    nodes: int
    bytes: int
    inputs: dict[str, str]
    heads: list[HeadSummary]
    patch: PatchSummary | None


def inspect(model: ModelLike, **naming: Unpack[Naming]) -> Inspection:
    """List a model's inputs, heads and layers, and any rules in it with their weights."""
    refuse_unknown(naming, Naming)
    opened = open_any(model)
    patch, graph = patch_of(opened, None, naming), Graph(opened.model)
    is_chosen = opened.record or naming.get("head")
    heads = [patch.head] if is_chosen else find_heads(patch.graph, naming.get("task"))
    batch = fixed_batch(graph) or "N"
    inputs = {
        given.name: f"{given.dtype.replace(TEXT, 'text')} [{_sizes(batch, *given.shape)}]"
        for given in interface(graph, "").inputs
    }
    summary = None
    if opened.record:
        summary = _patch(opened.with_parameters(patch))
        summary = replace(summary, is_trained=summary.is_trained or bool(opened.record.calibration))
    sites = [_head(patch.graph, head) for head in heads]
    return Inspection(
        opened.model.name,
        graph.opset,
        len(graph.nodes),
        opened.model.size(),
        inputs,
        sites,
        summary,
    )


def _sizes(*sizes: int | str | None) -> str:
    return ", ".join(str(size or "?") for size in sizes)


def _head(graph: Graph, head: Head) -> HeadSummary:
    layers, sites = Layers(graph, head), []
    owners = {graph.nodes[layer.node].output[0]: layer.name for layer in layers.hidden}
    for layer in layers.hidden:
        if join := layers.next_join(layer.activation):
            products = [
                n
                for i in sorted(graph.upstream([join.product]))
                for n in graph.nodes[i].output
                if n in owners
            ]
            joins = "output" if join.role == "output" else owners[products[-1]]
            sites.append(Site(layer.name, layer.activation, list(layer.aliases), joins))
    sites.append(Site("output", head.scores, [], "output"))
    return HeadSummary(
        list(head.outputs),
        head.width,
        head.activation,
        (head.labels and list(head.labels)) or None,
        sites,
    )


def _patch(patch: Patch) -> PatchSummary:
    theory, learned, source = patch.theory, patch.learned, patch.program.source
    weights, numbers = dict[str, list[float]](), []
    if learned and learned.is_trained:
        names = [*(truth.name for truth in patch.truths(learned.calibration)), "(bias)"]
        for name, row in zip(names, learned.weights.get("output", ())):
            # Two goals can read alike, as when a helper is called with different arguments.
            unique = name if name not in weights else f"{name} ({len(weights)})"
            weights[unique] = [round(float(weight), 4) for weight in row]
        for ((start, end, role), node), (value,) in zip(theory.parameters.items(), learned.numbers):
            first = theory.circuit.data[theory.circuit.args[node][0]]
            numbers.append(
                TrainedNumber(
                    source.line_of(start),
                    source.text[start:end],
                    role,
                    first,
                    float(f"{value:.6g}"),
                )
            )
    return PatchSummary(
        source.name,
        patch.layers.find(patch.choices.at)[0] if learned else None,
        theory.bindings(),
        list(patch.classes.names),
        [ClauseSummary(theory.line(rule), rule.kind, theory.text(rule)) for rule in theory.rules],
        theory.is_ordered,
        bool(learned and learned.is_trained),
        patch.host_trained,
        round(learned.say, 4) if learned else 1.0,
        weights,
        numbers,
    )
