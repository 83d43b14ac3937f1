"""Large groups are lowered in ways of their own, which must mean the same."""

import numpy as np
import pytest

import onnx_ski
from tests.hosts import dense, passing, scores, served, truth

RANDOM = np.random.default_rng(0)
ROWS = np.where(RANDOM.random((400, 12)) < 0.02, np.nan, RANDOM.normal(size=(400, 12))).round(2)
NAMES = ", ".join(f"F{k}" for k in range(12))


def drawn(count):
    """Clauses of three to twelve goals, each a feature, a sign and a threshold."""
    random = np.random.default_rng(count)
    return [
        (
            random.integers(3),
            [
                (random.integers(12), sign, round(sign * random.uniform(-0.5, 1.5), 3))
                for sign in random.choice([-1, 1], random.choice([3, 4, 4, 5, 12]))
            ],
        )
        for _ in range(count)
    ]


def written(head, clauses):
    return ":- classes([a, b, c]), unordered.\n" + "".join(
        f"{head}({'abc'[label]}) :- "
        + ", ".join(f"F{k} {'>' if sign > 0 else '<'} {at}" for k, sign, at in goals)
        + ".\n"
        for label, goals in clauses
    )


def by_class(clauses, goal):
    """The greatest, over each class's clauses, of the least of their goals' truths."""
    rows, found = ROWS.astype(np.float32), np.zeros((len(ROWS), 3))
    for label, goals in clauses:
        truths = [goal(sign * (rows[:, k] - np.float32(at))) for k, sign, at in goals]
        found[:, label] = np.maximum(found[:, label], np.min(truths, axis=0))
    return found


@pytest.mark.parametrize("count", [70, 300, 1500])
@pytest.mark.parametrize(
    ("logic", "goal"),
    [("crisp", lambda gap: gap > 0), ("fuzzy", lambda gap: np.nan_to_num(gap + 0.5).clip(0, 1))],
)
def test_truths_equal_numpys(count, logic, goal):
    clauses = drawn(count)
    found = truth(f":- features([{NAMES}]).\n" + written("class", clauses), ROWS, logic)
    np.testing.assert_allclose(found, by_class(clauses, goal), atol=1e-5)


@pytest.mark.parametrize("opset", [9, 17, 22])
def test_guarantees_bar_just_the_classes_that_numpy_does(opset):
    clauses, host = drawn(300), dense((12, 8, 3), last="Softmax", opset=opset)
    patched = onnx_ski.inject(host, f":- features([{NAMES}]).\n" + written("never", clauses))
    barred = by_class(clauses, lambda gap: gap > 0) > 0
    is_plain = ~np.isnan(ROWS).any(axis=1) & ~barred.all(axis=1)
    assert barred[is_plain].any()
    np.testing.assert_array_equal(scores(patched, ROWS)[is_plain] < 1e-9, barred[is_plain])


def test_many_clauses_hold_at_each_position():
    clauses, host = drawn(300), passing(["T", 3], steps=(np.float32, ["N", "T", 12]))
    rules = f":- sequence([{NAMES}], 'steps').\n" + written("1 :: class", clauses)
    feeds = {"x": np.zeros((40, 10, 3), np.float32), "steps": np.float32(ROWS).reshape(40, 10, 12)}
    found = served(onnx_ski.inject(host, rules), **feeds)["y"].reshape(-1, 3)
    np.testing.assert_array_equal(found > 0, by_class(clauses, lambda gap: gap > 0) > 0)


def test_their_thresholds_train():
    clauses, rows = drawn(70), np.nan_to_num(ROWS)
    labels = by_class(clauses, lambda gap: np.nan_to_num(gap + 0.5).clip(0, 1)).argmax(axis=1)
    rules = f":- features([{NAMES}]), trainable(class).\n" + written("class", clauses)
    patched = onnx_ski.inject(dense((12, 8, 3)), rules)
    tuned = onnx_ski.finetune(patched, (rows, labels), epochs=2)
    assert (scores(tuned, rows).argmax(axis=1) == labels).mean() > 0.7
