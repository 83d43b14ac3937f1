"""Each constant of the operating point and the fit, in a case that goes wrong without it."""

import numpy as np
import pytest

import onnx_ski
from onnx_ski.training import ridge
from onnx_ski.training.design import with_ones
from onnx_ski.training.operating_point import as_given, operating_point
from tests.hosts import dense, scores
from tests.training.linear_hosts import FEATURES, accuracy, answers, binary, drawn, linear
from tests.training.stages import BLIND, NOWHERE, ROWS, A, B, C, chosen, examples_of, prepared


def test_a_shift_that_may_be_chance_is_not_kept_but_a_clear_one_is():
    slight, clear = [
        operating_point(examples_of(binary(2, bias=bias), drawn(2 * A)), NOWHERE).shift[0]
        for bias in (0.15, 1)
    ]
    assert (slight, clear) == (0, pytest.approx(-1, abs=0.25))


def test_a_fault_where_a_rule_holds_is_not_taken_for_an_operating_point():
    examples = examples_of(binary(2), drawn(2 * A + 9 * (B > 0.5)))
    assert operating_point(examples, NOWHERE).shift[0] > 0.5
    assert operating_point(examples, B > 0.5).shift[0] == 0


def test_a_host_that_is_right_but_unsure_does_not_lose_to_a_rough_rule():
    def labels(rows):
        return (rows[:, 0] + 0.3 * rows[:, 1] > 0) * 1

    host = binary(0.5, 0.15)
    tuned = onnx_ski.inject(host, FEATURES + "class(1) :- A > 0.", data=(ROWS, labels(ROWS)))
    assert tuned.training.truths == 0
    assert operating_point(examples_of(host, labels(ROWS)), NOWHERE).gain > 50


def test_a_host_that_is_too_sure_has_its_say_lowered_and_no_gain():
    assert operating_point(examples_of(binary(8), drawn(2 * A)), NOWHERE).gain == 1


def test_a_host_that_knows_nothing_has_no_operating_point_to_keep():
    host, labels = binary(0, 0, 0, 0.1, bias=2), drawn(4 * A - 4)
    tuned = onnx_ski.inject(host, FEATURES + "class(1) :- A > 1.", data=(ROWS, labels))
    assert accuracy(tuned, ROWS, labels) > 0.88


def test_a_host_that_training_outgrows_has_no_operating_point_to_keep():
    host, labels = binary(2, bias=1), drawn(0.7 * A + 3 * B - 1)
    tuned = onnx_ski.finetune(host, (ROWS, labels), train="all", epochs=20, learning_rate=0.05)
    assert answers(tuned, ROWS).mean() == pytest.approx(labels.mean(), abs=0.05)


def test_training_a_weighted_hosts_own_weights_keeps_its_operating_point():
    host, labels = binary(4), drawn(4 * A - 4)
    tuned = onnx_ski.finetune(host, (ROWS, labels), train="all", epochs=20, learning_rate=0.05)
    assert answers(tuned, ROWS).mean() > 1.5 * labels.mean()


def test_training_a_hosts_own_weights_makes_an_unsure_host_sure():
    tuned = onnx_ski.finetune(
        binary(0.3), (ROWS, drawn(4 * A)), train="all", epochs=10, learning_rate=0.05
    )
    assert scores(tuned, [[1, 0, 0, 0]])[0, 0] > 0.9


def test_class_weights_ask_for_a_new_operating_point():
    data = ROWS, drawn(2 * A + 2 * (B > 1))
    patched = onnx_ski.inject(binary(2), FEATURES + "class(1) :- B > 1.")
    assert answers(onnx_ski.finetune(patched, data, class_weights={"1": 10}), ROWS).mean() > 0.8


# The fit


def fitted(examples, features, strength=1.0, **options):
    return ridge.fit(examples, with_ones(features), as_given(examples), strength, **options)


def test_a_host_that_misleads_keeps_its_order_where_the_rules_are_silent():
    tuned = onnx_ski.inject(
        binary(0, -1), FEATURES + "class(1) :- A > 0.", data=(ROWS, drawn(9 * A + B))
    )
    low, high = scores(tuned, [[0, -3, 0, 0], [0, 3, 0, 0]])[:, 0]
    assert low > high


def test_the_ridge_runs_from_leaving_the_host_alone_to_overruling_it():
    rules = "class(1) :- B > 0, C > 0."
    assert chosen(binary(2), rules, drawn(2 * A)).ridge > 100
    exact = chosen(binary(2), rules + "\n:- scale(0.001).", ((B > 0) & (C > 0)) * 1)
    assert exact.loss < 1e-4


def test_a_strong_ridge_does_not_hold_the_bias():
    fit = fitted(examples_of(binary(2, bias=2), drawn(2 * A)), ROWS[:, 1:], 1000.0)
    assert fit.weights[-1, 0] == pytest.approx(-2, abs=0.3)


def test_a_lower_say_does_not_move_a_threshold():
    host = binary(8, bias=np.log(0.1 / 0.9))
    rules = FEATURES + ":- threshold(0.1).\nclass(1) :- B > 2."
    tuned = onnx_ski.inject(host, rules, data=(ROWS, drawn(2 * A - 2.2 + 6 * (B > 2))), say=0.25)
    examples = prepared(host, ":- threshold(0.1).\nclass(1) :- B > 2.", ROWS, drawn(A))[1]
    fit = ridge.fit(examples, np.zeros((1000, 1)), as_given(examples), 1.0, (0.25, 0.25))
    assert tuned.training.say == 0.25
    assert fit.say * np.log(0.1 / 0.9) + fit.weights[-1, 0] == pytest.approx(
        np.log(0.1 / 0.9), abs=1e-3
    )


def test_repeated_features_can_be_fitted_with_hardly_any_ridge():
    features = np.column_stack([A, B, A / 3 + B / 7] * 8).astype(np.float32)
    fit = fitted(examples_of(BLIND, drawn(2 * A)), features, 1e-14)
    assert np.corrcoef(features @ fit.weights[:-1, 0], A)[0, 1] > 0.98


def test_a_fit_takes_few_passes_over_the_rows(monkeypatch):
    examples, passes = examples_of(dense(), drawn(8 * ROWS[:, :3])), []
    losses = ridge.OperatingPoint.losses
    monkeypatch.setattr(ridge.OperatingPoint, "losses", lambda *a: passes.append(1) or losses(*a))
    fitted(examples, np.hstack([ROWS, ROWS > 0, ROWS > 1]), 0.25)
    assert len(passes) < 34


def test_a_wide_head_is_fitted_in_single_precision(monkeypatch):
    examples, types = examples_of(dense((4, 4400)), np.arange(1000)), set()

    def stop(point, examples, logits):
        types.add(logits.dtype.name)
        raise StopIteration

    monkeypatch.setattr(ridge.OperatingPoint, "losses", stop)
    for part in (examples, examples.part(slice(100))):
        with pytest.raises(StopIteration):
            fitted(part, ROWS[: len(part)])
    assert types == {"float32", "float64"}


def test_exact_rules_need_neither_their_goals_nor_the_host():
    found = chosen(
        binary(3, 3), ":- scale(0.001).\nclass(1) :- A > 0, B > 0.", ((A > 0) & (B > 0)) * 1
    )
    assert [truth.label for truth in found.design.truths] == ["1"]
    assert found.whole.say == pytest.approx(ridge.SAYS[0])


def test_the_host_keeps_a_say_if_it_alone_knows_a_class():
    host = linear([[-30, 30, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]], [0, 0, -9], "Softmax")
    rules = ":- scale(0.001).\nclass(0) :- A < 0.\nclass(1) :- A >= 0."
    assert chosen(host, rules, (A >= 0) * 1).whole.say > 0.5


def test_the_search_for_a_ridge_stops_once_the_loss_rises():
    fits = []
    chosen(
        binary(2), "class(1) :- B > 0.", drawn(2 * A + 2 * B), progress=lambda *a: fits.append(a)
    )
    assert len(fits) < 20
