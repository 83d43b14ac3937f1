"""How each clause fares on data."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from onnx_ski.analysis.observer import Observed, Observer
from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.theory import Rule, Written
from onnx_ski.errors import one_line

_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class ClauseFigures:
    """`decides` is `holds`, less the rows that an earlier clause of a decision list takes.

    `right` and `contradicted` are out of `decides`, and None where there is nothing to compare.
    `fixed`, `broken` and `changed` count the rows that are attributed to this clause.
    """

    line: int
    kind: str
    text: str
    holds: int
    decides: int
    right: int | None
    contradicted: int | None
    changed: int
    fixed: int
    broken: int


class ClauseTally:
    """A clause may be several rules, one for each class. It counts an answer once."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.firsts: dict[Written, Rule] = {}
        for rule in observer.theory.rules:
            self.firsts.setdefault(rule.clause, rule)
        places = {clause: place for place, clause in enumerate(self.firsts)}
        # For each head: where each clause's rules start, and which clause that is.
        self._groups = [
            np.unique([places[r.clause] for r in rules], return_index=True)
            for rules in observer.rules
        ]
        self.counts: dict[str, Array] = defaultdict(lambda: np.zeros(len(places), np.int64))

    def add(self, head: int, **masks: Array) -> None:
        clauses, starts = self._groups[head]
        for name, mask in masks.items() if len(starts) else ():
            merged = mask if len(starts) == len(mask) else np.logical_or.reduceat(mask, starts)
            self.counts[name][clauses] += [np.count_nonzero(row) for row in merged]

    def see(
        self,
        head: int,
        seen: Observed,
        is_answered: bool,
        known: Array | slice,
        labels: Array | None,
    ) -> None:
        """`labels` are those of the `known` answers."""
        firings = seen.firings
        self.add(head, holds=firings.holds, decides=firings.decides)
        if is_answered:
            self.add(head, contradicted=firings.decides & ~seen.agrees)
        if labels is not None:
            own = replace(firings, holds=firings.holds[:, known], values=firings.values[:, known])
            agrees = self.observer.patch.host.heads[head].task.agrees(own, labels)
            decides = firings.decides[:, known]
            self.add(head, labelled=decides, wrong=decides & ~agrees)

    def figures(self) -> list[ClauseFigures]:
        theory, found = self.observer.theory, []
        for index, rule in enumerate(self.firsts.values()):
            own = {name: int(counts[index]) for name, counts in self.counts.items()}
            is_placed = rule.label is None or rule.label in theory.places
            is_judged = is_placed and "wrong" in own and not theory.is_relation(rule)
            found.append(
                ClauseFigures(
                    rule.clause.line,
                    rule.kind,
                    one_line(text, _LONGEST_TEXT)
                    if len(text := theory.text(rule)) > _LONGEST_TEXT
                    else text,
                    own.get("holds", 0),
                    own.get("decides", 0),
                    own["labelled"] - own["wrong"] if is_judged else None,
                    own.get("contradicted") if is_placed else None,
                    *[own.get(name, 0) for name in ("changed", "fixed", "broken")],
                )
            )
        return found
