"""Types and shapes, inferred afresh and without reading any large weight."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import OWN_OPSET
from onnx_ski.graph.model import Model

# Shapes and axes are this small, and inference needs their values. Weights seldom are.
_SMALL = 256

# Standard operators that give the same shape and type as one that ONNX cannot infer.
_SHAPED_LIKE = {"FusedGemm": "Gemm", "FusedConv": "Conv", "FusedMatMul": "MatMul"}
_SHAPED_LIKE |= dict.fromkeys(
    ["Gelu", "FastGelu", "BiasGelu", "QuickGelu", "SkipLayerNormalization", "Imputer"], "Identity"
)


class Layout(NamedTuple):
    """A tensor's numpy type, and its sizes where its rank is known. None is an unknown size."""

    dtype: str
    shape: tuple[int | None, ...] | None = None


def layout_of(info: ValueInfoProto) -> Layout | None:
    tensor = info.type.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        return None
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return Layout(dtype, shape if tensor.HasField("shape") else None)


def skeleton(model: Model, nodes: Sequence[NodeProto] = ()) -> ModelProto:
    """Copy the model with its large weights turned into inputs."""
    proto, graph = model.proto, model.proto.graph
    small = [model.loaded(t) for t in graph.initializer if prod(t.dims) <= _SMALL]
    listed = {given.name for given in graph.input}
    weights = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if prod(tensor.dims) > _SMALL and tensor.name not in listed
    ]
    bare = helper.make_graph(
        nodes or graph.node,
        graph.name,
        [*graph.input, *weights],
        graph.output,
        small,
        value_info=graph.value_info,
        sparse_initializer=graph.sparse_initializer,
    )
    return ModelProto(
        ir_version=proto.ir_version,
        opset_import=proto.opset_import,
        functions=proto.functions,
        graph=bare,
    )


def infer_layouts(model: Model, nodes: Sequence[NodeProto]) -> dict[str, Layout]:
    """Infer from the inputs alone, since recorded shapes may be stale. The nodes must be sorted."""
    bare = skeleton(model, nodes)
    del bare.graph.value_info[:]
    del bare.graph.output[:]
    for node in bare.graph.node:
        if node.domain == "ai.onnx.ml" and node.op_type in ("Scaler", "Normalizer"):
            node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT))
        elif node.domain in ("com.microsoft", "ai.onnx.ml") and node.op_type in _SHAPED_LIKE:
            node.domain, node.op_type = "", _SHAPED_LIKE[node.op_type]
            if node.op_type == "Identity":
                del node.input[1:], node.output[1:]
        elif node.domain == "ai.onnx.ml" and (width := _ml_width(node)):
            _as_inputs(bare, node, width)
    if all(opset.domain for opset in bare.opset_import):
        bare.opset_import.append(helper.make_opsetid("", OWN_OPSET))
    try:
        graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{model.name} is not a valid ONNX model: {error}") from error
    layouts = {info.name: layout_of(info) for info in [*graph.input, *graph.value_info]}
    for tensor in model.proto.graph.initializer:
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        layouts[tensor.name] = layout_of(info)
    return {name: layout for name, layout in layouts.items() if layout}


def _ml_width(node: NodeProto) -> int:
    """ONNX infers little or nothing for these, though their attributes give their width."""
    given = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in ("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor"):
        return next((given[name].i for name in ("targets", "n_targets") if name in given), 1)
    labels = [a.strings or a.ints for name, a in given.items() if name.startswith("classlabels")]
    count = max(map(len, labels), default=0)
    if node.op_type == "SVMClassifier" and "prob_a" not in given and "vectors_per_class" in given:
        return max(2, count * (count - 1) // 2)
    return count if node.op_type.endswith("Classifier") and len(node.output) > 1 else 0


def _as_inputs(bare: ModelProto, node: NodeProto, width: int) -> None:
    """Declare the node's results as inputs, and leave it nothing to make."""
    is_text = any(a.name == "classlabels_strings" and a.strings for a in node.attribute)
    declare, (*label, scores) = helper.make_tensor_value_info, node.output
    bare.graph.input.append(declare(scores, TensorProto.FLOAT, [None, width]))
    for name in label:
        bare.graph.input.append(
            declare(name, TensorProto.STRING if is_text else TensorProto.INT64, [None])
        )
    node.CopyFrom(helper.make_node("Identity", node.input[:1], [f"{scores}/unused"]))


def is_stale(recorded: Layout | None, inferred: Layout | None) -> bool:
    """Whether a recorded shape contradicts inference, or fixes a batch size that is free."""
    if not recorded or not inferred or recorded.shape is None or inferred.shape is None:
        return bool(recorded and inferred and recorded.dtype != inferred.dtype)
    if recorded.dtype != inferred.dtype or len(recorded.shape) != len(inferred.shape):
        return True
    pairs = enumerate(zip(recorded.shape, inferred.shape))
    return any(said and said != real and (real or axis == 0) for axis, (said, real) in pairs)
