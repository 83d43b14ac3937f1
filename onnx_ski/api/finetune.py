"""`finetune`: train a patched model on data."""

from dataclasses import replace
from typing import Unpack

from onnx_ski import options
from onnx_ski.analysis.verification import verify as verify_patch
from onnx_ski.analysis.verification import verify_alone
from onnx_ski.api.header import named_by_header
from onnx_ski.api.opening import ModelLike, RulesLike, Subject, features_in, open_any, subject_of
from onnx_ski.api.results import written
from onnx_ski.api.training import Trained, read_rows, summarise
from onnx_ski.data.sources import Data
from onnx_ski.errors import TrainingError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.opsets import as_given
from onnx_ski.language.context import Context
from onnx_ski.language.program import Program, read_program
from onnx_ski.options import Scope, Tuning
from onnx_ski.patch.build import build
from onnx_ski.patch.compiling import host_of, patch_of
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices
from onnx_ski.runtime.sessions import require_cuda
from onnx_ski.training.kins import finetune_patch
from onnx_ski.training.processes import is_first_process


def finetune(
    model: ModelLike,
    data: Data,
    output: PathLike | None = None,
    *,
    train: Scope | None = None,
    rules: RulesLike | None = None,
    verify: bool = True,
    **tuning: Unpack[Tuning],
) -> Trained:
    """Train the new weights (`train="rules"`), all after `at` ("head"), or every weight ("all").

    The default is "rules", but for a KBANN, which is nothing but weights. `rules` lends its
    declarations to a model that holds no rules.
    """
    options.check(tuning, Tuning)
    options.require_choice("--train", train, Scope, TrainingError)
    if tuning.get("device") == "cuda":
        require_cuda()
    opened = open_any(model)
    opened.require_original()
    subject = subject_of(opened, rules, tuning)
    refuse_overwrite(output, data, *subject.rules.paths)
    logic = subject.patch.plan.choices.logic if subject.patch else None
    if logic in ("fuzzy", "crisp"):
        raise TrainingError(
            "a compiled model has no weights. Compile with --logic kbann to train one."
        )
    scope = train or ("all" if logic else "rules")

    patch, is_by_header = _bound(subject, data, tuning)
    rows = read_rows(patch, data, tuning, is_by_header, trains_all=scope == "all")
    outcomes = finetune_patch(patch, rows, scope, tuning)
    patch = outcomes[-1].patch
    tuned = build(patch).model if opened.record else as_given(patch.host.graph.model)
    verified = verify_patch(patch, tuned, verify) if opened.record else verify_alone(tuned, verify)
    return Trained(
        tuned,
        written(tuned, output if is_first_process() else None),
        verified,
        summarise(scope, outcomes, rows),
    )


def _bound(subject: Subject, data: Data, tuning: Tuning) -> tuple[Patch, bool]:
    """Give the patch to train, and whether it is the data's header that names its columns."""
    patch, graph, heads = subject.patch, subject.host.graph, subject.host.heads
    if patch is None:
        host = named_by_header(graph, heads, subject.rules.program, data, tuning)
        return patch_of(host or subject.host, Program(), Choices(), Context(())), bool(host)
    choices, theory = patch.plan.choices, patch.theory
    if (
        not theory.is_positional
        or choices.positional
        or choices.logic
        or patch.parameters.has_weight
        or theory.circuit.tables
    ):
        return patch, False
    # Nothing has been learned under the binding by position, so names may still replace it.
    program, names = read_program(theory.source), features_in(tuning)
    host = (
        host_of(graph, heads, program, names)
        if names
        else named_by_header(graph, heads, program, data, tuning)
    )
    if host is None:
        return patch, False
    return replace(
        patch_of(host, program, choices, Context(())), host_trained=patch.host_trained
    ), not names
