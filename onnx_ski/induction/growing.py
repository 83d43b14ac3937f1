"""Grows an ensemble a clause at a time, and keeps those that help on held-back rows."""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.induction.ensemble import Ensemble
from onnx_ski.induction.goals import Bins
from onnx_ski.induction.search import Body, Search, merit
from onnx_ski.options import Progress
from onnx_ski.tasks.chance import deviations
from onnx_ski.training.acceptance import LIKELY, Acceptance, Held
from onnx_ski.training.examples import FOLDS


@dataclass(frozen=True)
class Found:
    """A clause, and how it does on all rows and on those held back from its search."""

    body: Body
    weight: float
    rows: int
    held_back: int
    fixes: int
    breaks: int


class Growth:
    """Each search holds back another fold, so that no one set of rows judges every clause.

    With a `judge`, the rules are to join a model, whose operating point they must leave alone.
    """

    def __init__(
        self,
        start: Ensemble,
        bins: Bins,
        most: int,
        judge: Acceptance | None,
        progress: Progress | None,
    ) -> None:
        self.start, self.bins, self.most, self.judge, self.progress = (
            start,
            bins,
            most,
            judge,
            progress,
        )
        folds = np.where(start.examples.folds < 0, -1, start.examples.folds % FOLDS)
        self._search, self._folds = (
            Search(bins),
            cycle([folds == fold for fold in np.unique(folds[folds >= 0])]),
        )
        self._held_from: dict[object, Array] = {}

    def grow(self) -> Ensemble:
        """Add clauses until each fold in turn has refused one. Give the start if none helps."""
        ensemble, gains, failures = _in_units_of_error(self.start).fitted(), [np.zeros(0)], 0
        while len(ensemble.bodies) < self.most and failures < FOLDS:
            ensemble, failures = _in_units_of_error(ensemble), failures + 1
            if found := self._step(ensemble, ensemble, "Adding clauses"):
                ensemble, failures = found[0], 0
                gains.append(found[1])
        # The gain is a log-likelihood ratio, which noise takes past log(n) once in n tries at most.
        gain = np.concatenate(gains)
        if gain.sum() < np.log(20 * FOLDS) or deviations(gain) < LIKELY:
            return self.start
        ensemble = self._simplified(ensemble.fitted())
        if self.judge or len(ensemble.bodies) + len(facts(ensemble)) < self.most:
            return ensemble
        # An imitation is never done, so each clause gets a chance to do better given the others.
        for body in ensemble.bodies:
            found = self._step(
                ensemble, ensemble.without(ensemble.bodies.index(body)), "Revising clauses"
            )
            ensemble = found[0] if found else ensemble
        return self._simplified(ensemble.fitted())

    def _step(self, now: Ensemble, base: Ensemble, title: str) -> tuple[Ensemble, Array] | None:
        """Add the best new clause to `base`. Give the result and its gains, if it beats `now`."""
        examples, is_held = now.examples, next(self._folds)
        if self.progress:
            self.progress(title, len(now.bodies), self.most, float(now.losses.mean()))
        before, known = base.only(~is_held).fitted(), {body.key for body in now.bodies}
        # Two classes have one degree of freedom, however many logits they have.
        first = int(examples.task.gives_one and examples.task.width == 2)
        slopes, curvatures = before.derivatives()
        proposals = self._search.proposals(slopes[:, first:], curvatures[:, first:], ~is_held)
        bodies = [body._replace(column=body.column + first) for body in proposals]
        if not (bodies := [body for body in bodies if body.key not in known]):
            return None
        holds = [self.bins.holds(body.goals) for body in bodies]
        best = int(
            np.argmax(
                [
                    merit(gain, body.size, body.cost)
                    for body, gain in zip(bodies, before.gains(bodies, holds))
                ]
            )
        )
        after = replace(
            before.with_bodies([bodies[best]], [holds[best]]).fitted(), examples=examples
        )
        rival = replace(before if base is now else now.only(~is_held).fitted(), examples=examples)
        gains = (rival.losses - after.losses)[is_held].astype(np.float64)
        if gains.sum() <= 0 or after.penalised >= rival.penalised:
            return None
        if self.judge and not self.judge.is_harmless(
            Held(examples.part(is_held), _served(after).logits[is_held])
        ):
            return None
        self._held_from[bodies[best].key] = is_held
        return after, gains

    def _simplified(self, ensemble: Ensemble) -> Ensemble:
        """Drop what does not earn its place: the say, the bias, and clauses that are now idle."""
        ensemble, task = _served(ensemble) if self.judge else ensemble, ensemble.examples.task
        # A number costs half the logarithm of the rows, as in the Bayesian information criterion.
        cost = np.log(len(ensemble.examples)) / 2
        whole = replace(ensemble, say=ensemble.says[1], says=ensemble.says[1:] * 2).fitted()
        ensemble = whole if whole.penalised < ensemble.penalised + cost else ensemble
        unbiased = replace(ensemble, bias=0 * ensemble.bias, moves_bias=False).fitted()
        ensemble = (
            unbiased
            if unbiased.penalised < ensemble.penalised + cost * (task.width - task.is_coupled)
            else ensemble
        )
        while ensemble.bodies:
            # A clause that held-back rows have borne out need pay only half of its cost.
            costs = np.maximum([body.cost / 2 for body in ensemble.bodies], cost)
            fewer = {
                index: ensemble.without(index).fitted()
                for index in np.argsort(ensemble.worths() - costs)[:2].tolist()
            }
            index = min(fewer, key=lambda index: fewer[index].penalised - costs[index])
            is_over = len(ensemble.bodies) + len(facts(ensemble)) > self.most
            if is_over and len(facts(ensemble)) >= len(ensemble.bodies):
                ensemble = replace(ensemble, bias=0 * ensemble.bias, moves_bias=False).fitted()
            elif is_over or fewer[index].penalised < ensemble.penalised + costs[index]:
                ensemble = fewer[index]
            else:
                break
        return ensemble

    def accounts(self, ensemble: Ensemble) -> list[Found]:
        """List the clauses, the most useful first."""
        task, labels, found = ensemble.examples.task, ensemble.examples.labels, []
        others = [ensemble.without(index).fitted() for index in range(len(ensemble.bodies))]
        for body, weight, holds, other in zip(
            ensemble.bodies, ensemble.weights.tolist(), ensemble.holds > 0, others
        ):
            held = self._held_from[body.key] & holds
            gains = task.gains(task.decide(other.logits), task.decide(ensemble.logits), labels)[
                held
            ]
            found.append(
                Found(
                    body,
                    weight,
                    int(holds.sum()),
                    int(held.sum()),
                    int((gains > 0).sum()),
                    int((gains < 0).sum()),
                )
            )
        return [found[index] for index in np.argsort([-other.penalised for other in others])]


def _in_units_of_error(ensemble: Ensemble) -> Ensemble:
    """A regression's loss is in nats only if it is measured against the errors that are left."""
    examples = ensemble.examples
    if not examples.task.gives_values:
        return ensemble
    errors = (ensemble.logits - examples.labels).std(axis=0)
    weights = np.broadcast_to(
        0.5 / np.maximum(errors, 1e-3 * ensemble.units) ** 2, examples.labels.shape
    )
    return replace(ensemble, examples=replace(examples, weights=weights))


def _served(ensemble: Ensemble) -> Ensemble:
    """Leave the operating point out of the bias, as far as uncovered rows show it."""
    gain, shift = ensemble.point
    kept = np.clip(shift + gain * ensemble.bias, np.minimum(shift, 0), np.maximum(shift, 0))
    return replace(
        ensemble,
        point=ensemble.point._replace(shift=kept),
        bias=ensemble.bias + (shift - kept) / gain,
    )


def facts(ensemble: Ensemble) -> dict[int, float]:
    """Give the bias of each logit that has one. Under a softmax, one of them need not."""
    bias = (
        ensemble.bias
        - np.sort(ensemble.bias)[len(ensemble.bias) // 2] * ensemble.examples.task.is_coupled
    )
    return {
        column: float(own)
        for column, own in enumerate(bias)
        if abs(own) > 0.01 * ensemble.units[column]
    }
