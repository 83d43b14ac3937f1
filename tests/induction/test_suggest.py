"""`suggest` finds what a host gets wrong, and nothing else."""

import re

import numpy as np
import pytest

import onnx_ski
from onnx_ski import DataError, ModelError, SkiError
from tests.hosts import CASES, scores, served
from tests.induction.found import goals_in, injected
from tests.training.linear_hosts import (
    FEATURES,
    accuracy,
    answers,
    binary,
    drawn,
    linear,
    memorising,
    normal_rows,
)

ROWS, NEW = normal_rows(2000), normal_rows(4000, 1)
A, B, C, D = ROWS.T


def suggested(host, labels, rules=FEATURES, rows=ROWS, **options):
    found = onnx_ski.suggest(host, (rows, labels), rules=rules, **options)
    return found, injected(host, found)


def test_a_planted_fault_of_three_goals_on_two_rows_in_a_hundred_is_found_first():
    rows = normal_rows(5000)
    a, b, c, d = rows.T
    is_faulty = (b >= 0.6) & (c < -0.6) & (d >= 0.6)
    found, _ = suggested(binary(2), np.where(is_faulty, 1, drawn(2 * a)), rows=rows)
    goals = {name: (sign, float(at)) for name, sign, at in map(str.split, goals_in(found)[0])}
    near = pytest.approx(0.6, abs=0.11)
    assert goals == {
        "B": (">=", near),
        "C": ("<", pytest.approx(-0.6, abs=0.11)),
        "D": (">=", near),
    }
    assert "class(1)" in found.clauses[0].text
    assert found.clauses[0].fixes > 3 * found.clauses[0].breaks


@pytest.mark.parametrize("classes", [2, 3])
def test_labels_drawn_from_the_hosts_own_probabilities_give_no_rule(classes):
    host = linear(2 * np.eye(4, classes), last="Softmax")
    found = [
        onnx_ski.suggest(host, (ROWS, drawn(2 * ROWS[:, :classes], seed))) for seed in (1, 2, 3)
    ]
    assert [(one.text, one.clauses) for one in found] == [("", [])] * 3


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax", None])
def test_a_multi_class_head_gets_a_clause_for_the_class_that_it_misses(last):
    def labels(rows):
        return np.where(rows[:, 3] >= 1, 2, drawn(3 * rows[:, :3]))

    host = linear(3 * np.eye(4, 3), last=last)
    found, patched = suggested(host, labels(ROWS), FEATURES + ":- classes([a, b, c]).")
    assert found.clauses[0].text.endswith(":: class(c) :- D >= 1.")
    assert accuracy(patched, NEW, labels(NEW)) > accuracy(host, NEW, labels(NEW)) + 0.07


def test_each_separate_label_gets_its_own_clause_for_it_or_against_it():
    def labels(rows):
        a, b, c, d = rows.T
        return np.column_stack([drawn(4 * a) | (c >= 1), drawn(4 * b, 2) & (d < 1)])

    host = linear(4 * np.eye(4, 2), last="Sigmoid")
    found, patched = suggested(host, labels(ROWS), FEATURES + ":- classes([up, down]).")
    before, after = [((scores(m, NEW) > 0.5) == labels(NEW)).mean(axis=0) for m in (host, patched)]
    assert (after > before + 0.04).all()
    assert len(found.clauses) == 2


@pytest.mark.parametrize("units", [1e-3, 1e4])
@pytest.mark.parametrize("width", [1, 2])
def test_a_regression_gets_a_clause_in_its_own_units(units, width):
    def values(rows):
        found = rows[:, :width] + np.random.default_rng(0).normal(0, 0.1, (len(rows), width))
        found[:, -1] += 2 * ((rows[:, 2] >= 0) & (rows[:, 3] < 0.5))
        return units * found

    host = linear(units * np.eye(4, width))
    found, patched = suggested(host, values(ROWS).squeeze(), task="regression")
    assert found.clauses[0].weight == pytest.approx(2 * units, rel=0.05)
    assert (scores(patched, NEW) - values(NEW)).std() < 0.2 * units


def test_a_regression_that_is_always_positive_stays_so():
    host = linear(np.eye(4, 1), last="Exp")
    _, patched = suggested(host, np.exp(A) * np.where(B >= 0, 0.2, 1), task="regression")
    assert scores(patched, NEW).min() >= 0


def test_one_fault_is_one_clause_and_the_other_rows_are_left_as_they_were():
    found, patched = suggested(binary(2), drawn(2 * A + 9 * (B >= 1)))
    assert (goals_in(found), found.text.count("::")) == ([["B >= 1"]], 1)
    others = NEW[NEW[:, 1] < 1]
    np.testing.assert_array_equal(scores(patched, others), scores(binary(2), others))


def test_a_few_wild_values_of_a_regression_give_no_rule():
    for seed in range(3):
        values = A + np.random.default_rng(seed).standard_cauchy(2000) / 10
        assert not onnx_ski.suggest(linear(np.eye(4, 1)), (ROWS, values), task="regression").text


def test_what_is_written_serves_what_was_fitted_though_large_weights_cancel():
    is_faulty = np.any(ROWS[:, 1:] >= 1.5, axis=1)
    labels = drawn(2 * A + 12 * is_faulty)
    found, patched = suggested(binary(2), labels)
    shares = np.abs(1 - labels - scores(patched, ROWS)[:, 0])
    assert -np.log(shares).mean() == pytest.approx(found.after.loss, abs=1e-3)
    for clause in found.clauses:
        assert abs(float(clause.text.split()[0])) == pytest.approx(abs(clause.weight), abs=0.006)


@pytest.mark.filterwarnings("error")
def test_a_feature_that_never_varies_is_passed_over():
    found, _ = suggested(binary(2), drawn(2 * A + 5 * (B >= 1)), rows=ROWS * [1, 1, 0, 1])
    assert goals_in(found)[0] == ["B >= 1"]


def test_two_goals_on_one_number_are_one_range_with_round_ends():
    found, _ = suggested(binary(2), drawn(2 * A + 5 * ((B >= -0.5) & (B < 0.5))))
    assert goals_in(found)[0] == ["B in [-0.5, 0.5]"]


def test_a_category_gets_a_set_of_values():
    colours = np.random.default_rng(0).integers(0, 6, 2000)
    rows, host = np.column_stack([A, np.eye(6)[colours]]), linear(2 * np.eye(7, 1), last="Sigmoid")
    declared = (
        ":- features([A, Colour]), one_hot(Colour, [red, tan, blue, grey, pink, 'Sky blue'])."
    )
    labels = drawn(2 * A + 4 * np.isin(colours, [1, 5]))
    found, patched = suggested(host, labels, declared, rows)
    assert goals_in(found)[0] == ["member(Colour, [tan, 'Sky blue'])"]
    assert accuracy(patched, rows, labels) > accuracy(host, rows, labels) + 0.05


def test_text_and_missing_values_are_read_as_the_host_reads_them():
    host, random = CASES / "missing_cells" / "model.onnx", np.random.default_rng(0)
    table = {
        "age": 45 + 15 * A,
        "income": np.where(B > 1, np.nan, 30_000 + 4000 * C),
        "country": random.choice(["BR", "DE", "US", "KP", ""], 2000),
    }
    feeds = {name: column[:, None] for name, column in table.items()}
    shares = served(host, **feeds)["output_probability"][:, 1].clip(1e-6, 1 - 1e-6)
    logits = np.log(shares / (1 - shares)) + 9 * (B > 1) * (A > 0)
    labels = np.array(["approved", "denied"])[
        drawn(logits - 6 * np.isin(table["country"], ["KP", ""]))
    ]
    found = onnx_ski.suggest(host, table | {"decision": labels})
    assert (
        "missing(Income)" in found.text
        and "missing(Country)" in found.text
        and '"KP"' in found.text
    )
    before, after = [
        (served(model, **feeds)["output_label"] == labels).mean()
        for model in (host, injected(host, found))
    ]
    assert after > before + 0.05


def test_a_side_input_is_declared_only_if_a_clause_reads_it():
    declared = FEATURES + ":- side_input(Flag), side_input(Idle), side_input(Country, text)."
    random = np.random.default_rng(0)
    flag, country = random.random(2000) < 0.1, random.choice(["GB", "FR", "US", "N Z"], 2000)
    labels = drawn(2 * A + 6 * flag - 4 * (country == "N Z"))
    sides = {"Flag": flag * 1, "Idle": random.random(2000), "Country": country}
    found = onnx_ski.suggest(
        binary(2), dict(zip("ABCD", ROWS.T)) | sides | {"y": labels}, rules=declared
    )
    assert "Idle" not in found.text
    patched = injected(binary(2), found)
    shares = served(
        patched, x=np.zeros((3, 4)), Flag=[[0], [1], [0]], Country=[["GB"], ["GB"], ["N Z"]]
    )["y"]
    assert shares[:, 0] == pytest.approx([0.5, 1, 0], abs=0.15)


def test_on_a_patched_model_it_suggests_only_what_to_add():
    labels, held = (
        drawn(2 * A + 4 * (B >= 1) - 4 * (C >= 1)),
        FEATURES + "4 :: class(1) :- B >= 1.\n",
    )
    patched = onnx_ski.inject(binary(2), held)
    found = onnx_ski.suggest(patched, (ROWS, labels))
    assert goals_in(found) == [["C >= 1"]]
    both = onnx_ski.inject(patched, held + found.text, replace=True)
    assert accuracy(both, ROWS, labels) > accuracy(patched, ROWS, labels) + 0.02


def test_the_operating_point_of_a_class_weighted_host_is_left_alone():
    host = binary(2)
    assert not onnx_ski.suggest(host, (ROWS, drawn(2 * A - 2.5))).text
    found, patched = suggested(host, drawn(2 * A - 2.5 + 9 * (B >= 2)))
    assert len(goals_in(found)[0]) == 1
    assert (answers(patched, NEW) != answers(host, NEW))[NEW[:, 1] < 1.9].mean() < 0.03


def test_seen_finds_what_a_host_that_has_its_rows_by_heart_hides():
    host, declared, own, new = memorising(noise=100)
    default = onnx_ski.suggest(host, own, rules=declared)
    assert (default.text, default.is_too_good) == ("", True)
    _, patched = suggested(host, own[1], declared, own[0], seen=True)
    assert accuracy(patched, *new) > accuracy(host, *new) + 0.1


@pytest.mark.parametrize("most", [1, 3])
def test_there_are_at_most_max_rules_and_the_most_useful_is_first(most):
    labels = drawn(2 * A + 2 * (B >= 1) - 6 * (C >= 0.5) + 3 * (D >= 1.5) - 3 * (D < -1.5))
    found, _ = suggested(binary(2), labels, max_rules=most)
    assert len(re.findall("::", found.text)) <= most
    assert goals_in(found)[0][0].startswith("C ")


def test_one_seed_gives_one_file_and_progress_is_told():
    labels, told = drawn(2 * A + B), []
    first = onnx_ski.suggest(binary(2), (ROWS, labels), progress=lambda *step: told.append(step))
    assert first.text == onnx_ski.suggest(binary(2), (ROWS, labels)).text
    assert [done for _, done, _, _ in told][:2] == [0, 1]
    assert "features([X1, X2, X3, X4])" in first.text


def test_what_cannot_be_searched_is_refused():
    with pytest.raises(SkiError, match="--max-rules must be above zero"):
        onnx_ski.suggest(binary(2), (ROWS, drawn(A)), max_rules=0)
    with pytest.raises(DataError, match="at least 5 rows"):
        onnx_ski.suggest(binary(2), (ROWS[:3], [0, 1, 0]))
    with pytest.raises(ModelError, match="at each position"):
        onnx_ski.suggest(
            CASES / "tokens" / "model.onnx", (ROWS, drawn(A)), rules=CASES / "tokens" / "rules.pl"
        )
