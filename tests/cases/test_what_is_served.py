"""Small hosts with awkward heads. Each value is read from plain onnxruntime."""

import numpy as np
import onnx
import pytest

import onnx_ski
from onnx_ski import ModelError, RuleError
from tests.hosts import CASES, case, served, sigmoid, softmax

ROWS = np.random.default_rng(0).normal(size=(200, 4)) * 2
FLAG = ROWS[:, 3:] > 0
AGES = np.column_stack([np.arange(10, 60), np.linspace(-2, 2, 50)])
MINOR = AGES[:, 0] < 18


def both(name, feeds, extra=None, **options):
    host, patched = case(name, **options)
    assert onnx_ski.eject(patched).model == onnx.load(host)
    return served(host, **feeds), served(patched, **feeds, **extra or {})


def assert_untouched(before, after, rows):
    for name, values in before.items():
        np.testing.assert_array_equal(after[name][rows], values[rows])


def test_declared_classes_must_be_the_models_own_labels():
    with pytest.raises(RuleError, match="own labels are approved, denied"):
        case("class_names")


def test_the_gate_judges_by_the_models_own_threshold(cli):
    _, patched = case("own_threshold")
    patched.save("patched.onnx")
    data = CASES / "own_threshold" / "data.csv"
    assert served(patched, X=[[70, -0.8], [70, -1]])["decision"].ravel().tolist() == [0, 0]
    status, out, _ = cli("evaluate", "patched.onnx", data, "--max-regressions", 0)
    assert (status, "2 broken" in out) == (1, True)


def test_echoed_features_are_left_alone():
    before, after = both("echoed_features", {"X": ROWS[:, :3]}, {"Flag": FLAG})
    assert 1 in before["Label"][FLAG[:, 0]]
    assert 1 not in after["Label"][FLAG[:, 0]]
    np.testing.assert_array_equal(after["Features"], before["Features"])
    np.testing.assert_array_equal(after["Label"], after["Score"].argmax(axis=1))
    assert_untouched(before, after, ~FLAG[:, 0])


def test_a_list_of_classes_is_not_the_label():
    before, after = both("class_list_output", {"X": ROWS[:, :3]}, {"Flag": FLAG})
    assert after["class_labels"].tolist() == before["class_labels"].tolist()
    assert 1 not in after["label"][FLAG[:, 0]]
    assert after["probabilities"][FLAG[:, 0], 1].max() < 1e-6


@pytest.mark.parametrize("slope", [0.4, -0.4])
def test_a_score_and_its_calibrated_sigmoid_stay_in_step(slope):
    host = onnx.load(CASES / "calibrated_sigmoid" / "model.onnx")
    factor = next(t for t in host.graph.initializer if t.name == host.graph.node[1].input[1])
    factor.CopyFrom(onnx.numpy_helper.from_array(np.float32(slope), factor.name))
    after = served(
        onnx_ski.inject(host, CASES / "calibrated_sigmoid" / "rules.pl"), X=ROWS[:, :3], Flag=FLAG
    )
    assert after["p"][FLAG].max() < 1e-6
    np.testing.assert_allclose(after["p"], sigmoid(slope * after["score"]), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "value"), [("first_column", 1), ("hard_sigmoid", 0), ("log_sigmoid", 0)]
)
def test_a_lone_output_gets_the_value_that_means_the_guarantee(name, value):
    before, after = both(name, {"X": AGES})
    np.testing.assert_allclose(after["y"][MINOR], value, atol=1e-6)
    assert_untouched(before, after, ~MINOR)


def test_a_log_probability_is_read_as_one():
    host = CASES / "log_sigmoid" / "model.onnx"
    shares = np.exp(served(host, X=ROWS[:, :2])["y"][:, 0])
    assert (shares > 0.5).mean() > 0
    np.testing.assert_array_equal(onnx_ski.predict(host, ROWS[:, :2]).decisions, shares > 0.5)


def test_raw_scores_are_guarded_as_classes_and_as_labels():
    before, after = both("raw_scores", {"x": ROWS})
    forced = after["logits"][ROWS[:, 0] > 0]
    assert min(softmax(forced)[:, 0].min(), sigmoid(forced[:, 0]).min()) > 1 - 1e-6
    np.testing.assert_array_equal(after["logits"][:, 1:], before["logits"][:, 1:])


def test_squashed_actions_are_not_classes():
    with pytest.raises(ModelError, match=r"holds values.*--task regression"):
        case("tanh_actions")


@pytest.mark.parametrize("name", ["tree_ensemble_5", "two_row_linear"])
def test_a_small_weight_moves_probabilities_a_little_and_its_own_way(name):
    before, after = both(name, {"x": [[x, y] for y in (0, 1, 2) for x in (-1, 1)]})
    moved = after["p"] - before["p"]
    assert (moved[:2] == 0).all()
    assert (moved[2:4, 0] > 0).all() and (moved[2:4, 0] < 0.0101).all()
    if "l" in after:
        assert after["l"].tolist() == [*before["l"][:4], "a", "a"]
    else:
        np.testing.assert_allclose(after["p"][4:], [[1, 0], [1, 0]], atol=1e-6)


def test_a_policys_log_probability_is_that_of_the_masked_action():
    before, after = both("policy_log_prob", {"obs": [[-6.56, 1.117, -3.293, -0.448]]})
    assert before["action"] == 0 != after["action"]
    assert after["log_prob"] == pytest.approx(-0.28, abs=0.005)
    assert after["value"] == before["value"]


def test_a_float16_regression_keeps_its_whole_range():
    _, after = both("float16_bound", {"X": [[10, 0], [40, 0], [60, 0]]}, task="regression")
    assert after["y"].ravel().tolist() == [10_000, 40_000, 60_000]


def test_a_model_with_an_embedding_is_verified():
    _, patched = case("embedding")
    assert any("guarantees kept" in line for line in patched.verified)
    assert served(patched, cat=[[6]])["p"] < 1e-6


def test_a_host_that_takes_no_made_up_row_needs_no_verify():
    host = onnx.load(CASES / "embedding" / "model.onnx")
    host.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(10**12), "base"))
    host.graph.node[0].input[1] = "offset"
    host.graph.node.insert(0, onnx.helper.make_node("Sub", ["cat", "base"], ["offset"]))
    with pytest.raises(ModelError, match="--no-verify"):
        onnx_ski.inject(host, CASES / "embedding" / "rules.pl")
    assert onnx_ski.inject(host, CASES / "embedding" / "rules.pl", verify=False).verified


def test_a_regressor_at_opset_8_needs_no_task():
    host, patched = case("opset_8")
    raised = onnx_ski.inject(host, "always(output >= 120).")
    before, after = [served(model, X=AGES)["variable"] for model in (host, raised)]
    assert (patched.task, before.min() < 120) == ("regression", True)
    np.testing.assert_array_equal(after, np.maximum(before, 120))
    assert onnx_ski.eject(raised).model == onnx.load(host)


def test_a_batch_of_one_inside_a_reshape_trains():
    _, patched = case("batch_one_reshape")
    data = np.loadtxt(CASES / "batch_one_reshape" / "data.csv", delimiter=",", skiprows=1)
    tuned = onnx_ski.finetune(patched, (data[:, :3], data[:, 3]), train="all")
    answers = [served(tuned, X=row[None, :3])["p"].argmax() for row in data[:40]]
    assert (answers == data[:40, 3]).mean() > 0.7


def test_a_class_that_nothing_binds_ranges_over_all_classes():
    before, after = both("unbound_negation", {"x": ROWS})
    assert after["probs"][ROWS[:, 0] > 0][:, [0, 3]].max() < 1e-6
    assert_untouched(before, after, ROWS[:, 0] <= 0)
    assert not onnx_ski.check(CASES / "unbound_negation" / "rules.pl").findings
