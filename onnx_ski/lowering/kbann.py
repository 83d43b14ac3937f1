"""Towell and Shavlik's KBANN: a network of sigmoid units, one for each step of the rules.

A unit's links from its antecedents have weight ω, or −ω if negated, and its bias makes it fire
when enough of them hold. Its links from all else before it start at zero, for training to find.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.circuit import Circuit
from onnx_ski.circuit.operations import Node
from onnx_ski.circuit.schema import Input
from onnx_ski.errors import RuleError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.lowering.readings import Sources

_MOST_LINKS = 50_000_000


class Unit(NamedTuple):
    """Holds when at least `needed` of its antecedents are true or false, as each is marked."""

    antecedents: list[tuple[Node, bool]]
    needed: int


def _literal(circuit: Circuit, truth: Node) -> tuple[Node, bool]:
    wanted = True
    while circuit.ops[truth] in ("not", "weigh"):
        wanted ^= circuit.ops[truth] == "not"
        truth = circuit.args[truth][0]
    return truth, wanted


def _unit(circuit: Circuit, node: Node) -> Unit | None:
    """Read a conjunction, a disjunction or "at least n of these". Any other test is an input."""
    op, args = circuit.ops[node], circuit.args[node]
    if op in ("and", "or"):
        return Unit([_literal(circuit, arg) for arg in args], len(args) if op == "and" else 1)
    if op in ("at_most", "less") and circuit.ops[args[1]] == "sum":
        least, terms = circuit.value(args[0]), circuit.args[args[1]]
        if (
            least is not None
            and math.isfinite(least)
            and all(circuit.ops[t] == "count" for t in terms)
        ):
            needed = math.ceil(least) if op == "at_most" else math.floor(least) + 1
            return Unit([_literal(circuit, circuit.args[term][0]) for term in terms], needed)
    return None


def safe_omega(fan_in: int) -> float:
    """Find a small ω at which the sigmoids' errors, added over `fan_in` links, flip no unit."""
    for omega in range(4, 100):
        error = 0.0
        for _ in range(100):
            error = 1 / (1 + math.exp(omega * max(0.5 - fan_in * error, 0)))
        if fan_in * error < 0.25:
            break
    return float(omega)


def lower_kbann(
    emit: Emitter,
    circuit: Circuit,
    classes: list[Node],
    inputs: Sequence[Input],
    sources: Sources,
    omega: float | None,
) -> str:
    outputs = [_unit(circuit, node) or Unit([_literal(circuit, node)], 1) for node in classes]
    units: dict[Node, Unit | None] = {}
    stack = [node for unit in outputs for node, _ in unit.antecedents]
    while stack:
        if (node := stack.pop()) not in units:
            unit = units[node] = _unit(circuit, node)
            stack += [antecedent for antecedent, _ in unit.antecedents] if unit else []
    depth: dict[Node, int] = {}
    for node, unit in sorted(units.items()):
        depth[node] = 1 + max(depth[a] for a, _ in unit.antecedents) if unit else 0
    hidden = {node: unit for node, unit in sorted(units.items()) if unit}
    omega = omega or safe_omega(max(len(unit.antecedents) for unit in [*outputs, *hidden.values()]))

    inputs = [given for given in inputs if given.dtype == "float32" and given.width]
    tests = [node for node in sorted(units) if node not in hidden]
    (block,) = lower_crisp(emit, circuit, [(tests, "float32")], sources).at_rank(emit, 2)
    tested = emit.op("Transpose", block)
    # Zero times an infinite feature would be NaN.
    bounded = [
        emit.above(emit.clip(given.name, -1e30, 1e30, "float32"), -2e30, "float32")
        for given in inputs
    ]
    known = emit.op("Concat", tested, *bounded, axis=1)
    place = {node: i for i, node in enumerate(tests)}
    width = len(tests) + sum(g.width or 0 for g in inputs)
    if (width + len(hidden)) * (len(hidden) + len(outputs)) > _MOST_LINKS:
        raise RuleError(
            f"these rules make a KBANN of more than the limit of {_MOST_LINKS:,} links."
        )

    def layer(name: str, members: list[Unit]) -> str:
        weights = np.zeros((width, len(members)), np.float32)
        biases = np.zeros(len(members), np.float32)
        for column, unit in enumerate(members):
            for antecedent, wanted in unit.antecedents:
                weights[place[antecedent], column] += omega if wanted else -omega
            negated = sum(not wanted for _, wanted in unit.antecedents)
            biases[column] = (negated - unit.needed + 0.5) * omega
        links = emit.weight(f"{name}.weight", weights), emit.weight(f"{name}.bias", biases)
        return emit.op("Sigmoid", emit.op("Gemm", known, *links))

    emit.doc = ""
    for level in range(1, max(depth.values()) + 1):
        nodes = [node for node in hidden if depth[node] == level]
        known = emit.op(
            "Concat", known, layer(f"level{level}", [hidden[node] for node in nodes]), axis=1
        )
        place |= {node: width + offset for offset, node in enumerate(nodes)}
        width += len(nodes)
    return layer("classes", outputs)
