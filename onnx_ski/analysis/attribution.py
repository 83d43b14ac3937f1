"""Says which clauses made the difference on rows whose answer changed."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.analysis.observer import RELATED, Observed, Observer
from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.theory import GUARANTEED, Rule
from onnx_ski.circuit.truths import goals_of
from onnx_ski.data.batch import Batch
from onnx_ski.errors import listing, one_line
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.runtime.runner import Feeds
from onnx_ski.tasks.task import Answers

_MOST_GOALS = 4096
_LONGEST_CLAUSE, _MOST_VALUES = 160, 8


@dataclass(frozen=True)
class Reason:
    """A clause behind an answer, with the values of the features that it reads."""

    line: int
    kind: str
    text: str
    # False for a learned clause that acted through those of its goals that do hold.
    holds: bool
    values: dict[str, str]

    def __str__(self) -> str:
        values = listing([f"{name} = {value}" for name, value in self.values.items()], _MOST_VALUES)
        where = f"line {self.line}" + ("" if self.holds else ", in part")
        return f"{where}: {self.text}" + (f" [{values}]" if values else "")


class Attributor:
    def __init__(self, observer: Observer, head: int) -> None:
        self.observer, self.theory, self.rules = observer, observer.theory, observer.rules[head]
        self.task, circuit = observer.patch.host.heads[head].task, observer.theory.circuit
        self._goals = {
            row: goals_of(circuit, r) for row, r in enumerate(self.rules) if r.kind == "learned"
        }
        if sum(map(len, self._goals.values())) > _MOST_GOALS:
            self._goals = {}
        nodes = [node for goals in self._goals.values() for node, _ in goals]
        self._probe = crisp_probe(observer.patch, circuit, nodes)
        self._known: dict[int, tuple[str, list[str]]] = {}

    def blame(
        self, feeds: Feeds, before: Answers, after: Answers, old: Observed, new: Observed
    ) -> Array:
        """Give, for each rule and answer, whether the rule is to blame for a change.

        A guarantee that the old answer broke comes first. Failing that come the clauses that hold
        and favour the change, and failing those the learned clause with most of its goals met.
        """
        firings, is_changed = new.firings, self.task.changed(before.decisions, after.decisions)
        is_guarantee = np.isin(firings.kinds, (*GUARANTEED, RELATED))[:, None]
        favours = new.agrees & ~old.agrees
        if self.task.gives_values:
            favours |= ~is_guarantee
        else:
            favours |= np.isin(firings.kinds, ("floor", "ceiling"))[:, None]
        blamed = (favours & is_guarantee & new.demands.standing) | old.unmet
        blamed |= favours & ~is_guarantee & firings.decides & ~blamed.any(axis=0)
        if self._goals and is_changed.any():
            shares = self._shares(feeds, after.present, blamed.shape) * favours
            is_near = ~blamed.any(axis=0) & (shares > 0.5).any(axis=0)
            blamed[shares.argmax(axis=0)[is_near], is_near] = True
        return np.asarray(blamed & is_changed)

    def upheld(self, seen: Observed) -> Array:
        """Mark the guarantees on the inputs that hold, whether or not they changed anything."""
        return seen.demands.standing & np.isin(seen.firings.kinds, GUARANTEED)[:, None]

    def _shares(self, feeds: Feeds, present: Array | None, shape: tuple[int, ...]) -> Array:
        """The share of each learned clause's goals that are as it wants them."""
        shares, truths = np.zeros(shape, np.float32), iter(self._probe.read(feeds, present))
        for rule, goals in self._goals.items():
            shares[rule] = np.mean([next(truths) == wanted for _, wanted in goals], axis=0)
        return shares

    def reasons(self, blamed: Array, holds: Array, batch: Batch, position: int) -> list[Reason]:
        """Spell out one answer's column of `blame`. A clause about many classes comes once."""
        found: dict[int, Reason] = {}
        for index in np.flatnonzero(blamed).tolist():
            rule = self.rules[index]
            if rule.clause.start not in found:
                text, names = self._about(rule)
                values = {
                    name: batch.show(name, position) for name in names if name in batch.written
                }
                is_held = bool(holds[index]) or rule.kind != "learned"
                found[rule.clause.start] = Reason(
                    rule.clause.line, rule.kind, text, is_held, values
                )
        return list(found.values())

    def _about(self, rule: Rule) -> tuple[str, list[str]]:
        if rule.clause.start not in self._known:
            read, features = set(self.theory.read_by([rule])), self.theory.schema.features
            names = [
                feature.name for feature in features if feature.name and read & feature.sources
            ]
            self._known[rule.clause.start] = (
                one_line(self.theory.text(rule), _LONGEST_CLAUSE),
                names,
            )
        return self._known[rule.clause.start]
