"""Heads that give values."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import FLOATS
from onnx_ski.options import TaskName
from onnx_ski.tasks.bounds import demanded_ranges, ranges
from onnx_ski.tasks.metrics import Tally, ValueTally
from onnx_ski.tasks.task import (
    NO_COLUMN,
    Answers,
    Demands,
    Feeding,
    Firings,
    Guarding,
    Loss,
    Task,
    row_sums,
)


@dataclass(frozen=True)
class Regression(Task):
    gives_values: ClassVar[bool] = True

    @property
    def name(self) -> TaskName:
        return "regression"

    def values(self, logits: Array) -> Array:
        return logits

    def decide(self, logits: Array) -> Array:
        return logits

    def decide_by_values(self, values: Array) -> Array:
        return values

    def spell(self, decision: Array) -> str:
        return ", ".join(f"{value:.7g}" for value in decision)

    def changed(self, before: Array, after: Array) -> Array:
        return ~np.asarray(np.isclose(before, after, 1e-4, 1e-6, equal_nan=True).all(axis=1))

    def gains(self, before: Array, after: Array, labels: Array) -> Array:
        """The fall in squared error. To or from NaN, it is infinite."""
        was, now = [
            np.nan_to_num(((v - labels) ** 2).mean(axis=1), nan=np.inf, posinf=np.inf)
            for v in (before, after)
        ]
        return np.subtract(was, now, out=np.zeros(len(was)), where=was != now)

    def tally(self) -> Tally:
        return ValueTally()

    def weights(self, labels: Array, by_class: Array) -> Array:
        """Errors count in units of each value's own spread, so any units train alike."""
        variances = labels.var(axis=0)
        return np.broadcast_to(0.5 / np.where(variances > 0, variances, 1), labels.shape)

    def losses(self, logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        errors = logits - labels
        return (weights * errors**2).sum(axis=1), 2 * weights * errors

    def curvatures(self, logits: Array, weights: Array) -> Array:
        return np.broadcast_to(2 * weights, logits.shape)

    def loss(self, labels: Array, weights: Array) -> Loss:
        def loss(into: Feeding, values: str) -> str:
            emit = into.emit
            errors = emit.op(
                "Mul", emit.op("Sub", values, into.feed(labels)), into.feed(weights**0.5)
            )
            return row_sums(emit, emit.op("Mul", errors, errors))

        return loss

    def guard(self, guarding: Guarding, logits: str) -> str:
        circuit, emit, dtype = guarding.builder, guarding.emit, guarding.dtype
        narrowest = min(guarding.narrowest, circuit.precision, key=FLOATS.index)
        touched, floors, ceilings = zip(
            *ranges(circuit, guarding.theory, guarding.head, self.width, narrowest)
        )
        if len({*zip(touched, floors, ceilings)}) == 1:
            touched, floors, ceilings = touched[:1], floors[:1], ceilings[:1]
        working = circuit.precision
        is_touched, low, high = guarding.lower(
            [(touched, "bool"), (floors, working), (ceilings, working)]
        )
        bounded = emit.op("Max", emit.instead_of_nan(logits, 0, dtype), _inward(guarding, low, 1))
        return emit.op(
            "Where", is_touched, emit.op("Min", bounded, _inward(guarding, high, -1)), logits
        )

    def demands(self, firings: Firings) -> Demands:
        low, high, clash = demanded_ranges(firings, self.width)
        stands, is_set = firings.holds.copy(), np.zeros(low.shape, bool)
        for rule in firings.of_kind("always"):
            column, value = firings.columns[rule], firings.values[rule]
            sets = (
                stands[rule]
                & ~is_set
                & (column in (NO_COLUMN,) or np.arange(self.width)[:, None] == column)
            )
            clash |= (sets & ((value < low) | (value > high))).any(axis=0)
            within = np.clip(value, low, high)
            low, high = np.where(sets, within, low), np.where(sets, within, high)
            stands[rule], is_set = sets.any(axis=0), is_set | sets
        nothing = np.zeros(low.shape, bool)
        return Demands(nothing, nothing, low, high, stands, clash)

    def breaks(self, demands: Demands, answers: Answers, precision: float) -> Array:
        assert demands.low is not None and demands.high is not None
        served = answers.values.T.astype(np.float64)
        slack = precision * np.abs(np.nan_to_num(served)) + 1e-30
        under = (demands.low > -np.inf) & ~(served >= demands.low - slack)
        return np.asarray(
            (under | ((demands.high < np.inf) & ~(served <= demands.high + slack))).any(axis=0)
        )

    def agrees(self, firings: Firings, decisions: Array) -> Array:
        found = np.ones(firings.holds.shape, bool)
        for rule, (kind, column, value) in enumerate(
            zip(firings.kinds, firings.columns, firings.values)
        ):
            own = decisions.T if column == NO_COLUMN else decisions.T[column, None]
            is_beyond = own > value if kind == "floor" else (own < value) & (kind == "ceiling")
            is_close = np.isclose(own, value, rtol=1e-3, atol=1e-6)
            found[rule] = (is_close | is_beyond).all(axis=0) | (kind == "weighted")
        return found


def _inward(guarding: Guarding, bound: str, sign: int) -> str:
    """Give a bound the output's type. If that rounds it outward, take the next number inward."""
    emit, dtype, working = guarding.emit, guarding.dtype, guarding.builder.precision
    rounded = emit.cast(bound, working, dtype)
    if np.dtype(dtype).itemsize >= np.dtype(working).itemsize:
        return rounded
    back, limits = emit.cast(rounded, dtype, working), np.finfo(dtype)
    step = emit.op("Mul", emit.op("Abs", back), np.array(sign * 0.6 * float(limits.eps), working))
    is_outside = emit.op("Less" if sign > 0 else "Greater", back, bound)
    return emit.cast(emit.op("Where", is_outside, emit.op("Add", back, step), back), working, dtype)
