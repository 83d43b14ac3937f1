"""`constrain`: train a model's own weights under rules, and add no node."""

from typing import Unpack

from onnx_ski import options
from onnx_ski.analysis.verification import verify_alone
from onnx_ski.api.header import named_by_header
from onnx_ski.api.opening import ModelLike, RulesLike, asked_in, features_in, open_any, read_rules
from onnx_ski.api.results import written
from onnx_ski.api.training import Trained, read_rows, summarise, warn_of_rules
from onnx_ski.data.dataset import Dataset
from onnx_ski.data.sources import Data
from onnx_ski.errors import ModelError, TrainingError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.opsets import as_given
from onnx_ski.options import Descent, Method
from onnx_ski.patch.compiling import host_of, patch_of, read_heads
from onnx_ski.patch.plan import Choices
from onnx_ski.runtime.sessions import require_cuda
from onnx_ski.training.constrain import constrain_host, refuse_unfit
from onnx_ski.training.processes import is_first_process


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
    **descent: Unpack[Descent],
) -> Trained:
    """Give the same graph with new weights, trained on the labels and on what the rules say.

    "semantic" penalises the probability of answers that the rules contradict, also on
    `unlabelled` rows. "kill" is the published lambda layer.
    """
    options.check(descent, Descent)
    options.require_choice("method", method, Method, TrainingError)
    if descent.get("device") == "cuda":
        require_cuda()
    opened, file = open_any(model), read_rules(rules, descent)
    # The result has no record from which the host could be had back.
    refuse_overwrite(output, model, data, unlabelled, *file.paths)
    if opened.record:
        raise ModelError(
            f"{opened.model.name} holds rules already. Take them out with 'onnx-ski eject'."
        )
    if method == "kill" and unlabelled is not None:
        raise TrainingError(
            "KILL's cost needs a label on every row. Use --method semantic with --unlabelled."
        )
    graph, program = opened.graph(), file.program
    heads = read_heads(graph, program, asked_in(descent))
    named = named_by_header(graph, heads, program, data, descent)
    host = named or host_of(graph, heads, program, features_in(descent))
    patch = patch_of(host, program, Choices(positional=positional), file.context)
    refuse_unfit(patch, method)

    rows, extra = read_rows(patch, data, descent, bool(named), trains_all=True), None
    warn_of_rules(patch, program, rows)
    if unlabelled is not None:
        extra = Dataset(
            host, patch.theory, unlabelled, {"decimal": descent.get("decimal")}, "ignored"
        ).whole()
    outcome = constrain_host(patch, rows, extra, method, descent)
    trained = as_given(outcome.patch.host.graph.model)
    verified = verify_alone(trained, verify)
    return Trained(
        trained,
        written(trained, output if is_first_process() else None),
        verified,
        summarise(method, [outcome], rows),
    )
