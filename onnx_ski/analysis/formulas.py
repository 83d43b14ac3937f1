"""The circuit as z3 formulas, over real numbers, NaN, infinity and any text.

What z3 has no theory for is left free, so a proof that a clause cannot hold is always sound.
"""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import z3

from onnx_ski.analysis.made_up_rows import MIDDLE, Aim
from onnx_ski.circuit.operations import COMPARISONS, Node
from onnx_ski.circuit.schema import TEXT, Column
from onnx_ski.circuit.theory import Theory

Formula = Any
_SHORT_TABLE = 64


class Real(NamedTuple):
    """A number. If it is infinite, `value` has its sign. A flag that is plainly false is False."""

    value: Formula
    is_nan: Formula = False
    is_infinite: Formula = False


def _any(*flags: Formula) -> Formula:
    open_flags = [flag for flag in flags if flag is not False]
    return z3.Or(open_flags) if open_flags[1:] else open_flags[0] if open_flags else False


def _constant(value: float) -> Real:
    if math.isfinite(value):
        return Real(z3.RealVal(Fraction(repr(value))))
    return Real(
        z3.RealVal(1 if value > 0 else -1), z3.BoolVal(value != value), z3.BoolVal(value == value)
    )


def _compared(test: Callable[..., Formula], a: Real, b: Real) -> Formula:
    found = test(a.value, b.value)
    if (is_infinite := _any(a.is_infinite, b.is_infinite)) is not False:
        ranks = [z3.If(x.is_infinite, z3.If(x.value > 0, 1, -1), 0) for x in (a, b)]
        found = z3.If(is_infinite, test(*ranks), found)
    is_nan = _any(a.is_nan, b.is_nan)
    return found if is_nan is False else z3.And(z3.Not(is_nan), found)


def _chosen(truth: Formula, a: Real, b: Real) -> Real:
    return Real(*[False if x is False and y is False else z3.If(truth, x, y) for x, y in zip(a, b)])


_TESTS = {"less": operator.lt, "at_most": operator.le, "equal": operator.eq, "differ": operator.ne}
_LOGIC: dict[str, Callable[..., Formula]] = {
    "true": lambda: z3.BoolVal(True),
    "false": lambda: z3.BoolVal(False),
    "and": z3.And,
    "or": z3.Or,
    "not": z3.Not,
    "holds": lambda x: _compared(operator.ge, x, _constant(0.5)),
    "count": lambda truth: Real(z3.If(truth, z3.RealVal(1), z3.RealVal(0))),
    "select": _chosen,
    "found": lambda index: index > 0,
    "same": lambda a, b: z3.And(a == b, a > 0),
    "neg": lambda x: x._replace(value=-x.value),
    "abs": lambda x: x._replace(value=z3.Abs(x.value)),
    **dict.fromkeys(["parameter", "weigh", "unscaled"], lambda first, *rest: first),
}
_FINITE: dict[str, Callable[..., Formula]] = {
    "sum": z3.Sum,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor": lambda x: z3.ToReal(z3.ToInt(x)),
    "mod": lambda a, b: a - b * z3.ToReal(z3.ToInt(a / b)),
}


class Formulas:
    """Translates on demand. A scaled feature's variable is in raw units."""

    def __init__(self, theory: Theory) -> None:
        self.theory, self.circuit = theory, theory.circuit
        # What always holds of the variables made so far.
        self.domain: list[Formula] = []
        # If assumed, each category has one of its declared values, and no number is missing.
        self.usual, self.complete = z3.FreshBool(), z3.FreshBool()
        self._features = {c: feature for feature in theory.schema.features for c in feature.reads}
        self._variables: dict[Column, Formula] = {}
        self._texts: dict[str, int] = {"": 0}
        self._known: dict[Node, Formula] = {}
        # The nodes that were left free.
        self.free: set[Node] = set()

    def of(self, root: Node) -> Formula:
        circuit, known, stack = self.circuit, self._known, [root]
        while stack:
            node = stack.pop()
            if missing := [arg for arg in circuit.args[node] if arg not in known]:
                stack += [node, *missing]
            elif node not in known:
                known[node] = self._translated(node, [known[arg] for arg in circuit.args[node]])
        return known[root]

    def exceeds(self, a: Node, b: Node) -> Formula:
        return _compared(operator.gt, self.of(a), self.of(b))

    def _translated(self, node: Node, args: list[Formula]) -> Formula:
        circuit = self.circuit
        op, data = circuit.ops[node], circuit.data[node]
        if op in _LOGIC:
            return _LOGIC[op](*args)
        if op in COMPARISONS:
            return _compared(
                _TESTS[op], *map(self._side, circuit.args[node], circuit.args[node][::-1])
            )
        if op in ("constant", "column"):
            return _constant(data) if op == "constant" else self._variable(data)
        if op in ("missing", "blank"):
            return (
                _any(args[0].is_nan, z3.BoolVal(False))
                if isinstance(args[0], Real)
                else args[0] == 0
            )
        if op == "text_is":
            return args[0] == self._text(data)
        if op in ("least", "greatest", "highest"):
            beats = operator.le if op == "least" else operator.ge
            best = reduce(lambda a, b: _chosen(_compared(beats, a, b), a, b), args)
            return best._replace(is_nan=_any(*[x.is_nan for x in args]))
        if op in _FINITE:
            return self._arithmetic(node, args)
        if op == "pair":
            return args[0] * data + args[1]
        if (
            op in ("find", "entry")
            and len(table := circuit.tables[data.table if op == "find" else data]) <= _SHORT_TABLE
        ):
            return self._looked_up(op, table, args[0])
        return self._left_free(node)

    def _side(self, side: Node, other: Node) -> Real:
        """Beside a column, a constant is rounded as the graph rounds it."""
        circuit, constant = self.circuit, self.circuit.value(side)
        if (
            constant is not None
            and circuit.ops[other] == "column"
            and circuit.data[other].dtype in ("float16", "float32")
        ):
            with np.errstate(all="ignore"):
                rounded = np.dtype(circuit.data[other].dtype).type(constant)
            # Its shortest spelling keeps the order of all such constants, and meets 0.1 × 3 at 0.3.
            return (
                _constant(float(str(rounded)))
                if rounded and np.isfinite(rounded)
                else self._known[side]
            )
        return self._known[side]

    def _arithmetic(self, node: Node, args: list[Real]) -> Real:
        op = self.circuit.ops[node]
        found = Real(_FINITE[op](*[x.value for x in args]), _any(*[x.is_nan for x in args]))
        if op in ("div", "mod") and not self.circuit.value(self.circuit.args[node][1]):
            top, is_zero = args[0].value, args[1].value == 0
            by_zero = Real(
                top,
                _any(found.is_nan, top == 0 if op == "div" else z3.BoolVal(True)),
                z3.BoolVal(True),
            )
            found = _chosen(is_zero, by_zero, found)
        if (is_infinite := _any(*[x.is_infinite for x in args])) is False:
            return found
        anything = Real(z3.FreshReal(), _any(found.is_nan, z3.FreshBool()), z3.FreshBool())
        # An example never rests on this, which only keeps proofs sound.
        self.domain.append(z3.Implies(self.usual, z3.Not(is_infinite)))
        return _chosen(is_infinite, anything, found)

    def _looked_up(self, op: str, table: Any, subject: Formula) -> Formula:
        def cases(values: list[Formula], tests: list[Formula], otherwise: Formula) -> Formula:
            return reduce(
                lambda rest, case: z3.If(case[1], case[0], rest), zip(values, tests), otherwise
            )

        if op == "find":
            keys = [self._text(key) if isinstance(key, str) else key for key in table.tolist()]
            tests = (
                [subject == key for key in keys]
                if not isinstance(subject, Real)
                else [
                    _compared(
                        operator.eq,
                        subject,
                        _constant(key.item() if key.dtype.kind == "i" else float(str(key))),
                    )
                    for key in table
                ]
            )
            return cases([z3.IntVal(row) for row in range(1, len(keys) + 1)], tests, z3.IntVal(0))
        tests = [subject == row for row in range(len(table))]
        if table.dtype.kind == "f":
            return Real(
                cases(
                    [_constant(float(np.nan_to_num(cell))).value for cell in table],
                    tests,
                    z3.RealVal(0),
                )
            )
        make = z3.BoolVal if table.dtype == bool else z3.IntVal
        return cases([make(cell) for cell in table.tolist()], tests, make(0))

    def _left_free(self, node: Node) -> Formula:
        op, kind = self.circuit.ops[node], self.circuit.types[node].kind
        if op not in ("probability", "confidence", "predicted", "output"):
            self.free.add(node)
        if kind != "number":
            return z3.FreshBool() if kind == "truth" else z3.FreshInt()
        x = Real(
            z3.FreshReal(),
            z3.FreshBool(),
            z3.FreshBool() if op in ("log", "exp", "pow", "sqrt") else False,
        )
        self.domain.append(z3.Implies(self.complete, z3.Not(x.is_nan)))
        if op in ("probability", "confidence", "exp", "sqrt"):
            self.domain.append(
                x.value >= 0 if op in ("exp", "sqrt") else z3.And(x.value >= 0, x.value <= 1)
            )
        return x

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _variable(self, column: Column) -> Formula:
        if column in self._variables:
            return self._variables[column]
        feature, is_float = self._features.get(column), "float" in column.dtype
        if column.dtype == TEXT:
            return self._variables.setdefault(column, z3.FreshInt())
        is_nan = z3.FreshBool() if is_float else False
        self.domain += [z3.Implies(self.complete, z3.Not(is_nan))] if is_float else []
        if feature and feature.encoding == "one_hot":
            flags, schema = [z3.FreshBool() for _ in feature.values], self.theory.schema
            if not any(schema.meanings(feature, alias) for alias in schema.aliases):
                self.domain.append(z3.AtMost(*flags, 1))
            self.domain.append(z3.Implies(self.usual, z3.Or(flags)))
            numbers = [
                _LOGIC["count"](flag)._replace(is_nan=is_nan)
                for flag in flags[feature.drops_first :]
            ]
            self._variables.update(zip(feature.reads, numbers))
        else:
            x = self._variables[column] = Real(
                z3.FreshReal() if is_float else z3.ToReal(z3.FreshInt()), is_nan
            )
            if feature and feature.codes:
                self.domain.append(
                    z3.Implies(self.usual, z3.Or([x.value == code for code in feature.codes]))
                )
        return self._variables[column]

    def aim(self, model: Any, columns: list[Column]) -> Aim:
        """Read a model's values for these columns, in the columns' own units."""
        found, texts = Aim(), list(self._texts)
        for column in {
            c
            for own in columns
            for c in (self._features[own].reads if own in self._features else [own])
        }:
            x = self._variable(column)
            if column.dtype == TEXT:
                code = model.eval(x, model_completion=True).as_long()
                found[column, 0] = texts[code] if 0 <= code < len(texts) else "another text"
                continue
            value = model.eval(x.value, model_completion=True)
            exact = (value.approx(10) if z3.is_algebraic_value(value) else value).as_fraction()
            number = (
                int(exact) if "float" not in column.dtype else float(max(-1e300, min(1e300, exact)))
            )
            mean, deviation = getattr(self._features.get(column), "scaler", None) or (0, 1)
            is_nan = x.is_nan is not False and z3.is_true(
                model.eval(x.is_nan, model_completion=True)
            )
            found[column, MIDDLE * bool(column.along)] = (
                math.nan
                if is_nan
                else (number - mean) / deviation
                if deviation != 1 or mean
                else number
            )
        return found


def solved(theory: Theory, truths: list[Node], seconds: float) -> list[Aim]:
    """Find a row for each truth that z3 can find one for, within this time for each."""
    formulas, solver, found = Formulas(theory), z3.Solver(), []
    solver.set("timeout", int(1000 * seconds))
    for truth in truths:
        formula = formulas.of(truth)
        solver.add(formulas.domain)
        formulas.domain.clear()
        solver.push()
        solver.add(formula)
        if solver.check(formulas.usual, formulas.complete) == z3.sat or solver.check() == z3.sat:
            found.append(formulas.aim(solver.model(), theory.circuit.leaves("column", truth)))
        solver.pop()
    return found
