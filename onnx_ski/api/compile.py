"""`compile`: the rules alone as a model."""

import logging
from dataclasses import dataclass
from typing import Unpack

from onnx_ski import options
from onnx_ski.analysis.findings import unused_helpers
from onnx_ski.analysis.verification import verify_alone
from onnx_ski.api.opening import RulesLike, asked_in, features_in, read_rules
from onnx_ski.api.results import Made, written
from onnx_ski.errors import RuleError
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.options import Logic, Naming
from onnx_ski.patch.alone import rules_alone
from onnx_ski.patch.build import build
from onnx_ski.patch.plan import Choices

log = logging.getLogger("onnx_ski")


@dataclass(frozen=True)
class Compiled(Made):
    logic: str
    binding: dict[str, str]
    classes: list[str] | None
    nodes: int
    bytes: int


def compile(
    rules: RulesLike,
    output: PathLike | None = None,
    *,
    logic: Logic = "fuzzy",
    omega: float | None = None,
    **naming: Unpack[Naming],
) -> Compiled:
    """Make a model with the input `features` and the output `truth`, a column for each class.

    `omega` is KBANN's link weight. The default is one that provably keeps the rules' answers.
    """
    options.check(naming, Naming)
    options.require_choice("logic", logic, Logic, RuleError)
    if omega is not None and not (logic == "kbann" and 0 < omega < 1e6):
        raise RuleError("--omega is a weight above zero, for --logic kbann.")
    file, features = read_rules(rules, naming), features_in(naming)
    refuse_overwrite(output, *file.paths)
    program, declared = file.program, file.program.declarations
    if not (declared.features or features):
        features = [None] * (
            max([len(clause.head.args) for clause in program.rules], default=1) - 1
        )
        if not (features or declared.side_inputs or declared.sequences):
            raise RuleError(f"the rules do not say what their columns are. {NAME_THE_FEATURES}")
    patch = rules_alone(
        program, asked_in(naming), features, Choices(logic=logic), file.context, omega
    )
    theory, task = patch.theory, patch.host.heads[0].task
    for rule in theory.rules:
        if (
            theory.is_relation(rule)
            or theory.circuit.types[rule.holds].stage
            or theory.circuit.types[rule.holds].axes
        ):
            raise theory.error(
                rule,
                "this clause needs a model's answers or positions, and rules alone have none",
                "Use 'onnx-ski inject'.",
            )
    for found in unused_helpers(program):
        log.warning("%s", found)
    if theory.is_positional:
        log.warning("Nothing names the columns, so they are in the order of the heads' arguments.")
    model = build(patch).model
    verified = verify_alone(model, run=True)
    classes = None if task.gives_values else list(task.classes.names)
    return Compiled(
        model,
        written(model, output),
        verified,
        logic,
        dict(theory.binding),
        classes,
        len(model.proto.graph.node),
        model.size(),
    )
