"""Heads that do not end in a plain activation obey their guarantees, or are refused."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_ski
from tests.hosts import IRIS, IRIS_HEADER, dense, model_of, outputs, weights_of

HOLDS = IRIS[:, 3] > 2
ROWS, ROW = (np.float32, ["N", 3]), (np.float32, ["N"])


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(value))


def ending_in(nodes, results, width=3):
    """A random network whose last layer, y, these nodes go on from."""
    start = dense((4, 8, width))
    inputs = {"x": (np.float32, ["N", 4])}
    return model_of([*start.graph.node, *nodes], inputs, results, weights_of(start))


def before_and_after(host, rule, **options):
    patched = onnx_ski.inject(host, f"{IRIS_HEADER}{rule} :- PetalWidth > 2.", **options)
    before, after = outputs(host, IRIS), outputs(patched, IRIS)
    for name in before:
        np.testing.assert_array_equal(after[name][~HOLDS], before[name][~HOLDS])
    return before, {name: values[HOLDS] for name, values in after.items()}


@pytest.mark.parametrize(
    "nodes",
    [
        [node("LogSoftmax", "y", "log"), node("Exp", "log", "p")],
        [
            node("Exp", "y", "powers"),
            constant("axes", np.array([1])),
            node("ReduceSum", "powers axes", "total"),
            node("Div", "powers total", "p"),
        ],
        [node("Softmax", "y", "s"), constant("least", np.float32(0)), node("Clip", "s least", "p")],
    ],
    ids=["exp of log-softmax", "written out", "clamped"],
)
def test_probabilities_made_in_several_steps_stay_probabilities(nodes):
    _, after = before_and_after(ending_in(nodes, {"p": ROWS}), "never(1)")
    assert after["p"][:, 1].max() < 1e-6
    np.testing.assert_allclose(after["p"].sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("answer", [0, 1])
def test_one_column_of_a_softmax_is_a_binary_probability(answer):
    nodes = [
        node("Softmax", "y", "s"),
        constant("one", np.array(1)),
        node("Gather", "s one", "p", axis=1),
    ]
    host = ending_in(nodes, {"p": ROW}, width=2)
    _, after = before_and_after(host, f"always({answer})", task="binary")
    np.testing.assert_allclose(after["p"], answer, atol=1e-6)


def test_a_label_picked_beside_the_probabilities_obeys_too():
    nodes = [
        node("LogSoftmax", "y", "log"),
        node("Exp", "log", "p"),
        node("ArgMax", "y", "label", axis=1, keepdims=0),
    ]
    host = ending_in(nodes, {"p": ROWS, "label": (np.int64, ["N"])})
    usual = outputs(host, IRIS)["label"][HOLDS][0]
    _, after = before_and_after(host, f"never({usual})")
    assert (after["label"] != usual).all()
    np.testing.assert_array_equal(after["label"], after["p"].argmax(axis=1))


def test_percentages_stay_percentages():
    nodes = [node("Softmax", "y", "s"), constant("c", np.float32(100)), node("Mul", "s c", "p")]
    _, after = before_and_after(ending_in(nodes, {"p": ROWS}), "always(1)")
    np.testing.assert_allclose(after["p"], np.tile([0, 100, 0], (HOLDS.sum(), 1)), atol=1e-4)


def test_of_distances_the_lowest_is_the_answer():
    host = ending_in(
        [node("ArgMin", "y", "label", axis=1, keepdims=0)], {"y": ROWS, "label": (np.int64, ["N"])}
    )
    for label in range(3):
        _, after = before_and_after(host, f"always({label})")
        assert {*after["label"], *after["y"].argmin(axis=1)} == {label}


@pytest.mark.parametrize("activation", ["Identity", "Softmax", "Sigmoid"])
def test_the_first_of_a_top_k_obeys(activation):
    top = helper.make_node("TopK", ["p", "k"], ["values", "classes"])
    nodes = [node(activation, "y", "p"), constant("k", np.array([2])), top]
    results = {"values": (np.float32, ["N", 2]), "classes": (np.int64, ["N", 2])}
    host = ending_in(nodes, results, width=5)
    best = np.bincount(outputs(host, IRIS)["classes"][HOLDS, 0]).argmax()
    assert best not in before_and_after(host, f"never({best})")[1]["classes"]
    other = (best + 1) % 5
    assert (before_and_after(host, f"always({other})")[1]["classes"][:, 0] == other).all()


def test_a_floor_under_log_probabilities_does_not_keep_a_barred_class_alive():
    floored = [constant("least", np.float32(1e-3)), node("Max", "p least", "floored")]
    host = ending_in(
        [node("Softmax", "y", "p"), *floored, node("Log", "floored", "log")], {"log": ROWS}
    )
    assert (np.exp(before_and_after(host, "never(1)")[1]["log"][:, 1]) < 1e-6).all()


def test_an_expected_value_follows_the_probabilities_that_the_classes_name():
    stars = [constant("stars", np.float32([[1], [2], [3]])), node("MatMul", "p stars", "mean")]
    results = {"p": ROWS, "mean": (np.float32, ["N", 1])}
    host = ending_in([node("Softmax", "y", "p"), *stars], results)
    after = before_and_after(host, "always(high)", classes="low,middle,high")[1]
    np.testing.assert_allclose(after["mean"], 3, atol=1e-5)
