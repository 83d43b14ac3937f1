"""Tables, JSON and progress. Users' text is never read as markup or as terminal codes."""

import dataclasses
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onnx_ski.errors import counted, listing, one_line

if TYPE_CHECKING:
    from onnx_ski.analysis.clauses import ClauseFigures
    from onnx_ski.api.training import Training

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


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _quoted(word: str) -> str:
    """Double quotes mean the same to sh and to cmd.exe, which knows no others."""
    if re.fullmatch(r"[\w@+:./-]+", word.replace(os.sep, "/")):
        return word
    return f'"{word}"' if os.name == "nt" or not re.search(r'["$`\\!]', word) else shlex.quote(word)


def command(*words: object) -> str:
    return " ".join(["onnx-ski", *(_quoted(str(word)) for word in words)])


def bound(binding: Mapping[str, str]) -> str:
    return listing(f"{name} → {columns}" for name, columns in binding.items())


def training_facts(training: "Training") -> dict[str, object]:
    before, after = training.before, training.after
    how = f"{training.method}, on {counted(training.rows, 'row')}"
    how += f", {counted(training.epochs, 'epoch')} on {training.engine}" if training.epochs else ""
    held = f"{before.change_to(after)}, loss {before.loss:.3g} → {after.loss:.3g}"
    held += f", on {counted(training.held_back, 'row')}"
    return {
        "Trained": how if training.epochs or training.truths else "nothing",
        "Host's say": training.truths
        and f"{training.say:g}, beside {counted(training.truths, 'truth')}",
        "Held back": held + ", with copies standing in for the host" * training.is_out_of_fold,
        **{
            f"Held back, {inert(name)}": own.before.change_to(own.after)
            for name, own in training.heads.items()
        },
        "Lost F1": listing(
            (f"{one.name} ({one.before:.3f} → {one.after:.3f})" for one in training.lost), 5
        ),
        "Too good": training.is_too_good
        and "the host hardly errs on these rows, so they cannot show what the rules are worth.\n"
        "If it was trained on them, give --seen.",
    }


def print_clauses(clauses: "Sequence[ClauseFigures]", columns: Sequence[str]) -> None:
    rows = [
        [c.line, one_line(c.text, 70), c.kind, *(getattr(c, name) for name in columns)]
        for c in clauses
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
