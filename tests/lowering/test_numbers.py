"""Thresholds, rounding, scalers, and the size of the emitted graph."""

import json

import numpy as np
import pytest
from onnx import helper

import onnx_ski
from tests.hosts import EXPORTS, IRIS_CLASSES, IRIS_HEADER, ROOT, dense, model_of, scores, truth
from tests.patches import EVERY_FORM, patches, signatures

ONE = ":- features([X, Y]), classes([yes, no]).\nclass(yes) :- {}.\n"


@pytest.mark.parametrize(
    ("goal", "row", "value"),
    [
        ("X >= 0.9", [0.5, 0], 0.6),
        ("0.5 >= 0.9", [0, 0], 0.6),
        ("X > Y", [1, 1], 0.5),
        ("X < Y", [1, 1.25], 0.75),
        ("X =< Y", [1.25, 1], 0.75),
        ("X \\= Y", [1, 1.25], 0.25),
        ("X = Y", [1, 1.25], 0.75),
        ("\\+ X", [0.25, 0], 0.75),
        ("X, Y", [0.25, 7], 0.25),
        ("X ; Y", [0.25, 7], 1),
        ("X >= 10000000", [1e7, 0], 1),
        ("X / Y > 0", [0, 0], 0),
        ("\\+ X > 1", [np.nan, 0], 1),
        ("Y > 0", [np.inf, 0.25], 0.75),
    ],
)
def test_the_fuzzy_reading_is_table_1(goal, row, value):
    assert truth(ONE.format(goal), [row], "fuzzy")[0, 0] == pytest.approx(value, abs=1e-6)


def test_a_declared_scale_narrows_the_comparisons_of_its_feature():
    rules = ONE.format("X >= 0.9") + "class(no) :- Y >= 0.9.\n:- scale(X, 0.5)."
    np.testing.assert_allclose(truth(rules, [[0.5, 0.5]], "fuzzy"), [[0.2, 0.6]], atol=1e-6)


@pytest.mark.parametrize(
    ("goal", "x", "holds"),
    [
        ("X =< 0.1", 0.1, True),
        ("X >= 0.1", 0.1, True),
        ("X < 0.1", 0.1, False),
        ("X =< 0.1, Y < 1e300", 0.1, True),
        ("X > 1e39", np.inf, True),
        ("X < 1e-60", 0, True),
        ("X / Y > 1e30", 1, True),
        ("X \\= 1", np.nan, False),
        ("\\+ X = 1", np.nan, True),
        ("X", 0.5, True),
        ("X", 0.49, False),
    ],
)
def test_crisp_thresholds_are_exact(goal, x, holds):
    assert truth(ONE.format(goal), [[x, 0]])[0, 0] == holds


def forced(host, goal, rows, declarations=""):
    rules = f":- features([X, Y]), classes([a, b]).\n{declarations}\nalways(a) :- {goal}."
    return (scores(onnx_ski.inject(host, rules), rows)[:, 0] != scores(host, rows)[:, 0]).tolist()


def test_a_constant_is_rounded_to_float16_or_refused_if_it_cannot_be():
    host = dense((2, 2, 2), dtype=np.float16, between="Tanh")
    assert forced(host, "X >= 0.1, X =< 0.1", [[0.1, 0], [0.1001, 0]]) == [True, False]
    with pytest.raises(onnx_ski.RuleError, match="float16"):
        forced(host, "X > 70000", [[0, 0]])


def test_integer_features_keep_every_digit_and_leave_constants_alone():
    nodes = [
        helper.make_node("Cast", ["x"], ["f"], to=1),
        helper.make_node("MatMul", ["f", "w"], ["y"]),
    ]
    ends = {"x": (np.int64, ["N", 2])}, {"y": (np.float32, ["N", 2])}
    host = model_of(nodes, *ends, {"w": np.zeros((2, 2), np.float32)})
    assert forced(host, "X < 2.5", [[2, 0], [3, 0]]) == [True, False]
    assert forced(host, "X = 16777217", [[16777217, 0], [16777216, 0]]) == [True, False]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("scaler_type", [np.float32, np.float64])
def test_thresholds_in_raw_units_are_exact_behind_a_scaler(seed, scaler_type):
    random = np.random.default_rng(seed)
    mean, deviation = random.uniform(20, 2000), random.uniform(3, 300)
    declared = f":- standardised([X, Y], {mean!r}, {deviation!r})."
    raw = np.array([[17, 45], [18, 45], [19, 45]], scaler_type)
    rows, host = (raw - scaler_type(mean)) / scaler_type(deviation), dense((2, 2))
    assert forced(host, "X < 18", rows, declared) == [True, False, False]
    assert forced(host, "X =< 18", rows, declared) == [True, True, False]
    assert forced(host, "X = 18", rows, declared) == [False, True, False]
    assert forced(host, "X / Y > 0.4", rows, declared) == [False, False, True]
    assert forced(host, "X + Y >= 63", rows, declared) == [False, True, True]


def random_clauses(count):
    random = np.random.default_rng(count)
    lines = [f":- features([{', '.join(f'F{k}' for k in range(20))}]), classes([a, b, c])."]
    for _ in range(count):
        goals = [
            f"F{random.integers(20)} {random.choice(['<', '>='])} {random.normal():.3f}"
            for _ in range(4)
        ]
        lines.append(f"class({random.choice(['a', 'b', 'c'])}) :- {', '.join(goals)}.")
    return "\n".join(lines)


@pytest.mark.parametrize("logic", ["crisp", "fuzzy"])
def test_node_count_follows_depth_and_not_the_number_of_clauses(logic):
    few, many = (onnx_ski.compile(random_clauses(n), logic=logic).nodes for n in (20, 2000))
    assert few <= 20
    # A large reduction takes a few more nodes, to be quick.
    assert many <= 45


def test_a_long_decision_list_stays_shallow():
    assert onnx_ski.compile(random_clauses(2000) + "\nclass(a).").nodes < 320


def test_rule_nodes_share_a_prefix_and_list_their_predicates():
    rules = (
        IRIS_HEADER
        + IRIS_CLASSES
        + "wide :- PetalWidth > 1.7.\nclass(virginica) :- wide, PetalLength > 5."
    )
    host = dense()
    added = [
        n
        for n in onnx_ski.inject(host, rules).model.graph.node
        if n.name not in {m.name for m in host.graph.node}
    ]
    assert all(node.name.startswith("ski/") for node in added)
    assert any("wide" in node.doc_string for node in added)


@pytest.mark.parametrize("opset", [9, 13, 19, 23])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_added_node_is_one_that_the_cuda_provider_was_seen_to_place(opset, dtype):
    placed = json.loads((ROOT / "tests/fixtures/cuda_kernels.json").read_text())
    assert set(placed["cpu"]) <= {"text", "a sequence"}
    for kind, model in patches(dtype, opset).items():
        known = {*placed["cuda"], *placed["cpu"].get(kind, [])}
        assert set(signatures(model).values()) <= known, "run benchmarks/placement.py again"


def test_no_crisp_threshold_passes_through_a_matrix_product():
    patched = onnx_ski.inject(EXPORTS / "torch_legacy17_mlp.onnx", EVERY_FORM).model
    crisp = {
        n.op_type for n in patched.graph.node if n.name.startswith(("ski/guard/", "ski/weighted/"))
    }
    assert "Less" in crisp
    assert not crisp & {"Gemm", "MatMul"}
