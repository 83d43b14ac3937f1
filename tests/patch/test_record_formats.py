"""Models that releases wrote. These fixtures are never made again: each is `dense()`, patched at
hidden1 with every kind of clause, and fine-tuned on the irises."""

import numpy as np
import onnx
import pytest

import onnx_ski
from onnx_ski.api.opening import open_any
from onnx_ski.patch.build import build
from tests.hosts import IRIS, IRIS_CSV, ROOT, dense, scores

pytestmark = pytest.mark.parametrize("path", [ROOT / "tests" / "fixtures" / "format-1.onnx"])


def test_the_record_and_weights_rebuild_the_same_function(path):
    opened = open_any(path)
    rebuilt = build(opened.with_parameters(opened.patch())).whole()
    np.testing.assert_allclose(scores(rebuilt, IRIS), scores(path, IRIS), atol=1e-4)
    assert onnx_ski.evaluate(path, IRIS_CSV).metrics.accuracy > 0.95


def test_it_fine_tunes_and_keeps_its_guarantee(path):
    tuned = onnx_ski.finetune(path, IRIS_CSV, train="all", epochs=3)
    assert onnx_ski.evaluate(tuned, IRIS_CSV).metrics.accuracy > 0.95
    narrow_setosa = [[5.0, 2.0, 1.4, 0.2]]
    assert scores(tuned, narrow_setosa).argmax() != 0


def test_it_ejects_to_its_host(path):
    assert onnx_ski.eject(path).model == dense()
    assert len(onnx.load(path).graph.node) > len(dense().graph.node)
