from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted, listing, one_line
from onnx_ski.options import Reading

if TYPE_CHECKING:
    from onnx_ski.analysis.comparison import Comparison
    from onnx_ski.analysis.evaluation import Evaluation
    from onnx_ski.analysis.groups import Groups
    from onnx_ski.tasks.metrics import Metrics

_EXAMPLES = 10


@options.shared(Reading, "device")
def run(
    model: options.Model,
    data: options.Data,
    against: Annotated[Path | None, Option(help="Compare with this model, row by row.")] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML page for a reviewer.")] = None,
    max_regressions: Annotated[
        int | None, Option(help="Exit 1 if more rows than this are broken.")
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Give each group's rates, and the gaps between groups."),
    ] = None,
    rules: options.BorrowedRules = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Measure a model, and what its patch fixed and broke."""
    result = onnx_ski.evaluate(
        model,
        data,
        against=against,
        report=report,
        max_regressions=max_regressions,
        by=by,
        rules=rules,
        **reading,
    )
    if json:
        printing.print_json(result)
    else:
        _show(result, report)
    raise Exit(int(result.passed is False))


def _show(result: "Evaluation", report: Path | None) -> None:
    from onnx_ski.analysis.report import summary

    said, comparison, metrics = summary(result), result.comparison, result.metrics
    both = [m for m in (comparison and comparison.metrics, metrics) if m]
    figures = {
        "Macro-F1": "macro_f1",
        "AUC": "auc",
        "Calibration error": "calibration_error",
        "Mean absolute error": "mean_absolute_error",
        "R²": "r2",
    }
    printing.print_facts(
        {
            "Verdict": f"{said.title}. {said.detail}",
            **{
                title: " → ".join(
                    f"{getattr(m, name):.4g}" for m in both if getattr(m, name) is not None
                )
                for title, name in figures.items()
            },
            **{name: own.headline() for name, own in result.heads.items()},
            "Conflicts": result.conflicts
            and f"one guarantee overrode another on {counted(result.conflicts, 'row')}",
            **(_costs(comparison) if comparison else {}),
            "Report": report,
        }
    )
    if metrics and metrics.classes:
        _show_classes(metrics)
    if result.groups:
        _show_groups(result.groups, result.groups_before)
    if comparison and comparison.revisions:
        revised = [
            [r.change, r.line, one_line(r.text, 70), r.changed, r.fixed, r.broken]
            for r in comparison.revisions
        ]
        printing.print_table(
            "Clauses that differ",
            ["change", "line", "clause", "changed", "fixed", "broken"],
            revised,
            words=(0, 2),
        )
    if result.clauses:
        changes = [] if not comparison else ["fixed", "broken"] if metrics else ["changed"]
        printing.print_clauses(
            result.clauses, ["holds", "decides", "right", "contradicted", *changes]
        )
    if comparison and comparison.examples:
        rows = [
            [
                e.row if e.position is None else f"{e.row:,} at {e.position}",
                e.label,
                e.before,
                e.after,
                "\n".join(one_line(str(r), 120) for r in e.reasons[:3]),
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


def _show_groups(groups: "Groups", before: "Groups | None") -> None:
    def rates(values: "Sequence[float | None] | None") -> str | None:
        return (
            listing(("–" if value is None else f"{value:.4g}" for value in values), 4)
            if values
            else None
        )

    columns = {
        f"rate of {listing(groups.classes, 4)}": [rates(g.rate) for g in groups.groups],
        "accuracy": [None if g.accuracy is None else f"{g.accuracy:.4g}" for g in groups.groups],
        "true positives": [rates(g.true_positive_rate) for g in groups.groups],
        "false positives": [rates(g.false_positive_rate) for g in groups.groups],
        "mean absolute error": [
            None if g.mean_absolute_error is None else f"{g.mean_absolute_error:.4g}"
            for g in groups.groups
        ],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [
        [g.name or "(empty)", g.rows, *cells] for g, *cells in zip(groups.groups, *columns.values())
    ]
    printing.print_table("Groups", [groups.column, "rows", *columns], rows)
    gaps = {"Parity gap": "parity_gap", "Equal-odds gap": "equal_odds_gap"}
    both = [own for own in (before, groups) if own]
    printing.print_facts(
        {
            title: " → ".join(
                f"{getattr(own, name):.4g}" for own in both if getattr(own, name) is not None
            )
            for title, name in gaps.items()
        }
    )
