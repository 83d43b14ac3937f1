"""Floors and ceilings, on a value or on a probability. An earlier bound beats a later one."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Rule, Theory
from onnx_ski.circuit.truths import in_force, rule_value
from onnx_ski.tasks.task import NO_COLUMN, Firings


class Range(NamedTuple):
    touched: Node
    floor: Node
    ceiling: Node


def ranges(circuit: Builder, theory: Theory, head: int, count: int, dtype: str) -> list[Range]:
    """Give each column's range. An exact value counts only where the bounds let it."""
    rules = [
        rule._replace(holds=in_force(circuit, rule), value=_inward(circuit, rule, dtype))
        for rule in theory.about(head, "floor", "ceiling", "always")
        if rule.value is not None
    ]
    own: dict[int | None, list[Rule]] = {}
    for rule in rules:
        own.setdefault(theory.column(rule), []).append(rule)
    shared = own.pop(None, [])
    found = {
        column: _narrowed(circuit, sorted([*shared, *group], key=lambda rule: rule.clause.start))
        for column, group in own.items()
    }
    usual = _narrowed(circuit, shared)
    return [found.get(column, usual) for column in range(count)]


def _inward(circuit: Builder, rule: Rule, dtype: str) -> Node | None:
    """Round a constant bound into its range, so that it holds as written."""
    constant = None if rule.value is None else circuit.value(rule.value)
    if constant is None or rule.kind == "always":
        return rule.value
    sign = 1 if rule.kind == "floor" else -1
    with np.errstate(over="ignore"):
        rounded = np.dtype(dtype).type(constant)
        if sign * float(rounded) < sign * constant:
            rounded = np.nextafter(rounded, np.dtype(dtype).type(sign * math.inf))
    return circuit.constant(float(rounded))


def _narrowed(circuit: Builder, rules: list[Rule]) -> Range:
    ends = {"floor": circuit.constant(-math.inf), "ceiling": circuit.constant(math.inf)}

    def within(value: Node) -> Node:
        for op, end in (("greatest", ends["floor"]), ("least", ends["ceiling"])):
            is_open = abs(circuit.value(end) or 0) == math.inf
            value = value if is_open else circuit.calculate(op, value, end)
        return value

    for kind, run in groupby([r for r in rules if r.kind != "always"], lambda rule: rule.kind):
        op, none = ("greatest", -math.inf) if kind == "floor" else ("least", math.inf)
        ends[kind] = within(circuit.calculate(op, *[rule_value(circuit, [r], none) for r in run]))
    if exact := [rule for rule in rules if rule.kind == "always"]:
        is_set = circuit.any_of([rule.holds for rule in exact])
        value = within(rule_value(circuit, exact, 0.0))
        ends = {kind: circuit.first([(is_set, value), (TRUE, end)]) for kind, end in ends.items()}
    return Range(circuit.any_of([rule.holds for rule in rules]), ends["floor"], ends["ceiling"])


def demanded_ranges(firings: Firings, count: int) -> tuple[Array, Array, Array]:
    """The same in numpy: floors, ceilings, and the answers where a bound gave way to another."""
    shape = count, firings.holds.shape[1]
    low, high, clash = np.full(shape, -np.inf), np.full(shape, np.inf), np.zeros(shape[1], bool)
    for rule in firings.of_kind("floor", "ceiling"):
        column, holds, value = firings.columns[rule], firings.holds[rule], firings.values[rule]
        own = slice(None) if column == NO_COLUMN else slice(column, column + 1)
        is_floor = firings.kinds[rule] == "floor"
        clash |= (holds & ((value > high[own]) if is_floor else (value < low[own]))).any(axis=0)
        end = low if is_floor else high
        end[own] = np.where(holds, np.clip(value, low[own], high[own]), end[own])
    return low, high, clash
