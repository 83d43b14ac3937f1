"""Goes on from the convex fit by descent: at `--at`, in the rules' numbers, in the host."""

from dataclasses import dataclass

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.options import Tuning
from onnx_ski.training.acceptance import Held
from onnx_ski.training.loop import Run, Trainer, shuffled
from onnx_ski.training.network import Network
from onnx_ski.training.selection import Candidate


@dataclass(frozen=True)
class Descended:
    trainer: Trainer
    # The run that found the schedule.
    run: Run
    held: Held
    # The logits on the same answers before the first step.
    first: Array

    def on_all_rows(self, rows: Array, start: dict[str, Array] | None) -> dict[str, Array]:
        return self.trainer.finish(self.run, shuffled(rows), rows, start).weights


def descend(network: Network, linear: Candidate | None, options: Tuning) -> Descended:
    """Find a schedule on one fold. Try it on the others too, if that is cheap."""
    examples = network.examples
    objective = network.objective(linear.ridge if linear else 1.0, options)
    trainer = Trainer(
        objective, options, len(np.unique(examples.owners)), bool(network.host_weights)
    )
    splits = list(examples.splits())
    starts = [network.start(fit) for fit in linear.fits] if linear else [{}] * len(splits)
    runs, parts = list[Run](), []
    for (fitted, held), start in zip(splits, starts):
        draw = shuffled(np.unique(examples.owners[fitted]))
        watched = np.unique(examples.owners[held])
        if runs and (network.host_weights or objective.is_heavy or runs[0].engine.name != "ort"):
            break
        if runs:
            runs.append(
                trainer.repeat(
                    "Training on other folds", draw, watched, trainer.settled(runs[0].rates), start
                )
            )
        else:
            runs.append(trainer.search("Training", draw, watched, start))
        parts.append(
            (
                np.flatnonzero(held),
                *map(examples.part(held).pick, (runs[-1].first, runs[-1].logits)),
            )
        )
    answers, first, logits = map(np.concatenate, zip(*parts))
    return Descended(trainer, runs[0], Held(examples.part(answers), logits), first)
