"""A loss on the probability that a model gives to classes which the rules contradict.

Rows are grouped by their pattern: which classes' rules hold. The rules allow the most specific
classes that hold or, where none does, the classes that have no rule. Labelled rows have the last
word: a class that they show under a pattern is never contradicted there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.tasks.task import Feeding, Loss, row_sums
from onnx_ski.training.design import specificity
from onnx_ski.training.loop import Draw

# Rules this right on the labelled rows are trusted in patterns that those rows hardly show.
_TRUSTED = 0.99
_ENOUGH_ROWS = 30
# Labels that are rarer than this under a pattern are taken as noise.
_NOISE = 0.01
_LONGEST_EPOCH = 400_000


class Sampling(NamedTuple):
    """A way to draw epochs from labelled rows and others, and which of the others to hold back."""

    draw: Callable[[Array], Draw]
    held: Array


@dataclass(frozen=True)
class Verdicts:
    pattern: Array
    allowed: Array

    @property
    def constrained(self) -> Array:
        return ~np.asarray(self.allowed.all(axis=1))

    @property
    def is_constraining(self) -> bool:
        return bool(self.constrained.any())


def weigh_rules(holds: Array, is_covered: Array, labels: Array) -> Verdicts:
    """Decide which classes each row may have. The labelled rows come first."""
    packed = np.ascontiguousarray(np.packbits(holds, axis=1))
    _, first, pattern = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    patterns = holds[first]
    ranks = patterns * (1 + specificity(holds))
    said = np.where(
        patterns.any(axis=1, keepdims=True), ranks == ranks.max(axis=1, keepdims=True), ~is_covered
    )
    said |= ~said.any(axis=1, keepdims=True)
    seen = np.zeros(patterns.shape)
    np.add.at(seen, (pattern[: len(labels)], labels), 1)
    support = seen.sum(axis=1, keepdims=True)
    speaking = ~said.all(axis=1)
    is_trusted = (seen * said)[speaking].sum() >= _TRUSTED * max(support[speaking].sum(), 1)
    # Where the rules are mostly wrong, the classes that the labels happen to lack prove little.
    is_borne_out = (support >= _ENOUGH_ROWS) & (
        (seen * said).sum(axis=1, keepdims=True) > support / 2
    )
    allowed = said | (seen > _NOISE * support) | ~(is_trusted | is_borne_out)
    return Verdicts(pattern, allowed[pattern])


def trusted_labels(holds: Array, labels: Array) -> Array:
    """Of separate labels, mark where a rule holds that the labelled rows bear out."""
    support = holds[: len(labels)].sum(axis=0)
    return holds & ((holds[: len(labels)] * labels).sum(axis=0) >= _TRUSTED * support.clip(1))


def semantic_loss(allowed: Array) -> Loss:
    """Less the log of the probability that is allowed."""

    def loss(into: Feeding, logits: str) -> str:
        emit = into.emit
        masked = emit.op("Add", logits, into.feed(np.where(allowed, 0, -1e4)))
        # Masking raises each allowed class's log-probability by the same amount, which is the loss.
        rise = emit.op("Sub", *[emit.op("LogSoftmax", x, axis=1) for x in (masked, logits)])
        shares = into.feed(allowed / allowed.sum(axis=1, keepdims=True))
        return row_sums(emit, emit.op("Mul", rise, shares))

    return loss


def rare_first(verdicts: Verdicts, labelled: int, seed: int) -> Sampling:
    """Add draws of constrained rows to each epoch, a pattern as often as the root of its count."""
    extra = labelled + np.flatnonzero(verdicts.constrained[labelled:])
    extra = np.random.default_rng(seed).permutation(extra)
    spared = min(len(extra) // 10, 10_000)

    def epochs_of(fitted: Array) -> Draw:
        pool = np.concatenate([fitted[verdicts.constrained[fitted]], extra[spared:]])
        weights = np.bincount(verdicts.pattern[pool])[verdicts.pattern[pool]] ** -0.5
        # Rows where the rules leave a choice teach little, and must not crowd out the labels.
        decided = int((verdicts.allowed[pool].sum(axis=1) == 1).sum())
        # The same few rare rows, drawn again and again, are memorised. New rows earn more draws.
        earned = len(extra) + len(fitted) // 50
        size = min(len(pool), max(decided, len(fitted) // 4), earned, _LONGEST_EPOCH)

        def draw(random: np.random.Generator) -> Array:
            drawn = random.choice(pool, size, p=weights / weights.sum()) if size else pool[:0]
            return random.permutation(np.concatenate([fitted, drawn]))

        return draw

    return Sampling(epochs_of, extra[:spared])


def evenly(labelled: int, rows: int, seed: int) -> Sampling:
    """Add to each epoch as many unlabelled rows as it has labelled ones."""
    extra = np.random.default_rng(seed).permutation(np.arange(labelled, rows))

    def epochs_of(fitted: Array) -> Draw:
        return lambda random: random.permutation(
            np.concatenate([fitted, random.permutation(extra)[: len(fitted)]])
        )

    return Sampling(epochs_of, extra[:0])
