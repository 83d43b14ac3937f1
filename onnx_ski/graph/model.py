"""A model in memory, whose large external weights stay on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import ModelError
from onnx_ski.files import PathLike


class Raise(NamedTuple):
    """What raising a model's opset changed: the old one, additions, and the old nodes."""

    opset: int
    prefix: str
    originals: list[tuple[int, str]]


@dataclass(frozen=True)
class Model:
    proto: ModelProto
    name: str = "the model"
    # Where the external data lie, if there are any.
    folder: Path | None = None
    raised: Raise | None = None

    def copy(self) -> "Model":
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def external(self) -> list[TensorProto]:
        return [tensor for tensor in self.proto.graph.initializer if uses_external_data(tensor)]

    def extent(self, tensor: TensorProto) -> tuple[Path, int, int]:
        """Give the file, offset and length of an external tensor, all checked."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self.folder is None:
            raise ModelError(
                f"the weights in '{location}' are not loaded. Pass the model's path instead."
            )
        path = (self.folder / location.replace("\0", "")).resolve()
        if not path.is_relative_to(self.folder):
            raise ModelError(
                f"{self.name} keeps weights in '{location}', outside its own folder. "
                "Save the model with its data file beside it, and not behind a link."
            )
        if not path.is_file():
            raise ModelError(f"{self.name} needs its weights file '{location}' beside it.")
        size = path.stat().st_size
        offset, length = entries.get("offset", "0"), entries.get("length", "0")
        if not (offset.isdecimal() and length.isdecimal()) or int(offset) + int(length) > size:
            raise ModelError(f"the weights file '{location}' is cut short. Copy it again.")
        return path, int(offset), int(length) or size - int(offset)

    def loaded(self, tensor: TensorProto) -> TensorProto:
        if not uses_external_data(tensor):
            return tensor
        self.extent(tensor)
        copy = TensorProto()
        copy.CopyFrom(tensor)
        load_external_data_for_tensor(copy, str(self.folder))
        copy.ClearField("external_data")
        copy.ClearField("data_location")
        return copy

    def array(self, tensor: TensorProto) -> Array:
        try:
            return numpy_helper.to_array(self.loaded(tensor))
        except ValueError as error:
            raise ModelError(
                f"{self.name} is damaged: '{tensor.name}' does not fit its shape."
            ) from error

    def whole(self) -> ModelProto:
        """Give a copy with all of its weights inside."""
        copy = self.copy()
        for tensor in copy.external():
            tensor.CopyFrom(self.loaded(tensor))
        return copy.proto

    def size(self) -> int:
        return self.proto.ByteSize() + sum(self.extent(tensor)[2] for tensor in self.external())

    def with_weights(self, weights: Mapping[str, Array]) -> "Model":
        """Give a copy with new values, each in the type that the model has for it."""
        copy = self.copy()
        for name, tensor in stored_tensors(copy.proto.graph).items():
            if name in weights:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                value = weights[name].reshape(tuple(tensor.dims)).astype(dtype)
                tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
        return copy


def stored_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """Find the initializers, and the tensors that Constant nodes hold."""
    held = {
        node.output[0]: attribute.t
        for node in graph.node
        if node.op_type == "Constant" and node.output
        for attribute in node.attribute
        if attribute.name == "value"
    }
    return {tensor.name: tensor for tensor in graph.initializer} | held


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _nested_tensors(nodes: "list[NodeProto]") -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from _nested_tensors(list(graph.node))


def load_model(source: PathLike | ModelProto) -> Model:
    """Read a model and check where its external data lie. The source is never changed."""
    model = Model(source).copy() if isinstance(source, ModelProto) else _read(Path(source))
    proto = model.proto
    if not (proto.ir_version and proto.opset_import and proto.graph.node and proto.graph.output):
        raise ModelError(f"{model.name} is not a whole ONNX model. Is it empty, or cut short?")
    if not _is_sound(proto):
        raise ModelError(f"{model.name} is damaged: a name, a type or a weight in it is not valid.")
    for tensor in model.external():
        model.extent(tensor)
    # Only the main graph's initializers are worth leaving on disk.
    nodes = [*proto.graph.node, *(node for f in proto.functions for node in f.node)]
    for tensor in filter(uses_external_data, _nested_tensors(nodes)):
        tensor.CopyFrom(model.loaded(tensor))
    return model


def _is_sound(proto: ModelProto) -> bool:
    """Protobuf is lax: it gives bytes for bad text, and takes any number for a type."""
    graph, types = proto.graph, onnx.helper.get_all_tensor_dtypes()
    values = [*graph.input, *graph.output, *graph.value_info]
    texts = [graph.name, *(value.name for value in values), *(o.domain for o in proto.opset_import)]
    texts += [size.dim_param for value in values for size in value.type.tensor_type.shape.dim]
    texts += [text for entry in proto.metadata_props for text in (entry.key, entry.value)]
    for node in graph.node:
        texts += [node.name, node.op_type, node.domain, *node.input, *node.output]
        texts += [attribute.name for attribute in node.attribute]
    for tensor in stored_tensors(graph).values():
        texts += [
            tensor.name,
            *(text for entry in tensor.external_data for text in (entry.key, entry.value)),
        ]
        if tensor.data_type not in types or min(tensor.dims, default=0) < 0:
            return False
    has_ends = all(
        node.output and (node.input or "Constant" in node.op_type or "Random" in node.op_type)
        for node in graph.node
        if isinstance(node.op_type, str) and not node.domain
    )
    return has_ends and all(isinstance(text, str) for text in texts)


def _read(path: Path) -> Model:
    if path.suffix.lower() in (".pl", ".csv", ".tsv", ".parquet", ".npy", ".npz"):
        raise ModelError(f"{path} is not an ONNX model. Are the arguments swapped?")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or it is cut short.") from error
    return Model(proto, str(path), path.absolute().parent.resolve())
