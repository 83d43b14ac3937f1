"""Runs a model, and reads what each head decided."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.errors import DataError, ModelError
from onnx_ski.graph.cut import cut
from onnx_ski.graph.model import Model
from onnx_ski.host.head import Head
from onnx_ski.host.host import Host
from onnx_ski.options import Device
from onnx_ski.runtime.runner import Feeds, Runner, row_count, take
from onnx_ski.tasks.task import Answers

# No table of rules or of classes by answers grows past about this many cells.
_CELLS = 2**23
# The label of a position that is not to count.
IGNORED = -100


def unpadded(host: Host, head: Head, answers: Answers, feeds: Feeds) -> Answers:
    """Keep the answers at positions that are not padding, and say which those are."""
    if not head.has_positions:
        return answers
    mask, count = host.schema.mask, row_count(feeds)
    if mask is None or mask.tensor not in feeds:
        return answers._replace(present=np.ones((count, len(answers.values) // count), bool))
    present = feeds[mask.tensor].reshape(count, -1) != 0
    if present.size != len(answers.values):
        raise ModelError(
            f"'{mask.tensor}' does not have the positions of '{head.name}'. "
            "Name its mask with ':- mask(…).'"
        )
    kept = slice(None) if present.all() else present.ravel()
    return Answers(answers.values[kept], answers.decisions[kept], present)


class Predictor:
    """Runs `model`, which is the host or was built from it, so both name the heads alike.

    `aliases` gives, for an input of this model, the name that it has in the feeds.
    `also` are more outputs to run.
    """

    def __init__(
        self,
        host: Host,
        model: Model,
        device: Device = "cpu",
        aliases: Mapping[str, str] | None = None,
        also: Sequence[str] = (),
    ) -> None:
        self.host, self.model, self._aliases = host, model, aliases or {}
        self.runner = Runner(
            cut(model, [name for head in host.heads for name in head.tensors] + list(also)), device
        )

    def _own(self, feeds: Feeds) -> Feeds:
        return {**feeds, **{name: feeds[alias] for name, alias in self._aliases.items()}}

    def answer(self, feeds: Feeds) -> list[Answers]:
        return self.read(self.runner.run(self._own(feeds)), feeds)

    def read(self, tensors: dict[str, Array], feeds: Feeds) -> list[Answers]:
        count, found = row_count(feeds), []
        for head in self.host.heads:
            size, each = tensors[head.shown.tensor].size, count * head.shown.columns
            if size % each or (size != each and not head.has_positions):
                raise ModelError(
                    f"'{head.shown.tensor}' of {self.model.name} is not the size that it declares."
                )
            found.append(unpadded(self.host, head, head.read(tensors), feeds))
        return found

    def portions(self, feeds: Feeds, rules: int = 0) -> Iterator[slice]:
        """Divide rows so that their answers, and a table of rules by answers, stay small."""
        heads, positions = self.host.heads, 1
        if any(head.has_positions for head in heads):
            positions = max(
                a.present.size for a in self.answer(take(feeds, slice(1))) if a.present is not None
            )
        step = max(1, _CELLS // (positions * (rules + sum(4 * head.width for head in heads))))
        # A quantised model's answers depend on the batch, which is a multiple of this.
        step = step // 32 * 32 or step
        return (slice(start, start + step) for start in range(0, row_count(feeds), step))

    def seconds(self, feeds: Feeds) -> float:
        return self.runner.seconds(self._own(feeds))


def places_of(answers: Answers) -> tuple[Array, Array | None]:
    """Give each answer's example, and its position if it has one."""
    if answers.present is None:
        return np.arange(len(answers.decisions)), None
    examples, positions = np.nonzero(answers.present)
    return examples, positions


def labelled(head: Head, answers: Answers, labels: Array) -> tuple[Array | slice, Array]:
    """Give the answers that have a label, and those labels in the same order."""
    if answers.present is None:
        return slice(None), labels
    if labels.shape[1] != answers.present.shape[1]:
        raise DataError(
            f"the labels have {labels.shape[1]:,} positions, and '{head.name}' has "
            f"{answers.present.shape[1]:,}."
        )
    flat = labels[answers.present]
    known = np.flatnonzero((flat != IGNORED).reshape(len(flat), -1).all(axis=1))
    return known, flat[known]
