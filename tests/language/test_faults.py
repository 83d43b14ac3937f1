"""A fault gets its place, its cause and a way out, and a resaved file reads like a clean one."""

import subprocess
import sys
import unicodedata

import pytest

import onnx_ski
from onnx_ski import RuleError
from tests.hosts import IRIS, IRIS_CLASSES, IRIS_HEADER, IRIS_RULES, MLP, truth


def complaint(tmp_path, clauses):
    (tmp_path / "rules.pl").write_text(IRIS_HEADER + IRIS_CLASSES + clauses, encoding="utf-8")
    with pytest.raises(RuleError) as caught:
        onnx_ski.inject(MLP, tmp_path / "rules.pl")
    return str(caught.value)


def test_an_error_has_the_file_the_line_a_caret_and_a_suggestion(tmp_path):
    assert complaint(tmp_path, "class(setosa) :- PetalWidht =< 0.6.") == (
        "rules.pl:3:18: unknown feature 'PetalWidht'\n"
        "  class(setosa) :- PetalWidht =< 0.6.\n"
        "                   ^\n"
        "Did you mean 'PetalWidth'?"
    )


@pytest.mark.parametrize(
    ("clauses", "place", "cause", "way_out"),
    [
        ("class(setosa) :- a.\na :- b.\nb :- a.", "", "recursion: ", "fixed depth"),
        (
            "class(setosa) :- \\+ class(setosa).",
            "3:21",
            "recursion: class(setosa) → class(setosa)",
            "fixed depth",
        ),
        (
            "class(setosa) :- Total is 1, Totl > 2.",
            "3:30",
            "unbound variable 'Totl'",
            "Did you mean 'Total'",
        ),
        (
            "class(setosa) :- big(Z). big(X) :- X > 1.",
            "3:36",
            "unbound variable 'X'",
            "The call gives it no value",
        ),
        (
            "class(setosa) :- smal. small :- PetalWidth < 1.",
            "3:18",
            "undefined predicate 'smal'",
            "'small'",
        ),
        (
            "class(setosa) :- big(1, 2). big(X) :- X > 1.",
            "3:18",
            "'big' takes 1 argument, not 2",
            "big/1",
        ),
        (
            "class(setosa) :- PetalWidth < 1\nclass(virginica).",
            "3:32",
            "missing full stop",
            "End each clause",
        ),
        ("class(setosa) :- PetalWidth < 1 % note", "3:32", "missing full stop", "End each clause"),
        ("class(‘setosa’).", "3:7", "curly quote", "straight quotes"),
        (
            "class(setosa) :- petalWidth < 1.",
            "3:18",
            "'petalWidth' is not a number",
            "Did you mean 'PetalWidth'",
        ),
        ("class(setosa) :- petalwidth.", "3:18", "'petalwidth' is not a goal", "capital letter"),
        ("class(setosa) :- PetalWidth < 0,6.", "3:33", "a number is not a goal", "with a point"),
        (
            "class(setosa) :- PetalWidht = 1.",
            "3:18",
            "unknown feature 'PetalWidht'",
            "'PetalWidth'",
        ),
        ("class(setosa) :- PetalWidth => 1.", "3:30", "'=>' is not a comparison", ">="),
        (
            "class(setosa) :- PetalWidth > 1 and PetalLength > 1.",
            "3:33",
            "unexpected 'and'",
            "comma",
        ),
        ("class(setosa) :- (PetalWidth > 1.", "3:33", "unexpected '.'", "')'"),
        (
            "class(Setosa) :- PetalWidth < 1.",
            "3:7",
            "unbound variable where the class belongs",
            "quoted",
        ),
        ("class(setsa) :- PetalWidth < 1.", "3:7", "unknown class 'setsa'", "'setosa'"),
        ("nevr(setosa) :- PetalWidth > 1.", "3:1", "nothing calls 'nevr'", "'never'"),
        ("2 :: never(setosa).", "3:1", "cannot have a weight", "outer relation"),
        (
            "always(output >= 1).",
            "3:8",
            "only a regression's output has bounds",
            "--task regression",
        ),
        (
            ":- onehot(PetalWidth, [a, b]). class(setosa).",
            "3:4",
            "unknown declaration 'onehot'",
            "'one_hot'",
        ),
        (
            ":- standardised(PetalWidth, 1). class(setosa).",
            "3:4",
            "wrong number of arguments",
            "For example",
        ),
        (":- scale(Petal, 1). class(setosa).", "3:10", "unknown feature 'Petal'", "Did you mean"),
        (":- trainable(clas). class(setosa).", "3:14", "no trainable clause", "'class'"),
        (
            "a(setosa). b(virginica).",
            "3:12",
            "outer relation could be any of a/1, b/1",
            "Call it 'class'",
        ),
        (
            "f(PetalWidth, PetalLength, setosa). f(PetalLength, PetalWidth, virginica).",
            "3:39",
            "this argument is PetalWidth in an earlier clause",
            "same order",
        ),
        ("f(Girth, setosa) :- Girth > 1.", "3:3", "unknown feature 'Girth'", ""),
    ],
)
def test_a_fault_is_named_where_it_is(tmp_path, clauses, place, cause, way_out):
    first, *rest = complaint(tmp_path, clauses).splitlines()
    assert first.startswith(f"rules.pl:{place}")
    assert cause in first
    assert rest[1].strip() == "^"
    assert way_out in rest[-1]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.rstrip(),
        lambda text: text.replace("PetalWidth", "LargeurPétale"),
        lambda text: text.replace("PetalWidth", "Élan").replace(
            "Élan", unicodedata.normalize("NFD", "Élan"), 1
        ),
        lambda text: text.replace("PetalWidth", "Ширина"),
        lambda text: text.replace("PetalWidth", "花弁の幅").replace("setosa", "ヒオウギ"),
        lambda text: text.replace("PetalWidth", "चौड़ाई"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, resave):
    (tmp_path / "saved.pl").write_bytes(resave(IRIS_RULES.read_text()).encode())
    assert (truth(tmp_path / "saved.pl", IRIS) == truth(IRIS_RULES, IRIS)).all()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_in_another_encoding_reads_like_the_clean_one(tmp_path, encoding):
    (tmp_path / "saved.pl").write_text("% Größe\n" + IRIS_RULES.read_text(), encoding=encoding)
    assert (truth(tmp_path / "saved.pl", IRIS) == truth(IRIS_RULES, IRIS)).all()


def test_a_helper_that_no_rule_calls_is_reported(caplog):
    onnx_ski.inject(MLP, IRIS_RULES.read_text() + "spare :- PetalWidth > 1.")
    assert "no rule calls 'spare'" in caplog.text


def chain(step, levels):
    lines = [step.format(k=k, j=k - 1) for k in range(1, levels + 1)]
    return "\n".join(
        [
            ":- features([X]), classes([a, b]).",
            "p0(Z) :- Z > 0.",
            *lines,
            f"class(a) :- p{levels}(X).",
        ]
    )


def test_a_chain_that_only_repeats_itself_is_shared():
    assert truth(chain("p{k}(Z) :- p{j}(Z), p{j}(Z).", 900), [[1], [0]])[:, 0].tolist() == [1, 0]


CAPPED = """
import resource, sys
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import read_program
from onnx_ski.language.reading import read_source
from onnx_ski.language.compiler import compile_program
from onnx_ski.language.context import Context, Target
from onnx_ski import RuleError
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
try:
    program = read_program(read_source(sys.argv[1]))
    compile_program(program, lay_out(program, None, None), Context([Target("y", None)]))
except RuleError as error:
    print(error)
"""
HEAD = ":- features([X]), classes([a, b]).\n"
OVERSIZED = {
    "doubling helpers": lambda: chain("p{k}(Z) :- p{j}(Z + {k}), p{j}(Z * 3).", 60),
    "doubling alternatives": lambda: (
        HEAD
        + "f(Z, R) :- R is Z * 2. f(Z, R) :- R is Z + 1.\nclass(a) :- V0 is X, "
        + ", ".join(f"f(V{k}, V{k + 1})" for k in range(60))
        + ", V60 > 0."
    ),
    "doubling lists": lambda: (
        HEAD
        + "class(a) :- V0 = [X], "
        + ", ".join(f"V{k + 1} = [V{k}, V{k}]" for k in range(60))
        + ", p(V60). p(_)."
    ),
    "long chain": lambda: chain("p{k}(Z) :- p{j}(Z).", 5000),
    "deep nesting": lambda: HEAD + "class(a) :- " + "\\+ " * 100_000 + "X.",
    "huge run": lambda: HEAD + ":- run(X, [1..1000000]), one_hot(X, [a, b, c]). class(a).",
    "huge file": lambda: "%" * (64 * 2**20 + 1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
@pytest.mark.parametrize("kind", OVERSIZED)
def test_rules_past_a_limit_are_refused_under_a_cap_on_time_and_memory(tmp_path, kind):
    (tmp_path / "big.pl").write_text(OVERSIZED[kind]())
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path / "big.pl"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-500:]
    assert "the limit of" in done.stdout or "a list cannot hold a list" in done.stdout
