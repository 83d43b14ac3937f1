"""An evaluation in words, and as one HTML page that needs nothing else."""

import math
from pathlib import Path
from typing import NamedTuple

from onnx_ski.analysis.evaluation import Evaluation
from onnx_ski.analysis.metrics import percent
from onnx_ski.errors import counted
from onnx_ski.patch.patch import Patch

_SIGNIFICANT = 0.05
_MOST_LAYERS = 5


class Verdict(NamedTuple):
    tone: str  # good, bad or neutral
    title: str
    detail: str


def verdict(evaluation: Evaluation) -> Verdict:
    comparison, metrics, rows = (
        evaluation.comparison,
        evaluation.metrics,
        counted(evaluation.rows, "row"),
    )
    tone, title, detail = "neutral", "No labels", f"The model ran on {rows}."
    if comparison and comparison.metrics and metrics:
        is_better = (comparison.fixed or 0) > (comparison.broken or 0)
        if metrics.accuracy is None and math.isfinite(metrics.loss + comparison.metrics.loss):
            is_better = metrics.loss < comparison.metrics.loss
        p_value = comparison.p_value or 0.0
        tone, title = ("good", "Better") if is_better else ("bad", "Worse")
        if p_value >= _SIGNIFICANT:
            tone, title = "neutral", "No significant difference"
        chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
        detail = (
            f"{comparison.fixed:,} fixed and {comparison.broken:,} broken of {rows} ({chance}): "
            f"{comparison.metrics.change_to(metrics)}."
        )
    elif comparison:
        title, detail = (
            f"{counted(comparison.changed, 'answer')} changed",
            f"That is of {rows}, which have no labels.",
        )
    elif metrics:
        headline = metrics.headline()
        title, detail = headline[0].upper() + headline[1:], f"Measured on {rows}."
    if evaluation.violations:
        tone, detail = (
            "bad",
            f"{detail} The model breaks a guarantee on {counted(evaluation.violations, 'row')}.",
        )
    if evaluation.passed is not None:
        limit = counted(evaluation.max_regressions or 0, "broken row")
        outcome = "passed" if evaluation.passed else "failed"
        tone = "bad" if not evaluation.passed else tone
        title, detail = f"Gate {outcome}: {title.lower()}", f"{detail} The gate allows {limit}."
    return Verdict(tone, title, detail)


class Stage(NamedTuple):
    """A box in the picture of the network, and what joins it from the rules."""

    name: str
    note: str
    joined: str = ""


def _stages(patch: Patch) -> list[Stage]:
    theory, layers = patch.theory, patch.layers
    truths = len(patch.truths(patch.parameters.calibration))
    joins = {join.role for join in patch.joins} if truths else set()
    at, fed = layers.find(patch.choices.at)[0], counted(truths, "truth")
    stages = [Stage("inputs", ", ".join(given.name for given in patch.schema.inputs))]
    shown = [
        layer
        for layer in layers.hidden
        if layer.name == at or layer in layers.hidden[-2:] or layer is layers.hidden[0]
    ]
    for layer in layers.hidden:
        if layer in shown or len(layers.hidden) <= _MOST_LAYERS:
            stages.append(
                Stage(
                    layer.name,
                    layer.activation,
                    fed if layer.name == at and "hidden" in joins else "",
                )
            )
        elif stages[-1].name != "…":
            stages.append(Stage("…", "more layers"))
    stages.append(
        Stage("output layer", counted(patch.head.width, "score"), fed if "output" in joins else "")
    )
    if weighted := theory.of_kind("weighted"):
        stages.append(Stage("weights", "added to the scores", counted(len(weighted), "clause")))
    if guarantees := theory.of_kind("always", "never", "floor", "ceiling"):
        stages.append(Stage("guard", "has the last word", counted(len(guarantees), "guarantee")))
    return [*stages, Stage("answer", ", ".join(patch.head.outputs))]


def render_report(evaluation: Evaluation, patch: Patch | None) -> str:
    """`patch` is the patch inside the evaluated model, if it can be told where that joined."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # A report is sent on, so it names files and not the folders that they were in.
    environment.filters |= {
        "percent": percent,
        "count": "{:,}".format,
        "file": lambda path: Path(path).name,
    }
    template = environment.from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    )
    return template.render(
        evaluation=evaluation,
        verdict=verdict(evaluation),
        stages=_stages(patch) if patch else [],
        say=patch.parameters.say if patch else 1,
    )
