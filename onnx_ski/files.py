"""Writing a file so that a failure or a kill leaves the old one whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnx_ski.errors import SkiError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden file beside `path`, which takes its place only if the block succeeds."""
    target = path.resolve()
    is_stream = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    if is_stream or (target.exists() and not target.is_file()):
        raise SkiError(f"cannot write {path}: it is not a regular file. Give a file name.")
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise SkiError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def refuse_overwrite(output: PathLike | None, *inputs: object) -> None:
    """Stop an output from replacing a file of another kind that the same command reads."""
    if output is None or not Path(output).exists():
        return
    for source in inputs:
        # Rule text is a string too, and os.path, unlike Path, accepts one of any length.
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113
        if is_file and Path(output).samefile(str(source)):
            raise SkiError(f"{output} is an input of this command. Choose another output.")
