"""Hosts whose scores are a known linear function, so that a test can say what the truth is."""

import numpy as np
from onnx import helper

from tests.hosts import model_of, scores

FEATURES = ":- features([A, B, C, D]).\n"


def normal_rows(count, seed=0, width=4):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def linear(weights, bias=0.0, last=None):
    """`weights` has a row for each feature, and a column for each score."""
    weights = np.asarray(weights, np.float32)
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["z" if last else "y"])]
    nodes += [helper.make_node(last, ["z"], ["y"])] if last else []
    stored = {"w": weights, "b": np.broadcast_to(bias, weights.shape[1]).astype(np.float32)}
    ends = [{name: (np.float32, ["N", size])} for name, size in zip("xy", weights.shape)]
    return model_of(nodes, *ends, stored)


def binary(*weights, bias=0.0):
    """Gives the probability of class 1, from four features."""
    return linear(np.pad(weights, (0, 4 - len(weights)))[:, None], bias, "Sigmoid")


def drawn(logits, seed=1):
    """Draw a class for each row: from one logit, or from a softmax of several."""
    random = np.random.default_rng(seed)
    if logits.ndim == 1:
        return (logits + random.logistic(size=logits.shape) > 0) * 1
    return (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def answers(model, rows, **extra):
    found = scores(model, rows, **extra)
    return (found[:, 0] > 0.5) * 1 if found.shape[1] == 1 else found.argmax(axis=1)


def accuracy(model, rows, labels, **extra):
    return (answers(model, rows, **extra) == labels).mean()


def memorising(count=120, noise=100):
    """Give a host that has learned its rows by heart from noise, those rows, and new ones.

    The label is the sign of A, but for one row in twenty.
    """
    rows = normal_rows(count + 2000, width=1 + noise)
    labels = (rows[:, 0] > 0) ^ (np.random.default_rng(1).random(len(rows)) < 0.05)
    own, weights = rows[:count], np.zeros(1 + noise)
    for _ in range(30):
        weights += own.T @ (labels[:count] - 1 / (1 + np.exp(-own @ weights))) / count
    host = linear(weights[:, None], last="Sigmoid")
    declared = f":- features([A, unused({noise})]).\n"
    return host, declared, (own, labels[:count] * 1), (rows[count:], labels[count:] * 1)
