"""Runs trials on the same rows, and judges between them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnx_ski.lowering.emitter import Array
from onnx_ski.training.loop import Fit, Run, Trainer, hold_back, shuffled
from onnx_ski.training.losses import label_matrix, supervised
from onnx_ski.training.objective import Trunk
from onnx_ski.training.settings import Settings
from onnx_ski.training.trials import Trial

# A scout's epochs, and the rows on which trials are compared, stop growing with the data here.
_ENOUGH_ROWS = 20_000


@dataclass(frozen=True)
class Result:
    trial: Trial
    trainer: Trainer
    run: Run
    # The rows that `overall` is measured on, held back or not.
    sample: Array

    @cached_property
    def overall(self) -> Fit:
        return Fit(*self.run.engine.evaluate(self.sample))


class Contest:
    def __init__(self, trunk: Trunk, labels: Array, settings: Settings) -> None:
        self.trunk, self.labels, self.settings = trunk, labels, settings
        self.loss = supervised(trunk.patch, labels, settings)
        self.fitted, self.held = hold_back(labels, settings.seed)
        self.sample = np.random.default_rng(settings.seed).permutation(len(labels))[:_ENOUGH_ROWS]

    def run(self, trial: Trial, title: str, may_stay: bool = False) -> Result:
        settings, is_scout = self.settings, trial.is_scout
        if is_scout:
            settings = replace(settings, epochs=None, learning_rate=None, batch_size=None)
        draw = shuffled(self.fitted, _ENOUGH_ROWS if is_scout else None)
        trainer = Trainer(trial.objective(self.loss, settings), settings, draw, title, is_scout)
        return Result(trial, trainer, trainer.search(self.held, may_stay), self.sample)

    def untrained(self, trial: Trial) -> tuple[Fit, Fit]:
        """Measure a trial as it starts, on the held-back rows and overall."""
        measured = trial.objective(self.loss, self.settings).measure(
            np.concatenate([self.held, self.sample])
        )
        held, overall = zip(*(np.split(values, [len(self.held)]) for values in measured))
        return Fit(*held), Fit(*overall)

    def finish(self, result: Result) -> dict[str, Array]:
        """Train the winner again with the held-back rows included, unless there are plenty without."""
        if len(self.labels) > _ENOUGH_ROWS or result.trainer.is_heavy:
            return result.run.weights
        result.trainer.title = "Training on all rows"
        # Two slow epochs at the end settle the noise that picking the best epoch used to hide.
        rates = result.run.rates + [
            rate / slower for rate in result.run.rates[-1:] for slower in (4, 16)
        ]
        return result.trainer.repeat(shuffled(np.arange(len(self.labels))), rates, self.held)

    def mistakes(self, fit: Fit, rows: Array) -> Array:
        """Give each row's share of wrong answers, which for a regression is its loss."""
        task, labels = self.trunk.patch.task, self.labels[rows]
        if task == "regression":
            return fit.losses
        if task == "multiclass":
            return fit.logits.argmax(axis=1) != labels  # type: ignore[no-any-return]
        return ((fit.logits > 0) != labels.reshape(len(labels), -1)).mean(axis=1)  # type: ignore[no-any-return]

    def error_rate(self, overall: Fit) -> float:
        return float(self.mistakes(overall, self.sample).mean())

    def chance_loss(self) -> float:
        """The loss of the best answer that ignores the row."""
        if self.trunk.patch.task == "regression":
            return 1.0
        shares = label_matrix(self.trunk.patch, self.labels).mean(axis=0)
        if self.trunk.patch.task == "multilabel":
            shares = np.concatenate([shares, 1 - shares])
        return max(float(-(shares * np.log(shares.clip(1e-12))).sum()), 1e-6)

    def is_no_worse(self, new: Fit, old: Fit) -> bool:
        """Whether the held-back rows, allowing for chance, show no harm in going from old to new."""
        change = new.losses.astype(np.float64) - old.losses
        errors = self.mistakes(new, self.held).astype(float) - self.mistakes(old, self.held)
        error = change.std() / len(change) ** 0.5
        return bool(change.mean() <= 0 or (change.mean() <= error and errors.sum() <= 0))

    def is_worthwhile(self, new: Fit, old: Fit) -> bool:
        """Whether a change clearly helps, or else puts hardly any row wrong.

        Weights fitted to noise put a few more rows right than wrong, and then lose on new rows.
        """
        gains = self.mistakes(old, self.sample).astype(float) - self.mistakes(new, self.sample)
        is_clear = gains.sum() > 3 * (gains**2).sum() ** 0.5 or new.loss < old.loss - 0.005
        return bool(gains.sum() >= 0 and (is_clear or (gains < 0).sum() <= 2))
