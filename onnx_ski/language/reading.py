"""Reads a rule file, or takes rules as text."""

import re
import unicodedata
from pathlib import Path

from onnx_ski import limits
from onnx_ski.errors import RuleError
from onnx_ski.files import PathLike, read_text
from onnx_ski.source import Source


def is_text(rules: PathLike) -> bool:
    """A string that holds a clause is the rules themselves, and not their path."""
    return isinstance(rules, str) and bool(re.search(r":-|←|\n|\)\s*\.(\s|$)", rules))


def read_source(rules: PathLike) -> Source:
    if is_text(rules):
        name, text = "<rules>", str(rules).replace("\r\n", "\n")
    else:
        name, text = Path(rules).name, _read_file(Path(rules))
    if len(text) > limits.FILE_BYTES:
        raise RuleError(f"{name} is over the limit of {limits.FILE_BYTES // 2**20} MB for rules.")
    return Source(name, unicodedata.normalize("NFC", text.removeprefix("\ufeff")))


def _read_file(path: Path) -> str:
    if path.suffix.lower() in (".onnx", ".csv", ".tsv", ".parquet", ".npy", ".npz"):
        raise RuleError(f"{path} is not a rule file. Are the arguments swapped?")
    try:
        return read_text(path, limits.FILE_BYTES)
    except OSError as error:
        raise RuleError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise RuleError(f"{path} is not text. Save the rules as UTF-8.") from error
