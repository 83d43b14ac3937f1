"""The one loop of gradient descent: a falling learning rate, and early stopping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
        # A pretrained backbone needs small steps, and cannot afford many.
        is_heavy = objective.is_heavy
        self.rate = options.get("learning_rate") or (3e-5 if is_heavy and trains_host else 1e-3)
        usual = 32 if is_heavy else int(np.clip(rows // 200, 32, 256))
        self.batch = min(options.get("batch_size") or usual, rows)
        steps = math.ceil(rows / self.batch)
        # Few rows make short epochs, so patience is also counted in steps.
        self.patience = 3 if is_heavy else max(9, math.ceil(300 / steps))
        # A host's own layers can learn slowly, across plateaus, so they may stall for as long as
        # they have been improving.
        self.is_patient = trains_host and not is_heavy
        most = max(300 if self.is_patient else 100, math.ceil(3000 / steps))
        self.epochs = 20 if is_heavy else most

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
        if not loss <= 1e3 * (1 + first):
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
        best, waited, patience = (
            Run({}, [], first, float(losses.mean()), first, math.inf, engine),
            0,
            self.patience,
        )
        while len(rates) < self.epochs and waited < patience and best.loss > enough:
            rates.append(rate)
            self._epoch(engine, random, draw, rate)
            now, logits = engine.evaluate(watched)
            loss = float(now.mean(dtype=np.float64))
            self._watch(title, loss, float(losses.mean()), len(rates), self.epochs)
            waited = 0 if loss < best.loss * 0.999 - 1e-6 else waited + 1
            if loss < best.loss:
                best = Run(
                    engine.weights(), list(rates), first, best.first_loss, logits, loss, engine
                )
            if self.is_patient:
                patience = max(patience, len(rates) - waited)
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
