"""`inject`: put rules into a model."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

from onnx_ski.analysis.findings import unused_helpers
from onnx_ski.analysis.verification import verify as verify_model
from onnx_ski.api.opening import (
    ModelLike,
    Reading,
    RulesLike,
    open_any,
    read_rules,
    refuse_unknown,
    with_naming,
)
from onnx_ski.api.results import Made, written
from onnx_ski.errors import ModelError, listing
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.graph.index import Graph
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.patch.build import Opened, build
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.record import Choices

if TYPE_CHECKING:
    from onnx_ski.api.finetune import Training
    from onnx_ski.training.settings import Progress

log = logging.getLogger("onnx_ski")

# Proofs are a courtesy here, so they get this long. `check` gives them more.
_PROOF_SECONDS = 1.0


@dataclass(frozen=True)
class Injection(Made):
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
    replace: bool = False,
    verify: bool = True,
    seed: int = 0,
    progress: "Progress | None" = None,
    **reading: Unpack[Reading],
) -> Injection:
    """Graft learned rules onto a model, and guard it with the weighted and guaranteed ones.

    With `data`, also fine-tune the learned rules. `enforce` reads each class clause as `always`.
    `paper` joins only the classes' truths, and only at `at`. `replace` takes earlier rules out
    first. `verify=False` skips running the result. Nothing is written without `output`.
    """
    refuse_unknown(reading, Reading)
    refuse_overwrite(output, rules, data)
    opened = open_any(model)
    choices = with_naming(
        Choices(at=at, enforce=enforce, positional=positional, paper=paper), reading
    )
    patch = Patch(
        _host(opened, replace),
        read_rules(rules),
        choices,
        host_trained=bool(opened.record and opened.record.host_trained),
    )
    patch.layers.find(at)
    training = None
    if data is not None:
        from onnx_ski.api.finetune import train_new_patch

        patch, training = train_new_patch(patch, data, reading, seed, progress)
    patched = build(patch)
    _warn(patch)
    verified = verify_model(patch, patched, verify)
    theory, classes = patch.theory, patch.classes
    site, tensor = patch.layers.find(at) if patch.offered else (None, None)
    return Injection(
        patched,
        written(patched, output),
        verified,
        theory.bindings(),
        "position" if theory.binding.by_position else "name",
        list(classes.names) if classes.declared or classes.own else None,
        ", ".join(patch.head.outputs),
        patch.task,
        dict(Counter(rule.kind for rule in theory.rules)),
        site,
        tensor,
        len(patch.truths(patch.parameters.calibration)),
        (len(patch.graph.nodes), len(patched.proto.graph.node)),
        (patch.graph.model.size(), patched.size()),
        training,
    )


def _host(opened: Opened, replace: bool) -> Graph:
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
    return Graph(opened.require_host())


def _warn(patch: Patch) -> None:
    theory = patch.theory
    findings = unused_helpers(theory)
    if patch.choices.enforce:
        from onnx_ski.api.check import proved

        findings += [found for found in proved(patch, _PROOF_SECONDS) if found.fault != "repeated"]
    for found in findings:
        log.warning("%s", found)
    if siblings := patch.siblings():
        log.warning("The rules do not reach %s, though the same layers feed it.", listing(siblings))
    if theory.binding.by_position and not patch.choices.positional:
        log.warning(
            "Nothing names the model's columns, so the heads' arguments are bound by position. %s",
            NAME_THE_FEATURES,
        )
    if patch.offered and patch.task != "regression" and patch.classes.is_worded:
        theory.place(patch.classes, theory.rules)
