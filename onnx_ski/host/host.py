"""A model as rules and data see it: its graph, its heads and its features."""

from dataclasses import dataclass, replace
from functools import cached_property

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Schema
from onnx_ski.errors import ModelError
from onnx_ski.graph.index import Graph
from onnx_ski.host.head import Head
from onnx_ski.host.layers import Layers


@dataclass(frozen=True)
class Host:
    graph: Graph
    heads: tuple[Head, ...]
    schema: Schema

    @cached_property
    def layers(self) -> tuple[Layers, ...]:
        return tuple(Layers(self.graph, head) for head in self.heads)

    def with_weights(self, weights: dict[str, Array]) -> "Host":
        return (
            replace(self, graph=Graph(self.graph.model.with_weights(weights))) if weights else self
        )

    def require_settled(self) -> None:
        for head in (head for head in self.heads if not head.is_settled):
            if head.width == 1:
                raise ModelError(
                    f"'{head.name}' is one raw number, which could be a logit or a value. "
                    "Give --task binary or --task regression."
                )
            raise ModelError(
                f"'{head.name}' is squashed into a range, so it holds values and not the scores of "
                "classes. Give --task regression to bound it or, if these are classes after all, "
                "--task multiclass or --task multilabel."
            )

    def protected(self) -> list[str]:
        """List the tensors that must keep their values: other heads, and what the rules read."""
        graph, scores = self.graph, [head.scores.tensor for head in self.heads]
        own = graph.downstream(scores) | {graph.maker[name] for name in scores}
        own |= graph.downstream(pick.tensor for head in self.heads for pick in head.picks)
        read = {column.tensor for feature in self.schema.features for column in feature.reads}
        return [
            *(name for name in graph.outputs if graph.maker.get(name) not in own),
            *sorted(read),
        ]
