"""Chooses the heads that rules are for, among all that a model has."""

from collections.abc import Mapping, Sequence
from itertools import islice

from onnx_ski.circuit.schema import Names
from onnx_ski.errors import ModelError, counted, listing, suggestion
from onnx_ski.graph.index import Graph
from onnx_ski.host.asked import Asked, Unreadable
from onnx_ski.host.head import Head
from onnx_ski.host.reading import is_classifier, read_head
from onnx_ski.host.stems import Stem, find_stems

_MOST_FAULTS = 3


def _tried(graph: Graph, stem: Stem, asked: Asked) -> Head | Unreadable:
    try:
        return read_head(graph, stem, asked)
    except Unreadable as fault:
        return fault


def all_heads(graph: Graph, asked: Asked) -> dict[Stem, Head | Unreadable]:
    """Read each stem, or say why not. Embeddings count only if there is nothing else."""
    stems = find_stems(graph)
    read = {stem: _tried(graph, stem, asked) for stem in [s for s in stems if s.is_final] or stems}
    if asked.names and not any(_has_count(own, asked) for own in read.values()):
        # Probabilities feed a layer too where the model takes an expected value of them.
        earlier = [stem for stem in stems if stem not in read and is_classifier(graph, stem)]
        tried = {stem: _tried(graph, stem, asked) for stem in earlier}
        return {stem: own for stem, own in tried.items() if _has_count(own, asked)} or read
    return read


def _named(graph: Graph, stems: Sequence[Stem], name: str) -> tuple[Stem, str]:
    outputs = [output for stem in stems for output in stem.outputs]
    if (index := Names(outputs).find(name)) is None:
        raise ModelError(f"no head has the output '{name}'. {suggestion(name, outputs)}")
    return next(stem for stem in stems if outputs[index] in stem.outputs), outputs[index]


def choose_head(graph: Graph, asked: Asked) -> Head:
    stems = find_stems(graph)
    if asked.output is not None:
        stem, output = _named(graph, stems, asked.output)
        return read_head(graph, stem, asked._replace(output=output))
    if not stems:
        raise ModelError(
            f"no output of {graph.model.name} ({listing(graph.outputs)}) is made from its inputs. "
            "Rules need a classifier's or a regressor's head."
        )
    if asked.task == "regression" and all(is_classifier(graph, stem) for stem in stems):
        raise ModelError(f"--task regression does not fit {graph.model.name}, a classifier.")
    read = all_heads(graph, asked)
    heads = {stem: head for stem, head in read.items() if isinstance(head, Head)}
    if not heads:
        raise Unreadable(" ".join(str(fault) for fault in islice(read.values(), _MOST_FAULTS)))
    if len(read) > 1:
        heads = _fitting(graph, heads, asked)
    # Beside an output that cannot be read, only a count of classes shows which one is meant.
    is_unsure = not _count(asked) and any(isinstance(own, Unreadable) for own in read.values())
    if len(heads) > 1 or is_unsure:
        described = listing(map(_described, read.items()))
        raise ModelError(f"the model has several heads: {described}. Name one with --head.")
    return next(iter(heads.values()))


def _count(asked: Asked) -> int:
    """How many classes the rules expect, or 0 if they do not say."""
    return len(asked.names or ()) or (2 if asked.task == "binary" else 0)


def _has_count(head: Head | Unreadable, asked: Asked) -> bool:
    if isinstance(head, Unreadable):
        return False
    return _count(asked) in (0, head.task.classes.count if head.is_settled else 2 * head.width)


def _fitting(graph: Graph, heads: dict[Stem, Head], asked: Asked) -> dict[Stem, Head]:
    """Narrow the heads down by each sign of what the rules want, unless it would leave none."""
    gives_values = asked.task == "regression" or asked.expects_values

    def is_right_kind(stem: Stem, head: Head) -> bool:
        return not (gives_values and is_classifier(graph, stem))

    def has_right_count(stem: Stem, head: Head) -> bool:
        return _has_count(head, asked)

    def has_right_width(stem: Stem, head: Head) -> bool:
        return head.width == 1 if gives_values or asked.task == "binary" else head.is_settled

    for test in (is_right_kind, has_right_count, has_right_width):
        heads = {stem: head for stem, head in heads.items() if test(stem, head)} or heads
    return heads


def _described(entry: tuple[Stem, Head | Unreadable]) -> str:
    stem, head = entry
    scores = f" ({counted(head.width, 'score')})" if isinstance(head, Head) else ""
    return stem.outputs[0] + scores


def named_heads(graph: Graph, names: Mapping[str, Sequence[str]], asked: Asked) -> tuple[Head, ...]:
    """Read the heads that have these outputs, each with its own classes."""
    stems, heads = find_stems(graph), dict[Stem, Head]()
    for name, classes in names.items():
        stem, output = _named(graph, stems, name)
        if stem in heads:
            raise ModelError(f"'{name}' and '{heads[stem].name}' are one head. Name it once.")
        heads[stem] = read_head(graph, stem, asked._replace(output=output, names=tuple(classes)))
    return tuple(heads.values())


def has_outputs(graph: Graph, names: Sequence[str]) -> bool:
    known = Names(graph.outputs)
    return all(known.find(name) is not None for name in names)
