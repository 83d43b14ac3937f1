"""Chooses the truths, their softness and a ridge for the convex fit, by cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.options import Progress
from onnx_ski.patch.patch import Patch
from onnx_ski.training import ridge
from onnx_ski.training.acceptance import LIKELY, Acceptance, Held
from onnx_ski.training.design import Design, design_of, designs
from onnx_ski.training.examples import frequencies
from onnx_ski.training.ridge import RIDGES, Linear

# A loss this much lower for each row is not worth more truths, or a say for the host.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Candidate:
    selection: "Selection"
    design: Design
    ridge: float
    says: tuple[float, float]
    # The fit without each fold, and what those gave on the folds.
    fits: list[Linear]
    held: Held
    loss: float
    is_accepted: bool = False

    @cached_property
    def whole(self) -> Linear:
        """The fit on all rows."""
        features = self.design.features(self.selection.examples)
        return self.selection.fit(
            self.design, features, slice(None), self.ridge, self.says, self.fits[0]
        )


class Selection:
    def __init__(
        self,
        patch: Patch,
        head: int,
        judge: Acceptance,
        says: tuple[float, float],
        progress: Progress | None,
    ) -> None:
        self.patch = patch
        self.head = head
        self.judge = judge
        self.says = says
        self.progress = progress
        self.examples, self._splits = judge.examples, list(judge.examples.splits())
        self._held = self.examples.part(
            np.concatenate([np.flatnonzero(held) for _, held in self._splits])
        )

    def choose(self) -> Candidate:
        """Give the best fit that is accepted, or else the best."""
        first, *others = designs(self.patch, self.head, self.examples)
        found = self._path(first, RIDGES, self.says)
        nearby = RIDGES[max(0, RIDGES.index(min(found, key=_loss).ridge) - 1) :]
        found = sorted(
            [*found, *(one for design in others for one in self._path(design, nearby, self.says))],
            key=_loss,
        )
        found = [
            simple
            for simple in self._simpler(found[0])
            if simple.loss < found[0].loss + _NEGLIGIBLE
        ] + found
        for candidate in found:
            if self.judge.gain(candidate.held) <= LIKELY:
                break
            if self.judge.is_harmless(candidate.held):
                return replace(candidate, is_accepted=True)
        return found[0]

    def _simpler(self, best: Candidate) -> list[Candidate]:
        """Try the classes' truths by themselves, without the host and with it.

        Exact rules need nothing else, and anything else may mislead on rows unlike these.
        """
        theory, classes = self.patch.theory, [truth for truth in best.design.truths if truth.label]
        if not classes or theory.numbers:
            return []
        design = design_of(self.patch, self.head, self.examples, classes, best.design.scales)
        # Only the host knows a class that has neither a row nor a rule.
        absent = np.flatnonzero(frequencies(self.examples.task, self.examples.labels) == 0)
        labels = {truth.label for truth in classes}
        ruled = {place.column for label, place in theory.places.items() if label in labels}
        least = self.says[0], self.says[0]
        alone = self._path(design, RIDGES[-1:], least) if ruled.issuperset(absent) else []
        return alone + self._path(design, [best.ridge], self.says)

    def fit(
        self,
        design: Design,
        features: Array,
        rows: Array | slice,
        strength: float,
        says: tuple[float, float],
        start: Linear | None,
    ) -> Linear:
        point = self.judge.point
        return ridge.fit(
            self.examples.part(rows),
            features[rows],
            point,
            strength,
            says,
            design.prior / point.gain,
            start,
        )

    def _path(
        self, design: Design, ridges: Sequence[float], says: tuple[float, float]
    ) -> list[Candidate]:
        """Weaken the ridge for as long as the held-back loss falls."""
        found, features = list[Candidate](), design.features(self.examples)
        for strength in ridges:
            starts = found[-1].fits if found else [None] * len(self._splits)
            fits = [
                self.fit(design, features, rows, strength, says, start)
                for (rows, _), start in zip(self._splits, starts)
            ]
            scores = [
                fit.scores(self.examples.part(rows), features[rows])
                for fit, (_, rows) in zip(fits, self._splits)
            ]
            logits = self._held.logits(np.concatenate(scores))[0]
            loss = float(self.judge.point.losses(self._held, logits)[0].mean(dtype=np.float64))
            found.append(
                Candidate(self, design, strength, says, fits, Held(self._held, logits), loss)
            )
            if self.progress:
                self.progress("Fitting", RIDGES.index(strength) + 1, len(RIDGES), loss)
            if found[1:] and loss > found[-2].loss:
                break
        return found


def _loss(candidate: Candidate) -> float:
    return candidate.loss
