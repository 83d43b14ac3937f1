"""Says which clauses made the difference on rows whose answer changed."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.analysis.witness import NO_RULE, Witness
from onnx_ski.data.batch import Batch
from onnx_ski.graph.emitter import Array
from onnx_ski.language.theory import GUARANTEED
from onnx_ski.language.truths import goals_of
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.runtime.runner import Feeds

_MOST_GOALS = 4096


@dataclass(frozen=True)
class Reason:
    """A clause that made the difference, with the values of the features that it reads."""

    line: int
    kind: str
    text: str
    # False for a learned clause that acted through those of its goals that do hold.
    holds: bool
    values: dict[str, str]

    def __str__(self) -> str:
        values = ", ".join(f"{name} = {value}" for name, value in self.values.items())
        where = f"line {self.line}" + ("" if self.holds else ", in part")
        return f"{where}: {' '.join(self.text.split())}" + (f" [{values}]" if values else "")


def changed_rows(before: Array, after: Array) -> Array:
    if before.dtype.kind == "f":
        return ~np.asarray(np.isclose(before, after, 1e-4, 1e-6, equal_nan=True).all(axis=1))
    return (before != after).reshape(len(before), -1).any(axis=1)


class Attributor:
    def __init__(self, witness: Witness) -> None:
        self.witness, theory = witness, witness.theory
        self._goals = {r: goals_of(theory, witness.rules[r]) for r in witness.of_kind("learned")}
        if sum(map(len, self._goals.values())) > _MOST_GOALS:
            self._goals = {}
        nodes = [node for goals in self._goals.values() for node, _ in goals]
        self._probe = crisp_probe(witness.patch, nodes)
        self._reads: dict[int, list[str]] = {}

    def blame(self, feeds: Feeds, before: Array, after: Array) -> tuple[Array, Array]:
        """Give, for each rule and changed row, whether the rule is to blame and whether it holds.

        A guarantee that the old answer broke comes first. Failing that come the clauses that hold
        and favour the change, and failing those the learned clause with most of its goals met.
        """
        witness, seen = self.witness, self.witness.see(feeds)
        is_guarantee = np.isin(witness.kinds, GUARANTEED)[:, None]
        favours = seen.agreement(after) & ~seen.agreement(before)
        if witness.patch.task == "regression":
            favours |= ~is_guarantee
        is_winner = np.arange(len(witness.rules))[:, None] == seen.winner
        acts = np.where((witness.kinds == "always")[:, None], is_winner, seen.holds)
        if witness.patch.task == "multilabel":
            acts = seen.decides
        blamed = favours & is_guarantee & acts
        blamed |= favours & ~is_guarantee & seen.decides & ~blamed.any(axis=0)
        shares = self._shares(feeds, blamed.shape) * favours
        is_near = ~blamed.any(axis=0) & (shares > 0.5).any(axis=0)
        nearest = np.where(is_near, shares.argmax(axis=0), NO_RULE)
        return blamed | (np.arange(len(blamed))[:, None] == nearest), seen.holds

    def _shares(self, feeds: Feeds, shape: tuple[int, ...]) -> Array:
        """The share of each learned clause's goals that are as it wants them."""
        shares, truths = np.zeros(shape, np.float32), iter(self._probe.read(feeds).T)
        for rule, goals in self._goals.items():
            shares[rule] = np.mean([next(truths) == wanted for _, wanted in goals], axis=0)
        return shares

    def reasons(self, blamed: Array, holds: Array, batch: Batch, position: int) -> list[Reason]:
        """Spell out one row's column of `blame`."""
        theory, found = self.witness.theory, []
        for index in np.flatnonzero(blamed).tolist():
            rule = self.witness.rules[index]
            if index not in self._reads:
                read = set(theory.read_by([rule]))
                self._reads[index] = [
                    f.name for f in theory.schema.features if f.name and read & {*f.reads}
                ]
            values = {
                name: batch.show(name, position)
                for name in self._reads[index]
                if name in batch.written
            }
            found.append(
                Reason(theory.line(rule), rule.kind, theory.text(rule), bool(holds[index]), values)
            )
        return found
