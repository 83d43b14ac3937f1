"""Grows an ensemble a clause at a time, and keeps those that help on held-back rows."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.induction.ensemble import Ensemble
from onnx_ski.induction.goals import Bins
from onnx_ski.induction.search import Body, Search, merit
from onnx_ski.options import Progress
from onnx_ski.tasks.chance import deviations
from onnx_ski.training.acceptance import Acceptance, Held
from onnx_ski.training.examples import FOLDS

# A gain less its clauses' cost is a log-likelihood ratio, which noise takes past log(n) once in n.
_BEYOND_NOISE = np.log(100)
# The share of the clauses that may be noise.
_FALSE_SHARE = 0.2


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
        self.start = start
        self.bins = bins
        self.most = most
        self.judge = judge
        self.progress = progress
        folds = np.where(start.examples.folds < 0, -1, start.examples.folds % FOLDS)
        self._search = Search(bins)
        self._folds = cycle([folds == fold for fold in np.unique(folds[folds >= 0])])
        self._held_from: dict[object, Array] = {}

    def grow(self) -> Ensemble:
        """Add clauses until each fold in turn has refused one. Give the start if none helps."""
        ensemble, surpluses, failures = _in_units_of_error(self.start).fitted(), [0.0], 0
        task = ensemble.examples.task
        while len(ensemble.bodies) < self.most and failures < FOLDS:
            ensemble, failures = _in_units_of_error(ensemble), failures + 1
            if found := self._step(ensemble, ensemble, "Adding clauses"):
                cost = found.bodies[-1].cost + np.log(task.width - task.is_coupled)
                surpluses.append(_evidence(ensemble.fitted(), found) - cost)
                ensemble, failures = found, 0
        if np.cumsum(surpluses).max() < _BEYOND_NOISE:
            return self.start
        ensemble = self._simplified(ensemble.fitted())
        if self.judge or len(ensemble.bodies) + len(facts(ensemble)) < self.most:
            return ensemble
        # An imitation is never done, so each clause gets a chance to do better given the others.
        for body in ensemble.bodies:
            found = self._step(
                ensemble, ensemble.without(ensemble.bodies.index(body)), "Revising clauses"
            )
            ensemble = found or ensemble
        return self._simplified(ensemble.fitted())

    def _step(self, now: Ensemble, base: Ensemble, title: str) -> Ensemble | None:
        """Add the best new clause to `base`. Give the result, if it beats `now`."""
        examples, is_held = now.examples, next(self._folds)
        if self.progress:
            self.progress(title, len(now.bodies), self.most, float(now.losses.mean()))
        before, known = base.only(~is_held).fitted(), {body.key for body in now.bodies}
        # Two classes have one degree of freedom, however many logits they have.
        first = int(examples.task.gives_one and examples.task.width == 2)
        slopes, curvatures = _tempered(before).derivatives()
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
        after = replace(self._trimmed(before, bodies[best]), examples=examples)
        rival = replace(before if base is now else now.only(~is_held).fitted(), examples=examples)
        gains = (rival.losses - after.losses)[is_held].astype(np.float64)
        if gains.sum() <= 0 or after.penalised >= rival.penalised or after.bodies[-1].key in known:
            return None
        if self.judge and not self.judge.is_harmless(
            Held(examples.part(is_held), _served(after).logits[is_held])
        ):
            return None
        self._held_from[after.bodies[-1].key] = is_held
        return after.fitted()

    def _trimmed(self, before: Ensemble, body: Body) -> Ensemble:
        """Add a clause, less any goal that only Newton's approximation had a use for."""
        best = before.with_bodies([body], [self.bins.holds(body.goals)]).fitted()
        for goal in reversed(body.goals):
            if rest := tuple(other for other in best.bodies[-1].goals if other != goal):
                other = before.with_bodies([body._replace(goals=rest)], [self.bins.holds(rest)])
                other = replace(other, weights=best.weights, bias=best.bias, say=best.say)
                # Without a refit this is only a bound, which is enough to show an idle goal.
                best = other.fitted() if other.penalised < best.penalised + goal.cost else best
        return best

    def _simplified(self, ensemble: Ensemble) -> Ensemble:
        """Drop what does not earn its place: idle clauses, the say, and the bias."""
        # A number costs half the logarithm of the rows, as in the Bayesian information criterion.
        cost, task = np.log(len(ensemble.examples)) / 2, ensemble.examples.task
        while ensemble.bodies and (weakest := _weakest(ensemble, cost)).surplus < 0:
            ensemble = weakest.rest
        ensemble = _served(ensemble) if self.judge else ensemble
        whole = replace(ensemble, say=ensemble.says[1], says=ensemble.says[1:] * 2).fitted()
        ensemble = whole if whole.penalised < ensemble.penalised + cost else ensemble
        ensemble = self._narrowed(ensemble)
        unbiased = _unbiased(ensemble)
        if unbiased.penalised < ensemble.penalised + cost * (task.width - task.is_coupled):
            ensemble = unbiased
        while len(ensemble.bodies) + len(facts(ensemble)) > self.most:
            has_room = len(facts(ensemble)) < len(ensemble.bodies)
            ensemble = _weakest(ensemble, cost).rest if has_room else _unbiased(ensemble)
        return ensemble

    def _narrowed(self, ensemble: Ensemble) -> Ensemble:
        """A lone goal's opposite does the same with another bias. Take the one with fewer rows."""
        for index, body in enumerate(ensemble.bodies):
            is_wide = len(body.goals) == 1 and ensemble.holds[index].mean() > 0.5
            if is_wide and (goal := self.bins.opposite(body.goals[0])):
                other = body._replace(goals=(goal,))
                self._held_from[other.key] = self._held_from[body.key]
                ensemble = ensemble.turned(index, other)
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


class _Weakest(NamedTuple):
    # By how much a clause lowers the loss beyond its cost, and the ensemble without it.
    surplus: float
    rest: Ensemble


def _weakest(ensemble: Ensemble, least_cost: float) -> _Weakest:
    # As Benjamini and Hochberg have it, each of many findings needs less evidence than one alone.
    rebate = np.log(_FALSE_SHARE * len(ensemble.bodies))
    costs = np.maximum([body.cost - rebate for body in ensemble.bodies], least_cost)
    found = []
    # The approximation understates a large weight's worth, so two are tried in full.
    for index in np.argsort(ensemble.worths() - costs)[:2].tolist():
        rest = ensemble.without(index).fitted()
        found.append(_Weakest(rest.penalised - ensemble.penalised - costs[index], rest))
    return min(found, key=lambda one: one.surplus)


def _tempered(ensemble: Ensemble) -> Ensemble:
    """A host that lost say hides clauses that know what it knows, but better. Lower it more."""
    say = max(ensemble.say**2, ensemble.says[0])
    return replace(ensemble, say=say, says=(say, say)).fitted()


def _unbiased(ensemble: Ensemble) -> Ensemble:
    return replace(ensemble, bias=0 * ensemble.bias, moves_bias=False).fitted()


def _evidence(before: Ensemble, after: Ensemble) -> float:
    """The fall in loss, in nats. What a few wild rows alone give does not count."""
    gains = (before.losses - after.losses).astype(np.float64)
    # If the losses are true likelihoods, these two are about the same.
    return float(min(gains.sum(), 2 * deviations(gains) ** 2))


def grains(ensemble: Ensemble) -> Array:
    """For each logit, a change that matters: for a value, the size of the errors that are left."""
    if not ensemble.examples.task.gives_values:
        return ensemble.units
    errors = (ensemble.logits - ensemble.examples.labels).std(axis=0)
    return np.maximum(errors, 1e-3 * ensemble.units)


def _in_units_of_error(ensemble: Ensemble) -> Ensemble:
    """A regression's loss is in nats only if it is measured against the errors that are left."""
    examples = ensemble.examples
    if not examples.task.gives_values:
        return ensemble
    weights = np.broadcast_to(0.5 / grains(ensemble) ** 2, examples.labels.shape)
    return replace(ensemble, examples=replace(examples, weights=weights))


def _served(ensemble: Ensemble) -> Ensemble:
    """Leave the operating point out of the bias, as far as a typical row still shows it."""
    gain, shift = ensemble.point
    added = ensemble.logits - np.float32(ensemble.say) * ensemble.examples.served
    typical = np.median(added, axis=0)
    typical = shift + gain * (typical - typical.mean() * ensemble.examples.task.is_coupled)
    # A host that is calibrated overall has no such point, and its bias may balance the clauses.
    kept = np.where(typical * shift > 0, typical, 0)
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
        if abs(own) > 0.02 * grains(ensemble)[column]
    }
