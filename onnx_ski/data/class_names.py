"""Reads `--classes`: a list, a file with a name on each line, or a Hugging Face config.json."""

import json
import os
from collections import Counter
from pathlib import Path

from onnx_ski.errors import DataError
from onnx_ski.files import PathLike, read_text
from onnx_ski.limits import FILE_BYTES
from onnx_ski.options import Names, names_in


def class_names(given: Names | PathLike | None) -> tuple[str, ...] | None:
    if not (isinstance(given, os.PathLike) or (isinstance(given, str) and _is_file(given))):
        return tuple(names_in(given) or ()) or None
    names = _listed(Path(given))
    # Names that repeat are told apart by index.
    counts = Counter(names)
    return tuple(
        name if counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names)
    )


def _is_file(given: str) -> bool:
    try:
        return Path(given).is_file() or ("," not in given and given.endswith((".json", ".txt")))
    except OSError:  # A list of classes can be longer than any file's name.
        return False


def _listed(path: Path) -> list[str]:
    try:
        text = read_text(path, FILE_BYTES)
    except (OSError, UnicodeError) as error:
        raise DataError(
            f"cannot read the classes in {path}: {getattr(error, 'strerror', error)}"
        ) from error
    if path.suffix.lower() != ".json":
        names = [line.strip() for line in text.strip().splitlines()]
        if not names or "" in names:
            raise DataError(f"{path} needs a class on every line, and has an empty one.")
        return names
    try:
        labels = json.loads(text)["id2label"]
        return [str(labels[str(index)]).strip() for index in range(len(labels))]
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON: {error}") from error
    except (LookupError, TypeError):
        raise DataError(
            f"{path} has no 'id2label' with a class for each index from 0. "
            "Give a file with one name a line."
        ) from None
