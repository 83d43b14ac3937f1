"""Groups a model's outputs by the tensors that they all stem from. This reads only the wiring."""

import heapq
from collections.abc import Collection
from typing import NamedTuple

from onnx_ski.graph.index import Graph
from onnx_ski.host.operators import CLASSIFIERS, MIXING, MODELS, SELECTIONS, is_layer


class Stem(NamedTuple):
    """Outputs that share a last layer, and the tensors that they all come through, in order."""

    outputs: tuple[str, ...]
    chain: tuple[str, ...]
    # Whether nothing but outputs is made from it, as against an embedding or an echoed input.
    is_final: bool

    @property
    def root(self) -> str:
        return self.chain[0]


def _chain(graph: Graph, output: str) -> list[str]:
    """Walk back from an output to a layer, listing each tensor that every path goes through."""
    chain, pending = [], [(-graph.maker.get(output, -1), output)]
    seen = {output}
    while pending:
        position, name = heapq.heappop(pending)
        node = graph.producer(name)
        if node and node.op_type in CLASSIFIERS and node.output[1:]:
            # A classifier's label is as good as made from its scores, since a patch makes it so.
            name = node.output[1]
        if all(other == position and node and node.op_type in CLASSIFIERS for other, _ in pending):
            chain.append(name)
        if node is None or node.op_type in MODELS or is_layer(graph, node):
            break
        for read in graph.reads[-position]:
            if read in graph.valued and read not in seen:
                seen.add(read)
                heapq.heappush(pending, (-graph.maker.get(read, -1), read))
    return chain[::-1]


def _own_start(graph: Graph, chain: list[str]) -> int:
    """A part of a layer's raw scores starts a head of its own, as when one layer serves two."""
    start = 0
    between = graph.upstream(chain[-1:], until=chain[:1]) | {graph.maker.get(chain[0], -1)}
    mixers = [
        i
        for i in between
        if i >= 0 and graph.nodes[i].op_type in MIXING and graph.nodes[i].output[0] in graph.valued
    ]
    for position, name in enumerate(chain[1:], 1):
        node = graph.nodes[graph.maker[name]]
        if graph.maker[name] < min(mixers, default=len(graph.nodes)) and node.op_type in SELECTIONS:
            start = position if node.input[0] in graph.valued else start
    return start


def find_stems(graph: Graph) -> list[Stem]:
    chains = {output: _chain(graph, output) for output in graph.outputs if output in graph.valued}
    roots = {output: chain[_own_start(graph, chain)] for output, chain in chains.items()}
    layers = [
        i for i, node in enumerate(graph.nodes) if node.op_type in MODELS or is_layer(graph, node)
    ]
    feeding = graph.upstream(name for index in layers for name in graph.reads[index])
    learned = {
        *layers,
        *graph.downstream(name for index in layers for name in graph.nodes[index].output),
    }
    stems, taken = [], set[str]()
    for root in sorted(dict.fromkeys(roots.values()), key=lambda name: graph.maker.get(name, -1)):
        outputs = [
            output for output, chain in chains.items() if root in chain and output not in taken
        ]
        if not outputs or (layers and graph.maker.get(root) not in learned):
            continue
        taken.update(outputs)
        # A label that a classifier makes beside its scores has no say in where those are patched.
        made = graph.downstream([root])
        fed = [chains[o] for o in outputs if o == root or graph.maker.get(o) in made] or [[root]]
        first, shared = fed[0], set(fed[0]).intersection(*fed)
        chain = [name for name in first[first.index(root) :] if name in shared]
        is_final = graph.maker.get(root) not in feeding
        stems.append(Stem(tuple(outputs), tuple(_unbypassed(graph, chain, is_final)), is_final))
    return sorted(stems, key=lambda stem: graph.outputs.index(stem.outputs[0]))


def _unbypassed(graph: Graph, chain: list[str], is_final: bool) -> list[str]:
    """End the chain where another output branches off it, such as a probability times an amount."""
    made = graph.downstream(chain[:1]) if is_final else set()
    others = [
        o for o in graph.outputs if graph.maker.get(o) in made and chain[-1] not in _chain(graph, o)
    ]
    for end in range(len(chain), 1, -1) if others else ():
        bypass = graph.upstream(others, until=chain[end - 1 : end]) & made
        if not any(
            chain[0] in graph.reads[i] and graph.nodes[i].output[0] in graph.valued for i in bypass
        ):
            return chain[:end]
    return chain[:1] if others else chain


def stray_outputs(graph: Graph, outputs: Collection[str], scores: str) -> list[str]:
    """List other outputs that merge just the layers that a head's scores do, by another way."""

    def last_layers(name: str) -> set[int]:
        layers = {
            i
            for i in graph.upstream([name])
            if graph.nodes[i].op_type in MODELS or is_layer(graph, graph.nodes[i])
        }
        return layers - graph.upstream(read for index in layers for read in graph.reads[index])

    others = [
        stem
        for stem in find_stems(graph)
        if set(stem.outputs).isdisjoint(outputs) and stem.is_final
    ]
    own, later = last_layers(scores) if others else set(), graph.downstream([scores])
    return [
        output
        for stem in others
        if len(own) > 1
        and graph.maker.get(stem.root) not in later
        and last_layers(stem.root) == own
        and graph.nodes[graph.maker[stem.root]].op_type not in SELECTIONS
        for output in stem.outputs
    ]
