"""Whatever a rule file holds, only the project's own errors come out.

Set FUZZ_EXAMPLES to run for longer, on new examples.
"""

import contextlib
import os
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import onnx_ski
from tests import oracle
from tests.hosts import RULES, dense

WORDS = r"""
    :- ← . , ; ( ) [ ] \+ not -> :: = \= < > =< >= is in not_in .. + - * / abs min max member call
    true false class output always never features classes one_hot coded standardised run alias scale
    tensor side_input trainable ordered unordered unused drop_first p q a b c c0 'x\\' '[]' ',' '->'
    '-' '+' 'is' '\\+' A B C D X _ 0 1 -1 2.5 1e999 1e-320 99999999999999999999 h1 % /* ' é 年
""".split()
HEADER = ":- features([A, B, C, D]), classes([a, b, c]).\n"
SEEDS = [
    *(path.read_text() for path in sorted(RULES.glob("*.pl"))),
    *(oracle.source(oracle.Generator(seed).program()) for seed in range(3)),
    ":- features([A, B, C]), one_hot(A, [a, b, c], drop_first), coded(B, [a = 1, b]), "
    "standardised(C, 1, 2), "
    "side_input(X), tensor(D, h1, 1), scale(C, 2), trainable(p), alias(q, [a, b]).\n"
    "p(a, 1). p(b, 2) :- C > 1, X. 2 :: class(0) :- p(A, R), R < B. "
    "never(1) :- A = B ; D > 0 ; A \\= q.",
    ":- features([A, B, C, D]).\noutput(Y) :- A > 1, Y is B * 2. output(3). "
    "always(output >= C) :- D in [0, 1].",
]
NAMES = r"""
    p q class always never abs min member call '=<' '+' '-' '/' ',' ';' '->' 'is' in '[]' '..' not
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
    st.lists(CLAUSES, min_size=1, max_size=3).map(lambda clauses: HEADER + "\n".join(clauses)),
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
    ):
        with contextlib.suppress(onnx_ski.RuleError):
            try:
                attempt()
            except onnx_ski.ModelError as error:
                # A graph that we built and that fails its own checks is our fault, not the input's.
                assert "onnxruntime cannot" not in str(error)
                assert "not written" not in str(error)


@settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "300")),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(TEXTS)
def test_any_text_compiles_or_raises_one_of_our_errors(text):
    try_everything(text)
