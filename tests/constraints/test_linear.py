"""Linear rules between a regression's values."""

import numpy as np
import pytest
from scipy import optimize

import onnx_ski
from onnx_ski import RuleError
from tests.hosts import passing, served


def patched(width, rules, **options):
    declared = f":- outputs([{', '.join(f'V{k}' for k in range(width))}]), side_input(F).\n"
    return onnx_ski.inject(passing([width], **options), declared + rules)


def run(model, values, feature=0):
    return served(model, x=values, F=np.broadcast_to(feature, (len(values), 1)))["y"].astype(float)


def written(factors, relation, bound):
    terms = " + ".join(f"{factor} * V{k}" for k, factor in enumerate(factors) if factor)
    return f"always({terms} {relation} {bound})."


def nearest(point, rows, relations, bounds):
    constraints = [
        {
            "type": "eq" if relation == "=" else "ineq",
            "fun": lambda x, a=row, b=bound: b - a @ x,
            "jac": lambda x, a=row: -a,
        }
        for row, relation, bound in zip(rows, relations, bounds)
    ]
    return optimize.minimize(
        lambda x: ((x - point) ** 2).sum(),
        point,
        jac=lambda x: 2 * (x - point),
        constraints=constraints,
        tol=1e-10,
    ).x


@pytest.mark.parametrize("seed", range(60))
def test_any_system_that_has_a_solution_is_met(seed):
    random = np.random.default_rng(seed)
    width, count = int(random.integers(2, 7)), int(random.integers(1, 7))
    rows = random.integers(-3, 4, (count, width)) * (random.random((count, width)) < 0.6)
    rows[np.arange(count), random.integers(width, size=count)] = 1
    relations, inside = (
        random.choice(["=<", "<", "="], count, p=[0.5, 0.3, 0.2]),
        random.integers(-3, 4, width),
    )
    bounds = rows @ inside + (relations != "=") * random.integers(1, 3, count)
    model = patched(
        width, "\n".join(map(written, rows, relations, bounds)), opset=[9, 13, 17, 22][seed % 4]
    )
    values = np.vstack(
        [random.normal(size=(100, width)) * 5, random.integers(-3, 4, (100, width)), inside]
    )
    found = run(model, values)
    excess, size = found @ rows.T - bounds, np.abs(found) @ np.abs(rows.T) + np.abs(bounds)
    assert (np.where(relations == "=", np.abs(excess), excess) <= 1e-6 * size).all()
    is_short = ((rows != 0).sum(axis=1) <= 2) & (relations != "=")
    assert (np.where(relations == "<", excess < 0, excess <= 0))[:, is_short].all()
    np.testing.assert_array_equal(found[-1], inside)


def chain(width):
    return np.eye(width - 1, width) - np.eye(width - 1, width, 1)


CLOSED = {
    "equalities": (np.array([[1, 1, -1, 0, 0], [0, 2, 0, 1, -1.0]]), ["="] * 2, [0, 3]),
    "one inequality": (np.array([[1, 2, -1, 0, 3.0]]), ["=<"], [1]),
    "an ordering": (chain(5), ["=<"] * 4, [0] * 4),
    "an ordering with shortcuts": (np.vstack([chain(5), chain(5).cumsum(0)]), ["=<"] * 8, [0] * 8),
    "an ordering within bounds": (
        np.vstack([chain(5), -np.eye(5), np.eye(5)]),
        ["=<"] * 14,
        [0] * 9 + [1] * 5,
    ),
    "shares of a whole": (np.vstack([np.ones(5), -np.eye(5)]), ["="] + ["=<"] * 5, [1] + [0] * 5),
}


@pytest.mark.parametrize("kind", CLOSED)
def test_values_move_to_the_nearest_allowed_point(kind):
    values = np.random.default_rng(0).normal(size=(25, 5)) * 2
    found = run(patched(5, "\n".join(map(written, *CLOSED[kind]))), values)
    np.testing.assert_allclose(
        found, [nearest(point, *CLOSED[kind]) for point in values], atol=1e-4
    )


def test_a_circle_of_orderings_makes_its_values_equal():
    rules = "always(V0 =< V1). always(V1 =< V2). always(V2 =< V0). always(V0 =< V2)."
    found = run(patched(3, rules), np.random.default_rng(0).normal(size=(50, 3)))
    assert (found == found[:, :1]).all()


def test_a_rule_may_read_a_feature_and_have_a_condition():
    model, values = (
        patched(3, "always(V0 + V1 = F).\nalways(V2 =< V0) :- F > 5."),
        np.array([[1, 1, 9], [1, 1, 9], [1, 1, 9.0]]),
    )
    found = run(model, values, np.array([[2], [4], [10]]))
    np.testing.assert_allclose(found[:2], [[1, 1, 9], [2, 2, 9]], atol=1e-6)
    assert found[2, :2].sum() == pytest.approx(10, abs=1e-5)
    assert found[2, 2] <= found[2, 0]


def test_a_row_that_no_condition_picks_keeps_even_nan_and_infinity():
    values = np.array([[np.nan, 1], [np.inf, np.inf], [3, 1]])
    np.testing.assert_array_equal(run(patched(2, "always(V0 + V1 =< 1) :- F > 0."), values), values)


def test_a_steep_equality_does_not_magnify_rounding_into_another_rule():
    rules = """always(V0 + V1 + V2 + V3 = 1).
    always(V0 + 1500 * V1 - V2 = 0).
    always(V1 + 2 * V2 + 1500 * V3 =< F).
    always(V0 + V1 >= 2 * F)."""
    rows = np.array([[1, 1, 1, 1], [1, 1500, -1, 0], [0, 1, 2, 1500], [-1, -1, 0, 0]])
    found = run(patched(4, rules), np.random.default_rng(0).normal(size=(500, 4)), 2)
    excess, size = found @ rows.T - [1, 0, 2, -4], np.abs(found) @ np.abs(rows.T) + [1, 0, 2, 4]
    assert (np.abs(excess[:, :2]) <= 1e-6 * size[:, :2]).all()
    assert (excess[:, 2:] <= [1e-6, 0] * size[:, 2:]).all()


def test_rules_that_leave_one_point_give_that_point():
    model = patched(2, "always(V1 - V0 =< 1).\nalways(V0 + V1 >= F).\nalways(V0 =< -2).")
    found = run(model, np.random.default_rng(0).normal(size=(50, 2)) * 100, -3)
    assert (found == [-2, -1]).all()


def test_strict_rules_that_just_meet_are_a_conflict_and_no_violation():
    model = patched(2, "always(V0 + V1 < F).\nalways(V0 + V1 > 2).")
    evaluation = onnx_ski.evaluate(model, {"x": np.zeros((3, 2)), "F": np.array([1, 2, 3])})
    assert (evaluation.conflicts, evaluation.violations) == (2, 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_strict_order_is_strict_in_every_type_and_at_every_size(dtype):
    values = np.array([[0, 0, 0], [1, 1, 1], [1000, 1000, -1000], [3, 2, 1], [-6e3, -6e3, -6e3]])
    assert (
        np.diff(run(patched(3, "always(V0 < V1).\nalways(V1 < V2).", dtype=dtype), values)) > 0
    ).all()


def test_a_system_with_no_solution_names_a_smallest_conflict():
    with pytest.raises(RuleError, match="on lines 2, 4, 5"):
        patched(3, "always(V0 < V1).\nalways(V2 >= 0).\nalways(V1 =< V2).\nalways(V2 =< V0).")


def test_a_product_of_values_is_refused():
    with pytest.raises(RuleError, match="linear"):
        patched(2, "always(V0 * V1 =< 1).")


def test_evaluate_counts_the_rows_that_a_host_gets_out_of_order():
    rules, values = (
        ":- outputs([Low, High]).\nalways(Low =< High).",
        np.array([[1, 2], [2, 1], [3, 3.0]]),
    )
    assert onnx_ski.evaluate(passing([2]), values, rules=rules).violations == 1
    assert onnx_ski.evaluate(onnx_ski.inject(passing([2]), rules), values).violations == 0
    assert not onnx_ski.check(rules).findings
