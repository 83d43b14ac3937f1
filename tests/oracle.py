"""Random rule programs, and a slow, obvious evaluator that shares nothing with the compiler.

A goal or a term is a tuple. `text` writes it for onnx-ski or for SWI-Prolog, and `Evaluator`
gives its truth on one row by plain backtracking.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

FEATURES = ["A", "B", "C", "D"]
CLASSES = ["c0", "c1", "c2"]
SPELLINGS = {
    "=:=": ["=", "==", "=:="],
    "=\\=": ["\\=", "=\\=", "≠"],
    "<": ["<"],
    ">": [">"],
    "=<": ["=<", "<=", "≤"],
    ">=": [">=", "≥"],
}
# `band` is a function with one clause for each case, and `either` is not a function.
LIBRARY = """
band(X, R) :- X < 0, R is -1.
band(X, R) :- X >= 0, X < 1, R is X * 2.
band(X, R) :- X >= 1, R is 3.
either(X, Y, R) :- X >= 0, R is X.
either(X, Y, R) :- Y > 0, R is Y + 1.
"""


@dataclass
class Program:
    helpers: list  # for each helper, its clauses' goals, over the variables P and Q
    clauses: list  # each a class and its goals
    is_ordered: bool


class Generator:
    def __init__(self, seed):
        self.random, self.fresh = random.Random(seed), 0

    def number(self):
        return ("number", self.random.randint(-8, 8) / 4)

    def term(self, names, depth, helpers):
        pick = self.random
        kind = pick.choice(
            ["name"] * 5
            + ["number"]
            + depth * ["+", "-", "*", "/", "neg", "abs", "min", "max", "count"]
        )
        if kind == "name":
            return ("name", pick.choice(names))
        if kind == "number":
            return self.number()
        if kind == "count":
            return ("count", self.goal(names, depth - 1, helpers))
        first = self.term(names, depth - 1, helpers)
        if kind == "/":
            return ("/", first, ("number", pick.choice([2.0, 4.0, -0.5])))
        return (
            (kind, first)
            if kind in ("neg", "abs")
            else (kind, first, self.term(names, depth - 1, helpers))
        )

    def goal(self, names, depth, helpers):
        pick = self.random
        kinds = ["compare"] * 6 + ["bare", "in", "not_in", "member"] + depth * ["not", "or", "and"]
        kind = pick.choice(kinds + ["call"] * (2 if helpers else 0))
        name = ("name", pick.choice(names))
        if kind == "compare":
            other = self.number() if pick.random() < 0.5 else self.term(names, depth, helpers)
            return (
                "compare",
                pick.choice(list(SPELLINGS)),
                *pick.sample([self.term(names, depth, helpers), other], 2),
            )
        if kind == "bare":
            return ("bare", name)
        if kind in ("in", "not_in", "member"):
            return (
                kind,
                ("name", pick.choice([n for n in names if n in FEATURES] or FEATURES)),
                *sorted([self.number(), self.number()]),
            )
        if kind == "call":
            return (
                "call",
                pick.randrange(helpers),
                *[("name", n) for n in pick.sample(FEATURES, 2)],
            )
        return (
            kind,
            *[
                self.goal(names, depth - 1, helpers)
                for _ in range(1 if kind == "not" else pick.randint(2, 3))
            ],
        )

    def body(self, names, helpers):
        goals, names = [], list(names)
        for _ in range(self.random.choice([0, 0, 1, 2])):
            self.fresh += 1
            result, kind = f"V{self.fresh}", self.random.choice(["is", "band", "either"])
            given = [("name", name) for name in self.random.sample(FEATURES, 2)]
            goals.append(
                (kind, result, self.term(names, 2, helpers))
                if kind == "is"
                else (kind, result, *given)
            )
            names.append(result)
            goals.append(
                ("compare", self.random.choice(list(SPELLINGS)), ("name", result), self.number())
            )
        return goals + [self.goal(names, 2, helpers) for _ in range(self.random.randint(1, 3))]

    def program(self):
        pick = self.random
        helpers = [
            [self.body(["P", "Q", *FEATURES], k) for _ in range(pick.randint(1, 3))]
            for k in range(pick.randint(0, 3))
        ]
        clauses = [
            (pick.choice(CLASSES[:2]), self.body(FEATURES, len(helpers)))
            for _ in range(pick.randint(1, 6))
        ]
        last = pick.choice([[("not", ("class", clauses[0][0]))], self.body(FEATURES, len(helpers))])
        return Program(helpers, [*clauses, ("c2", last)], pick.random() < 0.3)


def text(node, swi, pick):
    kind, *parts = node
    if kind in ("name", "number"):
        return f"({parts[0]})" if kind == "number" and parts[0] < 0 else str(parts[0])
    shown = [text(part, swi, pick) if isinstance(part, tuple) else part for part in parts]
    shared = ", ".join(FEATURES) + ", " if swi else ""
    if kind == "count" and parts[0][0] == "bare" and not swi:
        return f"(true, {shown[0]})"  # A variable alone in brackets is still a number.
    forms = {
        "neg": "(-({0}))",
        "abs": "abs({0})",
        "min": "min({0}, {1})",
        "max": "max({0}, {1})",
        "count": "count(({0}))" if swi else "({0})",
        "bare": "{0} >= 0.5" if swi else "{0}",
        "not": "\\+ ({0})" if swi else pick.choice(["\\+ ({0})", "not({0})", "¬({0})"]),
        "in": "({0} >= {1}, {0} < {2})" if swi else "{0} in [{1}, {2}]",
        "not_in": "({0} < {1} ; {0} >= {2})" if swi else "{0} not_in [{1}, {2}]",
        "member": "({0} =:= {1} ; {0} =:= {2})" if swi else "member({0}, [{1}, {2}])",
        "call": f"h{{0}}({shared}{{1}}, {{2}})",
        "class": f"class({shared}{{0}})",
        "is": "value({1}, {0})" if swi else "{0} is {1}",
        "band": "band({1}, {0})",
        "either": "either({1}, {2}, {0})",
    }
    if kind == "compare":
        symbol, left, right = shown
        return (
            f"holds({left} {symbol} {right})"
            if swi
            else f"{left} {pick.choice(SPELLINGS[symbol])} {right}"
        )
    if kind in ("and", "or"):
        marks = {"and": [", ", " ∧ "], "or": [" ; ", " ∨ "]}[kind]
        return "(" + (marks[0] if swi else pick.choice(marks)).join(shown) + ")"
    return forms[kind].format(*shown) if kind in forms else f"({shown[0]} {kind} {shown[1]})"


def source(program, swi=False):
    pick, shared = random.Random(0), ", ".join(FEATURES) + ", " if swi else ""
    heads = [
        (f"h{k}({shared}P, Q)", goals)
        for k, clauses in enumerate(program.helpers)
        for goals in clauses
    ]
    heads += [(f"class({shared}{label})", goals) for label, goals in program.clauses]
    lines = [
        f"{head} :- {', '.join(text(goal, swi, pick) for goal in goals)}." for head, goals in heads
    ]
    if swi:
        return "\n".join(lines) + LIBRARY
    order = "ordered" if program.is_ordered else "unordered"
    declared = f":- features([{', '.join(FEATURES)}]), classes([{', '.join(CLASSES)}]), {order}."
    return "\n".join([declared, *lines, LIBRARY])


def eta(x):
    return 0.0 if math.isnan(x) else min(1.0, max(0.0, x))


CRISP = {
    "=:=": lambda a, b: a == b,
    "=\\=": lambda a, b: a < b or a > b,
    "<": lambda a, b: a < b,
    ">": lambda a, b: a > b,
    "=<": lambda a, b: a <= b,
    ">=": lambda a, b: a >= b,
}
FUZZY = {
    "=:=": lambda a, b: eta(1 - abs(a - b)),
    "=\\=": lambda a, b: eta(abs(a - b)),
    "<": lambda a, b: eta(0.5 + b - a),
    ">": lambda a, b: eta(0.5 + a - b),
    "=<": lambda a, b: eta(1 + b - a),
    ">=": lambda a, b: eta(1 + a - b),
}
ARITHMETIC = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "/": lambda a, b: a / b,
    "neg": lambda a: -a,
    "abs": abs,
    "min": lambda a, b: float(np.minimum(a, b)),
    "max": lambda a, b: float(np.maximum(a, b)),
}


class Evaluator:
    def __init__(self, program, row, logic):
        self.program, self.row = program, dict(zip(FEATURES, map(float, row)))
        self.is_crisp = logic == "crisp"

    def compare(self, symbol, a, b):
        return float((CRISP if self.is_crisp else FUZZY)[symbol](a, b))

    def value(self, term, names):
        kind, *parts = term
        if kind in ("name", "number"):
            return names[parts[0]] if kind == "name" else parts[0]
        if kind == "count":
            return self.truth(parts[0], names)
        return ARITHMETIC[kind](*[self.value(part, names) for part in parts])

    def truth(self, goal, names):
        kind, *parts = goal
        if kind in ("and", "or", "not"):
            truths = [self.truth(part, names) for part in parts]
            return 1 - truths[0] if kind == "not" else min(truths) if kind == "and" else max(truths)
        if kind == "class":
            return max(
                self.body(goals, self.row)
                for label, goals in self.program.clauses
                if label == parts[0]
            )
        x, *rest = [self.value(part, names) for part in parts if isinstance(part, tuple)]
        if kind == "call":
            return max(
                self.body(goals, self.row | {"P": x, "Q": rest[0]})
                for goals in self.program.helpers[parts[0]]
            )
        if kind == "compare":
            return self.compare(parts[0], x, rest[0])
        if kind == "bare":
            return float(x >= 0.5) if self.is_crisp else eta(x)
        symbols = {"in": (">=", "<"), "not_in": ("<", ">="), "member": ("=:=", "=:=")}[kind]
        return (min if kind == "in" else max)(
            self.compare(s, x, end) for s, end in zip(symbols, rest)
        )

    def alternatives(self, kind, x, y=None):
        compare = self.compare
        if kind == "is":
            return [(1.0, x)]
        if kind == "either":
            return [(compare(">=", x, 0), x), (compare(">", y, 0), y + 1)]
        cases = (
            compare("<", x, 0),
            min(compare(">=", x, 0), compare("<", x, 1)),
            compare(">=", x, 1),
        )
        return [(max(cases), -1 if x < 0 else 2 * x if x < 1 else 3)]

    def body(self, goals, names):
        if not goals:
            return 1.0
        kind, *parts = goals[0]
        if kind not in ("is", "band", "either"):
            return min(self.truth(goals[0], names), self.body(goals[1:], names))
        given = [self.value(part, names) for part in parts[1:]]
        return max(
            min(truth, self.body(goals[1:], names | {parts[0]: value}))
            for truth, value in self.alternatives(kind, *given)
        )

    def classes(self):
        truths, earlier = dict.fromkeys(CLASSES, 0.0), 0.0
        for label, goals in self.program.clauses:
            holds = self.body(goals, self.row)
            truths[label] = max(truths[label], min(holds, 1 - earlier))
            earlier = max(earlier, holds) if self.program.is_ordered else 0.0
        return list(truths.values())


def rows(seed, count=60, specials=()):
    """Quarters are exact in every float type, and land on the thresholds often."""
    generator = np.random.default_rng(seed)
    table = generator.integers(-8, 9, (count, len(FEATURES))) / 4
    if specials:
        table = np.where(
            generator.random(table.shape) < 0.15, generator.choice(specials, table.shape), table
        )
    return table.astype(np.float32)
