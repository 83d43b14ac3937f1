"""Which rules hold on which answers, read crisply, and what the guarantees then demand."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import GUARANTEED, REQUIREMENTS, Place, Rule
from onnx_ski.circuit.truths import in_force
from onnx_ski.constraints.linear import linear_rules
from onnx_ski.graph.cut import cut
from onnx_ski.graph.index import declared
from onnx_ski.options import Device
from onnx_ski.patch.guard import guard
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import Probe, crisp_probe
from onnx_ski.patch.scoring import Scoring
from onnx_ski.runtime.runner import Feeds, Runner
from onnx_ski.tasks.task import NO_COLUMN, Answers, Demands, Firings

# The kind that a task is shown for a rule between answers, which is none of its business.
RELATED = "related"
# A sum of more than two values holds to this share of the size of its terms.
_SUM_TOLERANCE = 1e-6


class Observed(NamedTuple):
    """One head's rules on some answers. Each matrix has a row for each of `rules`."""

    rules: list[Rule]
    firings: Firings
    demands: Demands
    # Whether the answers are as each rule wants, if they were given.
    agrees: Array
    # Where a rule between answers holds, and they do not obey it.
    unmet: Array


class Observer:
    def __init__(self, patch: Patch, device: Device = "cpu") -> None:
        self.patch, self.theory, self.device = patch, patch.theory, device
        theory, builder = patch.theory, Builder(patch.theory.circuit)
        heads = patch.host.heads
        self._linears = {
            id(one.rule): one for one in linear_rules(builder, theory, [h.width for h in heads])
        }
        self.rules: list[list[Rule]] = [[] for _ in heads]
        for rule in theory.rules:
            # A bound on every value is one on each head's.
            is_shared = rule.label is None and rule.kind not in REQUIREMENTS
            for own in (
                self.rules
                if is_shared
                else [self.rules[theory.places.get(rule.label or "", Place(0, 0)).head]]
            ):
                own.append(rule)
        self._probes = [self._probes_of(builder, rules) for rules in self.rules]

    def _probes_of(
        self, builder: Builder, rules: list[Rule]
    ) -> tuple[Probe, Array, Probe, dict[Node, int]]:
        truths, numbers = list[Node](), list[Node]()
        for rule in rules:
            linear = self._linears.get(id(rule))
            holds = (
                linear.holds
                if linear
                else in_force(builder, rule)
                if rule.kind in GUARANTEED
                else rule.holds
            )
            truths += [
                holds,
                *[holds if node == rule.holds else node for node in (rule.decides, rule.outright)],
            ]
            numbers += (
                [linear.bound, *linear.factors.values()]
                if linear
                else [builder.as_number(rule.value)]
                if rule.value is not None
                else []
            )
        distinct, which = np.unique(np.array(truths, int), return_inverse=True)
        numbered = {node: row for row, node in enumerate(dict.fromkeys(numbers))}
        circuit = builder.frozen()
        self._builder = builder
        return (
            crisp_probe(self.patch, circuit, distinct.tolist(), device=self.device),
            which.reshape(-1, 3).T,
            crisp_probe(self.patch, circuit, list(numbered), "float64", self.device),
            numbered,
        )

    @cached_property
    def _kinds(self) -> list[tuple[Array, Array, Array]]:
        theory = self.theory
        return [
            (
                np.array(
                    [RELATED if theory.is_relation(rule) else rule.kind for rule in rules], str
                ),
                np.array(
                    [NO_COLUMN if (c := theory.column(rule)) is None else c for rule in rules], int
                ),
                np.array([r.kind == "never" or (r.clause.weight or 0) < 0 for r in rules], bool),
            )
            for rules in self.rules
        ]

    def see(self, feeds: Feeds, answers: Sequence[Answers]) -> list[Observed]:
        return [self._see(head, feeds, answers) for head in range(len(self.rules))]

    def _see(self, head: int, feeds: Feeds, answers: Sequence[Answers]) -> Observed:
        rules, (truth_probe, which, number_probe, numbered) = self.rules[head], self._probes[head]
        task, present = self.patch.host.heads[head].task, answers[head].present
        truths = np.ascontiguousarray(truth_probe.read(feeds, present, answers))
        holds = truths[which[0]]
        decides, outright = [
            holds if np.array_equal(own, which[0]) else truths[own] for own in which[1:]
        ]
        numbers = number_probe.read(feeds, present, answers)
        values = np.broadcast_to(np.nan, holds.shape)
        if numbered:
            rows = [
                numbered.get(self._builder.as_number(rule.value), 0)
                if rule.value is not None
                else 0
                for rule in rules
            ]
            values = numbers[rows]
        firings = Firings(*self._kinds[head], holds, decides, outright, values)
        agrees, related = task.agrees(firings, answers[head].decisions), firings.of_kind(RELATED)
        for row in (row for row in related if rules[row].kind in REQUIREMENTS):
            agrees[row] = (
                self._satisfies(rules[row], numbers, numbered, answers)
                if rules[row].kind == "linear"
                else values[row] > 0
            )
        unmet = np.zeros(holds.shape, bool)
        unmet[related] = holds[related] & ~agrees[related]
        return Observed(rules, firings, task.demands(firings), agrees, unmet)

    def _satisfies(
        self, rule: Rule, numbers: Array, numbered: dict[Node, int], answers: Sequence[Answers]
    ) -> Array:
        linear, builder = self._linears[id(rule)], self._builder

        def number(node: Node) -> Array:
            constant = builder.value(node)
            return numbers[numbered[node]] if constant is None else np.float64(constant)  # type: ignore[return-value]

        with np.errstate(invalid="ignore"):
            terms = [
                number(f) * answers[head].values[:, column].astype(float)
                for (head, column), f in linear.factors.items()
            ]
            excess = sum(terms) - number(linear.bound)
            size = sum(map(np.abs, terms)) + np.abs(number(linear.bound))
            if not linear.is_exact:
                # A small sum may share a value with a large one, and so its rounding.
                size = size + np.abs(answers[0].values).max(axis=1) / 4
            share = 1e-15 if linear.is_exact else max(_SUM_TOLERANCE, 4 * self.precision)
            if linear.is_strict and linear.is_exact:
                return np.asarray(excess < 0)
            return np.asarray(
                (np.abs(excess) if linear.is_equality else excess) <= share * np.nan_to_num(size)
            )

    @cached_property
    def precision(self) -> float:
        """The relative rounding of the least exact output."""
        return max(float(np.finfo(min(h.narrowest, "float32")).eps) for h in self.patch.host.heads)

    @cached_property
    def _possible(self) -> Runner | None:
        """Runs the decoder's own test of whether an example's conditions allow any answer."""
        scoring = Scoring(self.patch)
        emit, blocks = scoring.emit, guard(scoring, asks_possible=True).possible
        if not blocks:
            return None
        flags = [emit.reshape(emit.connect("ReduceMin", block, [0]), -1) for block in blocks]
        fed = [declared(given) for given in self.theory.schema.side_inputs]
        return Runner(cut(scoring.unguarded(), flags, emit, fed), self.device)

    def outcomes(
        self, feeds: Feeds, answers: Sequence[Answers], observed: Sequence[Observed]
    ) -> list[tuple[Array, Array]]:
        """For each head, mark the answers that break a guarantee, and those where one gave way."""
        found = []
        for head, own, seen in zip(self.patch.host.heads, answers, observed):
            is_unmet = np.asarray(seen.unmet.any(axis=0))
            is_stuck = np.zeros(len(is_unmet), bool)
            if is_unmet.any() and self._possible:
                count = len(is_unmet) if own.present is None else own.present.size
                flags = [np.resize(values, count) for values in self._possible.run(feeds).values()]
                is_stuck = ~np.all(flags, axis=0)[
                    slice(None) if own.present is None else own.present.ravel()
                ]
            is_broken = head.task.breaks(seen.demands, own, self.precision) | (is_unmet & ~is_stuck)
            found.append((is_broken, seen.demands.conflicts | (is_unmet & is_stuck)))
        return found
