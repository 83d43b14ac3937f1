"""Each form of the rule language means what the manual says."""

import numpy as np
import pytest

import onnx_ski
from onnx_ski import RuleError
from tests.hosts import IRIS, MLP, RULES, public_data, scores, truth

HEADER = ":- features([X, Y]), classes([yes, no]).\n"
ROWS = [[0, 0], [1, 0], [1, 2], [3, 2]]


def holding(rules, rows=ROWS, header=HEADER):
    return truth(header + rules, rows)[:, 0].tolist()


@pytest.mark.parametrize(
    ("rules", "holds"),
    [
        ("class(yes) ← X ≥ 1 ∧ ¬(Y ≠ 2) ∨ false.", [0, 0, 1, 1]),
        ("class(yes) :- \\+(X = 1, Y = 2).", [1, 1, 0, 1]),
        ("class(yes) :- '=<'(X, 1), >(Y, 1).", [0, 0, 1, 0]),
        ("class('yes') :- /* a\ncomment */ X in [1, 3]. % another", [0, 1, 1, 0]),
        ("class(yes) :- X not_in [1, 3], true.", [1, 0, 0, 1]),
        ("class(yes) :- member(X, [0, 3]).", [1, 0, 0, 1]),
        ("class(yes) :- member(Z, [1, 2]), X + Z = 4 - Y + Y.", [0, 0, 0, 1]),
        ("class(yes) :- Z is -X * 2 + abs(Y - 3), Z < 0.", [0, 0, 1, 1]),
        ("class(yes) :- 2 =< (X = 1) + (Y = 2) + (X > Y).", [0, 1, 1, 1]),
        ("class(yes) :- 2 =< big + wide. big :- X > 0. wide :- Y > 0.", [0, 0, 1, 1]),
        ("class(yes) :- pair(X, _). pair(1, _). pair(3, 9).", [0, 1, 1, 1]),
        ("class(yes) :- same(X, Y). same(Z, Z).", [1, 0, 0, 0]),
        ("class(yes) :- both(X > 0, wide). both(G, H) :- G, call(H). wide :- Y > 1.", [0, 0, 1, 1]),
        (
            "class(yes) :- size(X, big). size(Z, big) :- Z > 2. size(Z, small) :- Z =< 2.",
            [0, 0, 0, 1],
        ),
        ("class(yes) :- big(Y). big(X) :- X > 1.", [0, 0, 1, 1]),
        ("class(yes) :- (X > 0 -> Y > 0 ; Y = 0).", [1, 0, 1, 1]),
        ("class(yes) :- \\+ class(no). class(no) :- X = 1.", [1, 0, 0, 1]),
        ("class(C) :- kind(X, C). kind(1, yes). kind(3, no).", [0, 1, 1, 0]),
        ("class(yes) :- side(Z), Z = 2. side(Z) :- Z is X + 1. side(Z) :- Z is Y.", [0, 1, 1, 1]),
        ("class(yes) :- \\+ (side(Z), Z > 1). side(Z) :- Z is X. side(Z) :- Z is Y.", [1, 1, 0, 0]),
        ("class(no) :- X = 1. class(yes).", [1, 0, 0, 1]),
        (":- unordered. class(no) :- X = 1. class(yes).", [1, 1, 1, 1]),
        (":- ordered. class(no) :- Y = 0. class(yes) :- X = 1.", [0, 0, 1, 0]),
        ("class(yes) :- X > 0. never(yes) :- Y = 0.", [0, 0, 1, 1]),
        ("class(yes) :- 1 < 2.", [1, 1, 1, 1]),
        ("class(0.0) :- X = 1.", [0, 1, 1, 0]),
    ],
)
def test_a_form_holds_on_the_right_rows(rules, holds):
    assert holding(rules) == holds


def test_categories_are_compared_by_name():
    header = """:- features([Sex, _, Job, Grade]), classes([yes, no]).
        :- one_hot(Sex, [f, m]), one_hot(Job, [none, clerk, 'self-employed'], drop_first).
        :- coded(Grade, [low = 1, mid, high = 7]).\n"""
    rows = [[1, 0, 9, 0, 0, 1], [0, 1, 9, 1, 0, 2], [0, 1, 9, 0, 1, 7]]
    assert holding("class(yes) :- Sex = f.", rows, header) == [1, 0, 0]
    assert holding("class(yes) :- Job = none.", rows, header) == [1, 0, 0]
    assert holding("class(yes) :- Job \\= clerk.", rows, header) == [1, 0, 1]
    assert holding("class(yes) :- member(Job, [clerk, 'self-employed']).", rows, header) == [
        0,
        1,
        1,
    ]
    assert holding("class(yes) :- Grade >= mid, Grade \\= high.", rows, header) == [0, 1, 0]
    with pytest.raises(RuleError, match=r"(?s)'clark' is not a value of Job.*Did you mean 'clerk'"):
        holding("class(yes) :- Job = clark.", rows, header)


def test_regression_rules_give_the_value_of_the_first_clause_that_holds():
    rules = "f(X, Y, 1.5) :- X = 0.\nf(X, Y, Z) :- X =< 1, Z is 2 * Y - 1."
    np.testing.assert_array_equal(truth(rules, ROWS, features="X,Y")[:, 0], [1.5, -1, 3, np.nan])


def ten_calls(helper, count):
    names = [f"F{k}" for k in range(2 * count)]
    calls = ", ".join(f"p(F{2 * k}, F{2 * k + 1}, R{k})" for k in range(count))
    total = " + ".join(f"R{k}" for k in range(count))
    declared = f":- features([{', '.join(names)}]), classes([yes, no])."
    return f"{declared}\n{helper}\nclass(yes) :- {calls}, {total} >= {count // 2}."


@pytest.mark.parametrize(
    ("helper", "most"),
    [
        (
            "p(A, B, R) :- A = 1, R is 1. p(A, B, R) :- B = 1, R is 1. p(A, B, 0) :- A = 0, B = 0.",
            lambda a, b: a | b,
        ),
        ("p(A, B, 1) :- A. p(A, B, 1) :- B. p(A, B, 0) :- \\+ A, \\+ B.", lambda a, b: a | b),
        (
            "p(A, B, R) :- A < B, R is B. p(A, B, R) :- B =< A, R is A. p(A, B, B) :- A = B.",
            np.maximum,
        ),
        (
            "p(A, _, 0) :- A < 1. p(A, B, 1) :- A >= 1, B < 1. p(A, B, 2) :- A >= 1, B >= 1.",
            lambda a, b: a + a * b,
        ),
    ],
)
@pytest.mark.parametrize("logic", ["crisp", "fuzzy"])
def test_calls_to_a_helper_with_an_output_compile_in_linear_size(helper, most, logic):
    few, many = (onnx_ski.compile(ten_calls(helper, count), logic=logic) for count in (10, 40))
    assert many.bytes < 4 * few.bytes
    assert many.nodes <= few.nodes + 6
    rows = (np.random.default_rng(0).random((200, 20)) < 0.4) * 1
    expected = most(rows[:, ::2], rows[:, 1::2]).sum(axis=1) >= 5
    np.testing.assert_array_equal(truth(ten_calls(helper, 10), rows)[:, 0], expected)


def test_a_sum_over_helpers_that_are_not_functions_does_not_explode():
    rules = ten_calls("p(A, B, 1) :- A. p(A, B, 2) :- B. p(_, _, 0).", 20)
    rows = (np.random.default_rng(0).random((200, 40)) < 0.2) * 1
    expected = np.maximum(rows[:, ::2], 2 * rows[:, 1::2]).sum(axis=1) >= 10
    np.testing.assert_array_equal(truth(rules, rows)[:, 0], expected)


def test_a_minimum_spelt_out_in_clauses_is_one_min():
    names = [f"X{k}" for k in range(1, 6)]
    head = f"min5({', '.join(names)}, R)"
    clauses = [
        f"{head} :- {', '.join(f'{a} =< {b}' for b in names if b != a)}, R is {a}." for a in names
    ]
    rules = (
        f":- features([{', '.join(names)}]), classes([yes, no]).\n"
        + "\n".join(clauses)
        + f"\nclass(yes) :- {head}, R = 2."
    )
    rows = np.random.default_rng(0).integers(1, 6, (300, 5))
    for logic in ("crisp", "fuzzy"):
        np.testing.assert_array_equal(truth(rules, rows, logic)[:, 0], rows.min(axis=1) == 2)
    assert "Where" not in {node.op_type for node in onnx_ski.compile(rules).model.graph.node}


def test_heads_may_list_hundreds_of_features():
    names = ", ".join(f"X_{k}a, X{k}a" for k in range(200))
    rules = f"stop({names}) :- X_7a, X7a = 0.\nsplice({names}, 1) :- stop({names})."
    rows = np.eye(400)[[14, 15]]
    assert truth(rules, rows, features=names)[:, 1].tolist() == [1, 0]


ALPHABETICAL = """
iris(PetalLength, PetalWidth, SepalLength, SepalWidth, setosa) :- PetalWidth =< 0.6.
iris(PetalLength1, PetalWidth1, SepalLength1, SepalWidth1, virginica) :- '>'(PetalWidth1, 1.7).
iris(PetalLength2, PetalWidth2, SepalLength2, SepalWidth2, versicolor).
"""
BY_WIDTH = np.digitize(IRIS[:, 3], np.float32([0.6, 1.7]), right=True)
CLASSES = "setosa,versicolor,virginica"


@pytest.mark.parametrize(
    "naming",
    [
        {"features": "SepalLength,SepalWidth,PetalLength,PetalWidth"},
        {"features": ["sepal length (cm)", "sepal_width", "PETAL LENGTH", "petal.width"]},
    ],
)
def test_extracted_rules_bind_by_name_and_form_a_decision_list(naming):
    patched = onnx_ski.inject(MLP, ALPHABETICAL, enforce=True, classes=CLASSES, **naming)
    assert list(patched.binding.values()) == ["input[3]"]
    np.testing.assert_array_equal(scores(patched, IRIS).argmax(axis=1), BY_WIDTH)


def test_a_head_may_list_only_some_columns_all_with_a_suffix():
    rules = "iris(PetalWidth_3, 0) :- PetalWidth_3 =< 0.6."
    patched = onnx_ski.inject(MLP, rules, enforce=True, features="a,b,c,PetalWidth")
    assert patched.binding == {"PetalWidth": "input[3]"}


def test_without_names_only_learned_rules_bind_by_position(caplog):
    assert onnx_ski.inject(MLP, ALPHABETICAL).binding == {"PetalWidth": "input[1]"}
    assert "bound by position" in caplog.text
    with pytest.raises(RuleError, match="--positional"):
        onnx_ski.inject(MLP, ALPHABETICAL, enforce=True, classes=CLASSES)
    assert (
        onnx_ski.inject(MLP, ALPHABETICAL, enforce=True, classes=CLASSES, positional=True).bound_by
        == "position"
    )


def test_class_order_is_asked_for_only_when_it_is_needed():
    features = "SepalLength,SepalWidth,PetalLength,PetalWidth"
    assert onnx_ski.inject(MLP, ALPHABETICAL, features=features).classes is None
    with pytest.raises(RuleError, match="--classes"):
        onnx_ski.inject(MLP, ALPHABETICAL, features=features, enforce=True)


def test_splice_rules_give_the_papers_counts():
    checked = onnx_ski.check(
        RULES / "splice.pl", public_data("splice.data"), columns="Class,_,X", target="Class"
    )
    by_rule = np.array(checked.confusion).T
    assert checked.classes == ["ei", "ie", "n"]
    assert by_rule[0].tolist() == [31, 0, 0]
    assert by_rule[1].tolist() == [25, 295, 3]


def test_enforced_poker_rules_get_every_row_right():
    patched = onnx_ski.inject(RULES.parent / "models/poker.onnx", RULES / "poker.pl", enforce=True)
    evaluation = onnx_ski.evaluate(patched, public_data("poker-hand-training-true.data"))
    assert (evaluation.rows, evaluation.metrics.accuracy) == (25_010, 1)
