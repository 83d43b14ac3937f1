"""`extract` writes rules that answer as the model does, with no labels."""

import numpy as np
import pytest

import onnx_ski
from tests.hosts import EXPORTS, IRIS, IRIS_CSV, scores
from tests.induction.found import goals_in, injected
from tests.training.linear_hosts import FEATURES, answers, binary, linear, normal_rows

ROWS, NEW = normal_rows(1000), normal_rows(4000, 1)


def extracted(host, rows=ROWS, **options):
    found = onnx_ski.extract(host, rows, **{"rules": FEATURES, "max_rules": 8, **options})
    return found, injected(host, found)


@pytest.mark.parametrize(
    "host", [binary(3, 1, bias=-1), linear(np.eye(4, 3), last="Softmax")], ids=["binary", "classes"]
)
def test_the_rules_alone_give_the_models_answers(host):
    found, patched = extracted(host, max_rules=10)
    assert ":- say(0)." in found.text and found.text.count("::") <= 10
    fidelity = (answers(patched, NEW) == answers(host, NEW)).mean()
    assert fidelity > 0.85
    assert found.after.accuracy == pytest.approx(
        (answers(patched, ROWS) == answers(host, ROWS)).mean(), abs=0.01
    )


def test_the_host_has_no_say_in_what_is_served():
    found, patched = extracted(binary(3, 1))
    other = onnx_ski.inject(binary(0, 0, 5), found.text)
    np.testing.assert_allclose(scores(other, NEW), scores(patched, NEW), atol=1e-6)


def test_separate_labels_are_imitated():
    host = linear(np.eye(4, 2), [0.5, -1], "Sigmoid")
    _, patched = extracted(host)
    assert ((scores(patched, NEW) > 0.5) == (scores(host, NEW) > 0.5)).mean() > 0.98


def test_a_regression_is_imitated():
    host = linear(100 * np.eye(4, 1), 5000)
    _, patched = extracted(host, task="regression")
    assert np.sqrt(np.mean((scores(patched, NEW) - scores(host, NEW)) ** 2)) < 30


def test_a_threshold_is_where_the_answers_change():
    host = binary(2)
    _, patched = extracted(host, threshold=0.2)
    assert ((scores(patched, NEW) > 0.2) == (scores(host, NEW) > 0.2)).mean() > 0.98


def test_a_patched_model_is_imitated_with_its_guarantees():
    patched = onnx_ski.inject(binary(2), FEATURES + "never(1) :- B >= 0.5.")
    found = onnx_ski.extract(patched, ROWS)
    assert (answers(injected(binary(2), found), NEW) == answers(patched, NEW)).mean() > 0.97


def test_no_clause_has_more_than_four_goals_where_the_truth_has_six():
    host, rows = linear(np.ones((6, 1)), -5.5, "Sigmoid"), (normal_rows(1000, width=6) > -1.2) * 1
    found, _ = extracted(host, rows, rules=None)
    assert max(map(len, goals_in(found))) <= 4


def test_a_model_with_one_answer_gives_no_rule():
    assert not onnx_ski.extract(binary(0.1, bias=5), ROWS).text


@pytest.mark.parametrize("name", ["skl_mlp_zipmap_strings", "skl_pipeline_scaler", "fp16_keep_io"])
def test_real_exports_get_rules_in_the_datas_names_and_units(name):
    host = EXPORTS / f"{name}.onnx"
    found = onnx_ski.extract(host, IRIS_CSV)
    assert "Petal" in found.clauses[0].text
    assert (answers(injected(host, found), IRIS) == answers(host, IRIS)).mean() > 0.9
