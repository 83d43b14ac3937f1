"""`compile`: the rules alone as a model."""

import logging
from dataclasses import dataclass, replace
from typing import Unpack, get_args

from onnx_ski.analysis.findings import unused_helpers
from onnx_ski.analysis.verification import verify
from onnx_ski.api.opening import Naming, RulesLike, read_rules, refuse_unknown, with_naming
from onnx_ski.api.results import Made, written
from onnx_ski.errors import RuleError, listing
from onnx_ski.files import PathLike, refuse_overwrite
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.patch.alone import rules_alone
from onnx_ski.patch.build import build
from onnx_ski.patch.record import Choices, Logic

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
    refuse_unknown(naming, Naming)
    refuse_overwrite(output, rules)
    if logic not in get_args(Logic):
        raise RuleError(f"unknown logic '{logic}'. Choose from: {listing(get_args(Logic))}.")
    if omega is not None and not (logic == "kbann" and 0 < omega < 1e6):
        raise RuleError("--omega is a weight above zero, for --logic kbann.")
    program, choices = read_rules(rules), with_naming(Choices(logic=logic), naming)
    if not (program.declarations.features or choices.features):
        listed = max(len(clause.head.args) for clause in program.rules) - 1
        if not listed and not program.declarations.side_inputs:
            raise RuleError(f"the rules do not say what their columns are. {NAME_THE_FEATURES}")
        choices = replace(choices, features=[None] * listed)
    patch = rules_alone(program, choices, omega)
    for found in unused_helpers(patch.theory):
        log.warning("%s", found)
    if patch.theory.binding.by_position:
        log.warning("Nothing names the columns, so they are in the order of the heads' arguments.")
    model = build(patch)
    verified = verify(patch, model, run=True)
    classes = None if patch.task == "regression" else list(patch.classes.names)
    return Compiled(
        model,
        written(model, output),
        verified,
        logic,
        patch.theory.bindings(),
        classes,
        len(model.proto.graph.node),
        model.size(),
    )
