"""Tables, JSON and progress. Users' text is never read as markup or as terminal codes."""

import dataclasses
import json
import math
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onnx_ski.errors import listing

if TYPE_CHECKING:
    from onnx_ski.analysis.clauses import ClauseFigures
    from onnx_ski.api.finetune import Training

_MOST_ROWS = 60


def inert(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], str(text))


def tell(message: str) -> None:
    print(inert(message), file=sys.stderr)


def plain(value: Any) -> Any:
    """Turn a result into what JSON can hold."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(result: object) -> None:
    print(json.dumps(plain(result), indent=2))


def print_facts(facts: Mapping[str, object]) -> None:
    """Print the names that have a value. Lines never wrap, so that commands can be copied."""
    shown = {name: value for name, value in facts.items() if value}
    width = max(map(len, shown)) + 2
    for name, value in shown.items():
        print(name.ljust(width) + inert(value).replace("\n", "\n" + " " * width))


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], words: Sequence[int] = (0,)
) -> None:
    """Print a table whose columns are numbers, but for those in `words`."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table, listed = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), list(rows)
    for column, name in enumerate(header):
        table.add_column(
            inert(name), justify="left" if column in words else "right", overflow="fold"
        )
    for row in listed[:_MOST_ROWS]:
        table.add_row(
            *[
                "–" if cell is None else f"{cell:,}" if isinstance(cell, int) else inert(cell)
                for cell in row
            ]
        )
    console = Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
    )
    with console.capture() as captured:
        console.print(table)
    print(f"\n{title}", *[line.rstrip() for line in captured.get().splitlines()], sep="\n")
    if len(listed) > _MOST_ROWS:
        print(f"… and {len(listed) - _MOST_ROWS:,} more, which --json lists.")


def one_line(text: str, most: int = 70) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def command(*words: object) -> str:
    return shlex.join(["onnx-ski", *map(str, words)])


def bound(binding: Mapping[str, str]) -> str:
    return listing(f"{name} → {columns}" for name, columns in binding.items())


def training_facts(training: "Training") -> dict[str, object]:
    before, after = training.before, training.after
    how = f"{training.method}, {training.epochs} epochs on {training.engine}"
    return {
        "Trained": how if training.epochs else "nothing",
        "Host's say": training.truths and f"{training.say:g}, beside {training.truths} truths",
        f"On {training.rows:,} rows": f"{before.change_to(after)}, "
        f"loss {before.loss:.3g} → {after.loss:.3g} (the training rows, so evaluate on others)",
    }


def print_clauses(clauses: "Sequence[ClauseFigures]", columns: Sequence[str]) -> None:
    rows = [
        [c.line, one_line(c.text), c.kind, *(getattr(c, name) for name in columns)] for c in clauses
    ]
    print_table("Clauses", ["line", "clause", "kind", *columns], rows, words=(1, 2))


def print_confusion(
    title: str, rows: Sequence[str], columns: Sequence[str], counts: Sequence[Sequence[int]]
) -> None:
    if len(rows) <= 20:
        print_table(title, ["true ↓", *columns], [[name, *row] for name, row in zip(rows, counts)])


@contextmanager
def progress_bar(
    is_training: bool = True,
) -> Iterator[Callable[[str, int, int, float], None] | None]:
    """Show training on standard error, if that is a terminal."""
    if not (is_training and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[loss]}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None, loss="")
        yield lambda title, done, most, loss: bar.update(
            task, description=title, completed=done, total=most, loss=f"loss {loss:.4f}"
        )
