"""A beam search for the conjunction of goals on which one weight would lower the loss most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.induction.goals import Bins, Goal, digits

MOST_GOALS = 4
# Near zero, a weight's prior is normal with a deviation of two: in logits, or in a value's own
# deviations.
RIDGE = 0.25
# On many rows any goal is significant, so each must also add this share to its clause's gain.
_GOAL_SHARE = 0.1
_BEAM, _MOST_LISTED, _FEWEST_ROWS = 12, 8, 5


class Body(NamedTuple):
    # The logit that its weight is added to.
    column: int
    goals: tuple[Goal, ...]
    # The fall in loss that Newton's method expects, less what the goals cost.
    merit: float = 0.0

    @property
    def size(self) -> int:
        """How many goals a reader sees, since two on one number are one range."""
        return len({goal.feature for goal in self.goals})

    @property
    def cost(self) -> float:
        return sum(goal.cost for goal in self.goals)

    @property
    def key(self) -> tuple[int, frozenset[Goal]]:
        return self.column, frozenset(self.goals)


def merit(gain: Array | float, goals: Array | int, cost: Array | float) -> Array:
    return np.asarray(gain) * (1 - _GOAL_SHARE) ** goals - cost


def _cost(bins: Bins, choices: float, chosen: Array | int) -> Array:
    """What it takes to name a goal, in nats: its feature, and some of that feature's choices."""
    return np.log(len(bins.features)) + np.log(max(choices, 1)) * chosen


class Search:
    def __init__(self, bins: Bins) -> None:
        self.bins = bins
        # A number's goals are runs of bins: below a threshold, from it on, and the missing ones.
        # Runs are nested, so they are far fewer choices than there are thresholds.
        runs = [
            (feature, start + first, start + end, _cost(bins, 2 * np.log2(own.size - 1), 1) + extra)
            for feature, (own, start) in enumerate(zip(bins.features, bins.starts))
            if own.thresholds is not None
            for first, end, extra in (
                *[
                    (*ends, digits(t) / 4)
                    for at, t in enumerate(own.thresholds, 1)
                    for ends in ((0, at), (at, own.size - 1))
                ],
                (own.size - 1, own.size, 0),
            )
        ]
        self._owners, self._firsts, self._ends = (
            np.array([run[:3] for run in runs], int).reshape(-1, 3).T
        )
        self._costs = np.array([run[3] for run in runs])
        # Near copies of one goal would crowd out the others, so a feature offers one on each side.
        sides = 2 * self._owners + (self._firsts == bins.starts[self._owners])
        self._by_side = np.argsort(sides, kind="stable")
        _, self._side_starts, self._side_sizes = np.unique(
            sides[self._by_side], return_index=True, return_counts=True
        )
        self._categories = [k for k, own in enumerate(bins.features) if own.thresholds is None]

    def proposals(self, slopes: Array, curvatures: Array, rows: Array) -> list[Body]:
        """Both arrays have a column for each logit that may get the weight. Only `rows` count."""
        self._columns = (
            np.stack([slopes.T, curvatures.T, np.ones(slopes.T.shape, np.float32)], axis=1) * rows
        )
        self._totals = self._columns.sum(axis=2, dtype=np.float64)
        columns = np.argsort(-(self._columns[:, 0] ** 2).sum(axis=1))[:_BEAM]
        beam, found = [Body(int(column), ()) for column in columns], list[Body]()
        for _ in range(MOST_GOALS):
            found += (beam := self._extended(beam) if beam else [])
        # An early goal was chosen without the later ones, so each is chosen again with them.
        revised = set[Body]()
        while found:
            best = max(found, key=lambda body: body.merit)
            if best in revised or len(best.goals) < 2:
                break
            revised.add(best)
            rests = [
                Body(best.column, best.goals[:k] + best.goals[k + 1 :])
                for k in range(len(best.goals))
            ]
            found += [*self._extended(rests), *map(self._scored, rests)]
            found = list({body.key: body for body in reversed(found)}.values())
        return sorted(found, key=lambda body: -body.merit)[: 2 * _BEAM]

    def _merit(self, sums: Array, body: Body, added: Array | int, costs: Array | float) -> Array:
        """`sums` ends in an axis of slope, curvature and rows. The bias is refitted too."""
        (slope, curvature, rows) = np.moveaxis(sums, -1, 0)
        (all_slope, all_curvature, all_rows) = self._totals[body.column]
        share = curvature / (all_curvature + RIDGE)
        gain = (slope - share * all_slope) ** 2 / (
            2 * np.maximum(curvature * (1 - share), 0) + 2 * RIDGE
        )
        return np.where(
            (rows >= _FEWEST_ROWS) & (rows < all_rows),
            merit(gain, body.size + added, body.cost + costs),
            -np.inf,
        )

    def _scored(self, body: Body) -> Body:
        sums = self._columns[body.column] @ self.bins.holds(body.goals).astype(np.float32)
        return body._replace(merit=float(self._merit(sums.astype(np.float64), body, 0, 0.0)))

    def _extended(self, beam: Sequence[Body]) -> list[Body]:
        """Add each feature's best goal to each body, and give the best of those, in order."""
        columns = np.concatenate(
            [self._columns[body.column] * self.bins.holds(body.goals) for body in beam]
        )
        sums, found = self.bins.sums(np.ascontiguousarray(columns.T)).reshape(-1, len(beam), 3), []
        totals = columns.sum(axis=1, dtype=np.float64).reshape(-1, 3)
        for index, body in enumerate(beam):
            own = sums[:, index]
            for own_merit, goal in [
                *self._runs(body, own, totals[index]),
                *self._sets(body, own, totals[index]),
            ]:
                found.append(Body(body.column, (*body.goals, goal), own_merit))
        distinct = {
            body.key: body
            for body in sorted(found, key=lambda body: -body.merit)
            if body.merit > -np.inf
        }
        return list(distinct.values())[:_BEAM]

    def _runs(self, body: Body, sums: Array, total: Array) -> Iterator[tuple[float, Goal]]:
        running = np.concatenate([np.zeros((1, 3)), sums.cumsum(axis=0)])
        inside = running[self._ends] - running[self._firsts]
        is_new = ~np.isin(self._owners, [goal.feature for goal in body.goals])
        merits = self._merit(inside, body, is_new, self._costs)
        merits = np.where(inside[:, 2] < total[2], merits, -np.inf)
        for run in self._best_of_each_side(merits)[:_BEAM]:
            start = self.bins.starts[self._owners[run]]
            bins = frozenset(range(self._firsts[run] - start, self._ends[run] - start))
            yield float(merits[run]), Goal(int(self._owners[run]), bins, float(self._costs[run]))

    def _best_of_each_side(self, merits: Array) -> Array:
        """Give those runs, the best first. Of equals, the earlier comes first."""
        if not len(merits):
            return self._by_side
        grouped = merits[self._by_side]
        is_worse = grouped < np.fmax.reduceat(grouped, self._side_starts).repeat(self._side_sizes)
        best = np.minimum.reduceat(
            np.where(is_worse, len(merits), self._by_side), self._side_starts
        )
        return best[np.lexsort((best, -merits[best]))]

    def _sets(self, body: Body, sums: Array, total: Array) -> Iterator[tuple[float, Goal]]:
        """The best set of a category's values is a run of them, ordered by their best weights."""
        for feature in self._categories:
            own = sums[self.bins.starts[feature] : self.bins.starts[feature + 1]]
            seen = np.flatnonzero(own[:-1, 2] > 0.5)
            if len(seen) + (own[-1, 2] > 0.5) < 2 or any(
                goal.feature == feature for goal in body.goals
            ):
                continue
            order = seen[np.argsort(own[seen, 0] / (own[seen, 1] + RIDGE))]
            listed = np.stack([order[:_MOST_LISTED], order[::-1][:_MOST_LISTED]])
            inside = own[listed].cumsum(axis=1)
            costs = _cost(self.bins, len(own) - 1, np.arange(1, listed.shape[1] + 1))
            options = np.stack([inside, total - inside])
            merits = np.where(
                options[..., 2] < total[2], self._merit(options, body, 1, costs), -np.inf
            )
            is_outside, side, last = np.unravel_index(merits.argmax(), merits.shape)
            bins = frozenset(listed[side, : last + 1].tolist())
            yield (
                float(merits.max()),
                Goal(
                    feature,
                    frozenset(range(len(own))) - bins if is_outside else bins,
                    float(costs[last]),
                ),
            )
