"""Guarantees hold on every input, and rows that no rule touches do not move."""

import numpy as np
import pytest

import onnx_ski
from tests import oracle
from tests.hosts import IRIS, IRIS_HEADER, dense, scores, softmax, truth

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30, 1e15, 6e4]


def random_guarantees(seed, classes):
    """Each is a kind, a class and goals on thresholds that the rows often hit exactly."""
    random = np.random.default_rng(seed)

    def goal():
        return random.integers(4), random.choice(["<", ">", "=<", ">="]), random.integers(-6, 7) / 4

    return [
        (
            random.choice(["always", "never"]),
            random.integers(classes),
            [goal() for _ in range(random.integers(1, 4))],
        )
        for _ in range(random.integers(1, 7))
    ]


def written(guarantees, names="ABCD"):
    lines = [
        ":- features([A, B, C, D]).",
        "class(0) :- A / B > 0.5, C < 1.",
        "class(1) :- A * D =< 0.",
    ]
    for kind, label, goals in guarantees:
        lines.append(
            f"{kind}({label}) :- {', '.join(f'{names[f]} {op} {c}' for f, op, c in goals)}."
        )
    return lines


def demands(guarantees, row):
    barred, surely, forced = set(), set(), []
    for kind, label, goals in guarantees:
        holds = all(oracle.CRISP[op](row[f], c) for f, op, c in goals)
        if kind == "never" and all(
            np.isnan(row[f]) or oracle.CRISP[op](row[f], c) for f, op, c in goals
        ):
            barred.add(label)
            surely |= {label} if holds else set()
        elif kind == "always" and holds:
            forced.append(label)
    forced = [label for label in forced if label not in surely]
    return barred - set(forced), forced


HEADS = {
    "logits": (3, None, softmax),
    "softmax": (3, "Softmax", lambda y: y),
    "log-softmax": (3, "LogSoftmax", np.exp),
    "one sigmoid": (1, "Sigmoid", lambda y: np.hstack([1 - y, y])),
    "one logit": (1, None, lambda y: softmax(np.hstack([0 * y, y]))),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("dtype", "opset"), [(np.float32, 9), (np.float32, 17), (np.float16, 13), (np.float64, 11)]
)
@pytest.mark.parametrize("seed", range(4))
def test_guarantees_hold_on_wild_inputs_before_and_after_training(head, dtype, opset, seed):
    (width, last, probabilities), classes = HEADS[head], max(HEADS[head][0], 2)
    host = dense((4, 8, width), last, dtype=dtype, opset=opset, seed=seed)
    guarantees = random_guarantees(100 * seed + opset, classes)
    lines, task = written(guarantees), "binary" if width == 1 else None
    alone = onnx_ski.inject(host, "\n".join([lines[0], *lines[3:]]), task=task)
    models = [alone, onnx_ski.inject(host, "\n".join(lines), task=task)]
    if seed < 2:
        tame = oracle.rows(seed, 200)
        models.append(
            onnx_ski.finetune(
                models[1],
                (tame, (tame[:, 0] * tame[:, 3] <= 0) * 1),
                train=["rules", "all"][seed],
                epochs=5,
            )
        )
    with np.errstate(all="ignore"):
        rows = np.vstack([oracle.rows(seed, 150), oracle.rows(seed, 150, WILD)]).astype(dtype)
        before = scores(host, rows)
        for model in models:
            after = scores(model, rows)
            for row, old, new, shares in zip(
                rows, before, after, probabilities(after.astype(float))
            ):
                barred, forced = demands(guarantees, row)
                if len(barred) == classes or not (barred or forced):
                    if model is alone and not barred:
                        np.testing.assert_array_equal(new, old)
                    elif model is models[1] and np.abs(old).max() < 1e4:
                        assert np.isfinite(new).all()
                    continue
                assert np.isfinite(new).all()
                assert all(shares[label] < 1e-6 for label in barred)
                assert not forced or shares[forced[0]] > 1 - 1e-6


@pytest.mark.parametrize("op", oracle.CRISP)
@pytest.mark.parametrize("sides", [("A", "B"), ("A", "0.5"), ("0.5", "A"), ("A", "0 / 0")])
@pytest.mark.parametrize("opset", [9, 17])
def test_a_never_of_one_comparison_holds_just_where_it_is_true_or_reads_nan(op, sides, opset):
    values = [0, 0.5, 1, np.nan, np.inf, -np.inf]
    rows = np.array([[a, b, 0, 0] for a in values for b in values], np.float32)
    meanings = {"A": rows[:, 0], "B": rows[:, 1], "0.5": 0.5, "0 / 0": np.nan}
    reads_nan = np.isnan([meanings[side] for side in sides if side.isalpha()]).any(axis=0)
    pairs = np.broadcast(*[meanings[side] for side in sides])
    holds = np.array([oracle.CRISP[op](a, b) for a, b in pairs])
    rules = f":- features([A, B, C, D]). never(0) :- {f' {op} '.join(sides)}."
    host = dense(opset=opset)
    after = scores(onnx_ski.inject(host, rules), rows)
    np.testing.assert_array_equal(np.isfinite(after[:, 0]) & (after[:, 0] < -25), holds | reads_nan)


@pytest.mark.parametrize("op", oracle.FUZZY)
def test_a_compiled_never_is_as_fuzzy_as_its_comparison(op):
    rules = f":- features([A]), classes([a, b]). class(a). never(a) :- A {op} 1."
    values = np.arange(-2, 11) / 4
    expected = [1 - oracle.FUZZY[op](value, 1) for value in values]
    np.testing.assert_allclose(truth(rules, values[:, None], "fuzzy")[:, 0], expected, atol=1e-6)


def test_never_leaves_the_order_of_the_other_classes_alone():
    host, rows = dense((4, 8, 5)), np.vstack([IRIS, IRIS * 1e30])
    before, after = (
        scores(host, rows),
        scores(onnx_ski.inject(host, IRIS_HEADER + "never(2)."), rows),
    )
    np.testing.assert_array_equal(np.delete(after, 2, axis=1), np.delete(before, 2, axis=1))


def test_a_learned_rule_never_turns_a_finite_output_into_nan():
    host = dense(between="Tanh")
    rules = """:- features([A, B, C, D]).
        class(0) :- A / B > 0.5, (A - A) * C < 1, D.
        class(1) :- A * B = C / D."""
    rows = np.vstack([oracle.rows(0, 300, [0, 3e38]), [[np.inf, 0, 0, 0], [0, 0, -np.inf, 0]]])
    before, after = scores(host, rows), scores(onnx_ski.inject(host, rules, at="hidden1"), rows)
    is_finite = np.isfinite(before).all(axis=1)
    assert is_finite[-2:].all()
    np.testing.assert_allclose(after[is_finite], before[is_finite], atol=1e-5)


def test_a_weighted_rule_adds_its_weight_to_the_logit():
    host, rules = (
        dense(),
        IRIS_HEADER
        + "2.5 :: class(0) :- PetalWidth > 1.\n-1 :: class(0) :- PetalWidth > 2.\n0.5 :: class(2).",
    )
    added = scores(onnx_ski.inject(host, rules), IRIS) - scores(host, IRIS)
    expected = np.column_stack(
        [2.5 * (IRIS[:, 3] > 1) - (IRIS[:, 3] > 2), 0 * IRIS[:, 0], 0 * IRIS[:, 0] + 0.5]
    )
    np.testing.assert_allclose(added, expected, atol=1e-6)


def test_a_weight_on_the_first_of_two_classes_lowers_a_lone_logit():
    host = dense((4, 8, 1))
    patched = onnx_ski.inject(
        host, IRIS_HEADER + ":- classes([no, yes]).\n2 :: class(no) :- PetalWidth > 1."
    )
    np.testing.assert_allclose(
        (scores(patched, IRIS) - scores(host, IRIS))[:, 0], -2.0 * (IRIS[:, 3] > 1), atol=1e-6
    )


def test_one_raw_output_needs_a_task():
    with pytest.raises(onnx_ski.ModelError, match="--task binary or --task regression"):
        onnx_ski.inject(dense((4, 8, 1)), IRIS_HEADER + "class(1) :- PetalWidth > 1.")


@pytest.mark.parametrize("seed", range(8))
def test_each_label_of_a_multi_label_host_has_guarantees_of_its_own(seed):
    host, guarantees = dense((4, 8, 3), "Sigmoid", seed=seed), random_guarantees(seed, 3)
    lines = written(guarantees)
    rows = np.vstack([oracle.rows(seed, 150), oracle.rows(seed, 150, WILD)])
    after = scores(onnx_ski.inject(host, "\n".join([lines[0], *lines[3:]])), rows)
    for row, old, new in zip(rows, scores(host, rows), after):
        barred, forced = demands(guarantees, row)
        for label in range(3):
            if label in barred or label in forced:
                assert new[label] < 1e-6 if label in barred else new[label] > 1 - 1e-6
            elif not np.isnan(old[label]) or not (barred or forced):
                np.testing.assert_array_equal(new[label], old[label])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_regression_stays_within_its_bounds_and_an_earlier_bound_wins(dtype):
    host = dense((4, 8, 1), dtype=dtype)
    rules = """:- features([A, B, C, D]).
        always(output >= 0) :- A > 0.
        always(output =< B) :- C > 0.
        output(Y) :- D > 1, Y is 2 * D - 3."""
    rows = np.vstack([oracle.rows(0, 300), oracle.rows(1, 300, WILD)]).astype(dtype)
    before, after = (
        scores(host, rows)[:, 0],
        scores(onnx_ski.inject(host, rules, task="regression", enforce=True), rows)[:, 0],
    )
    a, b, c, d = rows.T
    has_floor, has_ceiling, is_set = a > 0, (c > 0) & ~np.isnan(b), d > 1
    touched = has_floor | has_ceiling | is_set
    np.testing.assert_array_equal(after[~touched], before[~touched])
    assert not np.isnan(after[touched]).any()
    expected = np.where(is_set, 2 * d - 3, np.nan_to_num(before))
    expected = np.where(has_ceiling, np.minimum(expected, b), expected)
    expected = np.where(has_floor, np.maximum(expected, 0), expected)
    tame = touched & (np.abs(expected) < 1e37)
    np.testing.assert_allclose(after[tame], expected[tame], rtol=1e-6)


def test_a_guarantee_reads_its_threshold_as_written_however_the_helper_is_trained():
    rules = (
        IRIS_HEADER
        + ":- trainable(wide).\nwide :- PetalWidth > 1.2.\nclass(2) :- wide.\nnever(0) :- wide."
    )
    tuned = onnx_ski.inject(dense(), rules, data=(IRIS, 1 + (IRIS[:, 3] > 1.7)))
    (number,) = onnx_ski.inspect(tuned).patch.numbers
    assert number.learned > 1.4
    np.testing.assert_array_equal(scores(tuned, IRIS)[:, 0] < -25, IRIS[:, 3] > np.float32(1.2))
