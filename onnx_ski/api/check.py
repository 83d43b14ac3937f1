"""`check`: find faults in a rule file, by proof and on data."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Unpack

from onnx_ski import options
from onnx_ski.analysis.clauses import ClauseFigures
from onnx_ski.analysis.findings import Finding, unused_helpers
from onnx_ski.analysis.proofs import Prover
from onnx_ski.analysis.survey import Survey
from onnx_ski.api.opening import (
    ModelLike,
    RuleFile,
    RulesLike,
    asked_in,
    features_in,
    open_any,
    read_rules,
)
from onnx_ski.circuit.classes import NAME_THE_CLASSES, Classes
from onnx_ski.circuit.schema import TEXT, Names
from onnx_ski.errors import DataError, listing
from onnx_ski.language.guesses import apparent_features, apparent_texts
from onnx_ski.options import Reading
from onnx_ski.patch.alone import rules_alone, unplaced
from onnx_ski.patch.compiling import host_of, patch_of, read_heads, with_declared
from onnx_ski.patch.guard import guard
from onnx_ski.patch.patch import Patch
from onnx_ski.patch.plan import Choices
from onnx_ski.patch.relating import relation_parts
from onnx_ski.patch.scoring import Scoring

if TYPE_CHECKING:
    from onnx_ski.data.dataset import Dataset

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
    options.check(reading, Reading)
    file, choices = read_rules(rules, reading), Choices(enforce=enforce)
    program, declared = file.program, file.program.declarations
    if model is None:
        patch = _alone(file, replace(choices, logic="crisp"), data, reading)
    else:
        opened = open_any(model)
        opened.require_original()
        graph = opened.graph()
        host = host_of(
            graph, read_heads(graph, program, asked_in(reading)), program, features_in(reading)
        )
        patch = patch_of(host, program, choices, file.context)
    tasks = [head.task for head in patch.host.heads]
    # Rules between answers that nothing satisfies are an error, as they are in `inject`.
    if any(map(patch.theory.is_relation, patch.theory.rules)):
        (guard if tasks[0].gives_values else relation_parts)(Scoring(patch))

    # With neither a model nor a declaration, there may be classes that no rule mentions.
    prover = Prover(
        patch.theory,
        tasks,
        model is not None or bool(declared.classes or reading.get("classes")),
        _PROOF_SECONDS,
    )
    checked = Checked(
        program.source.name,
        len(program.rules) + len(declared.counts),
        [*unused_helpers(program), *prover.findings()],
    )
    if data is not None:
        survey = Survey(patch, declared.ordered is not None)
        for batch in _dataset(patch, data, reading, survey.runs_host).batches():
            survey.add(batch)
        checked = replace(
            checked,
            findings=checked.findings + survey.findings(),
            rows=survey.rows,
            # With no model, a clause that reads its scores or answers has nothing to count.
            clauses=[
                figures
                for rule, figures in zip(survey.tally.firsts.values(), survey.tally.figures())
                if model is not None or not patch.theory.circuit.types[rule.holds].stage
            ],
        )
        if survey.confusion.any():
            checked = replace(
                checked, classes=list(tasks[0].classes.names), confusion=survey.confusion.tolist()
            )
    return replace(checked, findings=sorted(checked.findings, key=lambda found: found.line))


def _dataset(patch: Patch, data: Any, reading: Reading, runs_host: bool = False) -> "Dataset":
    """Ask only for the columns that some clause reads, unless the host has to run."""
    from onnx_ski.data.dataset import Dataset

    theory = patch.theory
    read = set(theory.circuit.leaves("column", *theory.roots()))
    is_deep = any(kind.stage for kind in theory.circuit.types) or not {
        column.tensor for column in read
    } <= {given.name for given in theory.schema.fed}
    needs_all = (runs_host or is_deep) and not patch.plan.choices.logic
    return Dataset(
        patch.host,
        theory,
        data,
        reading,
        "optional",
        needed=None if needs_all else lambda feature: bool(feature.run or read & feature.sources),
    )


def _alone(file: RuleFile, choices: Choices, data: Any, reading: Reading) -> Patch:
    """With no model, the order of features and of classes is of no account, so any will do."""
    program, context, declared = file.program, file.context, file.program.declarations
    features = declared.features or features_in(reading) or apparent_features(program)
    # Only a model has text among its own inputs, so here each text is an input to itself.
    texts = {
        features[k]
        for name in apparent_texts(program, context)
        if (k := Names(features).find(name)) is not None
    } - declared.encodings.keys()
    features = [name for name in features if name not in texts] or [None]
    sides = declared.side_inputs | dict.fromkeys(sorted(filter(None, texts)), TEXT)
    program = replace(program, declarations=replace(declared, features=None, side_inputs=sides))

    asked = with_declared(asked_in(reading), program)
    if asked.task == "regression" or (asked.expects_values and not asked.task):
        return rules_alone(program, asked, features, choices, context)
    is_named = bool(asked.names or declared.heads)
    if not is_named:
        asked = asked._replace(
            names=tuple(dict.fromkeys(_mentioned(unplaced(program, features, context))))
            or ("0", "1")
        )
    patch = rules_alone(program, asked, features, choices, context)
    theory = patch.theory
    if not asked.task and any(
        theory.is_relation(r) and not theory.circuit.types[r.holds].axes for r in theory.rules
    ):
        asked = asked._replace(task="multilabel")
        return rules_alone(program, asked, features, choices, context)
    if data is None or is_named:
        return patch
    names = asked.names or ()
    # A lone class would be read as a label that is on or off, and so as a column of 0 and 1.
    paired = asked._replace(names=(*names, f"not {names[0]}"))
    reader = patch if names[1:] else rules_alone(program, paired, features, choices, context)
    labels = _dataset(reader, data, reading).label_texts()
    known = Classes(len(names), names).by_name(labels)
    if labels and not known:
        raise DataError(
            f"the labels ({listing(labels)}) are none of the rules' classes ({listing(names)}). "
            f"{NAME_THE_CLASSES}"
        )
    others = [label for label in labels if label not in known]
    return (
        rules_alone(program, asked._replace(names=(*names, *others)), features, choices, context)
        if others
        else patch
    )


def _mentioned(theory: Any) -> list[str]:
    read = [
        data
        for op, data in zip(theory.circuit.ops, theory.circuit.data)
        if op in ("predicted", "probability")
    ]
    return [label for label in (*(rule.label for rule in theory.rules), *read) if label is not None]
