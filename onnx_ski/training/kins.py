"""Fine-tunes a patch: its new weights and the host's say, and on request the host's own weights."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from onnx_ski.data.batch import Batch
from onnx_ski.errors import DataError, TrainingError, listing
from onnx_ski.graph.emitter import Array
from onnx_ski.language.verdicts import ruled_out
from onnx_ski.patch.patch import Learned, Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.patch.record import Calibration
from onnx_ski.training.calibration import SOFTNESS, Differences
from onnx_ski.training.contest import Contest, Result
from onnx_ski.training.engine import NoEngine
from onnx_ski.training.losses import label_matrix, sparing, supervised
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
# Rules that leave more than this share of the loss of guessing must prove their worth.
_INFORMATIVE = 0.9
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
    loss = supervised(patch, labels[open_rows], settings)
    if (
        labels.ndim == 1
        and (absent := np.bincount(labels, minlength=patch.classes.count) == 0).any()
    ):
        names = listing(np.array(patch.classes.names)[absent])
        if absent.sum() == len(absent) - 1:
            raise DataError(
                f"the data have one class only, and none of {names}. Add rows of another."
            )
        log.warning(
            "The data have no row of %s, so check on other rows that it is still answered.", names
        )
        loss = loss if host_weights else sparing(loss, absent)
    contest = Contest(trunk, labels[open_rows], settings, loss)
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
        is_settled |= crisp_probe(patch, [r.holds for r in guarantees]).read(rows.feeds).any(axis=1)
    elif guarantees and patch.task != "multilabel":
        touched, barred = ruled_out(
            theory, theory.place(patch.classes, guarantees), patch.classes.count
        )
        truths = crisp_probe(patch, [*barred, touched]).read(rows.feeds)
        is_lost = truths[np.arange(len(labels)), labels]
        is_settled = truths[:, -1] & (is_lost | ((~truths[:, :-1]).sum(axis=1) == 1))
    return np.flatnonzero(~is_settled) if 0 < is_settled.sum() < len(labels) - 10 else slice(None)


def _with_rules(contest: Contest, bare: Trial, plain: Result | None) -> Result | None:
    """Train with the rules, and fall back on `plain`, or on the host as it is, unless they help."""
    patch, start = contest.trunk.patch, contest.trunk.patch.parameters
    if start.calibration and not start.calibration.kept:
        start = replace(patch.updated(None, {}).parameters, numbers=start.numbers)
    differences = Differences(patch, contest.trunk.rows.feeds)
    units = differences.units(start.numbers)
    trial = replace(bare, ridge=_RIDGE / len(contest.labels))
    host_held, host = contest.untrained()
    if host.loss > 3 * contest.chance_loss() and not trial.host_weights:
        log.warning(
            "The host's loss on these data is far above that of guessing. If its inputs are scaled "
            "outside it, declare that with standardised(…), or the result will not fit them."
        )
    if start.is_trained or patch.choices.paper:
        evidence = gather_evidence(contest.trunk, start, differences.scales(SOFTNESS[0]), units)
        trial = replace(trial, evidence=evidence, say=contest.settings.say or start.say)
        results, is_informative = [_trained(contest, trial, may_stay=start.is_trained)], True
        # On rows that the host has memorised, "no weight" would wrongly undo an earlier choice.
        is_settled = patch.choices.paper or patch.host_trained or contest.error_rate(host) < 0.01
    else:
        options = dict.fromkeys(tuple(differences.scales(softness)) for softness in SOFTNESS)
        alone = min(
            (_alone(contest, trial, start, list(scales), units) for scales in options),
            key=_held_loss,
        )
        alone = _leaner(contest, trial, start, alone, units)
        scout, is_settled = choose_say(contest, alone, host)
        results = _in_full(contest, trial, scout, is_settled)
        is_informative = contest.share_left(alone) < _INFORMATIVE
    if is_settled:
        return results[0]

    def is_acceptable(result: Result) -> bool:
        if plain:
            return result.overall.loss < host.loss and contest.is_no_worse(
                result.run.held, plain.run.held
            )
        is_proven = contest.clearly_helps(result, host) and contest.is_no_worse(
            result.run.held, host_held
        )
        return is_proven or (is_informative and contest.is_harmless(result.overall, host))

    may_nudge = is_informative and not (plain or start.is_trained)
    candidates = chain(results, _nudges(contest, results[0].trial) if may_nudge else ())
    return next(filter(is_acceptable, candidates), plain)


def _nudges(contest: Contest, trial: Trial) -> Iterator[Result]:
    """Last resorts: ever shorter steps from the host toward a cautious fit on all rows."""
    ridge = _STRICTER * _RIDGE / len(contest.labels)
    scout = Trial(
        contest.trunk, trial.evidence, [], ridge=ridge, joins_hidden=False, trains_numbers=False
    ).starting_from(None)
    fitted, _ = scout.parameters(
        contest.on_all_rows(contest.run(scout, "Trying smaller weights")).weights()
    )
    for share in (1, 1 / 4, 1 / 16) if fitted else ():
        yield contest.as_it_starts(scout.starting_from(share * fitted.weights["output"]))  # type: ignore[union-attr]


def _held_loss(result: Result) -> float:
    return result.run.held.loss


def _in_full(contest: Contest, trial: Trial, scout: Result, is_memorised: bool) -> list[Result]:
    """Train in full with what the scouts found, and give the candidates, the best first."""
    scouts, settings = [scout], contest.settings
    if not is_memorised:
        # The cautious way: start from the host as it is, and let only strong evidence move it.
        gentle = replace(scout.trial, ridge=_STRICTER * trial.ridge, say=settings.say or 1.0)
        scouts.append(contest.run(gentle.starting_from(None), "Trying smaller weights"))
        scouts.sort(key=_held_loss)
    elif settings.dropout is None:
        # Dropout makes a host err on its own rows, and so leaves the rules something to learn.
        trial = replace(trial, dropout=_DROPOUT)
    best = scouts[0].trial
    say = (
        max(best.say, _LEAST_SAY_IN_TRAINING)
        if trial.host_weights and not settings.say
        else best.say
    )
    full = _trained(
        contest, replace(trial, evidence=best.evidence, say=say, ridge=best.ridge), may_stay=False
    )
    if trial.host_weights:
        return [full]
    return [full, *scouts] if contest.is_no_worse(full.run.held, scouts[0].run.held) else scouts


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


def _leaner(contest: Contest, trial: Trial, start: Learned, alone: Result, units: Array) -> Result:
    """Drop the goals' truths if the classes' own already get every row right."""
    classes = [index for index, truth in enumerate(contest.trunk.patch.offered) if truth.label]
    calibration = alone.trial.evidence and alone.trial.evidence.start.calibration
    if contest.error_rate(alone.overall) or not classes or not calibration:
        return alone
    weights = {role: columns[[*classes, -1]] for role, columns in start.weights.items()}
    start = replace(start, calibration=replace(calibration, kept=classes), weights=weights)
    lean = _alone(contest, trial, start, calibration.scales, units)
    return alone if contest.error_rate(lean.overall) else lean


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
