"""Chooses how much say the host keeps beside its rules.

Held-back rows cannot choose it if the host has memorised them, because there it is never wrong.
So the say falls for as long as the loss does and then, if the host looks too good to be true, for
as long as very few rows change. Should the host really be that good, those rows are all it loses.
"""

from dataclasses import replace
from math import prod

import numpy as np

from onnx_ski.lowering.emitter import Array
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
# Losses closer than this are a tie.
_TIE = 0.002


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


def choose_say(
    contest: Contest, alone: Result, host: Fit, fixed: float | None
) -> tuple[Result, bool]:
    """Give the scout with the chosen say, and whether the host seems to have memorised the rows."""
    task = contest.trunk.patch.task
    # A few rows cannot show that rules are perfect, so they count as leaving a little more.
    left = (alone.run.held.loss + 5 / len(contest.labels)) / contest.chance_loss()
    host_errors = contest.error_rate(host)
    is_suspect = task != "regression" and host_errors <= contest.error_rate(alone.overall) / 4
    can_memorise = (
        sum(prod(t.dims) for t in contest.trunk.graph.stored.values()) > len(contest.labels) / 2
    )
    is_suspect = is_suspect and can_memorise and left < _MOST_LEFT
    allowed = max(host_errors, _ALLOWANCE * (1 - left / _MOST_LEFT))
    floor = _LEAD * left / _typical_lead(host.logits, task == "multiclass")
    results: list[Result] = []
    for say in [fixed] if fixed else SAYS:
        result = contest.run(with_say(contest, alone.trial, say), f"Trying a say of {say:g}")
        if results:
            lowest = min(earlier.overall.loss for earlier in results)
            is_tie = result.overall.loss <= lowest + _TIE
            is_cheap = is_suspect and contest.error_rate(result.overall) <= allowed
            may_fall = task != "regression" and say >= floor and (is_tie or is_cheap)
            if not (result.overall.loss < lowest or may_fall):
                break
        results.append(result)
    is_cheap = contest.error_rate(results[-1].overall) <= allowed
    return results[-1], bool(is_suspect and is_cheap)
