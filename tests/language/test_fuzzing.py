"""Whatever a rule file holds, only the project's own errors come out.

Set FUZZ_EXAMPLES to run for longer, on new examples.
"""

import contextlib
import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import onnx_ski
from tests import oracle
from tests.hosts import RULES, dense, passing
from tests.patches import SIDES

WORDS = r"""
    :- ← . , ; ( ) [ ] \+ not -> :: = \= < > =< >= is in not_in .. + - * / abs min max member call
    true false class output always never features classes one_hot coded standardised run alias scale
    tensor side_input trainable ordered unordered unused drop_first p q a b c c0 'x\\' '[]' ',' '->'
    '-' '+' 'is' '\\+' A B C D X _ 0 1 -1 2.5 1e999 1e-320 99999999999999999999 h1 % /* ' é 年
    missing text int64 float64 table expose probability confidence predicted at_most at_least
    outputs sequence contains last previous next mask say threshold mod ** floor log exp sqrt "KP"
    "" t u T K Ids 'ids' 't.csv'
""".split()
HEADER = ":- features([A, B, C, D]), classes([a, b, c]).\n"
GROWN = ":- side_input(T, text), side_input(K, int64), table(t, 't.csv'), table(u, 'u.csv').\n"
TABLES = {"t.csv": "name,most\nKP,1.5\na,2\n", "u.csv": "id\n1\n7\n"}
SEEDS = [
    *((RULES / f"{name}.pl").read_text() for name in ("iris", "poker", "splice")),
    *(oracle.source(oracle.Generator(seed).program()) for seed in range(3)),
    ":- features([A, B, C]), one_hot(A, [a, b, c], drop_first), coded(B, [a = 1, b]), "
    "standardised(C, 1, 2), "
    "side_input(X), tensor(D, h1, 1), scale(C, 2), trainable(p), alias(q, [a, b]).\n"
    "p(a, 1). p(b, 2) :- C > 1, X. 2 :: class(0) :- p(A, R), R < B. "
    "never(1) :- A = B ; D > 0 ; A \\= q.",
    ":- features([A, B, C, D]).\noutput(Y) :- A > 1, Y is B * 2. output(3). "
    "always(output >= C) :- D in [0, 1].",
    HEADER + GROWN + "p :- missing(A) ; confidence < 0.6. :- expose(p). never(a) :- u(K). "
    'never(b) :- t(T, X), B > X ; member(T, ["KP", ""]). '
    "always(probability(c) =< 0.3) :- A mod 2 = 1.",
    HEADER
    + "always(a) :- predicted(b), A > 0. never(c) :- \\+ predicted(a). :- at_most(1, [b, c]).",
    ":- features([A, B, C, D]), outputs([X, Y, Z]). always(X + Y = Z). always(X < 2 * Y) :- A > B. "
    "always(output >= 0). output(X, 1) :- C > 0.",
    ":- classes([a, b, c]), sequence(Ids, 'ids'). "
    "never(c) :- \\+ previous((predicted(b) ; predicted(c))). "
    "always(a) :- next(Ids = 3), contains(Ids, [1, 2]). "
    "2 :: class(b) :- last(Ids, 4). class(a) :- Ids > 2.",
]
NAMES = r"""
    p q class always never abs min member call '=<' '+' '-' '/' ',' ';' '->' 'is' in '[]' '..' not
    missing probability predicted previous next contains floor log mod '**' t u
""".split()
TERMS = st.recursive(
    st.sampled_from(
        [
            "A",
            "B",
            "C",
            "X",
            "Y",
            "_",
            "a",
            "b",
            "p",
            "q",
            "output",
            "confidence",
            "T",
            "K",
            '"KP"',
            "true",
            "0",
            "1",
            "-2.5",
            "1e999",
            "[]",
        ]
    ),
    lambda inner: st.one_of(
        st.builds(
            lambda name, args: f"{name}({', '.join(args)})",
            st.sampled_from(NAMES),
            st.lists(inner, min_size=1, max_size=3),
        ),
        st.builds(
            "({} {} {})".format,
            inner,
            st.sampled_from(
                [r",", r";", r"->", r"=", r"\=", r"<", r">=", r"is", r"in", r"+", r"-", r"*", r"/"]
            ),
            inner,
        ),
        st.builds("[{}, {}]".format, inner, inner),
    ),
    max_leaves=6,
)
HEADS = st.builds(
    lambda name, args: f"{name}({', '.join(args)})" if args else name,
    st.sampled_from(["class", "class", "always", "never", "p", "q", "1 :: class"]),
    st.lists(st.one_of(st.sampled_from(["a", "b", "X", "Y", "A"]), TERMS), max_size=2),
)
CLAUSES = st.builds(
    lambda head, goals: f"{head} :- {', '.join(goals)}.",
    HEADS,
    st.lists(TERMS, min_size=1, max_size=3),
)


@st.composite
def mutated(draw):
    tokens = re.findall(r"\s+|\w+(?:\.\d+)?|:-|::|=<|>=|\\.|.", draw(st.sampled_from(SEEDS)))
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(0, len(tokens) - 1))
        tokens[place : place + draw(st.integers(0, 2))] = [
            draw(st.one_of(st.sampled_from(WORDS), st.sampled_from(tokens), TERMS))
        ]
    return "".join(tokens)


TEXTS = st.one_of(
    mutated(),
    st.lists(CLAUSES, min_size=1, max_size=3).map(
        lambda clauses: HEADER + GROWN + "\n".join(clauses)
    ),
    st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join),
    st.text(max_size=20),
)


def try_everything(text):
    text += "\n"
    for attempt in (
        lambda: onnx_ski.compile(text, logic="kbann"),
        lambda: onnx_ski.compile(text, logic="crisp"),
        lambda: onnx_ski.inject(dense(), text),
        lambda: onnx_ski.inject(dense((4, 8, 1)), text, task="regression", enforce=True),
        lambda: onnx_ski.inject(dense(last="Sigmoid"), text, reasons=True),
        lambda: onnx_ski.inject(passing(["T", 3], **SIDES), text),
        lambda: onnx_ski.check(text),
    ):
        with contextlib.suppress(onnx_ski.RuleError, onnx_ski.DataError):
            try:
                attempt()
            except onnx_ski.ModelError as error:
                # A graph that we built and that fails its own checks is our fault, not the input's.
                assert "onnxruntime cannot" not in str(error)
                assert "not written" not in str(error)


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TABLES.items():
        Path(name).write_text(text)


fuzzed = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "200")),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    report_multiple_bugs=True,
    suppress_health_check=list(HealthCheck),
)


@fuzzed
@given(TEXTS)
def test_any_text_compiles_or_raises_one_of_our_errors(tables, text):
    try_everything(text)


CELLS = [*"a b KP 1 7 -0 1.5 1e999 nan NA 9007199254740993 1e-320 yes é \0 '".split(), '"', "", " "]
LINES = st.builds(
    str.join, st.sampled_from(",,,;\t"), st.lists(st.sampled_from(CELLS), min_size=1, max_size=3)
)
ENCODED = st.builds(
    lambda lines, end, encoding: end.join(lines).encode(encoding),
    st.lists(LINES, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
USES = [
    "t(A)",
    "t(K)",
    "t(T)",
    "t(T, X), B > X",
    "t(K, A)",
    "t(X), A > X",
    "t(A, T)",
    "t(K, X, _), B = X",
]


@fuzzed
@given(
    st.one_of(ENCODED, st.binary(max_size=20)),
    st.sampled_from(
        [*(f"never(a) :- {use}." for use in USES), "never(X) :- t(X).", "class(X) :- t(T, X)."]
    ),
)
def test_any_table_is_read_or_raises_one_of_our_errors(tables, content, clause):
    Path("t.csv").write_bytes(content)
    with contextlib.suppress(onnx_ski.RuleError, onnx_ski.DataError):
        assert onnx_ski.inject(dense(), HEADER + GROWN + clause).model
