"""The interpreter computes what onnxruntime does, where onnx's own cases do not reach."""

import copy
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from onnx_ski.training.interpreter import GraphModule, unsupported

EXPORTS = Path(__file__).parents[1] / "fixtures" / "exports"
FLOATING = [
    name for name in json.loads((EXPORTS / "manifest.json").read_text()) if "int8" not in name
]
FLOATS = {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}


def scores_only(model):
    """Cut off the label and ZipMap outputs, and sort the nodes, which one converter does not."""
    graph = model.graph
    names = [out.name for out in graph.output if out.type.tensor_type.elem_type in FLOATS]
    names += [node.input[0] for node in graph.node if node.op_type == "ZipMap"]
    makers = {name: node for node in graph.node for name in node.output}
    kept = {}

    def keep(name):
        if name in makers:
            for operand in makers[name].input:
                keep(operand)
            kept.setdefault(makers[name].output[0], copy.deepcopy(makers[name]))

    for name in names:
        keep(name)
    del graph.node[:]
    graph.node.extend(kept.values())
    del graph.output[:]
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    return model


def assert_agrees(model, feeds, trainable=(), tolerance=2e-5):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    module = GraphModule(model, trainable)
    results = module(**{name: torch.tensor(array) for name, array in feeds.items()})
    results = results if isinstance(results, tuple) else (results,)
    for result, expected in zip(results, session.run(None, feeds), strict=True):
        np.testing.assert_allclose(
            result.detach().numpy(), expected, rtol=tolerance, atol=tolerance, strict=True
        )
    return module, results


@pytest.mark.parametrize("name", FLOATING)
def test_export_agrees_with_onnxruntime_and_every_weight_gets_a_gradient(name):
    model = scores_only(onnx.load(EXPORTS / name))
    for node in model.graph.node:
        if node.op_type == "Dropout":  # onnxruntime would drop values at random
            del node.input[1:]
    stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        if value.name not in stored:
            kind = value.type.tensor_type
            rows = random.normal(size=[dim.dim_value or 5 for dim in kind.shape.dim])
            feeds[value.name] = rows.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    trainable = {name for name, kind in stored.items() if kind in FLOATS}
    module, results = assert_agrees(model, feeds, trainable, 1e-2 if "fp16" in name else 2e-5)
    sum(result.square().sum() for result in results).backward()
    assert set(module.state_dict()) == trainable
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


def test_quantised_export_lists_what_cannot_run():
    model = onnx.load(EXPORTS / "ort_int8_qdq.onnx")
    assert unsupported(model) == ["DequantizeLinear", "QuantizeLinear"]


def case(opset, operator, *inputs, outputs=1, **attributes):
    """One node. An input is a shape to fill at random, an array, or None to leave it out."""
    return pytest.param(opset, operator, inputs, outputs, attributes, id=f"{operator}-{opset}")


def recurrent(gates, sides):
    weights = (sides, gates * 3, 2), (sides, gates * 3, 3), (sides, gates * 6)
    return (5, 4, 2), *weights, np.int32([5, 2, 1, 4]), (sides, 4, 3)


CUBE, IMAGE = (2, 3, 4), (2, 4, 7, 6)
BOTH_WAYS = {"hidden_size": 3, "direction": "bidirectional"}
GAPS = np.float32([[1, np.nan, 0], [np.nan, -2, 3], [0, 0, 0]])

OLD_FORMS = [
    case(9, "Clip", CUBE, min=-0.5, max=0.25),
    case(10, "Clip", CUBE, max=0.25),
    case(11, "Clip", CUBE, None, np.float32(0.25)),
    case(9, "Softmax", CUBE),
    case(11, "Softmax", CUBE, axis=-2),
    case(12, "LogSoftmax", CUBE, axis=0),
    case(13, "Softmax", CUBE, axis=1),
    case(9, "Slice", CUBE, starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    case(9, "Slice", CUBE, starts=[1], ends=[2]),
    case(10, "Slice", CUBE, *np.int64([[-1], [-(2**63)], [2], [-2]])),
    case(9, "Pad", CUBE, pads=[0, 1, 2, 1, 0, -1], value=1.5),
    case(10, "Pad", CUBE, pads=[0, 1, 2, 0, 2, 1], mode="reflect"),
    case(11, "Pad", CUBE, np.int64([0, 1, 2, 1, 0, -1]), mode="edge"),
    case(9, "Split", CUBE, outputs=2, axis=2, split=[1, 3]),
    case(11, "Split", CUBE, outputs=3, axis=-2),
    case(9, "Squeeze", (1, 3, 1), axes=[2]),
    case(11, "Squeeze", (1, 3, 1)),
    case(11, "Unsqueeze", CUBE, axes=[-1, 1]),
    case(9, "ReduceSum", CUBE, axes=[0, 2], keepdims=0),
    case(13, "ReduceMean", CUBE, axes=[-1]),
    case(17, "ReduceMax", CUBE),
    case(11, "ReduceMin", CUBE, axes=[1], keepdims=0),
    case(9, "Dropout", CUBE, ratio=0.5),
    case(9, "BatchNormalization", IMAGE, (4,), (4,), (4,), np.float32([1, 2, 3, 4]), momentum=0.9),
]

LAYERS = [
    case(9, "Conv", IMAGE, (6, 2, 3, 2), (6,), group=2, pads=[0, 2, 1, 1], dilations=[2, 1]),
    case(11, "Conv", IMAGE, (4, 1, 3, 3), group=4, auto_pad="SAME_UPPER", strides=[2, 2]),
    case(11, "Conv", IMAGE, (3, 4, 2, 2), auto_pad="SAME_LOWER"),
    case(11, "Conv", (1, 2, 4, 4, 4), (3, 2, 2, 2, 2), auto_pad="VALID"),
    case(12, "MaxPool", IMAGE, outputs=2, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    case(12, "MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2], storage_order=1),
    case(10, "MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    case(11, "AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    case(9, "LSTM", *recurrent(4, 2), (2, 4, 3), (2, 9), outputs=3, **BOTH_WAYS),
    case(14, "LSTM", *recurrent(4, 1), outputs=3, hidden_size=3, direction="reverse", clip=0.5),
    case(14, "LSTM", *recurrent(4, 1), hidden_size=3, input_forget=1),
    case(9, "GRU", *recurrent(3, 2), outputs=2, **BOTH_WAYS),
    case(14, "GRU", *recurrent(3, 2), outputs=2, linear_before_reset=1, **BOTH_WAYS),
    case(
        14,
        "GRU",
        *recurrent(3, 1),
        hidden_size=3,
        activations=["HardSigmoid", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    case(14, "RNN", *recurrent(1, 2), outputs=2, activations=["Relu", "Tanh"], **BOTH_WAYS),
    case(10, "ThresholdedRelu", GAPS, alpha=-1.0),
]

EXTENSIONS = [
    case("ai.onnx.ml", "Scaler", (4, 2), offset=[1.0, 2.0], scale=[0.5, 3.0]),
    case("ai.onnx.ml", "Scaler", np.int64([[1, 5]]), offset=[1.5], scale=[0.5]),
    *(case("ai.onnx.ml", "Normalizer", (6, 3), norm=norm) for norm in ("MAX", "L1", "L2")),
    case("ai.onnx.ml", "Normalizer", np.zeros((1, 3), np.float32), norm="L2"),
    case("ai.onnx.ml", "Imputer", GAPS, imputed_value_floats=[7.0], replaced_value_float=np.nan),
    case("ai.onnx.ml", "Imputer", GAPS, imputed_value_floats=[7.0, 8, 9], replaced_value_float=0.0),
    case("ai.onnx.ml", "ArrayFeatureExtractor", (4,), np.int64([[3], [1]])),
    case("com.microsoft", "Gelu", CUBE),
    case("com.microsoft", "BiasGelu", CUBE, (4,)),
    case("com.microsoft", "FastGelu", CUBE),
    case("com.microsoft", "FastGelu", CUBE, (4,)),
    case("com.microsoft", "QuickGelu", CUBE),
    case("com.microsoft", "FusedMatMul", CUBE, (2, 5, 4), alpha=0.5, transB=1),
    case("com.microsoft", "FusedMatMul", CUBE, (3, 2, 5), transA=1, transBatchA=1),
    case(
        "com.microsoft", "FusedGemm", (2, 3), (3, 4), activation="LeakyRelu", activation_alpha=0.2
    ),
]


@pytest.mark.parametrize(
    ("opset", "operator", "inputs", "outputs", "attributes"), OLD_FORMS + LAYERS + EXTENSIONS
)
def test_node_agrees_with_onnxruntime(opset, operator, inputs, outputs, attributes):
    random = np.random.default_rng(0)
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {
        name: np.float32(random.normal(size=value)) if type(value) is tuple else np.asarray(value)
        for name, value in zip(names, inputs)
        if name
    }
    domain, version = (opset, 1) if isinstance(opset, str) else ("", opset)
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "node",
        [
            helper.make_tensor_value_info(name, numpy_helper.from_array(x).data_type, x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {"": 17, domain: version}.items()]
    assert_agrees(helper.make_model(graph, opset_imports=opsets, ir_version=8), feeds)
