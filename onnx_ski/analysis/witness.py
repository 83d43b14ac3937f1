"""Which rules hold on which rows, read crisply, and what the guarantees then demand.

The demands are worked out in numpy, apart from the guard's own nodes, so each checks the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.language.theory import GUARANTEED
from onnx_ski.language.verdicts import in_force
from onnx_ski.patch.answers import Answers
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.runtime.runner import Feeds
from onnx_ski.runtime.sessions import Device

NO_RULE = UNKNOWN_CLASS = -1
_CELLS = 2**24


class Witness:
    def __init__(self, patch: Patch, device: Device = "cpu") -> None:
        self.patch, self.theory, self.rules = patch, patch.theory, patch.theory.rules
        circuit = self.theory.circuit
        holds = [in_force(circuit, r) if r.kind in GUARANTEED else r.holds for r in self.rules]
        decides = [rule.decides for rule in self.rules] if self.theory.is_ordered else []
        self._truths = crisp_probe(patch, holds + decides, device=device)
        self._values = crisp_probe(
            patch, [r.value for r in self.rules if r.value is not None], "float64", device
        )
        self.kinds = np.array([rule.kind for rule in self.rules], str)
        known = (
            patch.classes.indices({r.label for r in self.rules if r.label}) if self.rules else {}
        )
        self.classes = np.array([known.get(r.label or "", UNKNOWN_CLASS) for r in self.rules], int)
        # Whether each rule speaks against its class.
        self.opposes = np.array(
            [r.kind == "never" or (r.clause.weight or 0) < 0 for r in self.rules], bool
        )

    def portions(self, count: int) -> Iterator[slice]:
        """Divide rows so that a table of rules by rows stays small."""
        step = max(32, _CELLS // (1 + len(self.rules)) // 32 * 32)
        return (slice(start, start + step) for start in range(0, count, step))

    def of_kind(self, *kinds: str) -> Array:
        return np.flatnonzero(np.isin(self.kinds, kinds))

    def see(self, feeds: Feeds) -> "Testimony":
        truths, count = np.ascontiguousarray(self._truths.read(feeds).T), len(self.rules)
        return Testimony(self, truths[:count], truths[-count:], self._values.read(feeds).T)


@dataclass(frozen=True)
class Testimony:
    """Each array has a row for each rule and a column for each example."""

    witness: Witness
    holds: Array
    decides: Array
    values: Array

    def by_class(self, rules: Array, truths: Array) -> Array:
        """For each class, whether any of these rules about it holds."""
        found = np.zeros((self.witness.patch.classes.count, truths.shape[1]), bool)
        classes = self.witness.classes[rules]
        for index in np.unique(classes[classes != UNKNOWN_CLASS]):
            found[index] = truths[rules[classes == index]].any(axis=0)
        return found

    @cached_property
    def barred(self) -> Array:
        return self.by_class(self.witness.of_kind("never"), self.holds)

    @cached_property
    def winner(self) -> Array:
        """The first `always` that holds and that no `never` overrides, or NO_RULE."""
        always = self.witness.of_kind("always")
        standing = self.holds[always]
        if self.witness.patch.task != "regression":
            standing = standing & ~self.barred[self.witness.classes[always]]
        if not len(always):
            return np.full(self.holds.shape[1], NO_RULE)
        return np.where(standing.any(axis=0), always[standing.argmax(axis=0)], NO_RULE)

    @cached_property
    def bounds(self) -> tuple[Array, Array, Array]:
        """A regression's floor and ceiling, and where one guarantee overrode another."""
        count = self.holds.shape[1]
        low, high, clash = np.full(count, -np.inf), np.full(count, np.inf), np.zeros(count, bool)
        for rule in self.witness.of_kind("floor", "ceiling"):
            holds, value = self.holds[rule], self.values[rule]
            if self.witness.kinds[rule] == "floor":
                clash |= holds & (value > high)
                low = np.where(holds, np.clip(value, low, high), low)
            else:
                clash |= holds & (value < low)
                high = np.where(holds, np.clip(value, low, high), high)
        is_set, value = self.winner != NO_RULE, self.values[self.winner, np.arange(count)]
        clash |= is_set & ((value < low) | (value > high))
        value = np.clip(value, low, high)
        return np.where(is_set, value, low), np.where(is_set, value, high), clash

    def conflicts(self) -> Array:
        """Mark the rows on which a guarantee gave way to another."""
        witness, task = self.witness, self.witness.patch.task
        if task == "regression":
            return self.bounds[2]
        # In a decision list, a later clause that also holds is meant to give way.
        demanded = self.by_class(witness.of_kind("always"), self.decides)
        clash = np.asarray((demanded & self.barred).any(axis=0))
        if task != "multilabel":
            clash |= (demanded.sum(axis=0) > 1) | self.barred.all(axis=0)
        return clash

    def violations(self, answers: Answers, strictly: bool = False) -> Array:
        """Mark the rows whose answer breaks a guarantee that stands.

        `strictly` also marks those on which a ruled-out class keeps any real probability.
        """
        witness, values = self.witness, answers.values.T
        if answers.task == "regression":
            low, high, _ = self.bounds
            limit = np.finfo(answers.result.dtype)
            slack = 4 * max(limit.eps, 1e-6) * np.abs(values[0]) + 1e-6
            inside = (values[0] >= low.clip(max=limit.max / 2) - slack) & (
                values[0] <= high.clip(-limit.max / 2) + slack
            )
            return ~inside & self.holds[witness.of_kind(*GUARANTEED)].any(axis=0)
        classes = np.arange(len(values))[:, None]
        is_given = (
            answers.decisions.T if answers.task == "multilabel" else classes == answers.decisions
        )
        is_possible = ~(values < 1e-6) if strictly else is_given
        if answers.task == "multilabel":
            on = self.by_class(witness.of_kind("always"), self.decides) & ~self.barred
            return np.asarray(((on & ~is_given) | (self.barred & is_possible)).any(axis=0))
        others = (classes != witness.classes[self.winner]) & (self.winner != NO_RULE)
        return ((self.barred | others) & ~self.barred.all(axis=0) & is_possible).any(axis=0)

    def agreement(self, answers: Array) -> Array:
        """For each rule and row, whether these labels or decisions are as the rule wants."""
        witness = self.witness
        if witness.patch.task == "regression":
            value, kinds = answers[:, 0], witness.kinds[:, None]
            is_close = np.isclose(value, self.values, rtol=1e-3, atol=1e-6)
            is_beyond = np.where(kinds == "floor", value > self.values, value < self.values)
            return is_close | (is_beyond & np.isin(kinds, ("floor", "ceiling")))
        has_class = (
            answers.T[witness.classes] > 0
            if answers.ndim == 2
            else answers == witness.classes[:, None]
        )
        return has_class != witness.opposes[:, None]
