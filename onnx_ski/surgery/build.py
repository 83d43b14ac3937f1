"""Builds a patched model from a patch, and opens one into its patch again."""

from dataclasses import dataclass

from onnx_ski.errors import ModelError, listing
from onnx_ski.lowering.emitter import indices
from onnx_ski.rules.binding import NAME_THE_FEATURES
from onnx_ski.rules.program import read_program
from onnx_ski.rules.source import Source
from onnx_ski.surgery import sealed
from onnx_ski.surgery.graft import Graft, read_learned
from onnx_ski.surgery.graph import RANDOM, Graph, all_names, attribute
from onnx_ski.surgery.guard import apply_guarantees, apply_weights
from onnx_ski.surgery.model import Model
from onnx_ski.surgery.patch import Patch
from onnx_ski.surgery.record import Record, read_record, remove_record, write_record
from onnx_ski.surgery.splice import Splice, Undo, undo_splice


def build(patch: Patch) -> Model:
    """Make the model that a patch describes. Without rules in its graph, that is the host."""
    if not patch.program.rules:
        return patch.graph.model
    if patch.choices.logic:
        model, undo = patch.graph.model.copy(), None
    else:
        model, undo = _spliced(patch)
    source, calibration = patch.program.source, patch.learned.calibration if patch.learned else None
    record = Record(source.name, source.text, patch.choices, calibration, patch.host_trained, undo)
    write_record(model.proto, record)
    return model


def _spliced(patch: Patch) -> tuple[Model, Undo]:
    refuse_random(patch.graph)
    _refuse_guessed_binding(patch)
    graph, head, splice = patch.graph, patch.head, Splice(patch.graph)
    emit, graft = splice.emit, Graft(patch, splice)
    is_grafted = bool(patch.truths(patch.parameters.calibration))
    if is_grafted:
        graft.join_layers()
    scores, attach = splice.detach(head.scores)
    before = sealed.open_logits(emit, graph, head, scores)
    logits = graft.finish_scores(before) if is_grafted else before
    logits = apply_guarantees(emit, patch, apply_weights(emit, patch, logits))
    emit.scope, emit.doc = "", ""
    if head.is_sealed:
        logits = _resealed(patch, splice, scores, before, logits)
    elif before != scores:
        logits = emit.op("Reshape", logits, emit.op("Shape", scores))
    attach(logits)
    side_inputs = patch.schema.side_inputs
    if taken := {given.name for given in side_inputs} & set(all_names(graph.model.proto.graph)):
        raise ModelError(
            f"the model already uses the name {listing(taken)}. Rename the side input."
        )
    axis = next(iter(graph.inputs[0].type.tensor_type.shape.dim), None)
    return splice.finish(side_inputs, (axis.dim_value or axis.dim_param or None) if axis else None)


def _resealed(patch: Patch, splice: Splice, scores: str, before: str, after: str) -> str:
    emit, head = splice.emit, patch.head
    node = sealed.sealing_node(patch.graph, head)
    changed = sealed.changed_rows(emit, before, after)
    closed, logits = sealed.close_scores(emit, patch.graph, head, after)
    if node.op_type.endswith("Classifier"):
        label, attach = splice.detach(node.output[0])
        mask = emit.op("Reshape", changed, indices(-1))
        attach(emit.op("Where", mask, sealed.close_label(emit, node, head, logits), label))
    return emit.op("Where", changed, closed, scores)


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


def _refuse_guessed_binding(patch: Patch) -> None:
    theory = patch.theory
    if theory.binding.by_position and not patch.choices.positional:
        for rule in theory.rules:
            if rule.kind != "learned" and len(rule.clause.head.args) > 1:
                message = "no names say which column each argument is, and this rule acts untrained"
                hint = f"{NAME_THE_FEATURES} If the head is in that order, give --positional."
                raise patch.program.source.error(rule.clause.start, message, hint)


@dataclass(frozen=True)
class Opened:
    """A model as it is, and the patch that it holds."""

    model: Model
    record: Record | None
    # The model without its patch, or None if another tool has rewritten the graph since.
    host: Model | None

    def require_host(self) -> Model:
        if self.host is None:
            raise ModelError(
                f"another tool has rewritten {self.model.name} since it was patched, so its rules "
                "cannot be taken out. Use the model as onnx-ski wrote it."
            )
        return self.host

    def patch(self) -> Patch:
        """Give the rules and the host. In a rewritten model, the graph stands in for the host."""
        record, graph = self.record, Graph(self.host or self.model)
        if record is None:
            return Patch(graph)
        program = read_program(Source(record.rules_name, record.rules))
        return Patch(graph, program, record.choices, None, record.host_trained)

    def with_parameters(self, patch: Patch) -> Patch:
        record = self.record
        if record is None or record.undo is None or self.host is None or not patch.offered:
            return patch
        learned = read_learned(patch, self.model, record.undo.prefix, record.calibration)
        return patch.updated(learned, {})


def open_model(model: Model) -> Opened:
    record = read_record(model)
    if record is None:
        return Opened(model, None, model)
    host = undo_splice(model, record.undo) if record.undo else model.copy()
    if host:
        remove_record(host.proto)
    return Opened(model, record, host)
