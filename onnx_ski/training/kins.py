"""Fine-tunes a patch in three steps: calibrate, fit, accept."""

import logging
from dataclasses import replace

import numpy as np

from onnx_ski.circuit.builder import Builder
from onnx_ski.circuit.circuit import TRUE
from onnx_ski.data.batch import Batch
from onnx_ski.errors import TrainingError
from onnx_ski.options import Scope, Tuning
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.probes import crisp_probe
from onnx_ski.tasks.chance import CLEARLY
from onnx_ski.training.acceptance import LIKELY, STAYS, Acceptance, Held, Outcome, knows_nothing
from onnx_ski.training.descent import Descended, descend
from onnx_ski.training.design import designs
from onnx_ski.training.engine import NoEngine
from onnx_ski.training.examples import gather, require_classes
from onnx_ski.training.network import Network, as_served
from onnx_ski.training.operating_point import as_given, is_outgrown, operating_point
from onnx_ski.training.out_of_fold import as_evidence
from onnx_ski.training.ridge import SAYS, one_blas_thread
from onnx_ski.training.selection import Candidate, Selection
from onnx_ski.training.trunk import Trunk
from onnx_ski.training.weights import untied, weights_to_train

log = logging.getLogger("onnx_ski")


def finetune_patch(patch: Patch, rows: Batch, scope: Scope, options: Tuning) -> list[Outcome]:
    """Train each head in turn. The last outcome has the whole result."""
    if scope == "rules" and not _has_graft(patch):
        raise TrainingError(
            f"{patch.host.graph.model.name} has no learned rules to train. Inject some, or train "
            "the model's own weights with --train head or --train all."
        )
    outcomes = []
    for head in range(len(patch.host.heads)):
        with one_blas_thread():
            outcomes.append(_Head(patch, head, rows, scope, options).train())
        patch = outcomes[-1].patch
    return outcomes


def _has_graft(patch: Patch) -> bool:
    """A KBANN's rules are its own weights, so no truth joins it."""
    return bool(patch.theory.offered) and not patch.plan.choices.logic


class _Head:
    def __init__(self, patch: Patch, head: int, rows: Batch, scope: Scope, options: Tuning) -> None:
        self.given, self.index, self.options = patch, head, options
        self.patch = patch if scope == "rules" else untied(patch)
        self.readout = patch.parameters.readouts[head]
        self.host_weights = weights_to_train(self.patch, head, scope)
        self.trunk = Trunk(self.patch.host, head, rows, options.get("device", "cpu"))
        own = require_classes(
            gather(self.patch, self.trunk, options.get("seed", 0), options.get("class_weights"))
        )
        self.evidence = as_evidence(self.trunk, own, patch.theory.say, options)
        # A host that goes on training has no other scores than its own.
        examples = own if self.host_weights else self.evidence
        self.is_out_of_fold = examples is not own
        self.examples, self.design = as_served(self.patch, self.trunk, examples)

    def train(self, keeps_point: bool = True) -> Outcome:
        judge = self.calibrate(keeps_point)
        network, linear, descended = self.fit(judge)
        if (
            self.host_weights
            and descended
            and judge.keeps_point
            and is_outgrown(*descended.held, judge.point)
        ):
            return self.train(keeps_point=False)
        return self.accept(judge, network, linear, descended)

    def calibrate(self, keeps_point: bool) -> Acceptance:
        """Find the operating point that is to be kept, and so the loss that training lowers."""
        sample, builder = self.examples.sample(), Builder(self.patch.theory.circuit)
        if (
            not keeps_point
            or self.options.get("recalibrate")
            or self.options.get("class_weights")
            or self.patch.plan.choices.logic
            or knows_nothing(sample)
        ):
            return Acceptance(
                sample, as_given(sample, spares=not self.host_weights), keeps_point=False
            )
        clauses = [
            rule.holds
            for rule in self.patch.theory.about(self.index, "learned")
            if rule.holds != TRUE
        ]
        is_covered = sample.read(crisp_probe(self.patch, builder, [builder.any_of(clauses)]))[:, 0]
        return Acceptance(
            sample,
            operating_point(sample, is_covered, is_training=bool(self.host_weights)),
            keeps_point=True,
        )

    def fit(self, judge: Acceptance) -> tuple[Network, Candidate | None, Descended | None]:
        """Fit the output layer's weights exactly, if they are new. Then descend on everything."""
        patch, options, design, linear = self.patch, self.options, self.design, None
        if _has_graft(patch) and not design and patch.plan.joins[self.index][-1].role == "output":
            # A host that is training can scale its own scores.
            say = options.get("say") or (
                self.readout.say if self.host_weights or self.readout.say != 1 else None
            )
            selection = Selection(
                patch,
                self.index,
                replace(judge, examples=self.evidence.sample()),
                SAYS if say is None else (say, say),
                options.get("progress"),
            )
            linear = selection.choose()
            linear = linear if linear.is_accepted or not self.host_weights else None
            design = linear.design if linear else None
        elif _has_graft(patch) and not design:
            design = next(designs(patch, self.index, judge.examples))
        network = Network(patch, self.trunk, self.examples, judge.point, design, self.host_weights)
        try:
            return network, linear, descend(network, linear, options)
        except NoEngine as error:
            if (
                not linear
                or self.host_weights
                or patch.theory.numbers
                or options.get("engine", "auto") != "auto"
            ):
                raise
            log.warning("Only the output layer's new weights were trained, because %s", error)
            return network, linear, None

    def accept(
        self,
        judge: Acceptance,
        network: Network,
        linear: Candidate | None,
        descended: Descended | None,
    ) -> Outcome:
        start = network.start(linear.whole) if linear else None
        engine = descended.run.engine.name if descended else "none"
        if (
            descended
            and judge.is_harmless(descended.held)
            and self._helps(judge, linear, descended)
        ):
            weights = descended.on_all_rows(np.unique(self.examples.owners), start)
            return Outcome(
                network.patched(weights),
                descended.held,
                engine,
                len(descended.run.rates),
                self.is_out_of_fold,
            )
        if linear and start and linear.is_accepted and not self.host_weights:
            return Outcome(network.patched(start), linear.held, engine, 0, self.is_out_of_fold)
        if self.host_weights or self.design:
            log.warning(STAYS)
        else:
            log.warning("The learned rules did not help on held-back rows, so they get no weight.")
        patch = (
            self.given
            if self.design
            else Network(self.given, self.trunk, self.examples, judge.point, None, []).patched({})
        )
        return Outcome(
            patch, Held(judge.examples, judge.examples.served), engine, 0, self.is_out_of_fold
        )

    def _helps(self, judge: Acceptance, linear: Candidate | None, descended: Descended) -> bool:
        """Rules must earn a place. Descent that only goes on from there must not lose ground."""
        if not (self.host_weights or self.design or (linear and linear.is_accepted)):
            # Hidden layers that know the rows can feign a gain, by passing on what they know.
            is_fair = not (self.is_out_of_fold and linear) or bool(self.patch.theory.numbers)
            return is_fair and judge.gain(descended.held) > CLEARLY
        is_asked_for = bool(self.host_weights or self.options.get("epochs"))
        return is_asked_for or judge.gain(descended.held, descended.first) > -LIKELY
