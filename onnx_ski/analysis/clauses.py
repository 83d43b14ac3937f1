"""How each clause fares on data."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.analysis.witness import UNKNOWN_CLASS, Testimony, Witness
from onnx_ski.graph.emitter import Array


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


def _count(mask: Array) -> Array:
    return np.array([np.count_nonzero(row) for row in mask], np.int64)


class ClauseTally:
    def __init__(self, witness: Witness) -> None:
        self.witness = witness
        self.counts: dict[str, Array] = {}

    def add(self, **masks: Array) -> None:
        for name, mask in masks.items():
            self.counts[name] = self.counts.get(name, 0) + _count(mask)

    def see(self, seen: Testimony, labels: Array | None, decisions: Array | None) -> None:
        self.add(holds=seen.holds, decides=seen.decides)
        if labels is not None:
            self.add(right=seen.decides & seen.agreement(labels))
        if decisions is not None:
            self.add(contradicted=seen.decides & ~seen.agreement(decisions))

    def figures(self) -> list[ClauseFigures]:
        theory, found = self.witness.theory, []
        for index, rule in enumerate(self.witness.rules):
            own = {name: int(counts[index]) for name, counts in self.counts.items()}
            is_placed = rule.label is None or self.witness.classes[index] != UNKNOWN_CLASS
            compared = [own.get(name) if is_placed else None for name in ("right", "contradicted")]
            changes = [own.get(name, 0) for name in ("changed", "fixed", "broken")]
            found.append(
                ClauseFigures(
                    theory.line(rule),
                    rule.kind,
                    theory.text(rule),
                    own["holds"],
                    own["decides"],
                    compared[0],
                    compared[1],
                    *changes,
                )
            )
        return found
