"""Ordered decision diagrams, whose variables have any number of values."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

# Compiling stops after this many steps, which takes about a second.
MOST_STEPS = 600_000


class TooLarge(Exception):
    """A diagram is past its limit."""


class Diagrams:
    """A store of reduced diagrams. Each is a number, and a leaf holds any hashable value."""

    def __init__(self) -> None:
        self.levels: list[float] = []
        # A leaf's value, or a decision's children.
        self.below: list[Any] = []
        self._known: dict[tuple[float, Hashable], int] = {}
        self._steps = MOST_STEPS
        self.false, self.true = self.leaf(False), self.leaf(True)
        self._conjunctions: dict[tuple[int, int], int] = {}

    def _stored(self, level: float, below: Hashable) -> int:
        diagram = self._known.setdefault((level, below), len(self.levels))
        if diagram == len(self.levels):
            self.levels.append(level)
            self.below.append(below)
        return diagram

    def leaf(self, value: Hashable) -> int:
        return self._stored(math.inf, (value,))

    def is_leaf(self, diagram: int) -> bool:
        return self.levels[diagram] == math.inf

    def decision(self, level: float, children: Sequence[int]) -> int:
        self._steps -= len(children)
        if self._steps < 0:
            raise TooLarge
        return children[0] if len(set(children)) == 1 else self._stored(level, tuple(children))

    def child(self, diagram: int, level: float, value: int) -> int:
        return self.below[diagram][value] if self.levels[diagram] == level else diagram

    def combined(self, join: Callable[..., int], *diagrams: int) -> int:
        """Go down diagrams together. `join` takes their leaves' values, and gives a diagram."""
        known: dict[tuple[int, ...], int] = {}

        def visit(parts: tuple[int, ...]) -> int:
            if parts not in known:
                first = min(parts, key=self.levels.__getitem__)
                if self.is_leaf(first):
                    known[parts] = join(*[self.below[part][0] for part in parts])
                else:
                    level, values = self.levels[first], range(len(self.below[first]))
                    children = [
                        visit(tuple([self.child(p, level, v) for p in parts])) for v in values
                    ]
                    known[parts] = self.decision(level, children)
            return known[parts]

        return visit(diagrams)

    def both(self, a: int, b: int) -> int:
        if self.false in (a, b) or a == b:
            return min(a, b)
        if self.true in (a, b):
            return a + b - self.true
        if (pair := (min(a, b), max(a, b))) not in self._conjunctions:
            first = min(pair, key=self.levels.__getitem__)
            level, values = self.levels[first], range(len(self.below[first]))
            children = [self.both(self.child(a, level, v), self.child(b, level, v)) for v in values]
            self._conjunctions[pair] = self.decision(level, children)
        return self._conjunctions[pair]

    def all_of(self, diagrams: Sequence[int]) -> int:
        """Join neighbours in the order first, which keeps what is in between small."""
        parts = sorted(diagrams, key=self.levels.__getitem__) or [self.true]
        while len(parts) > 1:
            parts = [
                self.both(*parts[at : at + 2]) if parts[at + 1 :] else parts[at]
                for at in range(0, len(parts), 2)
            ]
        return parts[0]
