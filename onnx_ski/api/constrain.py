"""`constrain`: train a model's own weights under rules, and add no node."""

from dataclasses import replace
from typing import Unpack

from onnx_ski.analysis.verification import verify as verify_model
from onnx_ski.api.data import open_data
from onnx_ski.api.finetune import (
    Trained,
    Tuning,
    read_rows,
    settings_from,
    summarise,
    warn_of_rules,
)
from onnx_ski.api.opening import ModelLike, RulesLike, open_any, read_rules, with_naming
from onnx_ski.api.results import written
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, TrainingError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.index import Graph
from onnx_ski.language.program import Program
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import Choices
from onnx_ski.training.constrain import constrain_host, refuse_unfit
from onnx_ski.training.engine import is_first_process
from onnx_ski.training.settings import Method, require_choice


def constrain(
    model: ModelLike,
    rules: RulesLike,
    data: Data,
    output: PathLike | None = None,
    *,
    method: Method = "semantic",
    unlabelled: Data = None,
    positional: bool = False,
    verify: bool = True,
    **tuning: Unpack[Tuning],
) -> Trained:
    """Give the same graph with new weights, trained on the labels and on what the rules say.

    "semantic" penalises the probability of classes that the rules contradict, also on
    `unlabelled` rows. "kill" is the published lambda layer.
    """
    require_choice("method", method, Method)
    refuse_overwrite(output, rules, data, unlabelled)
    settings, opened = settings_from(tuning), open_any(model)
    if opened.record:
        raise ModelError(
            f"{opened.model.name} holds rules already. Take them out with 'onnx-ski eject'."
        )
    if method == "kill" and unlabelled is not None:
        raise TrainingError(
            "KILL's cost needs a label on every row. Use --method semantic with --unlabelled."
        )
    patch = Patch(
        Graph(opened.model), read_rules(rules), with_naming(Choices(positional=positional), tuning)
    )
    refuse_unfit(patch)
    patch, rows, labels = read_rows(patch, data, tuning, trains_all=True)
    warn_of_rules(patch, rows)
    extra = None
    if unlabelled is not None:
        extra = open_data(patch, unlabelled, {"decimal": tuning.get("decimal")}, "ignored").whole()
    outcome = constrain_host(patch, rows, labels, extra, method, settings)
    trained = outcome.patch.graph.model
    verified = verify_model(replace(outcome.patch, program=Program()), trained, verify)
    training = summarise(method, outcome, rows, labels, opened.model, trained, settings.device)
    return Trained(
        trained, written(trained, output if is_first_process() else None), verified, training
    )
