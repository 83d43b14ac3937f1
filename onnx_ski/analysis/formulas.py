"""The circuit as z3 formulas, over finite real numbers."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import z3

from onnx_ski.circuit.circuit import Node
from onnx_ski.circuit.schema import Column, Feature
from onnx_ski.language.theory import Rule, Theory

Formula = Any
# Stands for infinity.
_HUGE = 10**400


def _number(value: float) -> Formula:
    return z3.RealVal(
        Fraction(repr(value)) if math.isfinite(value) else _HUGE if value > 0 else -_HUGE
    )


def _quotient(a: Formula, b: Formula) -> Formula:
    return z3.If(b == 0, z3.If(a < 0, -_HUGE, _HUGE), a / b)


def _extreme(beats: Callable[..., Formula]) -> Callable[..., Formula]:
    return lambda *terms: reduce(lambda a, b: z3.If(beats(a, b), a, b), terms)


_MEANINGS: dict[str, Callable[..., Formula]] = {
    "true": lambda: z3.BoolVal(True),
    "false": lambda: z3.BoolVal(False),
    "is_nan": lambda x: z3.BoolVal(False),
    "and": z3.And,
    "or": z3.Or,
    "not": z3.Not,
    "holds": lambda x: x >= 0.5,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "differ": operator.ne,
    "sum": z3.Sum,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": _quotient,
    "abs": z3.Abs,
    "least": _extreme(operator.le),
    "greatest": _extreme(operator.ge),
    "count": lambda truth: z3.If(truth, z3.RealVal(1), z3.RealVal(0)),
    "select": z3.If,
    **dict.fromkeys(["parameter", "weigh", "unscaled"], lambda first, *rest: first),
}


class Formulas:
    """Translates on demand. A scaled feature's variable is in raw units."""

    def __init__(self, theory: Theory) -> None:
        self.theory = theory
        # What declarations say of the variables made so far.
        self.domain: list[Formula] = []
        self._features = {c: feature for feature in theory.schema.features for c in feature.reads}
        self._variables: dict[Column, Formula] = {}
        self._known: dict[Node, Formula] = {}

    def of(self, root: Node) -> Formula:
        circuit, known, stack = self.theory.circuit, self._known, [root]
        while stack:
            node = stack.pop()
            op, args = circuit.ops[node], circuit.args[node]
            if missing := [arg for arg in args if arg not in known]:
                stack += [node, *missing]
            elif op == "constant":
                known[node] = _number(circuit.data[node])
            elif op == "column":
                known[node] = self._variable(circuit.data[node])
            elif node not in known:
                known[node] = _MEANINGS[op](*[known[arg] for arg in args])
        return known[root]

    def _variable(self, column: Column) -> Formula:
        if column not in self._variables:
            feature = self._features[column]
            if feature.encoding == "one_hot":
                flags = [z3.FreshBool() for _ in feature.values]
                is_multi_hot = any(
                    self.theory.schema.meanings(feature, a) for a in self.theory.schema.aliases
                )
                self.domain.append(
                    z3.Or(flags) if is_multi_hot else z3.PbEq([(f, 1) for f in flags], 1)
                )
                numbers = map(_MEANINGS["count"], flags[feature.drops_first :])
                self._variables.update(zip(feature.reads, numbers))
            else:
                x = z3.FreshReal() if "float" in column.dtype else z3.ToReal(z3.FreshInt())
                self.domain += (
                    [z3.Or([x == code for code in feature.codes])] if feature.codes else []
                )
                self._variables[column] = x
        return self._variables[column]

    def example(self, model: Any, *rules: Rule) -> dict[str, str]:
        """Spell out a model's values for the features that these rules read."""
        features = {self._features[column] for column in self.theory.read_by(list(rules))}
        return {
            feature.name or f"column {position}": self._spelt(model, feature)
            for position, feature in enumerate(self.theory.schema.features, 1)
            if feature in features
        }

    def _spelt(self, model: Any, feature: Feature) -> str:
        found = [
            model.eval(self._variable(column), model_completion=True) for column in feature.reads
        ]
        exact = [(x.approx(10) if z3.is_algebraic_value(x) else x).as_fraction() for x in found]
        numbers = [float(x) if abs(x) < 1e308 else math.inf if x > 0 else -math.inf for x in exact]
        if feature.encoding == "one_hot":
            on = [value for value, x in zip(feature.values[feature.drops_first :], numbers) if x]
            return "/".join(on) or feature.values[0]
        return (
            feature.values[feature.codes.index(numbers[0])]
            if feature.codes
            else f"{numbers[0]:.10g}"
        )
