"""Builds a patched model from a patch, and opens one into its patch again."""

from dataclasses import dataclass

from onnx_ski.errors import ModelError, listing
from onnx_ski.graph.index import RANDOM, Graph, all_names, attribute
from onnx_ski.graph.model import Model
from onnx_ski.host import sealed
from onnx_ski.host.head import FLOATS
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.language.program import read_program
from onnx_ski.language.source import Source
from onnx_ski.patch.graft import Graft, read_learned
from onnx_ski.patch.guard import apply_guarantees, apply_weights
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import Record, read_record, remove_record, write_record
from onnx_ski.patch.splice import Splice, Undo, undo_splice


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
    _refuse_misread(patch)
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
    if head.is_sealed or head.picks:
        logits = _resealed(patch, splice, scores, before, logits)
    elif not sealed.is_matrix(graph, head):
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
    """Put new logits into every tensor that does not follow from them, on the rows that changed."""
    emit, head, graph = splice.emit, patch.head, patch.graph
    changed = sealed.changed_rows(emit, before, after)
    closed, by_class = sealed.close_scores(emit, graph, head, after)

    def where_changed(new: str, old: str, is_matrix: bool = False) -> str:
        if is_matrix:
            return emit.op("Where", changed, new, old)
        shape = emit.op("Shape", old)
        return emit.op("Reshape", where_changed(new, emit.op("Flatten", old), True), shape)

    node = sealed.sealing_node(graph, head)
    if node.op_type.endswith("Classifier"):
        label, attach = splice.detach(node.output[0])
        attach(where_changed(sealed.close_label(emit, node, head, by_class), label))
    for name in head.picks:
        pick, attach = splice.detach(name)
        attach(where_changed(emit.op("ArgMax", by_class, axis=1), pick))
    return where_changed(closed, scores, sealed.is_matrix(graph, head))


def _refuse_misread(patch: Patch) -> None:
    graph, head = patch.graph, patch.head
    for name in patch.siblings() if patch.task != "regression" else ():
        layout = graph.layout(name)
        if layout and layout.dtype not in FLOATS:
            raise ModelError(
                f"the label '{name}' is not made from '{head.outputs[0]}', so rules would not "
                "reach it. Export the model without it, or with the ArgMax of its scores as label."
            )
    for index in graph.downstream([head.scores]) & graph.upstream(graph.outputs):
        node = graph.nodes[index]
        if node.op_type == "ArgMin" or attribute(node, "largest") == 0:
            raise ModelError(
                f"{node.op_type} '{node.name}' picks the lowest of '{head.outputs[0]}', and rules "
                "take the highest score to win. Export the model with its scores negated."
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
