"""What training does to a rule's numbers shows in `rules`, and in every report."""

import numpy as np
import pytest

import onnx_ski
from tests.hosts import IRIS, IRIS_CSV, IRIS_RULES, MLP, dense, scores
from tests.training.linear_hosts import FEATURES, binary, normal_rows

ROWS = normal_rows(600)
A = ROWS[:, 0]
LABELS = (A > 0.6) * 1
RULES = FEATURES + ":- trainable(class).\n% A guess.\nclass(1) :- A > 0.1.\n"


@pytest.fixture(scope="module")
def tuned():
    return onnx_ski.finetune(onnx_ski.inject(binary(0, 0.01), RULES), (ROWS, LABELS), epochs=10)


def threshold_of(model):
    return next(n.learned for n in onnx_ski.inspect(model).patch.numbers if n.role == "number")


def test_rules_gives_an_untrained_models_file_back_as_it_was(cli):
    onnx_ski.inject(MLP, IRIS_RULES, "patched.onnx")
    assert cli("rules", "patched.onnx")[:2] == (0, IRIS_RULES.read_text())


def test_rules_writes_the_trained_threshold_and_keeps_the_comments(tuned, cli, tmp_path):
    tuned.save("tuned.onnx")
    assert cli("rules", "tuned.onnx", "-o", "trained.pl").status == 0
    assert threshold_of(tuned) > 0.35
    assert (
        f"% A guess.\nclass(1) :- A > {threshold_of(tuned):.6g}.\n"
        in (tmp_path / "trained.pl").read_text()
    )
    assert cli("check", "--strict", "trained.pl").status == 0


def test_rules_with_their_scales_train_to_the_same_model():
    first = onnx_ski.inject(dense(), IRIS_RULES, data=IRIS_CSV)
    text = onnx_ski.rules(first).text
    assert ":- scale(" in text
    again = onnx_ski.inject(dense(), text, data=IRIS_CSV)
    np.testing.assert_allclose(scores(again, IRIS), scores(first, IRIS), atol=0.02)


def test_rules_refuses_a_model_that_has_none_and_never_overwrites_one(cli, tmp_path):
    status, _, err = cli("rules", MLP)
    assert (status, "holds no rules" in err) == (2, True)
    patched = onnx_ski.inject(MLP, IRIS_RULES, "patched.onnx")
    assert cli("rules", "patched.onnx", "-o", "patched.onnx").status == 2
    assert (tmp_path / "patched.onnx").read_bytes() == patched.model.SerializeToString()


def test_reports_count_with_the_trained_threshold(tuned):
    (clause,) = onnx_ski.evaluate(tuned, (ROWS, LABELS)).clauses
    assert clause.holds == (threshold_of(tuned) < A).sum() < (A > 0.1).sum()
    between, above = onnx_ski.predict(
        tuned, [[0.2, -1, 0, 0], [2, -1, 0, 0]], explain=True
    ).explanations
    assert (len(between.reasons), len(above.reasons)) == (0, 1)


def test_a_guarantee_keeps_the_number_that_was_written():
    rules = FEATURES + ":- trainable(high).\nhigh :- A > 0.1.\nclass(1) :- high.\n"
    patched = onnx_ski.inject(binary(0, 0.01), rules + "never(1) :- high, B > 2.")
    trained = onnx_ski.finetune(patched, (ROWS, LABELS), epochs=5)
    assert threshold_of(trained) > 0.2
    assert scores(trained, [[0.15, 3, 0, 0]])[0, 0] < 1e-6
    assert "high :- A > 0.1." in onnx_ski.rules(trained).text
