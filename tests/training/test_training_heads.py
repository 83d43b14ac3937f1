"""Learned rules on heads that give more than one answer for a row."""

import numpy as np
import pytest
from onnx import helper

import onnx_ski
from tests.hosts import model_of, scores, served
from tests.training.linear_hosts import FEATURES, linear, normal_rows

ROWS, NEW = normal_rows(500), normal_rows(2000, 1)
TAGS = ":- classes([other, name]), sequence(Ids, 'ids').\nclass(name) :- previous(Ids = 3)."


def tagger():
    """Looks up each token's scores, so that it cannot know what came before."""
    random = np.random.default_rng(0)
    stored = {"table": (10, 32), "w1": (32, 32), "w2": (32, 2)}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["embedded"]),
        helper.make_node("MatMul", ["embedded", "w1"], ["z"]),
        helper.make_node("Relu", ["z"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w2"], ["logits"]),
    ]
    weights = {name: random.normal(size=s).astype(np.float32) / 4 for name, s in stored.items()}
    ends = {"ids": (np.int64, ["N", "T"])}, {"logits": (np.float32, ["N", "T", 2])}
    return model_of(nodes, *ends, weights)


def texts(count, length, seed):
    ids = np.random.default_rng(seed).integers(0, 10, (count, length))
    return ids, np.pad(ids[:, :-1] == 3, [(0, 0), (1, 0)]) * 1


@pytest.mark.parametrize("at", ["output", "hidden1"])
def test_rules_learn_at_each_position_and_ignore_those_labelled_minus_100(at, tmp_path):
    ids, tags = texts(100, 8, 0)
    # Most places where the rule holds have no label, so to read -100 as a class would show.
    tags[(tags == 1) & (np.arange(100) % 3 > 0)[:, None]] = -100
    np.savez(tmp_path / "data.npz", ids=ids, labels=tags)
    tuned = onnx_ski.inject(tagger(), TAGS, at=at, data=tmp_path / "data.npz")
    longer, wanted = texts(50, 20, 1)
    assert (served(tagger(), ids=longer)["logits"].argmax(axis=2) == wanted).mean() < 0.92
    assert (served(tuned, ids=longer)["logits"].argmax(axis=2) == wanted).all()


def test_seen_and_the_hosts_own_weights_train_at_each_position():
    ids, follows = texts(100, 8, 0)
    tags = np.where(np.arange(8) < 6, (ids % 2) | follows, -100)
    trained = onnx_ski.finetune(
        tagger(), {"ids": ids, "labels": tags}, train="all", epochs=5, learning_rate=0.01
    )
    assert (served(trained, ids=ids)["logits"].argmax(axis=2) == ids % 2).all()
    tuned = onnx_ski.inject(trained, TAGS, data={"ids": ids, "labels": tags}, seen=True)
    assert tuned.training.is_out_of_fold
    assert served(tuned, ids=[[3, 2, 2, 1]])["logits"].argmax(axis=2).tolist() == [[1, 1, 0, 1]]


def two_heads():
    random, sizes = np.random.default_rng(0), {"coarse": 2, "fine": 3}
    nodes, weights = [], {}
    for name, size in sizes.items():
        weights[f"{name}_w"] = random.normal(size=(4, size)).astype(np.float32) / 4
        nodes.append(helper.make_node("MatMul", ["x", f"{name}_w"], [f"{name}_z"]))
        nodes.append(helper.make_node("Softmax", [f"{name}_z"], [name]))
    results = {name: (np.float32, ["N", size]) for name, size in sizes.items()}
    return model_of(nodes, {"x": (np.float32, ["N", 4])}, results, weights)


def test_each_of_several_heads_learns_from_its_own_labels():
    rules = FEATURES + (
        ":- classes(coarse, [calm, busy]), classes(fine, [low, middle, high]).\n"
        "class(busy) :- A * B > 0.\nclass(low) :- C < -0.5.\nclass(high) :- C > 0.5."
    )

    def labels(rows):
        a, b, c, _ = rows.T
        return {"coarse": (a * b > 0) * 1, "fine": np.digitize(c, [-0.5, 0.5])}

    tuned = onnx_ski.inject(two_heads(), rules, data=dict(zip("ABCD", ROWS.T)) | labels(ROWS))
    found = served(tuned, x=NEW)
    for name, wanted in labels(NEW).items():
        assert (found[name].argmax(axis=1) == wanted).mean() > 0.97
    assert tuned.training.heads["fine"].after.accuracy > 0.97


def test_each_value_of_a_wide_regression_learns_in_its_own_units():
    weights = np.array([[1, 0, 0], [0, 1000, 0], [0, 0, 1], [0, 0, 0]])

    def values(rows):
        a, _, c, d = rows.T
        return rows @ weights + np.column_stack([3 * (d > 0), 500 * a * c, 0 * a])

    rules = FEATURES + (
        ":- outputs([Small, Large, Right]).\n"
        "output(Small = 3) :- D > 0.\noutput(Large = Y) :- Y is A * C."
    )
    tuned = onnx_ski.inject(linear(weights), rules, data=(ROWS, values(ROWS)))
    errors = (scores(tuned, NEW) - values(NEW)).std(axis=0) / values(NEW).std(axis=0)
    assert errors.max() < 0.1
