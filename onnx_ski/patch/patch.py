"""All that a patched model is built from."""

from dataclasses import dataclass, replace

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.theory import Theory
from onnx_ski.host.host import Host
from onnx_ski.patch.parameters import Parameters
from onnx_ski.patch.plan import Plan


@dataclass(frozen=True)
class Patch:
    plan: Plan
    parameters: Parameters
    host_trained: bool = False

    @property
    def host(self) -> Host:
        return self.plan.host

    @property
    def theory(self) -> Theory:
        return self.plan.theory

    def trained(self, parameters: Parameters, host_weights: dict[str, Array]) -> "Patch":
        plan = (
            replace(self.plan, host=self.host.with_weights(host_weights))
            if host_weights
            else self.plan
        )
        return Patch(plan, parameters, self.host_trained or bool(host_weights))

    def as_trained(self) -> "Patch":
        """Give the rules as they read crisply now, with the numbers that training has moved."""
        circuit = self.theory.circuit
        moved = dict(
            zip((n.node for n in self.theory.numbers), self.parameters.numbers[:, 0].tolist())
        )
        moved = {
            n.node: moved[n.node]
            for n in self.theory.numbers
            if moved[n.node] != np.float32(n.written)
        }
        if not moved:
            return self
        circuit = replace(
            circuit,
            ops=tuple("constant" if node in moved else op for node, op in enumerate(circuit.ops)),
            args=tuple(() if node in moved else args for node, args in enumerate(circuit.args)),
            data=tuple(moved.get(node, data) for node, data in enumerate(circuit.data)),
        )
        return replace(self, plan=replace(self.plan, theory=replace(self.theory, circuit=circuit)))
