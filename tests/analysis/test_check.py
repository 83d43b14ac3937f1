"""What `check` proves, and what it finds in data."""

import numpy as np
import pytest

import onnx_ski
from tests.hosts import (
    IRIS,
    IRIS_CSV,
    IRIS_HEADER,
    IRIS_LABELS,
    IRIS_RULES,
    MLP,
    RULES,
    dense,
    truth,
)

HEADER = ":- features([X, Y, Job]), classes([a, b]), one_hot(Job, [none, clerk]).\n"


@pytest.mark.parametrize(
    ("clauses", "fault", "says"),
    [
        ("class(b) :- Y > 0.\nclass(a) :- X > 2, X + 1 < 3.", "impossible", "can never hold"),
        (
            "class(b) :- Y > 0.\nclass(a) :- Job = none, Job = clerk.",
            "impossible",
            "can never hold",
        ),
        ("class(a) :- X > 2.\nclass(a) :- 4 < 2 * X.", "repeated", "repeats line 2"),
        ("class(a) :- X > 2.\nclass(a) :- X > 3, Y > 0.", "repeated", "adds nothing to line 2"),
        ("class(a) :- X > 2.\nclass(b) :- X > 3.\nclass(a).", "shadowed", "line 2 holds first"),
        (
            "class(a) :- X > 2. class(a) :- X < 1.\nclass(b) :- abs(X) > 5.\nclass(a).",
            "shadowed",
            "line 2",
        ),
        (
            "always(a) :- X > 2.\nnever(a) :- Y > X, Job = clerk.",
            "conflict",
            "line 2, and never wins",
        ),
        ("always(a) :- X > 2.\nalways(b) :- Y / X > 0.4.", "conflict", "the earlier one wins"),
        ("never(a) :- X > 2.\nnever(b) :- Y > 2.", "conflict", "every class can be ruled out"),
        ("class(a) :- X > 2.\nspare :- Y > 1.", "unused", "no rule calls 'spare'"),
    ],
)
def test_a_fault_is_proved_and_placed(clauses, fault, says):
    (found,) = onnx_ski.check(HEADER + clauses).findings
    assert (found.fault, found.line) == (fault, 3)
    assert says in found.message


def test_a_conflicts_example_row_really_shows_it():
    (found,) = onnx_ski.check(
        HEADER + "always(a) :- X > 2.\nnever(a) :- Y > X, Job = clerk."
    ).findings
    assert (float(found.example["Y"]) > float(found.example["X"]) > 2, found.example["Job"]) == (
        True,
        "clerk",
    )


def test_bounds_that_cross_conflict():
    rules = """:- features([X]).
        always(output >= X).
        always(output =< 5) :- X > 1.
        always(output =< 9) :- X < 1."""
    (found,) = onnx_ski.check(rules).findings
    assert (found.fault, found.line, float(found.example["X"]) > 5) == ("conflict", 3, True)


@pytest.mark.parametrize("name", ["iris", "poker", "splice", "loan"])
def test_the_bundled_rules_are_clean(name):
    assert onnx_ski.check(RULES / f"{name}.pl").findings == []


def test_a_strict_bound_on_an_integer_column_is_caught_by_the_data():
    rules = "class(high) :- Years > 2, Years < 3.\nclass(low) :- Years =< 2."
    checked = onnx_ski.check(
        rules,
        {"Years": np.arange(5), "Other": np.arange(5), "y": ["low", "low", "low", "high", "mid"]},
    )
    (found,) = checked.findings
    assert (found.fault, found.line) == ("no_row", 1)
    assert "With =< for < and >= for >, it would hold on 2." in found.message
    assert (checked.classes, checked.confusion) == (
        ["high", "low", "mid"],
        [[0, 0, 0, 1], [0, 3, 0, 0], [0, 0, 0, 1]],
    )


def test_extracted_rules_are_checked_with_no_declarations():
    rules = """iris(PetalLength1, PetalWidth1, setosa) :- PetalWidth1 < 1.
        iris(PetalLength2, PetalWidth2, virginica) :- PetalLength2 > 1.5."""
    checked = onnx_ski.check(rules, IRIS_CSV)
    assert [found.fault for found in checked.findings] == ["overlap"]
    assert ":- ordered." in checked.findings[0].message
    assert (checked.clauses[0].holds, checked.clauses[0].right) == (50, 50)


def test_the_rules_confusion_matrix_counts_the_crisp_reading():
    concluded = truth(IRIS_RULES, IRIS)
    expected = [[*concluded[label == IRIS_LABELS].sum(axis=0), 0] for label in range(3)]
    assert onnx_ski.check(IRIS_RULES, IRIS_CSV).confusion == expected


def test_inject_with_data_warns_of_a_guarantee_that_holds_on_every_row(caplog):
    scaled = (IRIS - IRIS.mean(axis=0)) / IRIS.std(axis=0)
    onnx_ski.inject(
        MLP,
        IRIS_HEADER + "never(0) :- SepalLength < 4.5.\nclass(1) :- PetalLength > 4.",
        data=(scaled, IRIS_LABELS),
    )
    assert "<rules>:2: this guarantee holds on all of the 150 rows" in caplog.text
    assert "standardised" in caplog.text
    assert "<rules>:3: this clause holds on none" in caplog.text


def test_enforce_reports_a_clause_that_an_earlier_one_shadows(caplog):
    rules = """:- features([A, B, C, D]), classes([nothing, pair, two_pairs]).
        class(pair) :- A = B ; A = C ; A = D ; B = C ; B = D ; C = D.
        class(two_pairs) :- A = B, C = D ; A = C, B = D ; A = D, B = C."""
    onnx_ski.inject(dense(), rules, enforce=True)
    assert "<rules>:3: this clause never decides, because line 2 holds first" in caplog.text


def test_strict_makes_a_finding_exit_1(cli, tmp_path):
    (tmp_path / "rules.pl").write_text(HEADER + "class(a) :- X > 1, X < 0.")
    assert [cli("check", "rules.pl", *options).status for options in ([], ["--strict"])] == [0, 1]


def banded(head, count, start=0):
    return "".join(
        f"{head} :- X >= {k}, X < {k + 1}, Y > 0.\n" for k in range(start, start + count)
    )


def test_a_long_file_has_its_one_conflict_found_and_no_other():
    apart = ":- features([X, Y]), classes([a, b]).\n" + banded("never(a)", 80)
    apart += banded("always(a)", 80, start=80)
    assert not onnx_ski.check(apart).findings
    (found,) = onnx_ski.check(apart + "always(a) :- X > 60.2, X < 60.4.").findings
    assert (found.line, "line 62" in found.message) == (162, True)


def test_in_a_long_file_each_conflicts_example_makes_both_clauses_hold():
    rules = ":- features([X, Y]), classes([a, b]).\nnever(a) :- Y > 5.\n" + banded("always(a)", 120)
    findings = onnx_ski.check(rules).findings
    assert [found.line for found in findings] == list(range(3, 123))
    for found in findings:
        assert int(float(found.example["X"])) == found.line - 3
        assert float(found.example["Y"]) > 5
