"""Runs trials on the same rows, and judges between them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnx_ski.graph.emitter import Array
from onnx_ski.training.engine import Engine
from onnx_ski.training.loop import Draw, Fit, Run, Trainer, hold_back, shuffled
from onnx_ski.training.losses import Loss, label_matrix, supervised
from onnx_ski.training.objective import Trunk
from onnx_ski.training.settings import Settings
from onnx_ski.training.trials import Trial

# A scout's epochs, and the rows on which trials are compared, stop growing with the data here.
_ENOUGH_ROWS = 20_000


class Lessons(NamedTuple):
    """A way to draw epochs from labelled rows and others, and which of the others to hold back."""

    draw: Callable[[Array], Draw]
    held: Array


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
    """The trunk's first rows have `labels`. Any after them are there for `loss` and `lessons`."""

    def __init__(
        self,
        trunk: Trunk,
        labels: Array,
        settings: Settings,
        loss: Loss | None = None,
        lessons: Lessons | None = None,
    ) -> None:
        self.trunk, self.labels, self.settings = trunk, labels, settings
        self.loss = loss or supervised(trunk.patch, labels, settings)
        self.fitted, self.held = hold_back(labels, settings.seed)
        self._draw = lessons.draw if lessons else shuffled
        self.held = np.concatenate([self.held, lessons.held]) if lessons else self.held
        self.sample = np.random.default_rng(settings.seed).permutation(len(labels))[:_ENOUGH_ROWS]

    def _trainer(self, trial: Trial, title: str) -> Trainer:
        settings, is_scout = self.settings, trial.is_scout
        if is_scout:
            settings = replace(settings, epochs=None, learning_rate=None, batch_size=None)
        draw = shuffled(self.fitted, _ENOUGH_ROWS) if is_scout else self._draw(self.fitted)
        objective = trial.objective(self.loss, settings)
        return Trainer(objective, settings, draw, title, is_scout, bool(trial.host_weights))

    def run(self, trial: Trial, title: str, may_stay: bool = False) -> Result:
        trainer = self._trainer(trial, title)
        results = [Result(trial, trainer, trainer.search(self.held, may_stay), self.sample)]
        if not trial.host_weights or self.settings.learning_rate or trainer.is_heavy:
            return results[0]
        # The usual rate can shake a converged host out of its minimum.
        start = Fit(*trainer.objective.measure(self.sample))
        while len(results) < 3 and results[-1].overall.loss >= start.loss:
            trainer.rate /= 10
            results.append(Result(trial, trainer, trainer.search(self.held, may_stay), self.sample))
        return min(results, key=lambda result: result.overall.loss)

    def as_it_starts(self, scout: Trial) -> Result:
        trainer = self._trainer(scout, "")
        trainer.epochs = 0
        return Result(scout, trainer, trainer.search(self.held), self.sample)

    def untrained(self, say: float = 1.0) -> tuple[Fit, Fit]:
        """Measure the host with no learned rules, on the held-back rows and overall."""
        objective = Trial(self.trunk, None, [], say).objective(self.loss, self.settings)
        return Fit(*objective.measure(self.held)), Fit(*objective.measure(self.sample))

    def on_all_rows(self, result: Result) -> Engine:
        """Repeat a run with the held-back rows included."""
        # Two slow epochs at the end settle the noise that picking the best epoch used to hide.
        rates = result.run.rates + [
            rate / slower for rate in result.run.rates[-1:] for slower in (4, 16)
        ]
        rows = np.arange(len(self.labels))
        draw = shuffled(rows, _ENOUGH_ROWS) if result.trial.is_scout else self._draw(rows)
        result.trainer.title = "Training on all rows"
        return result.trainer.repeat(draw, rates, self.held)

    def finish(self, result: Result) -> dict[str, Array]:
        """Give the winner's weights, from all rows unless the others are plenty."""
        if max(len(self.labels), result.trainer.rows) > 2 * _ENOUGH_ROWS or result.trainer.is_heavy:
            return result.run.weights
        engine = self.on_all_rows(result)
        is_better = Fit(*engine.evaluate(self.sample)).loss <= result.overall.loss
        return engine.weights() if is_better else result.run.weights

    def mistakes(self, fit: Fit, rows: Array) -> Array:
        """Give each row's share of wrong answers, which for a regression is its loss."""
        task, labels = self.trunk.patch.task, self.labels[rows]
        if task == "regression":
            return fit.losses
        if task == "multiclass":
            return fit.logits.argmax(axis=1) != labels
        return ((fit.logits > 0) != labels.reshape(len(labels), -1)).mean(axis=1)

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
        """Whether the held-back rows, allowing for chance, show no harm in the change."""
        change = new.losses.astype(np.float64) - old.losses
        errors = self.mistakes(new, self.held).astype(float) - self.mistakes(old, self.held)
        error = change.std() / len(change) ** 0.5
        return bool(change.mean() <= 0 or (change.mean() <= error and errors.sum() <= 0))

    def share_left(self, result: Result) -> float:
        """The held-back loss, as a share of the loss of guessing."""
        return result.run.held.loss / self.chance_loss()

    def _gains(self, new: Fit, old: Fit) -> Array:
        return self.mistakes(old, self.sample).astype(float) - self.mistakes(new, self.sample)

    def clearly_helps(self, result: Result, host: Fit) -> bool:
        """Weights fitted to noise put a few more rows right than wrong, and then lose on new rows.

        So either many more are put right, or the held-back loss falls by more than chance, and by
        more than the lower say alone would make it fall.
        """
        gains = self._gains(result.overall, host)
        if gains.sum() > 3 * (gains**2).sum() ** 0.5:
            return True
        rescaled = [self.untrained(say)[0] for say in {1.0, result.trial.say}]
        falls = min(rescaled, key=lambda fit: fit.loss).losses - result.run.held.losses
        return bool(
            gains.sum() >= 0 and falls.mean() > max(0.003, 2 * falls.std() / len(falls) ** 0.5)
        )

    def is_harmless(self, new: Fit, old: Fit) -> bool:
        """Whether a change lowers the loss and puts hardly any row wrong."""
        gains = self._gains(new, old)
        return bool(new.loss < old.loss and gains.sum() >= 0 and (gains < 0).sum() <= 2)
