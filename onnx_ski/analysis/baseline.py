"""Makes another model answer the same rows, whatever it calls its inputs and outputs."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.schema import Names, Schema
from onnx_ski.errors import ModelError, listing
from onnx_ski.graph.index import Graph
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Head
from onnx_ski.host.heads import choose_head
from onnx_ski.host.host import Host
from onnx_ski.host.inputs import interface
from onnx_ski.options import Device
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.opening import Opened
from onnx_ski.patch.patch import Patch


class Baseline(NamedTuple):
    predictor: Predictor
    # Its own patch, if it has one.
    patch: Patch | None = None


def baseline_of(host: Host, other: Opened, device: Device) -> Baseline:
    patch, name = other.patch(), other.model.name
    if patch and not _has_heads_of(patch.host, host):
        patch = None
    theirs = patch.host if patch else read_alike(host, Graph(other.model))
    for ours, known in zip(host.heads, theirs.heads):
        _require_same_classes(name, ours.task.classes, known.task.classes)
    if patch and not _take_alike(host.schema, theirs.schema):
        raise ModelError(
            f"{name} orders, scales or encodes its features in another way, so the two cannot "
            "share rows. Evaluate each by itself."
        )
    inputs = interface(Graph(other.model)).inputs
    if {given.name for given in host.schema.fed} >= {given.name for given in inputs}:
        rules = patch.as_trained() if patch and other.record and other.record.undo else None
        return Baseline(Predictor(theirs, other.model, device), rules)
    layouts = [[replace(given, name="") for given in own] for own in (inputs, host.schema.inputs)]
    if layouts[0] != layouts[1]:
        names = listing(given.name for given in inputs)
        raise ModelError(f"{name} takes other inputs ({names}) than the model does.")
    renamed = {own.name: ours.name for own, ours in zip(inputs, host.schema.inputs)}
    return Baseline(Predictor(theirs, other.model, device, renamed))


def read_alike(host: Host, graph: Graph) -> Host:
    """Read another model's heads as those of `host`."""
    return Host(graph, tuple(_head_like(head, graph) for head in host.heads), host.schema)


def _head_like(head: Head, graph: Graph) -> Head:
    task, axis = head.task, 1 if head.scores.axes.is_first else -1
    asked = Asked(
        next((output for output in head.outputs if output in graph.outputs), None),
        task.name if head.is_settled else None,
        task.classes.names,
        axis if head.has_positions else None,
    )
    found, threshold = choose_head(graph, asked), getattr(task, "threshold", 0.5)
    if threshold != 0.5 and not found.decision:
        found = choose_head(graph, asked._replace(threshold=threshold))
    classes = replace(found.task.classes, declared=task.classes.declared)
    return replace(found, task=replace(found.task, classes=classes))


def _has_heads_of(theirs: Host, ours: Host) -> bool:
    names = [[head.name for head in host.heads] for host in (theirs, ours)]
    return names[0] == names[1] or len(names[0]) == len(names[1]) == 1


def _require_same_classes(name: str, ours: Classes, theirs: Classes) -> None:
    names = theirs.own or theirs.names
    is_reordered = any(
        mine != names and sorted(mine) == sorted(names) for mine in (ours.names, ours.own or ())
    )
    if theirs.count != ours.count or (is_reordered and (theirs.declared or theirs.own)):
        raise ModelError(f"{name} has the classes {listing(names)}, and not {listing(ours.names)}.")


def _take_alike(ours: Schema, theirs: Schema) -> bool:
    """Whether two models mean the same by each input column that both describe."""
    first, second = [
        {place: f for place, f in zip(accumulate(len(f.columns) for f in own), own) if f.name}
        for own in (ours.own_features, theirs.own_features)
    ]
    names = Names(feature.name for feature in theirs.own_features)
    return all(
        (a.is_text or (a.scaler, a.values, a.codes) == (b.scaler, b.values, b.codes))
        and names.find(a.name or "") in (None, names.find(b.name or ""))
        for a, b in ((first[place], second[place]) for place in first.keys() & second.keys())
    )
