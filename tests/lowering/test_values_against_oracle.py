"""Random programs over missing values, text and tables, against a three-valued evaluator."""

import math
import random

import numpy as np
import pytest

import onnx_ski
from tests.hosts import passing, served
from tests.oracle import CRISP

TEXTS = ["KP", "kp", "São Tomé", "a, b", "US", ""]
BLOCKED = [3, -7, 2**53 + 1, *range(100, 4000, 7)]
CAPS = {"KP": [1.0], "US": [-0.5, 1.5], "São Tomé": [0.0]}
PAIRS = [("US", 3), ("US", 100), ("a, b", -7)]
IDS = [3, -7, 4, 2**53, 2**53 + 1, 100, 107, 108]
FUNCTIONS = {
    "floor({})": math.floor,
    "{} mod 0.75": lambda x: x % 0.75,
    "2 * sqrt(abs({})) - 3": lambda x: 2 * abs(x) ** 0.5 - 3,
    "{} ** 2": lambda x: x * x,
    "log(exp({}) + 1) + 0.01": lambda x: math.log(math.exp(x) + 1) + 0.01,
    "{}": lambda x: x,
}
DECLARED = """:- classes([sure, possible]), side_input(A), side_input(B).
:- side_input(T, text), side_input(K, int64).
:- table(blocked, 'blocked.csv'), table(cap, 'caps.csv'), table(pair, 'pairs.csv'), expose(holds).
"""


def goal(pick, depth):
    """Give a goal's text, and a function of a row: true, false, or None for want of a value."""
    name, text, symbol = (
        pick.choice("AB"),
        pick.choice(TEXTS[:-1]),
        pick.choice(["<", ">", "=<", ">=", "=:=", "=\\="]),
    )
    form, bound, most = (
        pick.choice(list(FUNCTIONS)),
        pick.randint(-4, 4) / 2,
        f"M{pick.getrandbits(30)}",
    )
    words, ids = pick.sample(TEXTS[:-1], 2), pick.choice([[3, 4], BLOCKED[:200]])
    options = [
        (
            f"{form.format(name)} {symbol} {bound}",
            name,
            lambda r: CRISP[symbol](FUNCTIONS[form](r[name]), bound),
        ),
        (f"A {symbol} B", "AB", lambda r: CRISP[symbol](r["A"], r["B"])),
        (f"missing({name})", "", lambda r: math.isnan(r[name])),
        ("missing(T)", "", lambda r: not r["T"]),
        (f'T = "{text}"', "T", lambda r: r["T"] == text),
        (f'T \\= "{text}"', "T", lambda r: r["T"] != text),
        (f'member(T, ["{words[0]}", "{words[1]}"])', "T", lambda r: r["T"] in words),
        (f"member(K, {ids})", "", lambda r: r["K"] in ids),
        ("blocked(K)", "", lambda r: r["K"] in BLOCKED),
        ("cap(T, _)", "T", lambda r: r["T"] in CAPS),
        ("pair(T, K)", "T", lambda r: (r["T"], r["K"]) in PAIRS),
        (
            f"(cap(T, {most}), K > {most} * 50)",
            "T",
            lambda r: any(r["K"] > cap * 50 for cap in CAPS.get(r["T"], ())),
        ),
    ]
    if depth and pick.random() < 0.7:
        kind, parts = pick.choice(["not", "and", "or"]), [goal(pick, depth - 1) for _ in range(2)]
        if kind == "not":
            return (
                f"\\+ ({parts[0][0]})",
                lambda r, blank: None if (v := parts[0][1](r, blank)) is None else not v,
            )
        decisive = kind == "or"

        def joined(row, blank):
            values = [part(row, blank) for _, part in parts]
            return decisive if decisive in values else None if None in values else not decisive

        return f"({parts[0][0]} {';' if decisive else ','} {parts[1][0]})", joined
    written, reads, value = pick.choice(options)
    return (
        written,
        lambda r, blank: (
            blank if any(r[n] == "" or r[n] != r[n] for n in reads) else bool(value(r))
        ),
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    (folder / "blocked.csv").write_text("id\n" + "\n".join(map(str, BLOCKED)))
    (folder / "caps.csv").write_text(
        "where,most\n" + "\n".join(f"{k},{v}" for k, own in CAPS.items() for v in own),
        encoding="utf-8",
    )
    (folder / "pairs.csv").write_text(
        "where,id\n" + "\n".join(f'"{text}",{key}' for text, key in PAIRS)
    )
    return folder


@pytest.mark.parametrize("seed", range(120))
def test_a_body_holds_as_written_and_a_never_unless_it_is_false_whatever_is_missing(folder, seed):
    pick = random.Random(seed)
    body, value = goal(pick, 3)
    (folder / f"{seed}.pl").write_text(
        f"{DECLARED}holds :- {body}.\nalways(sure) :- {body}.\nnever(possible) :- {body}.",
        encoding="utf-8",
    )
    patched = onnx_ski.inject(
        passing([2], "Sigmoid", opset=[9, 13, 17, 22][seed % 4]), folder / f"{seed}.pl"
    )
    numbers = [*np.arange(-8, 9) / 4, *[math.nan] * 4]
    rows = [
        {
            "A": pick.choice(numbers),
            "B": pick.choice(numbers),
            "T": pick.choice(TEXTS),
            "K": pick.choice(IDS),
        }
        for _ in range(150)
    ]
    found = served(
        patched, x=np.zeros((150, 2)), **{name: [[row[name]] for row in rows] for name in "ABTK"}
    )

    assert (
        found["holds"].tolist()
        == [value(row, False) for row in rows]
        == (found["y"][:, 0] > 0.9).tolist()
    )
    is_barred, is_open = (
        found["y"][:, 1] < 0.1,
        np.array([value(row, None) is not False for row in rows]),
    )
    # A table may show that no value of a missing key would do, which Kleene's logic cannot see.
    is_exact = np.array([bool(row["T"]) or not ("pair(" in body or "M" in body) for row in rows])
    np.testing.assert_array_equal(is_barred[is_exact], is_open[is_exact])
    assert (is_barred <= is_open).all()
