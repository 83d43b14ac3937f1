from typing import TYPE_CHECKING, Any

import onnx_ski
from onnx_ski.cli import options, printing
from onnx_ski.errors import counted, listing, one_line
from onnx_ski.options import Naming

if TYPE_CHECKING:
    from onnx_ski.api.inspect import PatchSummary


@options.shared(Naming)
def run(model: options.Model, json: options.Json = False, **naming: Any) -> None:
    """Show where rules can go in, and what a patched model holds."""
    result = onnx_ski.inspect(model, **naming)
    if json:
        return printing.print_json(result)
    heads = [
        f"{listing(h.outputs)}: {counted(h.scores, 'score')}, {h.activation or 'no activation'}"
        + (f", labels {listing(h.labels)}" if h.labels else "")
        for h in result.heads
    ]
    printing.print_facts(
        {
            "Model": f"{result.model}: opset {result.opset}, {counted(result.nodes, 'node')}, "
            + printing.size(result.bytes),
            "Inputs": "\n".join(f"{name}: {layout}" for name, layout in result.inputs.items()),
            "Heads": "\n".join(heads) or "none",
            "Cannot take rules": "\n".join(result.unreadable.values()),
        }
    )
    for found in result.heads:
        rows = [[site.name, site.tensor, listing(site.aliases), site.joins] for site in found.sites]
        title = printing.inert(f"Where rules for '{found.outputs[0]}' can go in")
        printing.print_table(
            title, ["--at", "tensor", "also called", "read by"], rows[-40:], words=range(4)
        )
    return _show_patch(result.patch) if result.patch else None


def _show_patch(patch: "PatchSummary") -> None:
    state = (
        f"trained, with a say of {patch.say:g} for the host" if patch.weights else "not trained yet"
    )
    print()
    printing.print_facts(
        {
            "Rules": patch.file + (", a decision list" if patch.is_ordered else ""),
            "Bound": printing.bound(patch.binding),
            "Learned rules": patch.at
            and f"at {patch.at}, "
            + ("trained" if patch.is_trained and not patch.weights else state),
            "Host's weights": "trained" if patch.host_trained else "as they were",
        }
    )
    clauses = [[clause.line, clause.kind, one_line(clause.text, 150)] for clause in patch.clauses]
    printing.print_table("Clauses", ["line", "kind", "clause"], clauses, words=(1, 2))
    if patch.weights:
        width = len(next(iter(patch.weights.values())))
        names = patch.classes[-width:][:12]
        rows = [
            [truth, *(f"{weight:+.2f}" for weight in row[:12])]
            for truth, row in patch.weights.items()
        ]
        printing.print_table("What each truth adds to each score", ["truth", *names], rows)
    if patch.numbers:
        numbers = [
            [n.line, one_line(n.text, 70), n.role, f"{n.written:g}", f"{n.learned:g}"]
            for n in patch.numbers
        ]
        printing.print_table(
            "Trained numbers", ["line", "term", "role", "written", "learned"], numbers, words=(1, 2)
        )
