"""Each constant of accepting a fit and of copying a host, in a case that goes wrong without it."""

from dataclasses import replace

import numpy as np
import pytest

import onnx_ski
from onnx_ski.training import objective, out_of_fold
from onnx_ski.training.acceptance import Acceptance, Held, is_too_good
from onnx_ski.training.operating_point import as_given
from onnx_ski.training.out_of_fold import as_evidence
from tests.hosts import dense, scores
from tests.training.linear_hosts import FEATURES, binary, drawn, linear
from tests.training.stages import BLIND, NEW, ROWS, A, B, C, chosen, examples_of, prepared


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
