"""Chooses how much say the host keeps beside its rules.

Held-back rows cannot choose it if the host has memorised them, because there it is never wrong.
So the say falls for as long as the loss does and then, if the host looks too good to be true, for
as long as very few rows change. Should the host really be that good, those rows are all it loses.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.training.contest import Contest, Result
from onnx_ski.training.loop import Fit
from onnx_ski.training.readout import with_ones
from onnx_ski.training.trials import Trial

SAYS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0.08, 0.05, 0.02, 0.01)

# The share of rows that may go wrong, when the rules alone explain nearly everything. It shrinks
# to nothing as they leave this share of the loss of guessing.
_ALLOWANCE, _MOST_LEFT = 0.022, 0.3
# The host keeps a typical lead of this many nats, times the share of that loss which they leave.
_LEAD = 10.0
# With fewer errors than this from the rules, a host that makes none may simply be good.
_TELLING_ERRORS = 10


def _typical_lead(logits: Array, is_exclusive: bool) -> float:
    leads = np.diff(np.sort(logits, axis=1)[:, -2:]) if is_exclusive else np.abs(logits)
    return max(float(np.median(leads)), 1e-6)


def with_say(contest: Contest, trial: Trial, say: float) -> Trial:
    """Set the say. A regression also starts from least squares, since its units may be anything."""
    evidence, trunk = trial.evidence, contest.trunk
    if trunk.patch.task == "regression" and evidence:
        rows = contest.fitted
        left = contest.labels[rows] - say * trunk.values([trunk.logits])[trunk.logits][rows]
        features = (with_ones(evidence.values[rows]) @ evidence.presentation).astype(np.float64)
        ridge = np.diag([*[1e-4 * len(features.T)] * (len(features.T) - 1), 0])
        fitted = np.linalg.solve(features.T @ features + ridge, features.T @ left)
        trial = trial.starting_from(evidence.presentation @ fitted)
    return replace(trial, say=say)


class Choice(NamedTuple):
    scout: Result
    # Whether the rows cannot be used to judge the choice, because the host seems to know them.
    is_memorised: bool


def choose_say(contest: Contest, alone: Result, host: Fit) -> Choice:
    task, count = contest.trunk.patch.task, len(contest.sample)
    # A few rows cannot show that rules are perfect, so they count as leaving a little more.
    left = contest.share_left(alone) + 5 / count / contest.chance_loss()
    host_errors, rule_errors = contest.error_rate(host), contest.error_rate(alone.overall)
    is_flawless = task != "regression" and not rule_errors
    weights = sum(prod(tensor.dims) for tensor in contest.trunk.graph.stored.values())
    is_suspect = (
        task != "regression"
        and left < _MOST_LEFT
        and weights > len(contest.labels) / 2
        and host_errors <= rule_errors / 4
        and (is_flawless or rule_errors * count >= _TELLING_ERRORS)
    )
    allowed = 0.0 if is_flawless else max(host_errors, _ALLOWANCE * (1 - left / _MOST_LEFT))
    floor = _LEAD * left / _typical_lead(host.logits, task == "multiclass")
    results: list[Result] = []
    for say in [contest.settings.say] if contest.settings.say else SAYS:
        result = contest.run(with_say(contest, alone.trial, say), f"Trying a say of {say:g}")
        is_better = all(result.overall.loss < earlier.overall.loss for earlier in results)
        is_cheap = contest.error_rate(result.overall) <= allowed
        if not (is_better or (say >= floor and is_cheap and (is_suspect or is_flawless))):
            break
        results.append(result)
    return Choice(results[-1], is_suspect and contest.error_rate(results[-1].overall) <= allowed)
