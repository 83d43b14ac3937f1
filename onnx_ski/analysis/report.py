"""An evaluation in words, and as one HTML page that needs nothing else."""

import math
from pathlib import Path
from typing import NamedTuple

from onnx_ski.analysis.comparison import Comparison
from onnx_ski.analysis.evaluation import Evaluation
from onnx_ski.circuit.theory import GUARANTEED
from onnx_ski.errors import counted, listing
from onnx_ski.patch.patch import Patch
from onnx_ski.tasks.metrics import Metrics, percent

_SIGNIFICANT = 0.05
_MOST_LAYERS = 5


class Summary(NamedTuple):
    tone: str  # good, bad or neutral
    title: str
    detail: str


def _compared(comparison: Comparison, before: Metrics, after: Metrics, rows: str) -> Summary:
    is_better = (comparison.fixed or 0) > (comparison.broken or 0)
    if after.accuracy is None and math.isfinite(after.loss + before.loss):
        is_better = after.loss < before.loss
    p_value = comparison.p_value or 0.0
    tone, title = ("good", "Better") if is_better else ("bad", "Worse")
    if p_value >= _SIGNIFICANT:
        tone, title = "neutral", "No significant difference"
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    detail = (
        f"{comparison.fixed:,} fixed and {comparison.broken:,} broken of {rows} ({chance}): "
        f"{before.change_to(after)}."
    )
    if comparison.worse:
        detail += f" Clearly worse: {listing(comparison.worse, 5)}."
        if title != "Worse":
            tone = "neutral" if tone == "good" else "bad"
            title = f"{title} overall, but worse in part"
    return Summary(tone, title, detail)


def _measured(evaluation: Evaluation) -> Summary:
    comparison, metrics = evaluation.comparison, evaluation.metrics
    rows = counted(evaluation.rows, "row")
    if evaluation.positions is not None:
        rows = f"{counted(evaluation.positions, 'position')} in {rows}"
    if comparison and comparison.metrics and metrics:
        return _compared(comparison, comparison.metrics, metrics, rows)
    if comparison:
        changed = counted(comparison.changed, "answer")
        return Summary("neutral", f"{changed} changed", f"That is of {rows}, which have no labels.")
    if metrics:
        headline = metrics.headline()
        return Summary("neutral", headline[0].upper() + headline[1:], f"Measured on {rows}.")
    return Summary("neutral", "No labels", f"The model ran on {rows}.")


def summary(evaluation: Evaluation) -> Summary:
    """The verdict in words: what was measured, and then what the guarantees and the gate say."""
    tone, title, detail = _measured(evaluation)
    unit = "row" if evaluation.positions is None else "position"
    if evaluation.violations:
        tone = "bad"
        detail = f"{detail} The model breaks a guarantee on {counted(evaluation.violations, unit)}."
    if evaluation.max_regressions is not None:
        limit = counted(evaluation.max_regressions, f"broken {unit}")
        outcome = "passed" if evaluation.passed else "failed"
        tone = "bad" if not evaluation.passed else tone
        title, detail = f"Gate {outcome}: {title.lower()}", f"{detail} The gate allows {limit}."
    elif evaluation.passed is False:
        title = f"Guarantee broken: {title.lower()}"
    return Summary(tone, title, detail)


class Box(NamedTuple):
    """A box in the picture of the network, and what joins it from the rules."""

    name: str
    note: str
    joined: str = ""


def _stages(patch: Patch) -> list[Box]:
    theory, layers, head = patch.theory, patch.host.layers[0], patch.host.heads[0]
    truths = len(patch.parameters.readouts[0].truths)
    joins = {join.role for join in patch.plan.joins[0]} if truths else set()
    at, fed = layers.find(patch.plan.choices.at)[0], counted(truths, "truth")
    stages = [Box("inputs", ", ".join(given.name for given in theory.schema.inputs))]
    shown = [
        layer
        for layer in layers.hidden
        if layer.name == at or layer in layers.hidden[-2:] or layer is layers.hidden[0]
    ]
    for layer in layers.hidden:
        if layer in shown or len(layers.hidden) <= _MOST_LAYERS:
            stages.append(
                Box(
                    layer.name,
                    layer.activation,
                    fed if layer.name == at and "hidden" in joins else "",
                )
            )
        elif stages[-1].name != "…":
            stages.append(Box("…", "more layers"))
    stages.append(
        Box("output layer", counted(head.width, "score"), fed if "output" in joins else "")
    )
    if weighted := theory.of_kind("weighted"):
        stages.append(Box("weights", "added to the scores", counted(len(weighted), "clause")))
    if guarantees := theory.of_kind(*GUARANTEED):
        stages.append(
            Box(
                "guard",
                "has the last word",
                counted(len({r.clause for r in guarantees}), "guarantee"),
            )
        )
    return [*stages, Box("answer", ", ".join(head.outputs))]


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
        verdict=summary(evaluation),
        stages=_stages(patch) if patch else [],
        say=patch.parameters.readouts[0].say if patch else 1,
    )
