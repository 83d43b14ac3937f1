"""Models and data for tests, and a way to run models with onnxruntime alone."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).parents[1]
EXPORTS = ROOT / "tests" / "fixtures" / "exports"
CASES = ROOT / "tests" / "fixtures" / "cases"
MODELS, RULES = ROOT / "models", ROOT / "rules"
MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())
RANDOM_EXPORT = "torch_legacy17_dropout_trainmode.onnx"
IRIS_EXPORTS = [
    n for n, about in MANIFEST.items() if about["task"] == "iris" and n != RANDOM_EXPORT
]

IRIS_RULES = RULES / "iris.pl"
IRIS_HEADER = ":- features([SepalLength, SepalWidth, PetalLength, PetalWidth]).\n"
IRIS_CLASSES = ":- classes([setosa, versicolor, virginica]).\n"
IRIS_CSV = MODELS / "iris.csv"
IRIS = np.loadtxt(IRIS_CSV, np.float32, delimiter=",", skiprows=1, usecols=range(4))
IRIS_LABELS = np.repeat([0, 1, 2], 50)
MLP = EXPORTS / "torch_legacy17_mlp.onnx"


def public_data(name):
    """Find a UCI data file, which the project does not ship, or skip the test."""
    path = Path(os.environ.get("ONNX_SKI_DATA", ROOT.parent / "shared" / "data"), name)
    if not path.exists():
        pytest.skip(f"set ONNX_SKI_DATA to a folder that holds {name}")
    return path


def session(model):
    model = getattr(model, "model", model)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def outputs(model, rows, **extra):
    """Run a matrix of rows through any of the exports, and give every output by name."""
    running = session(model)
    inputs = [given for given in running.get_inputs() if given.name not in extra]
    types = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(int64)": np.int64}
    with np.errstate(over="ignore"):
        rows = np.asarray(rows).astype(types.get(inputs[0].type, np.float32))
    step = inputs[0].shape[0] if isinstance(inputs[0].shape[0], int) else len(rows)
    parts = []
    for start in range(0, len(rows), step):
        pieces = np.split(rows[start : start + step], len(inputs), axis=1)
        feeds = {given.name: piece for given, piece in zip(inputs, pieces)}
        feeds |= {name: values[start : start + step] for name, values in extra.items()}
        parts.append([_as_array(value) for value in running.run(None, feeds)])
    names = [output.name for output in running.get_outputs()]
    return {name: np.concatenate(values) for name, values in zip(names, zip(*parts))}


def served(model, **feeds):
    """Run a model on inputs by name, each given the type that it takes, and give every output."""
    running = session(model)
    types = {"float": "float32", "double": "float64", "string": "object"}
    kinds = {given.name: given.type[7:-1] for given in running.get_inputs()}
    found = running.run(
        None, {n: np.array(v, types.get(kinds[n], kinds[n])) for n, v in feeds.items()}
    )
    return {output.name: _as_array(value) for output, value in zip(running.get_outputs(), found)}


def case(name, **options):
    """Give one of the small hosts, and that host with its rules in it."""
    import onnx_ski

    host = CASES / name / "model.onnx"
    return host, onnx_ski.inject(host, CASES / name / "rules.pl", **options)


def sigmoid(logits):
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def _as_array(value):
    return np.array([list(row.values()) for row in value]) if isinstance(value, list) else value


def scores(model, rows, **extra):
    """Give the widest floating-point output."""
    found = [v for v in outputs(model, rows, **extra).values() if v.dtype.kind == "f"]
    return max(found, key=np.size)


def softmax(logits):
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def model_of(nodes, inputs, results, weights=None, opset=17, ir_version=8):
    """`inputs` and `results` map names to a numpy type and a shape."""

    def declared(tensors):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (t, shape) in tensors.items()
        ]

    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "host", declared(inputs), declared(results), stored)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, ir_version=ir_version, opset_imports=opsets)


def dense(sizes=(4, 8, 8, 3), last=None, between="Relu", dtype=np.float32, opset=17, seed=0):
    """A random network: x, then z1, h1, z2, h2, …, and y."""
    random, nodes, weights, x = np.random.default_rng(seed), [], {}, "x"
    for k, shape in enumerate(itertools.pairwise(sizes), 1):
        weights[f"w{k}"] = (random.normal(size=shape) / shape[0] ** 0.5).astype(dtype)
        weights[f"b{k}"] = (random.normal(size=shape[1]) / 10).astype(dtype)
        is_last = k == len(sizes) - 1
        product = "y" if is_last and not last else f"z{k}"
        nodes.append(helper.make_node("Gemm", [x, f"w{k}", f"b{k}"], [product], f"dense{k}"))
        x = "y" if is_last else f"h{k}"
        if product != "y":
            nodes.append(helper.make_node(last if is_last else between, [product], [x], f"act{k}"))
    ends = {"x": (dtype, ["N", sizes[0]])}, {"y": (dtype, ["N", sizes[-1]])}
    return model_of(nodes, *ends, weights, opset, 8 if opset < 19 else 10)


def passing(shape, last="Identity", dtype=np.float32, opset=17, **more):
    """A host whose scores are its input `x`, so that a test can choose them. `more` are inputs."""
    nodes = [helper.make_node("Identity", ["x"], ["z"]), helper.make_node(last, ["z"], ["y"])]
    if "Softmax" in last:
        nodes[1].attribute.append(helper.make_attribute("axis", len(shape)))
    ends = {"x": (dtype, ["N", *shape]), **more}, {"y": (dtype, ["N", *shape])}
    return model_of(nodes, *ends, opset=opset, ir_version=8 if opset < 19 else 10)


def weights_of(model):
    model = getattr(model, "model", model)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def truth(rules, rows, logic="crisp", **options):
    import onnx_ski

    return outputs(onnx_ski.compile(rules, logic=logic, **options), np.array(rows, np.float32))[
        "truth"
    ]
