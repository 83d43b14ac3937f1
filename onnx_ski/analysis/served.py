"""Checks what a patched classifier serves against its guarantees, from the outputs' values alone.

Nothing here knows how the patch read the graph. What an output is follows from what the host
gives in it: probabilities, their logarithms, scores, a label or decisions.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array

_RULED_OUT = 1e-6
# This many rows outside the commonest class show that a label follows some scores.
_VARIED_ROWS = 30


class Output(NamedTuple):
    """An output in the host and in the patched model, with a row for each answer."""

    name: str
    old: Array
    new: Array
    # Whether the patch's nodes lead to it, and whether an operator that squashes is among its last.
    is_reached: bool
    is_squashed: bool
    # Whether it is the probability of the first of two classes, and not of the second.
    is_first: bool

    @property
    def width(self) -> int:
        return self.old.shape[1]


def _is_unit(values: Array) -> bool:
    return bool(np.nanmin(values, initial=0) >= -1e-6 and np.nanmax(values, initial=0) <= 1.001)


def _sums_to_one(values: Array) -> bool:
    totals = values.sum(axis=1)
    return values.shape[1] > 1 and bool(np.allclose(totals[~np.isnan(totals)], 1, atol=0.05))


def _probabilities(output: Output) -> Output | None:
    """Give an output as probabilities, if that or their logarithms is what the host has in it."""
    with np.errstate(over="ignore"):
        for old, new in ((output.old, output.new), (np.exp(output.old), np.exp(output.new))):
            is_shares = _is_unit(old) and (_sums_to_one(old) or output.is_squashed)
            if is_shares and np.nanmax(old, initial=0) > 0:
                return output._replace(old=old, new=new)
    return None


def _is_top(column: Array, scores: Array) -> bool:
    """Whether a column is the greatest of some scores, or its logarithm."""
    top = scores.max(axis=1, keepdims=True)
    with np.errstate(over="ignore"):
        return any(
            np.allclose(own, top, rtol=0.01, atol=1e-3, equal_nan=True)
            for own in (column, np.exp(column))
        )


def _winners(scores: Array) -> Array:
    return np.nan_to_num(scores, nan=-np.inf).argmax(axis=1)


def _texts(column: Array) -> list[str]:
    return [str(int(x)) if isinstance(x, bool) else str(x) for x in column[:, 0].tolist()]


class Served:
    """One head's outputs. `barred` and `forced` have a row for each answer."""

    def __init__(
        self,
        outputs: Sequence[Output],
        classes: Classes,
        is_exclusive: bool,
        barred: Array,
        forced: Array,
    ) -> None:
        self.outputs, self.classes, self.is_exclusive = outputs, classes, is_exclusive
        self.barred, self.forced = barred, forced
        floats = [own for own in outputs if own.is_reached and own.old.dtype.kind == "f"]
        self.columns = [own for own in floats if own.width == 1]
        # Scores come for every class, or in one column that speaks for two.
        self.full = [
            own for own in floats if own.width == classes.count and not self._is_ranked(own)
        ]
        self.singles = self.columns if classes.count == 2 and is_exclusive else []
        self.best = next(filter(_probabilities, self.full), next(iter(self.full), None))

    def _is_ranked(self, output: Output) -> bool:
        """A top-k that lists every class is in the order of the scores, and not of the classes."""
        is_sorted = (np.diff(output.old) <= 0).all()
        return bool(self.classes.count > 2 and len(self.outputs) > 1 and is_sorted)

    def faults(self) -> Iterator[str]:
        verdicts = {own.name: self._obeys(own) for own in self.outputs if own.old.dtype.kind != "f"}
        answers = {name: verdict for name, verdict in verdicts.items() if verdict is not None}
        for name in (name for name, verdict in answers.items() if not verdict):
            yield (
                f"gives an answer in '{name}' that a guarantee rules out, "
                "or that its scores do not give"
            )
        scores = self.full
        if not (scores or answers):
            scores = list(filter(_probabilities, self.singles)) or self.singles
        yield from filter(None, map(self._fault_in_scores, scores))
        if self.classes.count > 2 and (best := self.best):
            for output in self.columns:
                if _is_top(output.old, best.old) and not _is_top(output.new, best.new):
                    yield f"gives a top score in '{output.name}' that '{best.name}' does not have"
        if not (answers or scores) and (self.barred.any() or self.forced.any()):
            yield "has no output in which a guarantee shows"

    def _fault_in_scores(self, output: Output) -> str | None:
        if (shares := _probabilities(output)) is None:
            if self._is_ordered(output):
                return None
            return f"leaves a score in '{output.name}' on the wrong side for a guarantee"
        new, ruled_out = shares.new, _RULED_OUT
        if not self.full:
            # One less a probability near 1 keeps few digits.
            new, ruled_out = np.hstack([new, 1 - new] if output.is_first else [1 - new, new]), 0.01
        if not _is_unit(new) or (_sums_to_one(shares.old) and not _sums_to_one(new)):
            return f"gives numbers in '{output.name}' that are not probabilities"
        # Beside the main probabilities, an output may give their complements.
        is_aside = len(self.outputs) > 1 and output is not self.best
        for own in (new, 1 - new) if is_aside else (new,):
            if (own[self.barred] < ruled_out).all() and (own[self.forced] > 0.99).all():
                return None
        return f"leaves a probability in '{output.name}' that a guarantee rules out"

    def _is_ordered(self, output: Output) -> bool:
        """Whether ruled-out classes lie at one end of some scores: the top, for distances."""
        barred, forced = self.barred, self.forced
        if output.width == 1:
            moved = (output.new - output.old)[:, 0]
            return any(
                not ((own[barred[:, 0]] < 0).any() or (own[barred[:, 1]] > 0).any())
                for own in (moved, -moved)
            )
        is_touched = barred.any(axis=1) | forced.any(axis=1)
        for scores in (output.new, -output.new):
            if self.is_exclusive:
                is_wrong = self._is_forbidden(_winners(scores))
            else:
                with np.errstate(invalid="ignore"):
                    lowest = np.where(forced, scores, np.inf).min(axis=1)
                    is_wrong = np.where(barred, scores, -np.inf).max(axis=1) >= lowest
            if not is_wrong[is_touched].any():
                return True
        return False

    def _is_forbidden(self, classes: Array) -> Array:
        """Mark the answers that break a guarantee. −1 is an answer that is no class."""
        rows, is_given = np.arange(len(classes)), classes >= 0
        is_withheld = self.forced.any(axis=1) & ~(is_given & self.forced[rows, classes])
        return (is_given & self.barred[rows, classes]) | is_withheld

    def _obeys(self, output: Output) -> bool | None:
        """Whether an output that gives answers obeys, or None if it is something else."""
        verdict = self._label_obeys(output) if self.is_exclusive else self._decisions_obey(output)
        return self._ranking_obeys(output) if verdict is None else verdict

    def _ranking_obeys(self, output: Output) -> bool | None:
        """The first class of a top-k is an answer, wherever the guarantees leave one."""
        old, count = output.old, self.classes.count
        if not (output.is_reached and old.dtype.kind == "i" and output.width > 1):
            return None
        is_ranking = old.min() >= 0 and old.max() < count and np.diff(np.sort(old)).all()
        if not (is_ranking and self._is_label(output, old[:, 0])):
            return None
        return not (self._is_forbidden(output.new[:, 0]) & ~self.barred.all(axis=1)).any()

    def _decisions_obey(self, output: Output) -> bool | None:
        is_full = output.is_reached and output.width == self.classes.count
        if not (is_full and np.isin(output.new, (0, 1)).all()):
            return None
        return bool((output.new[self.barred] == 0).all() and (output.new[self.forced] == 1).all())

    def _label_obeys(self, output: Output) -> bool | None:
        if output.width != 1:
            return None
        texts = _texts(output.old), _texts(output.new)
        places = self.classes.indices({*texts[0], *texts[1]})
        old, new = [np.array([places.get(text, -1) for text in own]) for own in texts]
        if (old < 0).any() or not self._is_label(output, old):
            return None
        return not self._is_forbidden(new).any()

    def _is_label(self, output: Output, classes: Array) -> bool:
        """Whether the classes that the host gave in an output are this head's answers."""
        best = self.best
        if not output.is_reached:
            # It may be another head's, unless it follows these scores on varied rows.
            is_varied = np.bincount(classes).max() < len(classes) - _VARIED_ROWS
            return bool(best and is_varied and (classes == best.old.argmax(axis=1)).all())
        if output.old.dtype == object or not (best or self.singles):
            return True
        if best and (classes == _winners(best.old)).mean() > 0.9:
            return True
        pairs = [*self.singles, best] if best and self.classes.count == 2 else self.singles
        return len(set(classes.tolist())) > 1 and any(
            np.nanmax(own.old[classes == 0, -1], initial=-np.inf)
            <= np.nanmin(own.old[classes == 1, -1], initial=np.inf)
            for own in pairs
        )
