"""`inspect`: where rules can go in, and what a patched model holds."""

from dataclasses import dataclass
from typing import Unpack

from onnx_ski import options
from onnx_ski.api.opening import ModelLike, asked_in, open_any, subject_of
from onnx_ski.circuit.schema import TEXT
from onnx_ski.graph.index import Graph, fixed_batch
from onnx_ski.host.head import Head
from onnx_ski.host.heads import all_heads, choose_head
from onnx_ski.host.inputs import interface
from onnx_ski.host.layers import Layers
from onnx_ski.options import Naming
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
    # The outputs that cannot take rules, each with the reason.
    unreadable: dict[str, str]


def inspect(model: ModelLike, **naming: Unpack[Naming]) -> Inspection:
    """List a model's inputs, heads and layers, and any rules in it with their weights."""
    options.check(naming, Naming)
    opened = open_any(model)
    graph, unreadable = Graph(opened.model), {}
    patch = subject_of(opened, None, naming).patch if opened.record else None
    host, asked = patch.host.graph if patch else opened.graph(), asked_in(naming)
    if patch or asked.output:
        heads = list(patch.host.heads) if patch else [choose_head(host, asked)]
    else:
        found = all_heads(host, asked)
        heads = [head for head in found.values() if isinstance(head, Head)]
        unreadable = {
            stem.outputs[0]: str(why) for stem, why in found.items() if not isinstance(why, Head)
        }
    batch = fixed_batch(graph) or "N"
    inputs = {
        g.name: f"{g.dtype.replace(TEXT, 'text')} [{_sizes(batch, *g.shape)}]"
        for g in interface(graph).inputs
    }
    summaries = [_head(host, head) for head in heads]
    return Inspection(
        opened.model.name,
        graph.opset,
        len(graph.nodes),
        opened.model.size(),
        inputs,
        summaries,
        _patch(patch) if patch else None,
        unreadable,
    )


def _sizes(*sizes: int | str | None) -> str:
    return ", ".join(str(size or "?") for size in sizes)


def _head(graph: Graph, head: Head) -> HeadSummary:
    layers, sites = Layers(graph, head), []
    owners = {graph.nodes[layer.node].output[0]: layer.name for layer in layers.hidden}
    for layer in layers.hidden:
        if join := layers.next_join(layer.activation):
            product = join.product
            while join.role == "hidden" and product not in owners:
                product = next(
                    name for name in graph.reads[graph.maker[product]] if name in graph.live
                )
            joins = owners[product] if join.role == "hidden" else "output"
            sites.append(Site(layer.name, layer.activation, list(layer.aliases), joins))
    sites.append(Site("output", layers.end, [], "output"))
    return HeadSummary(
        list(head.outputs),
        head.width,
        head.activation,
        list(head.task.classes.own or ()) or None,
        sites,
    )


def _patch(patch: Patch) -> PatchSummary:
    theory, parameters, source = patch.theory, patch.parameters, patch.theory.source
    readout, weights = parameters.readouts[0], dict[str, list[float]]()
    for name, row in zip(
        [*(truth.name for truth in readout.truths), "(bias)"],
        readout.weights.get("output", ()) if readout.has_weight else (),
    ):
        # Two goals can read alike, as when a helper is called with different arguments.
        weights[name if name not in weights else f"{name} ({len(weights)})"] = [
            round(float(weight), 4) for weight in row
        ]
    numbers = [
        TrainedNumber(
            source.line_of(own.start),
            source.text[own.start : own.end],
            own.role,
            own.written,
            float(f"{value:.6g}"),
        )
        for own, (value,) in zip(
            theory.numbers, parameters.numbers if parameters.has_weight else ()
        )
    ]
    return PatchSummary(
        source.name,
        patch.host.layers[0].find(patch.plan.choices.at)[0]
        if theory.offered and not patch.plan.choices.logic
        else None,
        dict(theory.binding),
        list(patch.host.heads[0].task.classes.names),
        [
            ClauseSummary(rule.clause.line, rule.kind, theory.text(rule))
            for rule in {rule.clause: rule for rule in theory.rules}.values()
        ],
        theory.is_ordered,
        parameters.is_tried or parameters.has_weight,
        patch.host_trained,
        round(readout.say, 4),
        weights,
        numbers,
    )
