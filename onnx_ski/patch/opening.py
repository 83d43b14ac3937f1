"""Opens a model into its host and its patch. Nothing here compiles a current format again."""

from dataclasses import dataclass, replace

from onnx import TensorProto

from onnx_ski.errors import ModelError
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.graph.opsets import as_given, raised
from onnx_ski.host.asked import Asked
from onnx_ski.host.head import Head
from onnx_ski.host.heads import choose_head
from onnx_ski.patch import format_1, record
from onnx_ski.patch.graft import with_stored_weights
from onnx_ski.patch.parameters import Parameters, blank_readout, untrained
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import Record
from onnx_ski.patch.splice import undo_splice


@dataclass(frozen=True)
class Opened:
    """A model as it is, and what lies under its patch."""

    model: Model
    record: Record | None
    # The model without its patch, or None if another tool has rewritten the graph since.
    original: Model | None

    @property
    def is_grafted(self) -> bool:
        """Whether it holds rules that can be taken out."""
        return bool(self.record and self.record.undo and self.original)

    def require_original(self) -> Model:
        if self.original is None:
            raise ModelError(
                f"another tool has rewritten {self.model.name} since it was patched, so its rules "
                "cannot be taken out. Use the model as onnx-ski wrote it."
            )
        return self.original

    def graph(self) -> Graph:
        """The host's graph. In a rewritten model, the whole graph stands in for it."""
        return raised(Graph(self.original or self.model))

    def patch(self) -> Patch | None:
        if self.record is None:
            return None
        if self.record.format == 1:
            plan, saved = format_1.migrated(
                self.model, self.graph(), self.record, self.original is not None
            )
        else:
            plan, saved = record.read_circuit(
                self.model, self.graph(), record.read_text(self.model)
            )
        if self.original is None:
            heads = tuple(_found_again(plan.host.graph, head) for head in plan.host.heads)
            host, theory = replace(plan.host, heads=heads), replace(plan.theory, offered=())
            plan = replace(plan, host=host, theory=theory)
            return Patch(plan, untrained(plan), self.record.host_trained)
        readouts = tuple(
            blank_readout(plan, head, truths) for head, truths in enumerate(saved.truths)
        )
        parameters = Parameters(readouts, untrained(plan).numbers, saved.scales, saved.is_tried)
        if self.record.undo:
            parameters = with_stored_weights(plan, parameters, self.model, self.record.undo.prefix)
        return Patch(plan, parameters, self.record.host_trained)


def _found_again(graph: Graph, head: Head) -> Head:
    """Outputs keep their names when another tool rewrites a model, but other tensors may not."""
    if any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.stored.values()):
        head = replace(head, narrowest="float16")
    layout = graph.layout(head.scores.tensor)
    if layout and layout.dtype == head.dtype and all(name in graph.maker for name in head.tensors):
        return head
    asked = Asked(head.name, head.task.name, head.task.classes.declared)
    try:
        return replace(choose_head(graph, asked), task=head.task, narrowest=head.narrowest)
    except ModelError:
        if all(name in graph.maker for name in head.tensors):
            return head
        raise


def open_model(model: Model) -> Opened:
    if (found := record.read_format(model)) is None:
        return Opened(model, None, model)
    first = format_1.read_first_part(model) if found == 1 else record.read_first_part(model)
    original = undo_splice(model, first.undo) if first.undo else model.copy()
    if original:
        record.remove_record(original.proto)
    return Opened(model, first, original and as_given(original))
