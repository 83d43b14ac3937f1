"""The command line: arguments and printing only. Each command imports its function when it runs."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from onnx_ski.cli import (
    check,
    compile,
    constrain,
    eject,
    evaluate,
    examples,
    extract,
    finetune,
    inject,
    inspect,
    predict,
    rules,
    suggest,
)
from onnx_ski.cli.printing import tell
from onnx_ski.errors import SkiError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    inspect,
    inject,
    finetune,
    constrain,
    compile,
    check,
    predict,
    evaluate,
    suggest,
    extract,
    rules,
    eject,
    examples,
):
    app.command(command.__name__.rpartition(".")[2])(command.run)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"onnx-ski {version('onnx-ski')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Put logic rules into an exported ONNX model.

    Exit 0 is success, 1 a failed gate, and 2 bad input.
    """


class _ToStandardError(logging.Handler):
    """Says each thing once, though a command may read its data twice."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = ("warning: " if record.levelno > logging.INFO else "") + record.getMessage()
        if message not in self._said:
            self._said.add(message)
            tell(message)


def run(arguments: list[str]) -> None:
    """Run a command, and exit with its status."""
    log, handler = logging.getLogger("onnx_ski"), _ToStandardError()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="onnx-ski")
    except (SkiError, OSError, MemoryError) as error:
        tell(f"error: {str(error) or 'there is not enough memory.'}")
        sys.exit(2)
    finally:
        log.removeHandler(handler)


def main() -> None:
    # A polite kill then unwinds, and so removes a half-written file.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if hasattr(signal, "SIGPIPE"):  # Otherwise a closed pipe is exit 1, which means a failed gate.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The work is in onnxruntime, and starting numpy's own threads only delays it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage.
    gc.set_threshold(200_000)
    # At exit, a last collection would only search them all again.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write a redirected rule file in its code page, and lose other letters.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    run(sys.argv[1:])
