"""The one training loop: held-back rows, a falling learning rate, and early stopping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_ski.errors import DataError, TrainingError, counted
from onnx_ski.graph.emitter import Array
from onnx_ski.training.engine import Engine, start_engine
from onnx_ski.training.objective import NOISE_ROWS, Objective
from onnx_ski.training.settings import Settings

_HELD_SHARE, _MOST_HELD, _FEWEST_ROWS = 0.2, 10_000, 5
_HEAVY_WEIGHTS = 1_000_000

# Gives the rows of one epoch, in order.
Draw = Callable[[np.random.Generator], Array]


class Fit(NamedTuple):
    """How a model does on some rows."""

    losses: Array
    logits: Array

    @property
    def loss(self) -> float:
        return float(self.losses.mean(dtype=np.float64))


@dataclass(frozen=True)
class Run:
    """The best epoch of one training run."""

    weights: dict[str, Array]
    # The learning rate of each epoch up to it.
    rates: list[float]
    held: Fit
    engine: Engine


def hold_back(labels: Array, seed: int) -> tuple[Array, Array]:
    """Split the rows, giving the held-back part its share of each class and no class's only row."""
    count = len(labels)
    if count < _FEWEST_ROWS:
        raise DataError(
            f"training needs at least {_FEWEST_ROWS} rows, and has {counted(count, 'row')}."
        )
    order = np.random.default_rng(seed).permutation(count)
    order = order[np.argsort(labels[order], kind="stable")] if labels.ndim == 1 else order
    stride = max(round(1 / _HELD_SHARE), count // _MOST_HELD)
    is_held = np.zeros(count, bool)
    is_held[order[stride - 1 :: stride]] = True
    if labels.ndim == 1 and (shared := is_held & (np.bincount(labels)[labels] > 1)).any():
        is_held = shared
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def shuffled(rows: Array, most: int | None = None) -> Draw:
    return lambda random: random.permutation(rows)[:most]


class Trainer:
    def __init__(
        self,
        objective: Objective,
        settings: Settings,
        draw: Draw,
        title: str,
        is_scout: bool,
        trains_host: bool,
    ) -> None:
        self.objective, self.settings, self.draw = objective, settings, draw
        self.title, self.is_scout = title, is_scout
        rows = self.rows = len(draw(np.random.default_rng(0)))
        # A pretrained backbone needs small steps, and cannot afford many.
        is_heavy = self.is_heavy = (
            sum(weight.size for weight in objective.weights().values()) > _HEAVY_WEIGHTS
        )
        self.rate = settings.learning_rate or (3e-5 if is_heavy else 1e-3)
        usual = 32 if is_heavy else int(np.clip(rows // 200, 32, 256))
        self.batch = min(settings.batch_size or usual, rows)
        steps = math.ceil(rows / self.batch)
        # Few rows make short epochs, so patience is also counted in steps.
        self.patience = 3 if is_heavy else max(9, math.ceil(300 / steps))
        # A host's own layers can learn slowly, across plateaus, so they may stall for as long as
        # they have been improving.
        self.is_patient = trains_host and not is_heavy
        most = max(300 if self.is_patient else 100, math.ceil(3000 / steps))
        self.epochs = settings.epochs or (20 if is_heavy else most)

    def _epoch(
        self, engine: Engine, random: np.random.Generator, order: Array, rate: float
    ) -> None:
        batches = np.resize(order, (math.ceil(len(order) / self.batch), self.batch))
        for rows, noise in zip(batches, random.integers(1, NOISE_ROWS, batches.shape)):
            engine.step(rows, noise, rate)

    def _watch(self, fit: Fit, first: Fit, epoch: int, epochs: int) -> Fit:
        if not fit.loss <= 1e3 * (1 + first.loss):
            raise TrainingError(
                f"the loss diverged in epoch {epoch}, to {fit.loss:.3g}. Lower --learning-rate, "
                "and look for extreme values in the data."
            )
        if self.settings.progress:
            self.settings.progress(self.title, epoch, epochs, fit.loss)
        return fit

    def search(self, held: Array, may_stay: bool = False) -> Run:
        """Train until the held-back loss stops falling, and leave the engine at the best epoch.

        Unless `may_stay`, the starting weights are not among the candidates.
        """
        engine = start_engine(self.objective, self.batch, self.settings, self.is_scout)
        random, rate, rates = np.random.default_rng(self.settings.seed), self.rate, list[float]()
        first = Fit(*engine.evaluate(held))
        best = Run(engine.weights(), [], first, engine)
        lowest, waited, patience = first.loss if may_stay else math.inf, 0, self.patience
        while len(rates) < self.epochs and waited < patience:
            rates.append(rate)
            self._epoch(engine, random, self.draw(random), rate)
            fit = self._watch(Fit(*engine.evaluate(held)), first, len(rates), self.epochs)
            waited = 0 if fit.loss < lowest * 0.999 - 1e-6 else waited + 1
            if fit.loss < lowest:
                best, lowest = Run(engine.weights(), list(rates), fit, engine), fit.loss
            if self.is_patient:
                patience = max(patience, len(rates) - waited)
            if waited and waited % math.ceil(patience / 3) == 0:
                rate /= 2
        engine.restore(best.weights)
        return best

    def repeat(self, draw: Draw, rates: Sequence[float], watched: Array) -> Engine:
        """Train again on a schedule that `search` found, as when the held-back rows rejoin."""
        engine = start_engine(self.objective, self.batch, self.settings, self.is_scout)
        random, first = np.random.default_rng(self.settings.seed), Fit(*engine.evaluate(watched))
        for epoch, rate in enumerate(rates, 1):
            self._epoch(engine, random, draw(random), rate)
            self._watch(Fit(*engine.evaluate(watched)), first, epoch, len(rates))
        return engine
