"""onnx's own node test cases, for every operator that the interpreter claims."""

import importlib
import pkgutil
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx.backend.test.case.node as node_cases
import onnxruntime
import pytest
import torch
from onnx import TensorProto, numpy_helper

from onnx_ski.training.interpreter import GraphModule, unsupported
from onnx_ski.training.interpreter.table import ML, STANDARD
from onnx_ski.training.interpreter.tensors import DTYPES, to_numpy, to_torch

# onnx has no cases for the rest of ai.onnx.ml, which is compared with onnxruntime instead.
CLAIMED = sorted([*STANDARD, *ML.keys() & {"ArrayFeatureExtractor"}])


def in_training_mode(node):
    if node.op_type == "Dropout":
        return len(node.input) == 3
    return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)


def in_scope(model):
    """Leave out training mode, and values that are not tensors of a type that torch has."""
    values = [*model.graph.input, *model.graph.output]
    typed = all(value.type.tensor_type.elem_type in DTYPES for value in values)
    return typed and not in_training_mode(model.graph.node[0])


@cache
def cases():
    """Group the single-node cases by operator. Importing a module of cases generates them."""
    wanted = {name.lower() for name in CLAIMED}
    for module in pkgutil.walk_packages(node_cases.__path__, f"{node_cases.__name__}."):
        if module.name.rpartition(".")[2].replace("_", "").removesuffix("op") in wanted:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(module.name)
    found = defaultdict(list)
    for case in node_cases._NodeTestCases:
        if "_expanded" not in case.name and in_scope(case.model):
            found[case.model.graph.node[0].op_type].append(case)
    return found


def as_proto(value):
    return value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value))


def expected_outputs(case):
    """Where onnx and onnxruntime count a pool's overhang differently, the runtime decides."""
    ((inputs, outputs),) = case.data_sets
    flags = {attribute.name for attribute in case.model.graph.node[0].attribute if attribute.i}
    if not flags >= {"ceil_mode", "count_include_pad"}:
        return outputs
    session = onnxruntime.InferenceSession(
        case.model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": inputs[0]})


def check(case):
    assert not unsupported(case.model)
    inputs, outputs = case.data_sets[0][0], expected_outputs(case)
    results = GraphModule(case.model, ())(*(to_torch(as_proto(value)) for value in inputs))
    results = results if isinstance(results, tuple) else (results,)
    for result, output in zip(results, outputs, strict=True):
        actual, expected = to_numpy(result), numpy_helper.to_array(as_proto(output))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if result.is_floating_point():
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            # torch's log_softmax rounds log(1 + tiny) to 0, where a few cases allow no error.
            atol = case.atol or torch.finfo(result.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("operator", CLAIMED)
def test_operator_has_backend_cases_and_passes_them_all(operator):
    assert cases()[operator]
    failures = {}
    for case in cases()[operator]:
        try:
            check(case)
        except Exception as error:
            failures[case.name] = str(error)
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
