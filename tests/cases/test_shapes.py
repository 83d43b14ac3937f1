"""Heads with several values, and with an answer at each box, pixel or token."""

import numpy as np
import pytest

from tests.hosts import case, served, softmax

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(200, 4)) * 3


@pytest.mark.parametrize("name", ["quantiles", "quantile_heads"])
def test_quantiles_are_put_in_order_and_left_if_they_are(name):
    before, after = [np.hstack(list(served(model, x=ROWS).values())) for model in case(name)]
    was_ordered = (np.diff(before) >= 0).all(axis=1)
    assert not was_ordered.all()
    assert (np.diff(after) >= 0).all()
    np.testing.assert_array_equal(after[was_ordered], before[was_ordered])
    np.testing.assert_allclose(after.sum(axis=1), before.sum(axis=1), atol=1e-5)


def test_each_step_of_a_forecast_is_bounded():
    (host, patched), past, caps = (
        case("forecast"),
        RANDOM.normal(size=(50, 5, 2)),
        RANDOM.random((50, 1)) / 4,
    )
    expected = served(host, past=past)["forecast"].clip(0, caps.astype(np.float32))
    np.testing.assert_array_equal(served(patched, past=past, Cap=caps)["forecast"], expected)


def test_every_box_is_guarded():
    before, after = [served(model, x=ROWS) for model in case("boxes", head="logits")]
    holds = ROWS[:, 0] > 0
    assert softmax(after["logits"][holds].reshape(-1, 3))[:, 1].max() < 1e-6
    np.testing.assert_array_equal(after["logits"][~holds], before["logits"][~holds])
    np.testing.assert_array_equal(after["pred_boxes"], before["pred_boxes"])


@pytest.mark.parametrize(
    ("name", "feeds", "axis"),
    [
        ("pixels", {"image": RANDOM.normal(size=(2, 3, 8, 8))}, 1),
        ("tokens", {"input_ids": RANDOM.integers(0, 9, (2, 6))}, 2),
    ],
)
def test_every_position_is_guarded(name, feeds, axis):
    host, patched = case(name)
    before, after = (
        served(host, **feeds)["logits"],
        served(patched, **feeds, S=[[0], [1]])["logits"],
    )
    np.testing.assert_array_equal(after[0], before[0])
    assert (
        softmax(np.moveaxis(after[1:], axis, -1).reshape(-1, after.shape[axis]))[:, 1].max() < 1e-6
    )


@pytest.mark.parametrize("length", [1, 2, 40, 700])
def test_a_token_is_found_at_any_length_but_not_in_padding(length):
    (host, patched), ids, mask = case("any_length"), np.ones((3, length)), np.ones((3, length))
    ids[1:, -1], mask[2, -1] = 7, length == 1
    before, after = [
        served(model, input_ids=ids, attention_mask=mask)["logits"] for model in (host, patched)
    ]
    assert (softmax(after)[:, 1] < 1e-6).tolist() == [False, True, length == 1]
    np.testing.assert_array_equal(after[0], before[0])
