"""Files as such: their encoding, and writing one so that a failure leaves the old one whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from onnx_ski.errors import SkiError

PathLike = str | os.PathLike[str]
_ENCODINGS = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252")


def encoding_of(file: BinaryIO) -> str:
    """Tell UTF-8, UTF-16 and Windows-1252 apart, by the first lines that are not plain ASCII."""
    blocks = iter(lambda: file.read(2**20) + file.readline(), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), None)
    if sample is None:
        return "utf_8"
    from charset_normalizer import from_bytes

    # A line of UTF-16 may end in the middle of its last character.
    even = sample + b"\0" * (len(sample) % 2) if b"\0" in sample else sample
    match = from_bytes(even, cp_isolation=list(_ENCODINGS), threshold=1).best()
    if match is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(match.encoding)


def read_text(path: Path, most: int) -> str:
    """Read a text file, and a little past `most` bytes of one that is longer."""
    with path.open("rb") as file:
        content = file.read(most + 2)
    with TextIOWrapper(BytesIO(content), encoding_of(BytesIO(content))) as text:
        return text.read().removeprefix("\ufeff")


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


def write_text(text: str, output: PathLike | None) -> str | None:
    """Write text if there is an output, and say where it went."""
    if output is None:
        return None
    with atomic_write(Path(output)) as file:
        file.write(text.encode())
    return str(output)


def refuse_overwrite(output: PathLike | None, *inputs: object) -> None:
    """Stop an output from replacing a file of another kind that the same command reads."""
    if output is None or not Path(output).exists():
        return
    for source in inputs:
        # Rule text is a string too, and os.path, unlike Path, accepts one of any length.
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113
        if is_file and Path(output).samefile(str(source)):
            raise SkiError(f"{output} is an input of this command. Choose another output.")
