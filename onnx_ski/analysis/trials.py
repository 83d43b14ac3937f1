"""Tries rules on rows aimed at each clause. A row that shows a clause at work needs no proof."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto

from onnx_ski.analysis.made_up_rows import MIDDLE, Aim, RowMaker, place
from onnx_ski.circuit.operations import Array, Node, Stage
from onnx_ski.circuit.schema import TEXT, Column, Input
from onnx_ski.circuit.theory import Rule, Theory
from onnx_ski.graph.cut import cut
from onnx_ski.graph.emitter import Emitter
from onnx_ski.graph.index import declared
from onnx_ski.graph.model import Model
from onnx_ski.lowering.lower import lower_crisp
from onnx_ski.lowering.readings import Sources
from onnx_ski.runtime.runner import Feeds, Runner

_POSITIONS, _TRIED_CELLS = 10, 2**25


class Trials:
    """Feeds the tensors that the rules read directly, so that no host is needed."""

    def __init__(self, theory: Theory, truths: Sequence[Node]) -> None:
        self.theory, self.maker, circuit = theory, RowMaker(theory), theory.circuit
        runnable = [t for t in dict.fromkeys(truths) if circuit.types[t].stage == Stage.INPUTS]
        self.rows = {truth: row for row, truth in enumerate(runnable)}
        # How many examples to try at once.
        self.step = max(32, _TRIED_CELLS // max(len(runnable), 1))
        anchor = Column("trial positions", 0, "float32", "whole")
        self._inputs: dict[str, Input] = {}
        read = [column for feature in theory.schema.features for column in feature.sources]
        for column in [anchor, *read, *circuit.leaves("column", *runnable)]:
            width = max(column.position + 1, _width(self._inputs.get(column.tensor), column))
            shape = {
                "": (width,),
                "whole": (_POSITIONS,),
                "first": (width, _POSITIONS),
                "last": (_POSITIONS, width),
            }[column.along]
            if column.along or column.tensor not in {c.tensor for c in read if c.along}:
                self._inputs[column.tensor] = Input(column.tensor, column.dtype, shape)
        self._runner = None
        if runnable:
            emit = Emitter()
            lowered = lower_crisp(
                emit,
                circuit,
                [(runnable, "bool")],
                Sources(anchor._replace(along=""), positions=anchor),
            )
            output = emit.op("Transpose", lowered.blocks[0], perm=[*range(1, lowered.rank), 0])
            inputs = [
                declared(Input(g.name, g.dtype, (None,) * len(g.shape)))
                for g in self._inputs.values()
            ]
            self._runner = Runner(cut(Model(ModelProto(ir_version=8)), [output], emit, inputs))

    def feeds(self, aims: Sequence[Aim]) -> Feeds:
        feeds = {
            n: np.full(
                (len(aims), *[size or 1 for size in g.shape]), "" if g.dtype == TEXT else 1, g.dtype
            )
            for n, g in self._inputs.items()
        }
        self.maker.scatter(feeds)
        place(feeds, aims)
        return feeds

    def run(self, feeds: Feeds) -> Array:
        """Give, for each example and each of `rows`, whether it holds at the position aimed at."""
        assert self._runner
        (values,) = self._runner.run(feeds).values()
        if values.ndim == 2:
            return values
        return values[
            np.arange(len(values)),
            np.where(np.arange(len(values)) % 2, -1, MIDDLE) % values.shape[1],
        ]

    def together(self, groups: Sequence[Sequence[Rule]]) -> Iterator[dict[str, str] | None]:
        """Aim a row at each group of rules, and spell it out if they all hold outright there."""
        for at in range(0, len(groups), self.step):
            truths = [[rule.outright for rule in group] for group in groups[at : at + self.step]]
            feeds = self.feeds([self.maker.aim(own) for own in truths])
            holds = self.run(feeds) if self.rows else None
            for row, own in enumerate(truths):
                is_met = holds is not None and all(
                    truth in self.rows and holds[row, self.rows[truth]] for truth in own
                )
                yield self._example(feeds, row, own) if is_met else None

    def shown(self, aim: Aim, *rules: Rule) -> dict[str, str]:
        nodes = [node for rule in rules for node in (rule.holds, rule.value) if node is not None]
        return self._example(self.feeds([aim]), 0, nodes)

    def _example(self, feeds: Feeds, row: int, nodes: Sequence[Node]) -> dict[str, str]:
        return self.maker.shown(feeds, row, self.theory.circuit.leaves("column", *nodes))


def _width(given: Input | None, column: Column) -> int:
    return 1 if given is None else given.shape[0 if column.along == "first" else -1] or 1
