"""How truths are presented to the new weights, and where those weights start.

Training sees each truth standardised, and the mean of each clause's goals. Both are linear in
the truths, so they fold into the weights and cost the deployed graph nothing.
"""

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.language.truths import Truth, goals_of
from onnx_ski.patch.patch import Patch

# A rare truth's deviation is tiny, and dividing by it would let a few rows steer everything.
_LEAST_DEVIATION = 0.1


def with_ones(truths: Array) -> Array:
    return np.hstack([truths, np.ones((len(truths), 1), truths.dtype)])


def informative(offered: list[Truth], values: Array, keeps_all: bool) -> list[int]:
    """Keep each class's truth, and the others unless the data show them constant or repeated."""
    kept, seen = [], set[int]()
    for index, (truth, column) in enumerate(zip(offered, np.ascontiguousarray(values.T))):
        forms = {hash(column.tobytes()), hash((1 - column).tobytes())}
        if truth.label is not None or keeps_all or (np.ptp(column) > 0 and seen.isdisjoint(forms)):
            kept.append(index)
            seen |= forms
    return kept


def presentation(patch: Patch, truths: list[Truth], values: Array) -> Array:
    """Give the matrix that turns truths and a one into standardised features and a one."""
    theory, place = patch.theory, {truth.node: index for index, truth in enumerate(truths)}
    columns = list(np.eye(len(truths)))
    for rule in theory.of_kind("learned") if len(theory.rules) <= 256 else ():
        goals = [(place[node], wanted) for node, wanted in goals_of(theory, rule) if node in place]
        if len(goals) > 2 and not patch.choices.paper:
            columns.append(np.zeros(len(truths)))
            for index, wanted in goals:
                columns[-1][index] = 1 if wanted else -1
    mixes = np.array(columns).T
    features = values[:: 1 + len(values) // 50_000] @ mixes
    deviations = np.maximum(features.std(axis=0), _LEAST_DEVIATION)
    standard = np.vstack([mixes, -features.mean(axis=0)]) / deviations
    return np.hstack([standard, np.eye(len(standard))[:, -1:]]).astype(np.float32)


def specificity(holds: Array) -> Array:
    """Count, for each class's rule, the other rules that hold whenever it does, and more often."""
    counts = holds.T.astype(np.float64) @ holds
    own = np.diag(counts)
    return ((counts == own[:, None]) & (own[None] > own[:, None])).sum(axis=1)


def class_columns(patch: Patch, names: list[str], holds: Array, labels: Array) -> dict[int, int]:
    """Find the class of each rule's truth. With no known order, that is its commonest label."""
    known = patch.classes.indices(names)
    return {
        index: known[name] if name in known else int(labels[holds[:, index]].sum(axis=0).argmax())
        for index, name in enumerate(names)
        if name in known or holds[:, index].any()
    }


def class_prior(patch: Patch, truths: list[Truth], values: Array, labels: Array) -> Array:
    """Start each class's truth with a weight on its class, as far as the data bear the rules out.

    This is all that a class has to go on if the data have few or no rows of it. A rule starts
    above those that it implies, so that two pairs beats a pair.
    """
    prior = np.zeros((len(truths) + 1, patch.classes.count))
    names = [truth.label for truth in truths if truth.label is not None]
    holds = values[:, : len(names)] > 0.5
    classes = class_columns(patch, names, holds, labels)
    rules = list(classes)
    holds, targets = holds[:, rules], np.array(list(classes.values()), int)
    if holds.any():
        ranks = 1 + specificity(holds)
        if patch.task == "multilabel":
            ranks, verdicts = np.ones_like(ranks), labels[:, targets][holds]
        else:
            winners = targets[(holds * ranks).argmax(axis=1)]
            verdicts = labels[np.arange(len(labels)), winners][holds.any(axis=1)]
        right, wrong = verdicts.sum(), (1 - verdicts).sum()
        trust = np.log((right + 1) / (wrong + 1))
        prior[rules, targets] = ranks * (trust if trust > np.log(20) else 0)
    return prior[:, 1:] - prior[:, :1] if patch.task == "binary" else prior
