"""`inject`: put rules into a model."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack, cast

from onnx_ski import options
from onnx_ski.analysis.findings import unused_helpers
from onnx_ski.analysis.verification import verify as verify_patch
from onnx_ski.api.opening import (
    ModelLike,
    RuleFile,
    RulesLike,
    asked_in,
    features_in,
    open_any,
    read_rules,
)
from onnx_ski.api.results import Made, written
from onnx_ski.errors import ModelError, SkiError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.index import Graph
from onnx_ski.host.head import Head
from onnx_ski.host.host import Host
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.language.program import Program
from onnx_ski.options import Tuning, Weighing
from onnx_ski.patch.build import build
from onnx_ski.patch.compiling import host_of, patch_of, read_heads, refuse_guessed_binding
from onnx_ski.patch.opening import Opened
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices

if TYPE_CHECKING:
    from onnx_ski.api.training import Training

log = logging.getLogger("onnx_ski")

# Proofs are a courtesy here, so they get this long. `check` gives them more.
_PROOF_SECONDS = 1.0


@dataclass(frozen=True)
class Injection(Made):
    """With several heads, `classes`, `head` and `task` are the first one's."""

    # Each feature that the rules read, and the columns that it is.
    binding: dict[str, str]
    bound_by: str
    classes: list[str] | None
    head: str
    task: str
    # How many clauses there are of each kind.
    rules: dict[str, int]
    at: str | None
    tensor: str | None
    truths: int
    nodes: tuple[int, int]
    bytes: tuple[int, int]
    training: "Training | None"
    heads: list[str]
    added_inputs: list[str]
    added_outputs: list[str]
    # False if some labels get a coherent answer that need not be the most probable one.
    is_exact: bool

    @property
    def needs_training(self) -> bool:
        return "learned" in self.rules and self.training is None


def inject(
    model: ModelLike,
    rules: RulesLike,
    output: PathLike | None = None,
    *,
    at: str | None = None,
    data: Any = None,
    enforce: bool = False,
    positional: bool = False,
    paper: bool = False,
    reasons: bool = False,
    replace: bool = False,
    verify: bool = True,
    **weighing: Unpack[Weighing],
) -> Injection:
    """Graft learned rules onto a model, and guard it with the weighted and guaranteed ones.

    With `data`, also fine-tune the learned rules. `enforce` reads each class clause as `always`.
    `paper` joins only the classes' truths, and only at `at`. `reasons` adds an output that says
    which clauses hold. `replace` takes earlier rules out first. `verify=False` skips running the
    result. Nothing is written without `output`.
    """
    options.check(weighing, Weighing)
    for name in ("seen", "recalibrate", "say") if data is None else ():
        if weighing.get(name):
            hint = " Without, declare ':- say(S).'" if name == "say" else ""
            raise SkiError(f"--{name} is for training, and needs --data.{hint}")
    opened = open_any(model)
    graph, file = _host_graph(opened, replace), read_rules(rules, weighing)
    refuse_overwrite(output, data, *file.paths)
    heads = read_heads(graph, file.program, asked_in(weighing))
    choices = Choices(at, enforce, positional, paper, reasons)
    if data is None:
        host = host_of(graph, heads, file.program, features_in(weighing))
        patch, training = _untrained(host, file, choices), None
    else:
        patch, training = _trained(graph, heads, file, choices, data, weighing)
    patch = dataclasses.replace(
        patch, host_trained=bool(opened.record and opened.record.host_trained)
    )
    patched, is_exact = build(patch)
    _warn(patch, file.program)
    verified = verify_patch(patch, patched, verify)

    theory, head, classes = patch.theory, heads[0], heads[0].task.classes
    site, tensor = (
        patch.host.layers[0].find("output" if heads[1:] else at) if theory.offered else (None, None)
    )
    kinds = {rule.clause: rule.kind for rule in theory.rules}
    return Injection(
        patched,
        written(patched, output),
        verified,
        dict(theory.binding),
        "position" if theory.is_positional else "name",
        list(classes.names) if classes.declared or classes.own else None,
        ", ".join(head.outputs),
        head.task.name,
        dict(Counter(kinds.values())),
        site,
        tensor,
        len(patch.parameters.readouts[0].truths),
        (len(graph.nodes), len(patched.proto.graph.node)),
        (graph.model.size(), patched.size()),
        training,
        [head.name for head in heads],
        [given.name for given in theory.schema.side_inputs],
        [added.name for added in patched.proto.graph.output[len(graph.outputs) :]],
        is_exact,
    )


def _host_graph(opened: Opened, replace: bool) -> Graph:
    record, name = opened.record, opened.model.name
    if record and not record.undo:
        raise ModelError(
            f"{name} is compiled from rules alone. Edit those rules, and compile again."
        )
    if record and not replace:
        raise ModelError(
            f"{name} already holds the rules of {record.rules_name}. Give --replace to take them "
            "out first, or put all the rules in one file and inject that into the original."
        )
    if record and record.host_trained:
        log.warning(
            "The host's own weights were trained beside the old rules, and stay as trained."
        )
    opened.require_original()
    return opened.graph()


def _untrained(host: Host, file: RuleFile, choices: Choices) -> Patch:
    patch = patch_of(host, file.program, choices, file.context)
    host.layers[0].find(choices.at)
    refuse_guessed_binding(patch, file.program)
    return patch


def _trained(
    graph: Graph,
    heads: tuple[Head, ...],
    file: RuleFile,
    choices: Choices,
    data: Any,
    weighing: Weighing,
) -> tuple[Patch, "Training | None"]:
    from onnx_ski.api.header import named_by_header, refuse_untrained_reading
    from onnx_ski.api.training import read_rows, summarise, warn_of_rules
    from onnx_ski.training.kins import finetune_patch

    named = named_by_header(graph, heads, file.program, data, weighing)
    patch = _untrained(
        named or host_of(graph, heads, file.program, features_in(weighing)), file, choices
    )
    if named:
        refuse_untrained_reading(patch)
    rows = read_rows(patch, data, weighing, tests_header=bool(named))
    build(patch)  # A rule that does not fit should fail before training, not after.
    warn_of_rules(patch, file.program, rows)
    if not patch.theory.offered:
        return patch, None
    outcomes = finetune_patch(patch, rows, "rules", cast("Tuning", weighing))
    return outcomes[-1].patch, summarise("rules", outcomes, rows)


def _warn(patch: Patch, program: Program) -> None:
    findings, choices = unused_helpers(program), patch.plan.choices
    if choices.enforce:
        from onnx_ski.analysis.proofs import Prover

        prover = Prover(
            patch.theory, [head.task for head in patch.host.heads], True, _PROOF_SECONDS
        )
        findings += [found for found in prover.findings() if found.fault != "repeated"]
    for found in findings:
        log.warning("%s", found)
    if patch.theory.is_positional and not choices.positional:
        log.warning(
            "Nothing names the model's columns, so the heads' arguments are bound by position. %s",
            NAME_THE_FEATURES,
        )
