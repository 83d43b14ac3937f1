from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted

if TYPE_CHECKING:
    from onnx_ski.analysis.evaluation import Comparison, Evaluation
    from onnx_ski.analysis.metrics import Metrics

_EXAMPLES = 10


def run(
    model: options.Model,
    data: options.Data,
    against: Annotated[Path | None, Option(help="Compare with this model, row by row.")] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML page for a reviewer.")] = None,
    max_regressions: Annotated[
        int | None, Option(help="Exit 1 if more rows than this are broken.")
    ] = None,
    device: options.Device = "cpu",
    rules: options.BorrowedRules = None,
    features: options.Features = None,
    classes: options.Classes = None,
    head: options.Head = None,
    task: options.Task = None,
    target: options.Target = None,
    columns: options.Columns = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
    json: options.Json = False,
) -> None:
    """Measure a model, and what its patch fixed and broke."""
    result = onnx_ski.evaluate(**options.keywords(locals()))
    if json:
        printing.print_json(result)
    else:
        _show(result, report)
    raise Exit(int(result.passed is False))


def _show(result: "Evaluation", report: Path | None) -> None:
    from onnx_ski.analysis.report import verdict

    said, comparison, metrics = verdict(result), result.comparison, result.metrics
    both = [m for m in (comparison and comparison.metrics, metrics) if m]
    figures = {"Macro-F1": "macro_f1", "Mean absolute error": "mean_absolute_error", "R²": "r2"}
    printing.print_facts(
        {
            "Verdict": f"{said.title}. {said.detail}",
            **{
                title: " → ".join(
                    f"{getattr(m, name):.4g}" for m in both if getattr(m, name) is not None
                )
                for title, name in figures.items()
            },
            "Conflicts": result.conflicts
            and f"one guarantee overrode another on {counted(result.conflicts, 'row')}",
            **(_costs(comparison) if comparison else {}),
            "Report": report,
        }
    )
    if metrics and metrics.classes:
        _show_classes(metrics)
    if result.clauses:
        changes = [] if not comparison else ["fixed", "broken"] if metrics else ["changed"]
        printing.print_clauses(
            result.clauses, ["holds", "decides", "right", "contradicted", *changes]
        )
    if comparison and comparison.examples:
        rows = [
            [
                e.row,
                e.label,
                e.before,
                e.after,
                "\n".join(printing.one_line(str(r), 120) for r in e.reasons[:3]),
            ]
            for e in comparison.examples[:_EXAMPLES]
        ]
        total = comparison.broken or comparison.changed
        title = f"{'Broken' if metrics else 'Changed'} rows ({len(rows)} of {total:,})"
        printing.print_table(
            title, ["row", "label", "before", "after", "why"], rows, words=(1, 2, 3, 4)
        )


def _costs(comparison: "Comparison") -> dict[str, object]:
    costs = comparison.cost_before, comparison.cost_after
    times = " → ".join(f"{cost.one_row:,g}" for cost in costs) + " µs for 1 row"
    if costs[0].batch_rows == costs[1].batch_rows > 1:
        times += (
            ", "
            + " → ".join(f"{cost.batch:,g}" for cost in costs)
            + f" µs for {costs[1].batch_rows:,}"
        )
    return {"Latency": times, "Size": " → ".join(printing.size(cost.bytes) for cost in costs)}


def _show_classes(metrics: "Metrics") -> None:
    rows = [
        [c.name, c.rows, *(f"{x:.3f}" for x in (c.precision, c.recall, c.f1))]
        for c in metrics.classes
        if c.rows
    ]
    printing.print_table("Classes", ["class", "rows", "precision", "recall", "F1"], rows)
    if metrics.confusion:
        names = [figures.name for figures in metrics.classes]
        printing.print_confusion("Answers", names, names, metrics.confusion)
