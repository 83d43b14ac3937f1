"""The design matrix: which truths a fit sees, how, and where their weights start.

A fit sees each truth standardised, and the mean of each clause's goals. Both are linear in the
truths, so they fold into the weights and cost the deployed graph nothing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Theory, Truth
from onnx_ski.circuit.truths import goals_of
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import Probe, fuzzy_probe
from onnx_ski.training.calibration import SOFTNESS, Widths
from onnx_ski.training.examples import Examples

# A rare truth's deviation is tiny, and dividing by it would let a few rows steer everything.
# So it counts as at least this share of the truth's range.
_LEAST_DEVIATION = 0.1
# Class rules that are right this many times for each time that they are wrong start with a weight.
_TRUSTED_ODDS = 20


@dataclass(frozen=True)
class Design:
    truths: tuple[Truth, ...]
    scales: Mapping[Node, float]
    probe: Probe
    # Turns the truths and a one into the features and a one.
    mixing: Array
    # The weights on the features toward which the ridge pulls, in calibrated logits.
    prior: Array

    def features(self, examples: Examples) -> Array:
        return with_ones(examples.read(self.probe)) @ self.mixing


def with_ones(values: Array) -> Array:
    return np.concatenate([values, np.ones((*values.shape[:-1], 1), values.dtype)], axis=-1)


def _probe(patch: Patch, truths: Sequence[Truth], scales: Mapping[Node, float]) -> Probe:
    return fuzzy_probe(
        patch, patch.theory.circuit, [t.node for t in truths], scales, patch.parameters.numbers
    )


def design_of(
    patch: Patch,
    head: int,
    examples: Examples,
    truths: Sequence[Truth],
    scales: Mapping[Node, float],
) -> Design:
    probe = _probe(patch, truths, scales)
    values = examples.read(probe)
    mixing = _mixing(patch, truths, values)
    prior = _class_prior(patch, head, examples, truths, values)
    # A weight on a truth is one on its standardised self, and a bias for its mean.
    own = np.zeros((mixing.shape[1], prior.shape[1]))
    own[: len(truths)] = prior / np.diag(mixing)[: len(truths), None]
    own[-1] = -mixing[-1, :-1] @ own[:-1]
    return Design(tuple(truths), scales, probe, mixing, own)


def designs(patch: Patch, head: int, examples: Examples) -> Iterator[Design]:
    """Offer every informative truth, at each softness. Scales that are settled stay.

    A threshold that is to train needs the middle one: a step has no slope, and a ramp no place.
    """
    widths, offered = Widths(patch, examples), patch.theory.offered
    choices = (
        [patch.parameters.scales]
        if patch.parameters.scales
        else list(map(widths.scales, SOFTNESS[: 1 if patch.theory.numbers else None]))
    )
    for scales in (scales for k, scales in enumerate(choices) if scales not in choices[:k]):
        kept = (
            _whole_clauses(patch.theory)
            if patch.theory.numbers
            else _informative(offered, examples.read(_probe(patch, offered, scales)))
        )
        yield design_of(patch, head, examples, kept, scales)


def _whole_clauses(theory: Theory) -> list[Truth]:
    """A goal with its own weight could make up for a wrong threshold, and so leave it wrong."""
    circuit, clauses = theory.circuit, {rule.decides for rule in theory.rules}
    goals = {node for rule in theory.rules for node, _ in goals_of(circuit, rule)} - clauses
    return [
        t
        for t in theory.offered
        if t.label or t.node not in goals or not circuit.leaves("parameter", t.node)
    ]


def _informative(offered: Sequence[Truth], values: Array) -> list[Truth]:
    """Keep each class's truth, and the others unless the data show them constant or repeated."""
    kept, seen = [], set[int]()
    for truth, column in zip(offered, np.ascontiguousarray(values.T)):
        forms = {hash(column.tobytes()), hash((1 - column).tobytes())}
        if truth.label is not None or (np.ptp(column) > 0 and seen.isdisjoint(forms)):
            kept.append(truth)
            seen |= forms
    return kept or list(offered[:1])


def _mixing(patch: Patch, truths: Sequence[Truth], values: Array) -> Array:
    theory, place = patch.theory, {truth.node: index for index, truth in enumerate(truths)}
    columns = list(np.eye(len(truths)))
    for rule in theory.of_kind("learned") if any(truth.label is None for truth in truths) else ():
        goals = [
            (place[node], wanted)
            for node, wanted in goals_of(theory.circuit, rule)
            if node in place
        ]
        # Many goals that each say a little pay one ridge together. Two would gain nothing.
        if len(goals) > 2:
            columns.append(np.zeros(len(truths)))
            for index, wanted in goals:
                columns[-1][index] = 1 if wanted else -1
    mixes = np.array(columns).T
    features = values @ mixes
    deviations = np.maximum(features.std(axis=0), _LEAST_DEVIATION * np.ptp(features, axis=0))
    standard = np.vstack([mixes, -features.mean(axis=0)]) / np.where(
        deviations > 0, deviations, _LEAST_DEVIATION
    )
    return np.hstack([standard, np.eye(len(standard))[:, -1:]]).astype(np.float32)


def specificity(holds: Array) -> Array:
    """Count, for each class's rule, the other rules that hold whenever it does, and more often."""
    counts = holds.T.astype(np.float64) @ holds
    own = np.diag(counts)
    return ((counts == own[:, None]) & (own[None] > own[:, None])).sum(axis=1)


def _class_prior(
    patch: Patch, head: int, examples: Examples, truths: Sequence[Truth], values: Array
) -> Array:
    """Start each class's truth with a weight on its class, as far as the data bear the rules out.

    This is all that a class has to go on if the data have few or no rows of it. A rule starts
    above those that it implies, so that two pairs beats a pair.
    """
    task, places = examples.task, patch.theory.places
    prior, classes = np.zeros((len(truths), task.classes.count)), dict[int, int]()
    for index, truth in enumerate(truths):
        if truth.label in places and places[truth.label or ""].head == head:
            classes[index] = places[truth.label or ""].column
        elif (
            truth.label is not None
            and truth.label not in places
            and (holds := values[:, index] > 0.5).any()
        ):
            # With no known order, a rule's class is its commonest label.
            classes[index] = int(task.given(examples.labels[holds]).sum(axis=0).argmax())
    holds, targets = values[:, list(classes)] > 0.5, np.array(list(classes.values()), int)
    if holds.any():
        ranks = 1 + specificity(holds) * task.gives_one
        if task.gives_one:
            verdicts = (targets[(holds * ranks).argmax(axis=1)] == examples.labels)[
                holds.any(axis=1)
            ]
        else:
            verdicts = examples.labels[:, targets][holds] > 0
        odds = (verdicts.sum() + 1) / ((~verdicts).sum() + 1)
        prior[list(classes), targets] = ranks * np.log(odds) * (odds > _TRUSTED_ODDS)
    return prior if task.width == task.classes.count else prior[:, 1:] - prior[:, :1]
