"""What a host offers to rules: its inputs, its encoded text and its hidden tensors."""

from collections.abc import Collection
from math import prod

from onnx import NodeProto

from onnx_ski.circuit.schema import TEXT, Column, Feature, Input
from onnx_ski.errors import ModelError, suggestion
from onnx_ski.graph.index import Graph, attribute
from onnx_ski.graph.shapes import Layout, layout_of
from onnx_ski.language.layout import Interface


def interface(
    graph: Graph, scores: Collection[str] = (), without: Collection[str] = ()
) -> Interface:
    """`scores` are what the rules change, and `without` the inputs that a patch has added."""
    inputs = []
    for given in graph.inputs:
        layout = layout_of(given)
        if layout is None or layout.shape == ():
            raise ModelError(
                f"the input '{given.name}' is not a tensor with a row for each example."
            )
        if given.name not in without:
            shape = (None,) if layout.shape is None else layout.shape[1:]
            inputs.append(Input(given.name, layout.dtype, shape))

    def readable(name: str) -> Layout:
        layout = graph.layout(name)
        if name not in graph.live or layout is None:
            raise LookupError(
                f"the model has no tensor '{name}'", suggestion(name, sorted(graph.live))
            )
        if name in scores or graph.maker.get(name) in graph.downstream(scores):
            raise LookupError(
                f"'{name}' is what these rules change", "Read an earlier tensor, or another head."
            )
        if layout.dtype == TEXT:
            raise LookupError(f"'{name}' holds text", "Read a tensor of numbers.")
        return layout

    def locate(name: str, position: int) -> Column:
        layout = readable(name)
        sizes = layout.shape[1:] if layout.shape else (None,)
        # Where an input's length varies, the shortest example has just one position.
        width = prod(size or 1 for size in sizes)
        if position >= width and None not in sizes:
            raise LookupError(
                f"'{name}' has no column {position}", f"Its columns are 0 to {width - 1}."
            )
        if position >= width and layout.shape and any(None in given.shape for given in inputs):
            hint = f"Read all of it, at any length, with ':- sequence(Name, '{name}').'"
            raise LookupError(
                f"'{name}' varies in length, so it may have no column {position}", hint
            )
        return Column(name, position, layout.dtype)

    def locate_along(name: str, position: int, count: int) -> Column:
        layout = readable(name)
        sizes = (layout.shape or (None, None))[1:]
        if count == 1 and sizes:
            return Column(name, 0, layout.dtype, "whole")
        if len(sizes) < 2 or count not in (sizes[0], sizes[-1]):
            hint = "List a name, or _, for each of its columns."
            raise LookupError(f"'{name}' does not have {count} columns at each position", hint)
        return Column(name, position, layout.dtype, "last" if sizes[-1] == count else "first")

    return Interface(tuple(inputs), _encoders(graph, inputs), locate, locate_along)


def _encoders(graph: Graph, inputs: list[Input]) -> dict[Column, Feature]:
    """Follow each text column to the node that turns it into numbers, which knows its values."""
    carried = {given.name: given.columns() for given in inputs if given.dtype == TEXT}
    encoders: dict[Column, Feature] = {}
    for node in graph.nodes if carried else ():
        # An imputer's Where passes on its last input, wherever that is not missing.
        source = node.input[-1 if node.op_type == "Where" else 0] if node.input else ""
        if source not in carried:
            continue
        columns, output = carried[source], node.output[0]
        picked = graph.value(node.input[1]) if len(node.input) > 1 else None
        if node.op_type in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Where"):
            carried[output] = columns
        elif node.op_type == "Concat" and all(name in carried for name in node.input):
            carried[output] = [column for name in node.input for column in carried[name]]
        elif node.op_type in ("Gather", "ArrayFeatureExtractor") and picked is not None:
            carried[output] = [columns[index] for index in picked.ravel()]
        else:
            encoded = [(column, _encoded(node, place)) for place, column in enumerate(columns)]
            encoders |= {column: feature for column, feature in encoded if feature}
    return encoders


def _encoded(node: NodeProto, place: int) -> Feature | None:
    output = node.output[0]
    if node.op_type == "OneHotEncoder":
        values = tuple(attribute(node, "cats_strings", ()))
        reads = [Column(output, place * len(values) + k, "float32") for k in range(len(values))]
        return Feature(reads=tuple(reads), encoding="one_hot", values=values)
    for name, dtype in (("values_int64s", "int64"), ("values_floats", "float32")):
        if node.op_type == "LabelEncoder" and len(codes := attribute(node, name, ())) > 1:
            values = tuple(attribute(node, "keys_strings", ()))
            column = Column(output, place, dtype)
            return Feature(reads=(column,), encoding="coded", values=values, codes=tuple(codes))
    return None
