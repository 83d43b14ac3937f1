"""The manual's torch loop trains a model that holds guarantees, and they hold afterwards."""

import numpy as np
import pytest

import onnx_ski
from tests.hosts import IRIS, IRIS_LABELS, IRIS_RULES, dense, scores
from tests.training.linear_hosts import linear

torch = pytest.importorskip("torch")

GUARANTEES = "never(setosa) :- PetalWidth > 1.\nalways(virginica) :- PetalLength > 5.5.\n"
BOUNDS = "always(probability(setosa) =< 0.9).\nalways(probability(virginica) >= 0.01).\n"


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    "guarantees",
    [GUARANTEES, "never(versicolor) :- SepalWidth > 3.", BOUNDS],
    ids=["true", "contradicted", "bounds"],
)
def test_the_manuals_loop_trains_beside_a_guarantee(last, guarantees):
    patched = onnx_ski.inject(dense(last=last), IRIS_RULES.read_text() + guarantees, at="hidden1")
    module, x, y = onnx_ski.to_torch(patched), torch.tensor(IRIS), torch.tensor(IRIS_LABELS)
    optimiser = torch.optim.Adam(module.parameters(), lr=0.03)
    for _ in range(20):
        optimiser.zero_grad()
        logits = module(x).log() if last == "Softmax" else module(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        loss.backward()
        optimiser.step()
    assert np.isfinite(loss.item())
    trained = onnx_ski.from_torch(module, patched)
    assert (scores(trained, IRIS).argmax(axis=1) == IRIS_LABELS).mean() > 0.85
    assert onnx_ski.evaluate(trained, (IRIS, IRIS_LABELS)).violations == 0


def test_a_class_that_a_sure_host_rules_out_has_a_finite_logarithm():
    sure = linear(10 * np.eye(4, 3), last="Softmax")
    module = onnx_ski.to_torch(onnx_ski.inject(sure, IRIS_RULES.read_text() + GUARANTEES))
    loss = torch.nn.functional.nll_loss(module(torch.tensor(IRIS)).log(), torch.tensor(IRIS_LABELS))
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in module.parameters())
