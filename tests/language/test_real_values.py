"""Tables, text, scores and added outputs."""

from pathlib import Path

import numpy as np
import pytest

import onnx_ski
from onnx_ski import DataError, RuleError
from onnx_ski.language.parser import parse
from onnx_ski.language.printer import print_clause, print_declaration
from onnx_ski.source import Source
from tests import oracle
from tests.hosts import RULES, passing, served, softmax

ABC = ":- classes([a, b, c]), side_input(F).\n"


def with_table(cli, text, rules="never(a) :- t(F)."):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return onnx_ski.inject(passing([3], "Softmax"), ABC + ":- table(t, 't.csv').\n" + rules)


@pytest.mark.parametrize(
    "text",
    [
        "id\n1\n2.5\n",
        "\ufeffid\r\n 1 \r\n\r\n2.5",
        "id;\n1;\n2,5;\n",
        "id\n1\n2.5\n".encode("utf-16"),
        'id\n"1"\n1\n2.5\n',
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(cli, text):
    found = served(with_table(cli, text), x=np.zeros((4, 3)), F=[[1], [2], [2.5], [1.0000001]])["y"]
    assert (found[:, 0] < 1e-6).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("text", "rules", "message"),
    [
        ("id\n1\nx\n", "never(a) :- t(F).", "t.csv, row 3, column 'id': 'x' is not a number"),
        ("id,most\n1,2\n3\n", "never(a) :- t(F, _).", "t.csv, row 3"),
        (
            "id,most\n1,2\n3,\n",
            "never(a) :- t(F, _).",
            "t.csv, row 3, column 'most': the cell is empty",
        ),
        ("1\n2\n", "never(a) :- t(F).", "starts with a header"),
        ("id\n1\n", "never(a) :- t(F, _).", "1 column"),
        ("id\n16777217\n", "never(a) :- t(F).", "int64"),
        ("class\nd\n", "never(C) :- t(C), F.", "row 2"),
    ],
)
def test_a_bad_table_is_reported_with_its_file_row_and_column(cli, text, rules, message):
    with pytest.raises((DataError, RuleError), match=message):
        with_table(cli, text, rules)


def test_a_missing_table_is_pointed_at(cli):
    with pytest.raises(RuleError, match=r"(?s):2:.*gone.csv"):
        onnx_ski.inject(passing([3]), ABC + ":- table(t, 'gone.csv').\nnever(a) :- t(F).")


def test_a_table_is_stored_once_and_opens_without_its_file(cli):
    patched = with_table(
        cli,
        "id\n" + "\n".join(map(str, range(0, 300_000, 3))),
        "never(a) :- t(F).\nnever(b) :- t(G).\n:- side_input(G).",
    )
    Path("t.csv").unlink()
    # Eight bytes of key and sixteen of buckets, and not twice that for the two clauses.
    assert patched.bytes[1] < 100_000 * 25
    rows = {"x": np.zeros((3, 3)), "F": np.array([[3], [2], [1]]), "G": np.array([[1], [6], [1]])}
    assert [clause.holds for clause in onnx_ski.evaluate(patched, rows).clauses] == [1, 1]
    (reason,) = onnx_ski.predict(patched, rows, explain=True).explanations[1].reasons
    assert str(reason) == "line 4: never(b) :- t(G). [G = 6]"


def test_a_long_list_is_explained_in_one_short_line():
    patched = onnx_ski.inject(passing([3]), ABC + f"never(c) :- member(F, {list(range(5000))}).")
    (row,) = onnx_ski.predict(
        patched, {"x": np.array([[1, 0, 0]]), "F": np.array([[7]])}, explain=True
    ).explanations
    assert (row.host, row.final, len(row.reasons)) == ("a", "a", 1)
    assert len(str(row.reasons[0])) < 200


def test_a_table_may_name_classes(cli):
    found = served(
        with_table(cli, "class\na\nc\n", "never(C) :- t(C), F."), x=np.zeros((2, 3)), F=[[0], [1]]
    )["y"]
    np.testing.assert_allclose(found, [[1 / 3] * 3, [0, 1, 0]], atol=1e-6)


def test_a_bound_on_a_probability_holds_and_the_others_keep_their_proportions():
    rules, scores = (
        ABC + "always(probability(a) =< 0.3) :- F.\nalways(probability(b) >= 0.1) :- F.",
        np.random.default_rng(0).normal(size=(200, 3)) * 3,
    )
    host, ones = passing([3], "Softmax"), np.ones((200, 1))
    before, after = (
        served(host, x=scores)["y"],
        served(onnx_ski.inject(host, rules), x=scores, F=ones)["y"],
    )
    assert after[:, 0].max() <= 0.3 and after[:, 1].min() >= 0.1
    is_free, was_fine = after[:, 1] > 0.1001, (before[:, 0] < 0.299) & (before[:, 1] > 0.101)
    np.testing.assert_allclose(
        (after[:, 1] / after[:, 2])[is_free], (before[:, 1] / before[:, 2])[is_free], rtol=1e-3
    )
    np.testing.assert_array_equal(after[was_fine], before[was_fine])


def test_scores_are_read_after_weights_and_before_guarantees():
    rules = (
        ABC + ":- expose(unsure).\n1 :: class(b) :- F.\nnever(a) :- F.\n"
        "always(c) :- probability(a) > 0.5.\nunsure :- confidence < 0.6."
    )
    scores = np.random.default_rng(0).normal(size=(200, 3))
    found, shares = (
        served(onnx_ski.inject(passing([3], "Softmax"), rules), x=scores, F=np.ones((200, 1))),
        softmax(scores + np.eye(3)[1]),
    )
    np.testing.assert_array_equal(found["y"][:, 2] > 0.999, shares[:, 0] > 0.5)
    np.testing.assert_array_equal(found["unsure"], shares.max(axis=1) < 0.6)


def test_a_learned_rule_cannot_read_the_scores():
    with pytest.raises(RuleError, match="Only guarantees and exposed helpers"):
        onnx_ski.inject(passing([3]), ABC + "class(a) :- confidence < 0.5.")


def test_a_new_built_in_goal_yields_to_a_helper_of_the_same_name():
    patched = onnx_ski.inject(
        passing([3]),
        ABC + "missing(X) :- X < 0.\nlast(X, Y) :- X = Y.\nalways(b) :- missing(F), last(F, -1).",
    )
    assert served(patched, x=np.zeros((2, 3)), F=[[-1], [np.nan]])["y"].argmax(axis=1).tolist() == [
        1,
        0,
    ]


def test_say_multiplies_the_hosts_scores():
    found = served(
        onnx_ski.inject(passing([3]), ABC + ":- say(0.5).\n2 :: class(a) :- F."),
        x=[[1, 2, 4]],
        F=[[1]],
    )["y"]
    assert found.tolist() == [[2.5, 1, 2]]


def test_compile_names_task_when_a_head_may_be_a_value():
    with pytest.raises(RuleError, match="--task regression"):
        onnx_ski.compile(":- features([X]).\nf(1.0) :- X > 0.\nf(2.0).")


@pytest.mark.parametrize(
    "body",
    [
        "\\+ X > 1, \\+ X =< 1",
        "X / Y > 0 ; \\+ X / Y > 0, Y = 0",
        'T \\= "a", T \\= "b"',
        "missing(X)",
        "\\+ X / Y > 0, \\+ X / Y =< 0, X = 0",
    ],
)
def test_check_never_calls_a_live_clause_dead(body):
    assert not onnx_ski.check(
        f":- features([X, Y]), side_input(T, text).\nclass(a) :- {body}."
    ).findings


def bare(term):
    if not hasattr(term, "args"):
        return term[0]
    return term.name, type(term.name), tuple(map(bare, term.args))


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in sorted(RULES.glob("*.pl"))),
        *(oracle.source(oracle.Generator(seed).program()) for seed in range(20)),
    ],
    ids=lambda _: "",
)
def test_the_printer_writes_what_the_parser_reads_back(text):
    def trees(text):
        clauses, declared = parse(Source("", text))
        return (
            clauses,
            declared,
            [
                [(bare(c.head), [bare(g) for g in c.goals], c.weight) for c in clauses],
                list(map(bare, declared)),
            ],
        )

    clauses, declared, expected = trees(text)
    assert (
        trees("\n".join([*map(print_declaration, declared), *map(print_clause, clauses)]))[2]
        == expected
    )


def test_an_output_among_a_heads_features_is_not_ignored():
    rules = ":- features([X, Y]), outputs([Small, Large]).\noutput(Small, 3) :- X > 0."
    with pytest.raises(onnx_ski.RuleError, match=r"output\(Small = "):
        onnx_ski.inject(passing([2]), rules)
