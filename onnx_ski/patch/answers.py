"""Runs a model's head and reads what it decided."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx_ski.errors import ModelError
from onnx_ski.graph.emitter import Array
from onnx_ski.graph.index import Graph
from onnx_ski.graph.model import Model
from onnx_ski.host.head import Task
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import Feeds, Runner, row_count
from onnx_ski.runtime.sessions import Device

NO_ANSWER = -1


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Array) -> Array:
    # numpy reduces across long rows many times faster than along short ones.
    limit, turned = np.finfo(logits.dtype).max / 2, np.ascontiguousarray(logits.T)
    finite = turned.clip(-limit, limit)
    powers = np.exp(finite - finite.max(axis=0))
    return (powers / powers.sum(axis=0)).T


@dataclass(frozen=True)
class Answers:
    """A head's result, a row for each example."""

    task: Task
    result: Array
    activation: str | None

    @cached_property
    def values(self) -> Array:
        """A probability for each class or label, or a regression's values."""
        result = self.result.astype(np.result_type(self.result, np.float32), copy=False)
        if self.task == "regression":
            return result
        if self.activation == "LogSoftmax":
            result = np.exp(result)
        elif self.activation is None:
            is_single = self.task == "multiclass" or (self.task, result.shape[1]) == ("binary", 2)
            with np.errstate(invalid="ignore"):
                result = softmax(result) if is_single else sigmoid(result)
        return (
            np.hstack([1 - result, result])
            if (self.task, result.shape[1]) == ("binary", 1)
            else result
        )

    @cached_property
    def decisions(self) -> Array:
        """A class index (NO_ANSWER where the scores are NaN), a row of labels, or the values."""
        if self.task == "regression":
            return self.values
        if self.task == "multilabel":
            return self.values > 0.5
        scores = self.result if self.result.shape[1] > 1 else self.values
        best = scores.argmax(axis=1)
        return np.where(np.isnan(scores[np.arange(len(best)), best]), NO_ANSWER, best)


def spell(decision: Array, task: Task, names: Sequence[str]) -> str:
    """Write one row's decision, or its label, for a reader."""
    if task == "regression":
        return ", ".join(f"{value:.7g}" for value in decision)
    if task == "multilabel":
        return ", ".join(name for name, is_on in zip(names, decision) if is_on) or "(none)"
    return "" if decision == NO_ANSWER else names[int(decision)]


class Predictor:
    """Runs `model`, which is the patch's host or was built from it, so both name the head alike.

    `aliases` gives, for an input of this model, the name that it has in the feeds. `also` names
    more tensors for the runner to give.
    """

    def __init__(
        self,
        patch: Patch,
        model: Model,
        device: Device = "cpu",
        aliases: Mapping[str, str] | None = None,
        also: Sequence[str] = (),
    ) -> None:
        self._widths = {patch.head.width, max(patch.head.width, 2)}
        self._is_guessed = patch.head.is_guessed and not patch.choices.logic
        self.model, self._name, self._aliases = model, patch.head.result, aliases or {}
        self._task = patch.known_task or "regression"
        # The truths of a compiled model are final as they stand.
        self._activation = "Sigmoid" if patch.choices.logic else patch.head.activation
        self.runner = Runner(Graph(model).cut([self._name, *also]), device)

    def _own(self, feeds: Feeds) -> Feeds:
        return {**feeds, **{name: feeds[alias] for name, alias in self._aliases.items()}}

    def answer(self, feeds: Feeds) -> Answers:
        return self.read(self.runner.run(self._own(feeds)), row_count(feeds))

    def read(self, outputs: Mapping[str, Array], count: int) -> Answers:
        result = outputs[self._name].reshape(count, -1)
        if result.shape[1] not in self._widths:
            raise ModelError(
                f"'{self._name}' of {self.model.name} is not the size that it declares."
            )
        if self._is_guessed and self._task != "regression":
            totals = result.sum(axis=1) if self._activation == "Softmax" else np.ones(1)
            if ((result < -0.01) | (result > 1.01)).any() or (np.abs(totals - 1) > 0.5).any():
                raise ModelError(
                    f"'{self._name}' of {self.model.name} is neither logits nor probabilities. "
                    "Export the model's logits or, if it gives values, say --task regression."
                )
        return Answers(self._task, result, self._activation)

    def seconds(self, feeds: Feeds) -> float:
        return self.runner.seconds(self._own(feeds))
