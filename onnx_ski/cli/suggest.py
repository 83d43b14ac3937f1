import sys
from typing import TYPE_CHECKING, Any

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted
from onnx_ski.options import Evidence

if TYPE_CHECKING:
    from onnx_ski.api.suggest import FoundRules


@options.shared(Evidence)
def run(
    model: options.Model,
    data: options.Data,
    output: options.Printed = None,
    max_rules: options.MaxRules = 20,
    rules: options.BorrowedRules = None,
    json: options.Json = False,
    **evidence: Any,
) -> None:
    """Write rules that put a model's errors right."""
    with printing.progress_bar() as progress:
        result = onnx_ski.suggest(
            model, data, output, max_rules=max_rules, rules=rules, progress=progress, **evidence
        )
    following = printing.command("inject", model, output)
    if result.adds_to:
        again = printing.command("inject", model, "RULES", "--replace")
        following = f"append them to {result.adds_to}, and give that as RULES:\n{again}"
    show(result, json, result.before.change_to(result.after), following)


def show(result: "FoundRules", json: bool, figure: str, following: str) -> None:
    if json:
        printing.print_json(result)
    elif not result.text:
        advice = (
            " The model hardly errs on these rows. If it was trained on them, give --seen."
            * result.is_too_good
        )
        print(f"% No rule helps on held-back rows, so none is written.{advice}")
    elif result.output is None:
        sys.stdout.write(printing.inert(result.text))
    else:
        rows = f"On these {result.rows:,} rows"
        printing.print_facts(
            {
                "Found": counted(len(result.clauses), "clause"),
                rows: f"{figure} (they chose the rules, so evaluate on others)",
                "Wrote": result.output,
                "Next": following,
            }
        )
