"""One head's labelled answers, dealt into folds. This is all that a fit sees of the data."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import FALSE
from onnx_ski.circuit.operations import Array
from onnx_ski.errors import DataError, TrainingError, counted, listing, suggestion
from onnx_ski.graph.emitter import Emitter
from onnx_ski.patch.answers import labelled, unpadded
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import Probe, crisp_probe
from onnx_ski.patch.scoring import offset_nodes
from onnx_ski.runtime.runner import Feeds, take
from onnx_ski.tasks.task import Answers, Task, sigmoid
from onnx_ski.training.trunk import Trunk

log = logging.getLogger("onnx_ski")

FOLDS = 5
# A logit this far out is certain, and still leaves float32 the digits of the others.
CERTAIN = 1e4
# No fold has many more rows than this, and folds are tried until this many logits are held back.
_LARGEST_FOLD, _ENOUGH_LOGITS = 10_000, 50_000
# The convex fit stops growing with the data here. Descent then sees every row.
_MOST_FITTED = 60_000
# Each squashing operator's value and slope.
_SQUASHES: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "Exp": lambda x: (np.exp(x.clip(max=80)),) * 2,
    "Softplus": lambda x: (np.logaddexp(0, x), sigmoid(x)),
    "Sigmoid": lambda x: (sigmoid(x), sigmoid(x) * sigmoid(-x)),
    "Tanh": lambda x: (np.tanh(x), 1 - np.tanh(x) ** 2),
    "Softsign": lambda x: (x / (1 + np.abs(x)), (1 + np.abs(x)) ** -2),
}


class Squash(NamedTuple):
    """The end of a regression that keeps a range: `factor` × op(scores) + `offset`."""

    op: str
    factor: Array
    offset: Array

    def emitted(self, emit: Emitter, scores: str) -> str:
        return emit.op("Add", emit.op("Mul", emit.op(self.op, scores), self.factor), self.offset)


@dataclass(frozen=True)
class Examples:
    """Each array has a row for each answer: an example, or one of its positions."""

    task: Task
    # The host's logits, which its say multiplies.
    scores: Array
    # The logits that the model serves before this training.
    served: Array
    # What weighted rules and guarantees add to them.
    offsets: Array | None
    labels: Array
    weights: Array
    folds: Array
    # Where each answer lies among all examples' positions.
    cells: Array
    feeds: Feeds
    # How many positions an example has, or None if the head has none.
    positions: int | None
    squash: Squash | None

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def owners(self) -> Array:
        return self.cells // (self.positions or 1)

    def part(self, answers: Array | slice) -> "Examples":
        scores = self.scores[answers]
        served = scores if self.served is self.scores else self.served[answers]
        rest = {
            name: getattr(self, name)[answers] for name in ("labels", "weights", "folds", "cells")
        }
        return replace(
            self,
            scores=scores,
            served=served,
            offsets=None if self.offsets is None else self.offsets[answers],
            **rest,
        )

    def sample(self, most: int = _MOST_FITTED) -> "Examples":
        return (
            self
            if len(self) <= most
            else self.part(np.sort(np.random.default_rng(0).choice(len(self), most, replace=False)))
        )

    def splits(self) -> Iterator[tuple[Array, Array]]:
        """Mark the answers to fit and those to hold back, for as many folds as are needed."""
        held = 0
        for fold in np.unique(self.folds[self.folds >= 0]):
            if held * self.task.width < _ENOUGH_LOGITS:
                held += int((self.folds == fold).sum())
                yield self.folds != fold, self.folds == fold

    def logits(self, scores: Array) -> tuple[Array, Array | float]:
        """Finish scores as the patched model does. Give the slope of that too."""
        slope: Array | float = 1.0
        if self.squash:
            scores, slope = _SQUASHES[self.squash.op](scores)
            scores = scores * self.squash.factor + self.squash.offset
            slope = slope * self.squash.factor
        return scores if self.offsets is None else scores + self.offsets, slope

    def with_scores(self, scores: Array, say: float) -> "Examples":
        return replace(
            self, scores=scores, served=self.logits(scores if say == 1 else say * scores)[0]
        )

    def pick(self, values: Array) -> Array:
        """Take these answers' rows from those of every position of their examples."""
        which, count = np.unique(self.owners, return_inverse=True)[1], self.positions or 1
        return values.reshape(-1, values.shape[-1])[which * count + self.cells % count]

    def read(self, probe: Probe) -> Array:
        """Give a column for each of a probe's nodes."""
        owners = np.unique(self.owners)
        present = np.ones((len(owners), self.positions), bool) if self.positions else None
        return self.pick(probe.read(take(self.feeds, owners), present).T)


def gather(
    patch: Patch,
    trunk: Trunk,
    seed: int,
    class_weights: str | Mapping[str, float] | None = None,
    count: int | None = None,
) -> Examples:
    """Take the answers that have a label, and that the guarantees leave open.

    With `count`, only so many of the first rows have a label.
    """
    head, rows, task = trunk.head, trunk.rows, trunk.head.task
    positions = trunk.scores().shape[1] if head.has_positions else None
    scores = trunk.scores().reshape(-1, head.width)
    real = unpadded(trunk.host, head, Answers(*[np.arange(len(scores))] * 2), rows.feeds)
    known, labels = labelled(head, real, rows.labels[trunk.index])
    cells, labels = real.values[known][:count], labels[:count]
    scores = scores if len(cells) == len(scores) else scores[cells]
    if not (finite := np.isfinite(scores).all(axis=1)).all():
        row = rows.rows[cells[finite.argmin()] // (positions or 1)]
        raise DataError(
            f"the model's output on row {row} is not finite. Correct or remove that row."
        )
    require_enough(len(cells), "")
    weights = task.weights(labels, _class_weights(task, labels, class_weights))
    found = Examples(
        task,
        scores,
        scores,
        None,
        labels,
        weights,
        cells,
        cells,
        rows.feeds,
        positions,
        _squash(trunk),
    )
    found = _with_crisp_rules(found, patch, trunk.index)
    require_enough(
        len(np.unique(found.owners)), " that the guarantees leave open" * (len(found) < len(cells))
    )
    return replace(found, folds=dealt(found, seed)).with_scores(found.scores, patch.theory.say)


def require_classes(examples: Examples) -> Examples:
    task = examples.task
    if task.gives_one and (absent := frequencies(task, examples.labels) == 0).any():
        names = listing(np.array(task.classes.names)[absent])
        if absent.sum() == len(absent) - 1:
            raise DataError(
                f"the data have one class only, and none of {names}. Add rows of another."
            )
        log.warning(
            "The data have no row of %s that is open to training, "
            "so it counts nothing against that.",
            names,
        )
    return examples


def require_enough(count: int, which: str) -> None:
    if count < FOLDS:
        raise DataError(
            f"training needs at least {FOLDS} rows{which}, and has {counted(count, 'row')}."
        )


def _squash(trunk: Trunk) -> Squash | None:
    """What follows the squashing operator is a factor and an offset, which the values show."""
    head, graph = trunk.head, trunk.host.graph
    if not head.linear:
        return None
    op = next(
        graph.nodes[i].op_type
        for i in graph.readers[head.linear]
        if graph.nodes[i].op_type in _SQUASHES
    )
    x = _SQUASHES[op](trunk.scores().reshape(-1, head.width).astype(np.float64))[0]
    y = head.scores.axes.rows(trunk.values([head.scores.tensor])[head.scores.tensor], head.width)
    factor = np.divide(
        ((x - x.mean(axis=0)) * y).mean(axis=0),
        x.var(axis=0),
        where=x.var(axis=0) > 0,
        out=np.ones(head.width),
    )
    return Squash(op, factor.astype(np.float32), (y - factor * x).mean(axis=0).astype(np.float32))


def _with_crisp_rules(examples: Examples, patch: Patch, head: int) -> Examples:
    """Add the weighted rules and the guarantees. An answer that those settle would only mislead."""
    builder, theory, task = Builder(patch.theory.circuit), patch.theory, examples.task
    if nodes := offset_nodes(builder, theory, head, patch.host.heads[head]):
        examples = replace(
            examples, offsets=examples.read(crisp_probe(patch, builder, nodes, "float32"))
        )
    if not (guarantees := theory.about(head, "always", "never")):
        return examples
    if task.gives_values:
        holds = examples.read(crisp_probe(patch, builder, [rule.holds for rule in guarantees]))
        return examples.part(holds.sum(axis=1) == 0)
    off, on = task.settled(builder, theory, head)
    is_off, is_on = [
        examples.read(crisp_probe(patch, builder, nodes))
        for nodes in (off, [FALSE] if task.gives_one else on)
    ]
    pushes = np.float32(CERTAIN) * (is_on.astype(np.float32) - is_off)[:, -task.width :]
    examples = replace(
        examples, offsets=pushes if examples.offsets is None else examples.offsets + pushes
    )
    if not task.gives_one:
        return replace(examples, weights=examples.weights * ~(is_off | is_on))
    return examples.part(
        ~is_off[np.arange(len(examples)), examples.labels] & ((~is_off).sum(axis=1) > 1)
    )


def dealt(examples: Examples, seed: int) -> Array:
    """Give each fold its share of each class. A class's only row is never held back."""
    owners, which = np.unique(examples.owners, return_inverse=True)
    order, labels = np.random.default_rng(seed).permutation(len(owners)), examples.labels
    is_stratified = examples.task.gives_one and not examples.positions
    order = order[np.argsort(labels[order], kind="stable")] if is_stratified else order
    folds = np.empty(len(owners), int)
    folds[order] = np.arange(len(owners)) % max(FOLDS, len(owners) // _LARGEST_FOLD)
    if is_stratified and not (is_alone := np.bincount(labels)[labels] == 1).all():
        folds[is_alone] = -1
    return folds[which]


def frequencies(task: Task, labels: Array) -> Array:
    """Count the rows of each class, or those on which each label is on."""
    return (
        np.bincount(labels, minlength=task.classes.count) if task.gives_one else labels.sum(axis=0)
    )


def _class_weights(task: Task, labels: Array, chosen: str | Mapping[str, float] | None) -> Array:
    """Give a weight for each class, or for each label where it is on."""
    weights = np.ones(task.classes.count, np.float32)
    if chosen is None:
        return weights
    if task.gives_values:
        raise TrainingError("a regression has no classes to weigh. Leave --class-weights out.")
    if chosen == "balanced":
        shares = frequencies(task, labels).clip(1) / len(labels)
        return (1 / (len(shares) * shares) if task.gives_one else (1 - shares) / shares).astype(
            np.float32
        )
    if isinstance(chosen, str):
        raise TrainingError("--class-weights is 'balanced', or pairs such as deny=2,approve=1.")
    places = task.classes.indices([str(name) for name in chosen])
    for name, weight in chosen.items():
        if str(name) not in places:
            raise TrainingError(
                f"unknown class '{name}' in --class-weights. "
                + suggestion(str(name), task.classes.names)
            )
        if not 0 <= weight < 1e30:
            raise TrainingError(f"the weight of '{name}' must be zero or more, not {weight}.")
        weights[places[str(name)]] = weight
    return weights
