"""A host, its rules and what they have learned: all that a patched model is built from."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnx_ski.circuit.circuit import COMPARISONS, Node
from onnx_ski.circuit.classes import Classes
from onnx_ski.circuit.schema import TEXT, Column, Schema
from onnx_ski.errors import ModelError, RuleError
from onnx_ski.graph.emitter import Array
from onnx_ski.graph.index import Graph
from onnx_ski.host.head import Head, Task
from onnx_ski.host.heads import choose_head, layers_behind
from onnx_ski.host.inputs import interface
from onnx_ski.host.layers import Join, Layers
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import Program
from onnx_ski.language.theory import Theory, resolve
from onnx_ski.language.truths import Truth, offered_truths
from onnx_ski.lowering.lower import Tensors
from onnx_ski.patch.record import Calibration, Choices


@dataclass(frozen=True)
class Learned:
    """The parameters that a patch adds to its host."""

    calibration: Calibration | None
    # For each join's role, a row for each kept truth and a last row for the bias.
    weights: dict[str, Array]
    # The factor on the host's own scores.
    say: float = 1.0
    # The trainable numbers inside the rules, as a column.
    numbers: Array = field(default_factory=lambda: np.zeros((0, 1), np.float32))

    @property
    def is_trained(self) -> bool:
        return any(weights.any() for weights in self.weights.values())


def class_names(program: Program, choices: Choices) -> tuple[str, ...] | None:
    declared, given = program.declarations.classes, choices.classes
    if declared and given and declared != given:
        raise RuleError("--classes differs from the rules' classes. Give them in one place.")
    return tuple(declared or given or ()) or None


@dataclass(frozen=True)
class Patch:
    """The rules may be empty, so this also describes a model that has none."""

    graph: Graph
    program: Program = field(default_factory=Program)
    choices: Choices = field(default_factory=Choices)
    learned: Learned | None = None
    host_trained: bool = False

    def updated(self, learned: Learned | None, host_weights: dict[str, Array]) -> "Patch":
        """Give the same rules with new parameters, without resolving them again."""
        graph = Graph(self.graph.model.with_weights(host_weights)) if host_weights else self.graph
        trained = self.host_trained or bool(host_weights)
        patch = replace(self, graph=graph, learned=learned, host_trained=trained)
        unchanged = self.__dict__.keys() & {"head", "schema", "theory", "offered", "joins"}
        return patch.knowing(**{name: self.__dict__[name] for name in unchanged})

    def knowing(self, **properties: object) -> "Patch":
        """Fill in cached properties that have already been worked out."""
        self.__dict__.update(properties)
        return self

    @cached_property
    def _class_names(self) -> tuple[str, ...] | None:
        return class_names(self.program, self.choices)

    @cached_property
    def head(self) -> Head:
        choices, names = self.choices, self._class_names
        return choose_head(self.graph, choices.head, choices.task, len(names or ()) or None)

    @property
    def known_task(self) -> Task | None:
        if self.choices.logic:
            return self.choices.task
        return self.head.task(self.choices.task, len(self._class_names or ()))

    @property
    def task(self) -> Task:
        if (task := self.known_task) is None:
            raise ModelError(
                f"'{self.head.outputs[0]}' is one raw number, which could be a logit or a value. "
                "Give --task binary or --task regression."
            )
        return task

    @cached_property
    def classes(self) -> Classes:
        if self.known_task in ("regression", None):
            return Classes(1)
        count = 2 if self.task == "binary" else self.head.width
        return Classes(count, self._class_names, self.head.labels)

    @cached_property
    def schema(self) -> Schema:
        declared = self.program.declarations
        if self.choices.logic:
            return lay_out(self.program, None, self.choices.features)
        host = interface(self.graph, self.head.scores, without=declared.side_inputs)
        return lay_out(self.program, host, self.choices.features)

    @cached_property
    def theory(self) -> Theory:
        if self.program.rules and self.task == "regression" and self.head.width > 1:
            raise ModelError(
                f"rules speak of one value, and '{self.head.outputs[0]}' has {self.head.width}."
            )
        return resolve(
            self.program,
            self.schema,
            regression=bool(self.program.rules) and self.task == "regression",
            enforce=self.choices.enforce,
            positional=self.choices.positional,
        )

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.graph, self.head)

    @cached_property
    def offered(self) -> list[Truth]:
        if self.choices.logic or not self.program.rules:
            return []
        return offered_truths(self.theory, "classes" if self.choices.paper else "goals")

    @cached_property
    def joins(self) -> list[Join]:
        """Where learned truths go in: after `--at`, and but for the paper's form at the output."""
        _, tensor = self.layers.find(self.choices.at)
        output = self.layers.output_join()
        first = self.layers.next_join(tensor) or output
        return [first] if first.role == "output" or self.choices.paper else [first, output]

    @property
    def parameters(self) -> Learned:
        """What has been learned, or else the start: no weight, and numbers as written."""
        if self.learned:
            return self.learned
        circuit, height = self.theory.circuit, len(self.offered) + 1
        weights = {join.role: np.zeros((height, join.units), np.float32) for join in self.joins}
        written = [circuit.data[circuit.args[node][0]] for node in self.theory.parameters.values()]
        return Learned(None, weights, numbers=np.array(written, np.float32).reshape(-1, 1))

    def truths(self, calibration: Calibration | None) -> list[Truth]:
        return [self.offered[index] for index in calibration.kept] if calibration else self.offered

    def scaled_nodes(self) -> list[Node]:
        """List the comparisons behind the offered truths whose width the rules leave open."""
        circuit = self.theory.circuit
        return [
            node
            for node in circuit.reachable(truth.node for truth in self.offered)
            if circuit.ops[node] in {*COMPARISONS, "level"} and circuit.data[node] is None
        ]

    def scales(self, calibration: Calibration | None) -> dict[Node, float]:
        return dict(zip(self.scaled_nodes(), calibration.scales)) if calibration else {}

    def tensors(self) -> Tensors:
        graph, schema = self.graph, self.schema
        columns = [column for feature in schema.features for column in feature.reads]
        columns += [
            Column(given.name, 0, given.dtype) for given in schema.inputs if given.dtype != TEXT
        ]
        if not columns:
            raise ModelError("the model has no numeric input or encoded text for rules to read.")
        shapes = {name: graph.shape(name) or () for name in {column.tensor for column in columns}}
        shapes |= {given.name: (None, *given.shape) for given in schema.side_inputs}
        widths = {name: shape[1] for name, shape in shapes.items() if len(shape) == 2 and shape[1]}
        return Tensors(columns[0], widths)

    def protected(self) -> list[str]:
        """List the tensors that must keep their values: other heads, and what the rules read."""
        graph = self.graph
        own = graph.downstream([self.head.scores]) | {graph.maker[self.head.scores]}
        others = [name for name in graph.outputs if name not in self.head.outputs]
        read = {column.tensor for feature in self.schema.features for column in feature.reads}
        return [*(name for name in others if graph.maker.get(name) not in own), *sorted(read)]

    def siblings(self) -> list[str]:
        """List the outputs that the head's own last layer feeds, but that a patch cannot reach."""
        behind = layers_behind(self.graph, self.head.scores)
        others = [name for name in self.protected() if name in self.graph.outputs]
        return [name for name in others if layers_behind(self.graph, name) == behind]
