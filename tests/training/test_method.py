"""Each constant of calibrating, fitting and accepting, in a case that goes wrong without it."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import onnx_ski
from onnx_ski.api.opening import open_any
from onnx_ski.api.training import read_rows
from onnx_ski.training import objective, out_of_fold, ridge
from onnx_ski.training.acceptance import Acceptance, Held, is_too_good
from onnx_ski.training.calibration import Widths
from onnx_ski.training.design import designs, with_ones
from onnx_ski.training.examples import gather
from onnx_ski.training.operating_point import as_given, operating_point
from onnx_ski.training.out_of_fold import as_evidence
from onnx_ski.training.selection import Selection
from onnx_ski.training.trunk import Trunk
from tests.hosts import dense, scores
from tests.training.linear_hosts import (
    FEATURES,
    accuracy,
    answers,
    binary,
    drawn,
    linear,
    normal_rows,
)

ROWS, NEW = normal_rows(1000), normal_rows(10_000, 1)
A, B, C, D = ROWS.T
BLIND = binary(0, 0, 0, 0.01)
NOWHERE = np.zeros(0, bool)


def prepared(host, rules, rows, labels, **options):
    patch = open_any(onnx_ski.inject(host, FEATURES + rules, verify=False, **options)).patch()
    trunk = Trunk(patch.host, 0, read_rows(patch, (rows, labels), {}, False), "cpu")
    return patch, gather(patch, trunk, 0), trunk


def examples_of(host, labels, rows=ROWS):
    return prepared(host, "class(1) :- A > 0.", rows, labels)[1]


def chosen(host, rules, labels, rows=ROWS, progress=None):
    patch, examples, _ = prepared(host, rules, rows, labels)
    judge = Acceptance(examples, as_given(examples), keeps_point=False)
    return Selection(patch, 0, judge, ridge.SAYS, progress).choose()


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


# Calibrating the truths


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


# The operating point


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


# Accepting


def test_a_gain_that_may_be_chance_earns_no_weight_and_a_modest_one_does():
    patch_rules = "class(1) :- B > 0."
    found = [
        chosen(binary(2), patch_rules, drawn(2 * A + size * np.sign(B))) for size in (0.15, 0.3)
    ]
    gains = [one.selection.judge.gain(one.held) for one in found]
    assert 0 < gains[0] < 1 < gains[1] < 1.96
    assert [one.is_accepted for one in found] == [False, True]


def test_a_mere_recalibration_earns_a_rule_no_weight():
    tuned = onnx_ski.inject(binary(8), FEATURES + "class(1) :- B > 0.", data=(ROWS, drawn(2 * A)))
    assert tuned.training.truths == 0


def test_a_fit_that_gains_but_does_harm_earns_no_weight(monkeypatch):
    monkeypatch.setattr(Acceptance, "is_harmless", lambda *_: False)
    assert not chosen(binary(2), "class(1) :- B > 0.", drawn(2 * A + 2 * B)).is_accepted


@pytest.mark.parametrize(
    ("gain", "seen", "is_kept"), [(1.5, False, False), (3, False, True), (3, True, False)]
)
def test_descent_is_a_second_try_and_must_gain_clearly_and_fairly(monkeypatch, gain, seen, is_kept):
    gains = iter([0, gain])
    monkeypatch.setattr(Acceptance, "gain", lambda *_: next(gains))
    monkeypatch.setattr(Acceptance, "is_harmless", lambda *_: True)
    monkeypatch.setattr(out_of_fold, "_out_of_fold", lambda _, examples, __: examples.scores / 2)
    patched = onnx_ski.inject(dense(), FEATURES + "class(1) :- B > 0.", at="hidden1")
    tuned = onnx_ski.finetune(patched, (ROWS, drawn(ROWS[:, :3])), seen=seen, epochs=1)
    assert bool(tuned.training.truths) == is_kept


@pytest.mark.parametrize(("gain", "is_kept"), [(-0.5, True), (-1.5, False)])
def test_descent_that_loses_ground_gives_way_to_the_convex_fit(monkeypatch, gain, is_kept):
    gains = iter([9, gain])
    monkeypatch.setattr(Acceptance, "is_harmless", lambda *_: True)
    monkeypatch.setattr(Acceptance, "gain", lambda *_: next(gains))
    patched = onnx_ski.inject(BLIND, FEATURES + "class(1) :- A > 0, B > 0.")
    tuned = onnx_ski.finetune(patched, (ROWS, drawn(2 * A + 2 * B)))
    assert (tuned.training.truths, tuned.training.epochs > 0) == (3, is_kept)


def is_harmless(examples, logits):
    return Acceptance(examples, as_given(examples), True).is_harmless(Held(examples, logits))


def test_a_rare_class_may_not_pay_for_the_others():
    labels = np.where(B > 2, 2, A > 0)
    examples = examples_of(dense(), labels)
    right = np.eye(3, dtype=np.float32)[labels]
    before = np.where((C > 1.5)[:, None] & (labels < 2)[:, None], right[:, [1, 0, 2]], right)
    after = np.eye(3, dtype=np.float32)[(A > 0) * 1]
    assert (after.argmax(axis=1) == labels).mean() > (before.argmax(axis=1) == labels).mean()
    assert not is_harmless(replace(examples, served=before), after)
    assert is_harmless(replace(examples, served=before), right)


def test_accuracy_may_not_fall_a_little_in_each_of_many_classes():
    labels = np.arange(1000) % 20
    right = np.eye(20, dtype=np.float32)[labels]
    examples = replace(examples_of(dense((4, 20)), labels), served=right)
    after = np.vstack([np.roll(right[:20], 1, axis=1), right[20:]])
    assert not is_harmless(examples, after)
    assert is_harmless(examples, np.vstack([after[:2], right[2:]]))


def test_a_regressions_errors_may_not_grow():
    examples = prepared(linear(np.eye(4, 1)), "output(1).", ROWS, A + B, task="regression")[1]
    assert not is_harmless(examples, (A + C)[:, None])
    assert is_harmless(examples, (A + B / 2)[:, None])


def test_training_that_does_harm_leaves_the_model_as_it_was(caplog):
    host, labels = binary(9), (A > 0) * 1
    tuned = onnx_ski.finetune(
        host, (ROWS, labels ^ (B > 2)), train="all", epochs=1, learning_rate=9, batch_size=500
    )
    assert "stays as it is" in caplog.text
    np.testing.assert_array_equal(scores(tuned, NEW), scores(host, NEW))


@pytest.mark.parametrize(
    ("rows", "wrong", "is_suspect"),
    [(100, 3, True), (100, 6, False), (1000, 8, True), (1000, 15, False)],
)
def test_a_host_is_too_good_if_its_errors_are_few_in_share_or_in_number(rows, wrong, is_suspect):
    labels = (A[:rows] > 0) ^ (np.arange(rows) < wrong)
    assert is_too_good(examples_of(binary(2), labels * 1, ROWS[:rows])) == is_suspect


# Copies of the host


def stood_in(host, labels, rows=ROWS):
    _, examples, trunk = prepared(host, "class(1) :- A > 0.", rows, labels)
    found = as_evidence(trunk, examples, 1.0, {"seen": True})
    return None if found is examples else found


def test_copies_that_cannot_match_the_host_do_not_stand_in_for_it(caplog):
    rows = ROWS / np.float32(1e4)
    assert stood_in(binary(3e4), drawn(3 * A), rows) is None
    assert "do not reach its loss" in caplog.text


def test_a_backbone_is_not_copied(caplog, monkeypatch):
    monkeypatch.setattr(objective, "HEAVY", 3)
    assert stood_in(binary(1), drawn(A)) is None
    assert "too large" in caplog.text


def test_copies_are_as_good_as_the_host_and_no_better_and_share_its_operating_point():
    copies = stood_in(binary(0.6, bias=0.6), drawn(3 * A - 2)).scores[:, 0]
    slope, bias = np.polyfit(A, copies, 1)
    assert (slope, bias) == pytest.approx((0.6, 0.6), abs=0.5)
