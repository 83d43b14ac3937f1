"""The one loop of gradient descent: a falling learning rate, and early stopping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import TrainingError
from onnx_ski.options import Descent
from onnx_ski.training.engine import Engine, start_engine
from onnx_ski.training.objective import NOISE_ROWS, Objective

# Gives the rows of one epoch, in order.
Draw = Callable[[np.random.Generator], Array]
# With this many rows, the few that were held back are not worth a second run.
_PLENTY = 40_000
# An epoch has about this many steps, so that its time grows slowly with the rows. A batch stays
# large enough for a steady gradient, and small enough for many steps.
_STEPS, _BATCHES = 200, (32, 256)
# A loss must fall by this share to count as progress. Where rows can be split cleanly it creeps
# down for ever.
_PROGRESS = 0.001
# A loss this many times the first will not come back.
_DIVERGED = 1e3


class Pace(NamedTuple):
    rate: float
    # How many epochs the loss may stall for, and how many there may be in all.
    patience: int
    epochs: int
    # Few rows make short epochs, so both are also counted in epochs of at least this many steps.
    least_steps: int


_NEW_WEIGHTS = Pace(1e-3, 9, 100, 30)
# A host's own layers can learn slowly, across plateaus.
_HOST = _NEW_WEIGHTS._replace(epochs=300)
# A pretrained backbone needs small steps, and cannot afford many.
_BACKBONE = Pace(3e-5, 3, 20, 0)


@dataclass(frozen=True)
class Run:
    weights: dict[str, Array]
    # The learning rate of each epoch that led to them.
    rates: list[float]
    # The logits and the loss on the rows that were watched, at the start and at the end.
    first: Array
    first_loss: float
    logits: Array
    loss: float
    engine: Engine


def shuffled(rows: Array) -> Draw:
    return lambda random: random.permutation(rows)


def mean_loss(engine: Engine, rows: Array) -> float:
    return float(engine.evaluate(rows)[0].mean(dtype=np.float64))


class Trainer:
    """`rows` is about how many an epoch has."""

    def __init__(
        self, objective: Objective, options: Descent, rows: int, trains_host: bool
    ) -> None:
        self.objective, self.options, self.rows = objective, options, rows
        pace = _BACKBONE if objective.is_heavy else _HOST if trains_host else _NEW_WEIGHTS
        self.rate = options.get("learning_rate") or (pace if trains_host else _NEW_WEIGHTS).rate
        usual = _BATCHES[0] if objective.is_heavy else int(np.clip(rows // _STEPS, *_BATCHES))
        self.batch = min(options.get("batch_size") or usual, rows)
        stretch = max(1.0, pace.least_steps / math.ceil(rows / self.batch))
        self.patience, self.epochs = round(pace.patience * stretch), round(pace.epochs * stretch)
        # On a plateau, a host may stall for as long as it has been improving.
        self.is_patient = pace is _HOST

    def _start(self, weights: dict[str, Array] | None) -> tuple[Engine, np.random.Generator]:
        engine = start_engine(self.objective, self.batch, self.options)
        if weights:
            engine.restore(self.objective.weights() | weights)
        return engine, np.random.default_rng(self.options.get("seed", 0))

    def _epoch(self, engine: Engine, random: np.random.Generator, draw: Draw, rate: float) -> None:
        order = draw(random)
        batches = np.resize(order, (math.ceil(len(order) / self.batch), self.batch))
        for rows, noise in zip(batches, random.integers(1, NOISE_ROWS, batches.shape)):
            engine.step(rows, noise, rate)

    def _watch(self, title: str, loss: float, first: float, epoch: int, epochs: int) -> None:
        if not loss <= _DIVERGED * (1 + first):
            raise TrainingError(
                f"the loss diverged in epoch {epoch}, to {loss:.3g}. Lower --learning-rate, "
                "and look for extreme values in the data."
            )
        if progress := self.options.get("progress"):
            progress(title, epoch, epochs, loss)

    def search(
        self,
        title: str,
        draw: Draw,
        watched: Array,
        start: dict[str, Array] | None = None,
        enough: float = -math.inf,
    ) -> Run:
        """Give the best epoch, once the loss on `watched` rows is `enough` or stops falling."""
        if epochs := self.options.get("epochs"):
            return self.repeat(title, draw, watched, [self.rate] * epochs, start)
        (engine, random), rate, rates = self._start(start), self.rate, list[float]()
        losses, first = engine.evaluate(watched)
        best = Run({}, [], first, float(losses.mean()), first, math.inf, engine)
        waited = 0
        patience = self.patience
        while len(rates) < self.epochs and waited < patience and best.loss > enough:
            rates.append(rate)
            self._epoch(engine, random, draw, rate)
            now, logits = engine.evaluate(watched)
            loss = float(now.mean(dtype=np.float64))
            self._watch(title, loss, float(losses.mean()), len(rates), self.epochs)
            waited = 0 if loss + _PROGRESS * (loss + _PROGRESS) < best.loss else waited + 1
            if loss < best.loss:
                best = Run(
                    engine.weights(), list(rates), first, best.first_loss, logits, loss, engine
                )
            if self.is_patient:
                patience = max(patience, len(rates) - waited)
            # A rate that is too high also stalls, so it is halved twice before training gives up.
            if waited and waited % math.ceil(patience / 3) == 0:
                rate /= 2
        engine.restore(best.weights)
        return best

    def repeat(
        self,
        title: str,
        draw: Draw,
        watched: Array,
        rates: Sequence[float],
        start: dict[str, Array] | None = None,
    ) -> Run:
        """Train on a given schedule."""
        engine, random = self._start(start)
        losses, first = engine.evaluate(watched)
        for epoch, rate in enumerate(rates, 1):
            self._epoch(engine, random, draw, rate)
            now, logits = engine.evaluate(watched)
            self._watch(title, float(now.mean()), float(losses.mean()), epoch, len(rates))
        return Run(
            engine.weights(),
            list(rates),
            first,
            float(losses.mean()),
            logits,
            float(now.mean(dtype=np.float64)),
            engine,
        )

    def settled(self, rates: list[float]) -> list[float]:
        """Two slow epochs at the end settle the noise that picking the best epoch hides."""
        return rates if self.options.get("epochs") else [*rates, rates[-1] / 4, rates[-1] / 16]

    def finish(
        self, found: Run, draw: Draw, rows: Array, start: dict[str, Array] | None = None
    ) -> Run:
        """Train again with the held-back rows too, unless that is too dear or does worse."""
        if self.rows > _PLENTY or self.objective.is_heavy:
            return found
        again = self.repeat("Training on all rows", draw, rows, self.settled(found.rates), start)
        return again if again.loss <= mean_loss(found.engine, rows) else found
