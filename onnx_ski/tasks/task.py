"""What every kind of head can do. The other stages ask this, and never which kind they have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.operations import Array, Node
from onnx_ski.circuit.theory import Theory
from onnx_ski.graph.emitter import Emitter
from onnx_ski.options import TaskName
from onnx_ski.tasks.metrics import Tally

NO_ANSWER = NO_COLUMN = -1


def sigmoid(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Array) -> Array:
    limit = np.finfo(logits.dtype).max / 2
    # numpy reduces across long rows many times faster than along short ones.
    turned = np.ascontiguousarray(logits.T) if logits.shape[-1] < 32 else logits.T
    powers = turned.clip(-limit, limit)
    powers -= powers.max(axis=0)
    np.exp(powers, out=powers)
    return (powers / powers.sum(axis=0)).T


def logit(probabilities: Array | float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(probabilities) - np.log1p(-np.asarray(probabilities))


class Answers(NamedTuple):
    """A head's results, with a row for each example or, if it has positions, for each of those."""

    # A probability for each class or label, or a regression's values.
    values: Array
    # A class index (NO_ANSWER where the scores are NaN), a row of labels, or the values.
    decisions: Array
    # With positions: a mask over [examples, positions] of those that are not padding.
    present: Array | None = None


@dataclass(frozen=True)
class Firings:
    """Which of a head's rules hold. Each matrix is [rules, answers]."""

    kinds: Array
    columns: Array
    # Whether each rule speaks against its class.
    opposes: Array
    holds: Array
    decides: Array
    outright: Array
    values: Array

    def of_kind(self, *kinds: str) -> Array:
        return np.flatnonzero(np.isin(self.kinds, kinds))

    def by_class(self, rules: Array, truths: Array, count: int) -> Array:
        """For each class and answer, whether any of these rules about that class holds."""
        found, columns = np.zeros((count, truths.shape[1]), bool), self.columns[rules]
        for column in set(columns.tolist()) - {NO_COLUMN}:
            found[column] = truths[rules[columns == column]].any(axis=0)
        return found


class Demands(NamedTuple):
    """What the guarantees ask, worked out apart from the guard, so that each checks the other.

    Each matrix has a column for each answer. The first four have a row for each class or value.
    """

    barred: Array
    forced: Array
    # Bounds on a probability or a value, or None if no rule gives any.
    low: Array | None
    high: Array | None
    # For each rule, whether it holds and no other overrides it.
    standing: Array
    conflicts: Array


class Guarding(NamedTuple):
    """What a guard is made with. Logits come and go as blocks: [columns, examples, positions]."""

    emit: Emitter
    theory: Theory
    head: int
    builder: Builder
    # Lowers lists of the builder's nodes, each to a block of a type.
    lower: Callable[[Sequence[tuple[Sequence[Node], str]]], list[str]]
    dtype: str
    # The narrowest float type that the logits pass through.
    narrowest: str
    # A logit this far from the others is certain in every output.
    reach: float


class Feeding(Protocol):
    emit: Emitter

    def feed(self, values: Array) -> str:
        """Make an input of the objective that has these values, a row for each example."""


# Takes the objective under construction and its logits, and gives one number for each row.
Loss = Callable[[Feeding, str], str]


def row_sums(emit: Emitter, matrix: str) -> str:
    return emit.reduce("ReduceSum", matrix, [1], keep=True)


@dataclass(frozen=True)
class Task(ABC):
    classes: Classes
    # The number of logits. Two classes may share one, which is then the second's.
    width: int
    # The greatest logit at which a label, or the second of two classes, is not given.
    cuts: tuple[float, ...] = (0.0,)

    gives_values: ClassVar[bool] = False
    # Whether an answer is one class, and so whether data have one column of labels.
    gives_one: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> TaskName: ...

    @property
    def is_coupled(self) -> bool:
        """Whether the logits go through one softmax, so that each probability depends on all."""
        return False

    @abstractmethod
    def values(self, logits: Array) -> Array: ...

    @abstractmethod
    def decide(self, logits: Array) -> Array: ...

    @abstractmethod
    def decide_by_values(self, values: Array) -> Array: ...

    def answers(self, logits: Array) -> Answers:
        return Answers(self.values(logits), self.decide(logits))

    @abstractmethod
    def spell(self, decision: Array) -> str:
        """Write one decision, or one label from the data, for a reader."""

    def given(self, decisions: Array) -> Array:
        """Give decisions, or labels from the data, a column for each class or value."""
        return decisions

    def changed(self, before: Array, after: Array) -> Array:
        return np.asarray((before != after).reshape(len(before), -1).any(axis=1))

    def gains(self, before: Array, after: Array, labels: Array) -> Array:
        """For each answer: above zero if the change fixed it, and below zero if it broke it."""
        was, now = [(decisions == labels).reshape(len(labels), -1) for decisions in (before, after)]
        return np.where((was & ~now).any(axis=1), -1.0, (now & ~was).any(axis=1))

    @abstractmethod
    def tally(self) -> Tally: ...

    @abstractmethod
    def weights(self, labels: Array, by_class: Array) -> Array:
        """Give each label its weight in the loss, from a weight for each class."""

    @abstractmethod
    def losses(self, logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        """Give each row's loss, and its gradient with respect to the logits."""

    def curvatures(self, logits: Array, weights: Array) -> Array:
        """Give the loss's second derivative with respect to each logit by itself."""
        shares = self.values(logits)[:, -self.width :]
        return shares * (1 - shares) * weights

    @abstractmethod
    def loss(self, labels: Array, weights: Array) -> Loss:
        """The same loss as ONNX nodes."""

    @abstractmethod
    def guard(self, guarding: Guarding, logits: str) -> str:
        """Make the logits obey the guarantees, and pass other examples through bit for bit."""

    def settled(self, circuit: Builder, theory: Theory, head: int) -> tuple[list[Node], list[Node]]:
        """For each class, where the guarantees on the inputs rule it out, and where in."""
        return [], []

    @abstractmethod
    def demands(self, firings: Firings) -> Demands: ...

    @abstractmethod
    def breaks(self, demands: Demands, answers: Answers, precision: float) -> Array:
        """Mark the answers that break a guarantee. `precision` is the served type's."""

    def agrees(self, firings: Firings, decisions: Array) -> Array:
        """For each rule and answer, whether these decisions or labels are as the rule wants."""
        has_class = self.has(decisions, firings.columns)
        is_bound = np.isin(firings.kinds, ("floor", "ceiling"))[:, None]
        return (has_class != firings.opposes[:, None]) | is_bound

    def has(self, decisions: Array, columns: Array) -> Array:
        return decisions.T[columns] > 0
