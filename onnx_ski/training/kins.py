"""Fine-tunes a patch: its new weights and the host's say, and on request the host's own weights."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from onnx_ski.errors import TrainingError
from onnx_ski.lowering.emitter import Array
from onnx_ski.rules.verdicts import ruled_out
from onnx_ski.runtime.dataset import Batch
from onnx_ski.runtime.probes import crisp_probe
from onnx_ski.surgery.patch import Learned, Patch
from onnx_ski.surgery.record import Calibration
from onnx_ski.training.calibration import SOFTNESS, Differences
from onnx_ski.training.contest import Contest, Result
from onnx_ski.training.engine import NoEngine
from onnx_ski.training.losses import label_matrix
from onnx_ski.training.objective import Trunk
from onnx_ski.training.readout import class_prior
from onnx_ski.training.say import choose_say, with_say
from onnx_ski.training.settings import Scope, Settings
from onnx_ski.training.trials import Trial, gather_evidence
from onnx_ski.training.weights import weights_to_train

log = logging.getLogger("onnx_ski")

_DROPOUT = 0.2
# The penalty on the squares of new weights, against the loss summed over all rows.
_RIDGE, _STRICTER = 0.3, 100
# A host that is still learning needs this much say for its gradients to count.
_LEAST_SAY_IN_TRAINING = 0.3


@dataclass(frozen=True)
class Outcome:
    patch: Patch
    engine: str
    epochs: int


def finetune_patch(
    patch: Patch, rows: Batch, labels: Array, scope: Scope, settings: Settings
) -> Outcome:
    host_weights = weights_to_train(patch, scope)
    if not host_weights and not patch.offered:
        raise TrainingError(
            f"{patch.graph.model.name} has no learned rules to train. Inject some, or train the "
            "model's own weights with --train head or --train all."
        )
    open_rows = _undecided(patch, rows, labels)
    trunk = Trunk(patch, rows.part(open_rows), settings.device)
    contest = Contest(trunk, labels[open_rows], settings)
    bare = Trial(contest.trunk, None, host_weights, dropout=settings.dropout or 0.0)
    plain = None
    if host_weights and not patch.choices.paper:
        plain = contest.run(bare, "Training without rules")
    winner = _with_rules(contest, bare, plain) if patch.offered else plain
    learned: Learned | None = None
    if winner is not None:
        learned, host = winner.trial.parameters(contest.finish(winner))
    if learned is None and patch.offered:
        log.warning("The learned rules did not help on held-back rows, so they get no weight.")
        empty = {join.role: np.zeros((1, join.units), np.float32) for join in patch.joins}
        learned = Learned(Calibration([]), empty, numbers=patch.parameters.numbers)
    if winner is None:
        return Outcome(patch.updated(learned, {}), "ort", 0)
    return Outcome(patch.updated(learned, host), winner.run.engine.name, len(winner.run.rates))


def _undecided(patch: Patch, rows: Batch, labels: Array) -> Array | slice:
    """Pick the rows whose answer the guarantees leave open. The others would only mislead."""
    theory, is_settled = patch.theory, np.zeros(len(labels), bool)
    guarantees = theory.of_kind("always", "never")
    if guarantees and patch.task == "regression":
        is_settled = (
            crisp_probe(patch, [rule.holds for rule in guarantees]).read(rows.feeds).any(axis=1)
        )
    elif guarantees and patch.task != "multilabel":
        touched, barred = ruled_out(
            theory, theory.place(patch.classes, guarantees), patch.classes.count
        )
        truths = crisp_probe(patch, [*barred, touched]).read(rows.feeds)
        is_lost = truths[np.arange(len(labels)), labels]
        is_settled = truths[:, -1] & (is_lost | ((~truths[:, :-1]).sum(axis=1) == 1))
    return np.flatnonzero(~is_settled) if 0 < is_settled.sum() < len(labels) - 10 else slice(None)


def _with_rules(contest: Contest, bare: Trial, plain: Result | None) -> Result | None:
    """Train with the rules, and fall back on `plain`, or on the host as it is, if they do harm."""
    patch, start = contest.trunk.patch, contest.trunk.patch.parameters
    if start.calibration and not start.calibration.kept:
        start = replace(patch.updated(None, {}).parameters, numbers=start.numbers)
    differences = Differences(patch, contest.trunk.rows.feeds)
    units = differences.units(start.numbers)
    trial = replace(bare, ridge=_RIDGE / len(contest.labels))
    host_held, host_overall = contest.untrained(Trial(contest.trunk, None, []))
    is_resumed = start.is_trained
    if is_resumed or patch.choices.paper:
        scales = [] if is_resumed else differences.scales(SOFTNESS[0])
        evidence = gather_evidence(contest.trunk, start, scales, units)
        trial = replace(trial, evidence=evidence, say=contest.settings.say or start.say)
        result = _trained(contest, trial, may_stay=is_resumed)
        # On rows that the host has memorised, "no weight" would wrongly beat an earlier choice.
        is_settled = (
            patch.choices.paper or patch.host_trained or contest.error_rate(host_overall) < 0.01
        )
    else:
        options = dict.fromkeys(tuple(differences.scales(softness)) for softness in SOFTNESS)
        alone = [_alone(contest, trial, start, list(scales), units) for scales in options]
        best = min(alone, key=lambda result: result.run.held.loss)
        scout, is_settled = choose_say(contest, best, host_overall, contest.settings.say)
        result = _from_scout(contest, trial, scout, is_settled)
    if is_settled:
        return result
    if plain:
        return result if contest.is_no_worse(result.run.held, plain.run.held) else plain
    is_worthwhile = contest.is_worthwhile(result.overall, host_overall)
    return result if is_worthwhile and contest.is_no_worse(result.run.held, host_held) else None


def _from_scout(contest: Contest, trial: Trial, scout: Result, is_memorised: bool) -> Result:
    """Train in full with what the scouts found."""
    if is_memorised and contest.settings.dropout is None:
        # Dropout makes a host err on its own rows, and so leaves the rules something to learn.
        trial = replace(trial, dropout=_DROPOUT)
    if not is_memorised:
        stricter = contest.run(
            replace(scout.trial, ridge=_STRICTER * trial.ridge), "Trying smaller weights"
        )
        scout = min(scout, stricter, key=lambda result: result.run.held.loss)
    say = scout.trial.say
    if trial.host_weights and contest.settings.say is None:
        say = max(say, _LEAST_SAY_IN_TRAINING)
    trial = replace(trial, evidence=scout.trial.evidence, say=say, ridge=scout.trial.ridge)
    result = _trained(contest, trial, may_stay=False)
    return (
        result
        if trial.host_weights or contest.is_no_worse(result.run.held, scout.run.held)
        else scout
    )


def _alone(
    contest: Contest, trial: Trial, start: Learned, scales: list[float], units: Array
) -> Result:
    """See how well the rules predict with no host at all."""
    patch, evidence = contest.trunk.patch, gather_evidence(contest.trunk, start, scales, units)
    scout = Trial(
        contest.trunk, evidence, [], ridge=trial.ridge, joins_hidden=False, trains_numbers=False
    )
    if patch.task != "regression":
        truths, rows = patch.truths(evidence.start.calibration), contest.fitted
        labels = label_matrix(patch, contest.labels[rows])
        scout = scout.starting_from(class_prior(patch, truths, evidence.values[rows], labels))
    return contest.run(with_say(contest, scout, 0.0), "Trying the rules alone")


def _trained(contest: Contest, trial: Trial, may_stay: bool) -> Result:
    try:
        return contest.run(trial, "Training", may_stay)
    except NoEngine as error:
        roles = [join.role for join in contest.trunk.patch.joins]
        if (
            trial.host_weights
            or roles != ["hidden", "output"]
            or contest.settings.engine != "auto"
            or may_stay
        ):
            raise
        result = contest.run(replace(trial, joins_hidden=False, dropout=0.0), "Training")
        log.warning("Only the output layer's new weights were trained, because %s", error)
        return result
