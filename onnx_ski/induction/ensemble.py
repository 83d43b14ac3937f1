"""Clauses with weights, a bias and the host's say, all fitted together by Newton's method."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.induction.search import RIDGE, Body
from onnx_ski.training.examples import Examples
from onnx_ski.training.ridge import OperatingPoint

# A step that is expected to gain less than this, in nats, is not taken.
_SETTLED = 0.01


@dataclass(frozen=True)
class Ensemble:
    """Gives say × the served logits + each clause's weight where it holds + the bias.

    Its parameters, in order, are the clauses' weights and the bias, in `units`, and the say.
    """

    examples: Examples
    point: OperatingPoint
    # For each logit, the size of a weight that the prior takes as one.
    units: Array
    says: tuple[float, float]
    say: float
    bias: Array
    moves_bias: bool = True
    bodies: tuple[Body, ...] = ()
    holds: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    weights: Array = field(default_factory=lambda: np.zeros(0))

    def with_bodies(self, bodies: Sequence[Body], holds: Sequence[Array]) -> "Ensemble":
        stacked = np.vstack(
            [self.holds.reshape(len(self.bodies), len(self.examples)), *holds], dtype=np.float32
        )
        return replace(
            self,
            bodies=(*self.bodies, *bodies),
            holds=stacked,
            weights=np.pad(self.weights, (0, len(bodies))),
        )

    def without(self, index: int) -> "Ensemble":
        bodies = self.bodies[:index] + self.bodies[index + 1 :]
        return replace(
            self,
            bodies=bodies,
            holds=np.delete(self.holds, index, 0),
            weights=np.delete(self.weights, index),
        )

    def turned(self, index: int, body: Body) -> "Ensemble":
        """Give the same logits, with a clause that holds just where this one does not."""
        holds, weights, bias = self.holds.copy(), self.weights.copy(), self.bias.astype(float)
        bias[body.column] += weights[index]
        holds[index], weights[index] = 1 - holds[index], -weights[index]
        bodies = (*self.bodies[:index], body, *self.bodies[index + 1 :])
        return replace(self, bodies=bodies, holds=holds, weights=weights, bias=bias)

    def only(self, rows: Array) -> "Ensemble":
        """Give no weight in the loss to the other rows."""
        return replace(
            self, examples=replace(self.examples, weights=self.examples.weights * rows[:, None])
        )

    @property
    def _columns(self) -> Array:
        return np.array([body.column for body in self.bodies], int)

    @cached_property
    def logits(self) -> Array:
        logits = np.float32(self.say) * self.examples.served + self.bias.astype(np.float32)
        weights = self.weights[:, None] * (self._columns[:, None] == np.arange(len(self.bias)))
        return logits + self.holds.T @ weights.astype(np.float32) if self.bodies else logits

    @cached_property
    def _losses(self) -> tuple[Array, Array]:
        return self.point.losses(self.examples, self.logits)

    @property
    def losses(self) -> Array:
        return self._losses[0]

    @property
    def _spreads(self) -> Array:
        """The prior is Cauchy's. Under a normal one, two clauses would share one large weight."""
        return 1 + RIDGE * (self.weights / self.units[self._columns]) ** 2 / 2

    @property
    def penalised(self) -> float:
        return float(self.losses.sum(dtype=np.float64) + np.log(self._spreads).sum())

    def derivatives(self) -> tuple[Array, Array]:
        """Give each row's slope and curvature, for each logit by itself, in its unit."""
        scale = self.units * self.point.gain
        calibrated = self.logits * self.point.gain + self.point.shift
        curvatures = self.examples.task.curvatures(calibrated, self.examples.weights)
        return (self._losses[1] * scale).astype(np.float32), (curvatures * scale**2).astype(
            np.float32
        )

    def _newton(self) -> tuple[Array, Array]:
        """Give the gradient and the Hessian. A parameter that may not move has none of either."""
        examples, task, count = self.examples, self.examples.task, len(self.bodies)
        slopes, curvatures = [own.T for own in self.derivatives()]
        columns = np.concatenate([self._columns, np.arange(task.width)])
        holds = np.vstack(
            [self.holds.reshape(count, len(examples)), np.ones(slopes.shape, np.float32)]
        )
        host, coupled = (examples.served / self.units).T.astype(np.float32), None
        if task.is_coupled:
            # A softmax's Hessian is a diagonal less an outer product, blind to a common shift.
            shares = task.values(self.logits * self.point.gain + self.point.shift).T.astype(
                np.float32
            )
            curvatures = shares * examples.weights.T.astype(np.float32)
            host = host - (shares * host).sum(axis=0)
            coupled = holds * (shares * np.sqrt(examples.weights.T, dtype=np.float32))[columns]
        weighted = holds * curvatures[columns]
        hessian = np.zeros((len(columns) + 1,) * 2)
        hessian[:-1, :-1] = (weighted @ holds.T) * (columns[:, None] == columns) - (
            0 if coupled is None else coupled @ coupled.T
        )
        hessian[-1] = hessian[:, -1] = np.append(
            np.einsum("ij,ij->i", weighted, host[columns]), np.vdot(curvatures * host, host)
        )
        gradient = np.append(
            np.einsum("ij,ij->i", holds, slopes[columns]), np.vdot(slopes, host)
        ).astype(np.float64)
        gradient[:count] += RIDGE / self._spreads * self.weights / self.units[self._columns]
        is_pinned = self.say == self.says[int(gradient[-1] < 0)]
        moves = np.array([True] * count + [self.moves_bias] * task.width + [not is_pinned])
        ridges = np.append(RIDGE / self._spreads, np.full(task.width + 1, RIDGE / 100))
        ridges += 1e-5 * np.abs(np.diag(hessian))
        return gradient * moves, hessian * moves * moves[:, None] + np.diag(ridges)

    def fitted(self) -> "Ensemble":
        found, count = self, len(self.bodies)
        for _ in range(25):
            gradient, hessian = found._newton()
            step = -np.linalg.solve(hessian, gradient)
            if -gradient @ step / 2 < _SETTLED:
                break
            for part in 0.5 ** np.arange(12):
                weights = found.weights + part * step[:count] * self.units[self._columns]
                say = float(np.clip(found.say + part * step[-1], *self.says))
                bias = found.bias + part * step[count:-1] * self.units
                if (
                    moved := replace(found, weights=weights, say=say, bias=bias)
                ).penalised < found.penalised:
                    break
            else:
                break
            found = moved
        return found

    def gains(self, bodies: Sequence[Body], holds: Sequence[Array]) -> Array:
        """By how much each of these would lower the loss, with all else fitted again."""
        gradient, hessian = self.with_bodies(bodies, holds)._newton()
        new = np.isin(np.arange(len(gradient)), len(self.bodies) + np.arange(len(bodies)))
        across = hessian[~new][:, new]
        explained = (across * np.linalg.solve(hessian[~new][:, ~new], across)).sum(axis=0)
        return gradient[new] ** 2 / (2 * np.maximum(np.diag(hessian)[new] - explained, RIDGE))

    def worths(self) -> Array:
        """By how much the loss would rise without each clause, in Wald's approximation."""
        variances = np.diag(np.linalg.inv(self._newton()[1]))[: len(self.bodies)]
        return (self.weights / self.units[self._columns]) ** 2 / (2 * variances)
