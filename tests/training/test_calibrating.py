"""Each constant of calibrating the truths, in a case that goes wrong without it."""

import tracemalloc

import numpy as np
import pytest

import onnx_ski
from onnx_ski.training.calibration import Widths
from onnx_ski.training.design import designs
from tests.hosts import dense, scores
from tests.training.linear_hosts import FEATURES, accuracy, drawn, linear, normal_rows
from tests.training.stages import BLIND, ROWS, A, B, D, chosen, prepared


def width(rule, first, softness=0.5):
    rows = np.column_stack([first, ROWS[:, 1:]])
    patch, examples, _ = prepared(BLIND, rule, rows, (B > 0) * 1)
    (found,) = Widths(patch, examples).scales(softness).values()
    return found


def peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("logits", "least", "most"),
    [(1e6 * A, 0, 0.1), (5 * np.clip(4 * A, -1, 1), 0.1, 1), (4 * np.clip(A, -1, 1), 1, 9)],
    ids=["exact", "fair", "rough"],
)
def test_a_comparison_is_as_soft_as_its_rule_is_rough(logits, least, most):
    (scale,) = chosen(BLIND, "class(1) :- A > 0.", drawn(logits)).design.scales.values()
    assert least < scale < most


def test_a_few_huge_values_do_not_widen_a_comparison():
    assert width("class(1) :- A > 0.", np.append(A[3:], [1e6] * 3)) == pytest.approx(0.5, abs=0.05)


def test_a_feature_that_is_nearly_always_the_same_still_has_a_width_in_its_own_units():
    assert 0 < width("class(1) :- A > 0.", np.append(0 * A[3:], [1e-4] * 3)) < 1e-4


def test_a_feature_that_never_varies_has_a_width():
    assert width("class(1) :- A > 0.", 0 * A + 0.5) == 1


def test_whole_numbers_are_never_split_more_finely_than_one():
    assert width("class(1) :- A >= 2.", np.round(3 * A), softness=0.02) == 1


@pytest.mark.parametrize("step", [1, 0.25])
def test_an_equality_of_codes_has_no_near_miss(step):
    assert width("class(1) :- A = 1.", step * np.round(5 * A), softness=2.0) == step


def test_a_rules_value_is_followed_beyond_the_range_of_the_data():
    rules = FEATURES + "output(Y) :- Y is A * B."
    tuned = onnx_ski.inject(
        linear(np.eye(4, 1) / 100), rules, task="regression", data=(ROWS[:200], (A * B)[:200])
    )
    far = 1.8 * np.abs(A * B)[:200].max()
    assert scores(tuned, [[1, far, 0, 0]])[0, 0] == pytest.approx(far, rel=0.05)


def test_calibrating_many_comparisons_takes_little_memory():
    rules = "\n".join(f"class(1) :- A > {k / 100}." for k in range(200))
    rows = normal_rows(30_000)
    patch, examples, _ = prepared(BLIND, rules, rows, (rows[:, 0] > 0) * 1)
    assert peak_megabytes(lambda: Widths(patch, examples)) < 80


def test_a_trainable_number_steps_in_its_own_units():
    rules = ":- trainable(class).\nclass(1) :- A > 1.\nclass(1) :- 0.001 * B > C."
    patch, examples, _ = prepared(BLIND, rules, ROWS * [500, 1, 1, 1], (B > 0) * 1)
    threshold, factor = Widths(patch, examples).steps(patch.parameters.numbers)[:, 0]
    assert 300 < threshold < 600
    assert 1e-4 < factor < 2e-3


# The design


def test_a_truth_that_holds_on_two_rows_cannot_steer_the_fit():
    patch, examples, _ = prepared(
        BLIND, "class(1) :- A = 7.", np.vstack([ROWS[2:], [[7] * 4] * 2]), drawn(D)
    )
    assert np.abs(next(designs(patch, 0, examples)).features(examples)).max() < 11


def test_many_weak_goals_are_weighed_together():
    rows, names = normal_rows(5150, width=16), [f"X{k}" for k in range(16)]
    labels = ((rows > 0).sum(axis=1) > 8) * 1
    rules = f":- features([{', '.join(names)}]).\nclass(1) :- {' > 0, '.join(names)} > 0."
    host = linear(np.eye(16, 1) / 100, last="Sigmoid")
    tuned = onnx_ski.inject(host, rules, data=(rows[:40], labels[:40]))
    assert accuracy(tuned, rows[150:], labels[150:]) > 0.88


def test_a_truth_that_the_data_show_constant_or_repeated_costs_no_weight():
    rules = "class(1) :- A > 0, B < 100.\nclass(1) :- C > 0, 2 * A > 0."
    patch, examples, _ = prepared(BLIND, rules, ROWS, (A > 0) * 1)
    names = [truth.name for truth in next(designs(patch, 0, examples)).truths]
    assert "B < 100" not in names
    assert "2 * A > 0" not in names and "C > 0" in names


@pytest.mark.parametrize(("wrong", "is_trusted"), [(0, True), (0.2, False)])
def test_a_rule_with_no_row_of_its_own_is_trusted_only_if_the_others_are_right(wrong, is_trusted):
    rules = ":- scale(0.01).\nclass(0) :- A < 0. class(1) :- A >= 0. class(2) :- A >= 0, B > 4."
    labels = (A >= 0) ^ (np.random.default_rng(0).random(1000) < wrong)
    patch, examples, _ = prepared(dense(), rules, ROWS, labels * 1)
    assert next(designs(patch, 0, examples)).prior.any() == is_trusted
