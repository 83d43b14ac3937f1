"""Builds a patched model from a patch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Node, Stage
from onnx_ski.circuit.schema import Input
from onnx_ski.errors import ModelError, listing
from onnx_ski.graph.index import RANDOM, Graph, all_names, attribute
from onnx_ski.graph.model import Model
from onnx_ski.host import logits as host_logits
from onnx_ski.host.head import Head
from onnx_ski.host.host import Host
from onnx_ski.host.stems import stray_outputs
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.patch.guard import guard
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import tables_in, write_record
from onnx_ski.patch.scoring import Scoring

REASONS = "reasons"


class Built(NamedTuple):
    model: Model
    # Whether every relation gets the most probable answer, and not just a coherent one.
    is_exact: bool = True


def build(patch: Patch) -> Built:
    host, theory = patch.host, patch.theory
    if patch.plan.choices.logic:
        model = host.graph.model.copy()
        write_record(model.proto, patch, None, {})
        return Built(model)
    refuse_random(host.graph)
    _refuse_unreached(host)
    scoring = Scoring(patch)
    emit, guarded = scoring.emit, guard(scoring)
    emit.scope, emit.doc = "", ""
    logits = guarded.logits
    scoring.answers = lambda index: _answers(scoring, host.heads[index], logits[index])
    outputs = _added_outputs(scoring)
    names = [given.name for given in (*theory.schema.side_inputs, *outputs)]
    taken = set(names).intersection(all_names(host.graph.model.proto.graph))
    if taken := taken | {name for name in names if names.count(name) > 1}:
        raise ModelError(
            f"the model already uses the name {listing(taken)}. Rename it in the rules."
        )
    emit.scope, emit.doc = "", ""
    for index, own in enumerate(logits):
        _close(scoring, index, own)
    model, undo = scoring.splice.finish(theory.schema.side_inputs, outputs)
    write_record(model.proto, patch, undo, tables_in(emit, theory))
    return Built(model, guarded.is_exact)


def _answers(scoring: Scoring, head: Head, logits: str) -> str:
    """Give the values, or whether each class is given."""
    emit, task, axis = scoring.emit, head.task, 1 + head.has_positions
    if task.gives_values:
        return logits
    cuts = np.array(task.cuts, head.dtype)
    if not task.gives_one:
        return emit.op("Greater", logits, cuts)
    if head.width > 2:
        return emit.op("Equal", emit.op("ArgMax", logits, axis=axis), np.arange(head.width))
    lead = (
        logits
        if head.width == 1
        else emit.op("Sub", *[emit.slice(logits, k, k + 1, axis) for k in (1, 0)])
    )
    is_second = emit.op("Greater", lead, cuts)
    return emit.op("Concat", emit.op("Not", is_second), is_second, axis=axis)


def _reasons(scoring: Scoring) -> list[Node]:
    """Whether each weighted or guaranteed clause holds, in the file's order."""
    theory, clauses = scoring.patch.theory, dict[int, list[Node]]()
    for rule in theory.rules:
        if rule.kind not in ("learned", "at_most", "at_least"):
            clauses.setdefault(rule.clause.start, []).append(rule.holds)
    cannot = "--reasons cannot add its output, because"
    if not clauses:
        raise ModelError(f"{cannot} no clause is weighted or guaranteed.")
    if REASONS in theory.exposed:
        raise ModelError(f"{cannot} a helper is exposed under that name.")
    return [scoring.builder.any_of(truths) for truths in clauses.values()]


def _added_outputs(scoring: Scoring) -> list[Input]:
    emit, theory, builder = scoring.emit, scoring.patch.theory, scoring.builder
    groups: dict[str, Sequence[Node]] = {name: [node] for name, node in theory.exposed.items()}
    if scoring.patch.plan.choices.reasons:
        groups[REASONS] = _reasons(scoring)
    emit.scope, added, head = "outputs/", [], scoring.heads[0]
    for name, nodes in groups.items():
        types = [builder.type(node) for node in nodes]
        is_exposed = name in theory.exposed
        has_positions = head.has_positions and (
            not is_exposed or any(t.axes or t.stage > Stage.INPUTS for t in types)
        )
        lowered = lower_crisp(emit, builder.frozen(), [(nodes, "bool")], scoring.sources(0))
        (block,) = lowered.at_rank(emit, 2 + has_positions)
        rows = emit.op("Transpose", block, perm=[1, 2, 0] if has_positions else [1, 0])
        rows = emit.spread(rows, emit.slice(scoring.before[0], 0, 1, 2)) if has_positions else rows
        shape = (None,) * has_positions + (len(nodes),) * (not is_exposed)
        emit.op("Reshape", rows, np.array([0] * (1 + len(shape)), np.int64), out=name)
        added.append(Input(name, "bool", shape))
    return added


def _close(scoring: Scoring, index: int, logits: str) -> None:
    """Feed the head's outputs. Unless scores are logits, only changed answers are remade."""
    emit, graph, head = scoring.emit, scoring.patch.host.graph, scoring.heads[index]
    scores, before = scoring.scores[index], scoring.before[index]
    if not head.is_plain:
        changed = host_logits.changed(emit, head, before, logits)
        for pick in head.picks:
            label, attach = scoring.splice.detach(pick.tensor)
            new = host_logits.close_pick(emit, head, pick, logits)
            picked = emit.op("Where", changed, new, emit.reshape(label, -1, 1))
            attach(emit.op("Reshape", picked, emit.op("Shape", label)))
        own = host_logits.in_order(emit, graph, head, scores)
        logits = emit.op("Where", changed, host_logits.close_scores(emit, head, logits), own)
    scoring.attach[index](host_logits.laid_out(emit, graph, head, logits, scores))


def _refuse_unreached(host: Host) -> None:
    graph = host.graph
    for head in host.heads:
        if strays := stray_outputs(graph, head.outputs, head.scores.tensor):
            raise ModelError(
                f"{listing(map(repr, strays))} comes from the same layers as '{head.name}' but not "
                "from its scores, so rules would not reach it. Export the model without it, "
                "or make it from those scores."
            )
        later = graph.downstream([head.linear or head.scores.tensor])
        for other in host.heads:
            if other is not head and graph.maker[other.scores.tensor] in later:
                raise ModelError(
                    f"'{other.name}' is made from '{head.name}', so changing one would move the "
                    "other. Export the two as one output."
                )


def refuse_random(graph: Graph) -> None:
    for node in (graph.nodes[index] for index in sorted(graph.upstream(graph.outputs))):
        mode = graph.value(node.input[2]) if node.op_type == "Dropout" and node.input[2:] else None
        if node.op_type in RANDOM or (mode is not None and mode.any()):
            raise ModelError(
                f"the output of {graph.model.name} is random, because {node.op_type} "
                f"'{node.name}' is live, so a patch cannot be verified. Export it in eval mode."
            )
        if attribute(node, "training_mode"):
            raise ModelError(
                f"{node.op_type} '{node.name}' is in training mode, so one row's output depends "
                "on the others. Export the model in eval mode."
            )
