"""`check`: find faults in a rule file, by proof and on data."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

from onnx_ski.analysis.clauses import ClauseFigures
from onnx_ski.analysis.findings import Finding, Survey, unused_helpers
from onnx_ski.analysis.proofs import Prover
from onnx_ski.api.opening import (
    ModelLike,
    Reading,
    RulesLike,
    open_any,
    read_rules,
    refuse_unknown,
    with_naming,
)
from onnx_ski.circuit.classes import NAME_THE_CLASSES, Classes
from onnx_ski.errors import DataError, listing
from onnx_ski.graph.index import Graph
from onnx_ski.language.guesses import apparent_features
from onnx_ski.language.layout import lay_out
from onnx_ski.language.program import Program
from onnx_ski.language.theory import resolve
from onnx_ski.patch.alone import rules_alone
from onnx_ski.patch.patch import Patch, class_names
from onnx_ski.patch.record import Choices

_PROOF_SECONDS = 120.0


@dataclass(frozen=True)
class Checked:
    """`confusion` has a row for each true class, and a column for each that the rules conclude.

    Its last column is for rows where they conclude none. A row with two conclusions counts twice.
    """

    file: str
    clause_count: int
    findings: list[Finding]
    rows: int | None = None
    clauses: list[ClauseFigures] | None = None
    classes: list[str] | None = None
    confusion: list[list[int]] | None = None


def check(
    rules: RulesLike,
    data: Any = None,
    *,
    model: ModelLike | None = None,
    enforce: bool = False,
    **reading: Unpack[Reading],
) -> Checked:
    """Find impossible, shadowed and repeated clauses, and guarantees that conflict.

    With `data`, also count how each clause fares. `model` supplies what only a model knows, such
    as the values of its text inputs.
    """
    refuse_unknown(reading, Reading)
    program, choices = read_rules(rules), with_naming(Choices(enforce=enforce), reading)
    if model is None:
        patch = _alone(program, replace(choices, logic="crisp"), data, reading)
    else:
        patch = Patch(Graph(open_any(model).require_host()), program, choices)
    findings = [*unused_helpers(patch.theory), *proved(patch, _PROOF_SECONDS)]
    checked = Checked(program.source.name, len(program.rules), findings)
    if data is not None:
        from onnx_ski.api.data import open_data

        survey, dataset = Survey(patch), open_data(patch, data, reading, "optional")
        for batch in dataset.batches():
            survey.add(batch)
        findings = [*findings, *survey.findings()]
        checked = replace(checked, rows=survey.rows, clauses=survey.clauses())
        if survey.confusion.any():
            checked = replace(
                checked, classes=list(patch.classes.names), confusion=survey.confusion.tolist()
            )
    return replace(checked, findings=sorted(findings, key=lambda found: found.line))


def proved(patch: Patch, seconds: float) -> list[Finding]:
    # With neither a model nor a declaration, there may be classes that no rule mentions.
    is_known = patch.program.declarations.classes or not patch.choices.logic
    count = patch.classes.count if is_known else None
    return list(Prover(patch.theory, patch.task != "multilabel", count, seconds).findings())


def _alone(program: Program, choices: Choices, data: Any, reading: Reading) -> Patch:
    """With no model, the order of features and of classes is of no account, so any will do."""
    if not (program.declarations.features or choices.features):
        choices = replace(choices, features=list(apparent_features(program)) or [None])
    if (
        class_names(program, choices)
        or choices.task == "regression"
        or (program.is_regression and not choices.task)
    ):
        return rules_alone(program, choices)
    theory = resolve(program, lay_out(program, None, choices.features))
    names = list(dict.fromkeys(rule.label or "" for rule in theory.rules))
    patch = rules_alone(program, replace(choices, classes=names))
    if data is None:
        return patch
    from onnx_ski.api.data import open_data

    labels = open_data(patch, data, reading, "optional").label_texts()
    known = Classes(len(names), tuple(names)).by_name(labels)
    if labels and not known:
        raise DataError(
            f"the labels ({listing(labels)}) are none of the rules' classes ({listing(names)}). "
            + NAME_THE_CLASSES
        )
    others = [label for label in labels if label not in known]
    return rules_alone(program, replace(choices, classes=[*names, *others])) if others else patch
