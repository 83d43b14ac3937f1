"""Where compiled rules go in a host. A plan holds nothing that training changes."""

from dataclasses import dataclass, replace
from functools import cached_property

from onnx_ski.circuit.schema import Column
from onnx_ski.circuit.theory import Theory
from onnx_ski.host.host import Host
from onnx_ski.host.layers import Join
from onnx_ski.lowering.readings import Sources
from onnx_ski.options import Logic


@dataclass(frozen=True)
class Choices:
    """What the user said that neither the host nor the rules show."""

    at: str | None = None
    enforce: bool = False
    positional: bool = False
    paper: bool = False
    reasons: bool = False
    # Set for a model that is the rules alone.
    logic: Logic | None = None


@dataclass(frozen=True)
class Plan:
    host: Host
    theory: Theory
    choices: Choices

    @cached_property
    def joins(self) -> tuple[list[Join], ...]:
        """For each head, where learned truths go in: after `--at`, and at the output layer.

        The paper's form has only the first. Several heads have only the second, since a hidden
        layer is not any one's own.
        """
        found = []
        for layers in self.host.layers:
            output = layers.output_join
            # With no say the host's product is gone, so the truths cannot ride on it.
            output = output if self.theory.say else replace(output, node=None)
            first = layers.next_join(layers.find(self.choices.at)[1]) or output
            is_alone = first.role == "output" or len(self.host.heads) > 1
            found.append(
                [output] if is_alone else [first] if self.choices.paper else [first, output]
            )
        return tuple(found)

    @cached_property
    def sources(self) -> Sources:
        graph, schema = self.host.graph, self.theory.schema
        circuit, first = self.theory.circuit, schema.fed[0]
        columns = [column for op, column in zip(circuit.ops, circuit.data) if op == "column"]
        declared = {given.name: (None, *given.shape) for given in schema.fed}
        shapes = {c.tensor: declared.get(c.tensor) or graph.shape(c.tensor) or () for c in columns}
        widths = {name: shape[1] for name, shape in shapes.items() if len(shape) == 2 and shape[1]}
        anchor = next((c for c in columns if not c.along), Column(first.name, 0, first.dtype))
        return Sources(anchor, widths, schema.mask or next((c for c in columns if c.along), None))
