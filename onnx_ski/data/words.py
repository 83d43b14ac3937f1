"""Text to tokens, by a Hugging Face tokenizer: for words in rules, and for raw text in data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_ski.circuit.schema import Input
from onnx_ski.errors import DataError, SkiError
from onnx_ski.files import PathLike

if TYPE_CHECKING:
    from onnx_ski.data.table import Table

# Each input that a tokenizer can fill, and the field of an encoding that does.
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_BATCH = 32
_INSTALL = (
    "--tokenizer needs the tokenizers library, below version 1. "
    "Install onnx-ski's 'tokenizer' extra."
)


class Words:
    def __init__(self, path: PathLike) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise SkiError(_INSTALL) from None
        if not hasattr(Tokenizer, "encode_batch"):
            raise SkiError(_INSTALL)
        try:
            self._tokenizer: Any = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise SkiError(f"cannot read the tokenizer {path}: {error}") from error
        self._padding = (self._tokenizer.padding or {}).get("pad_id", 0)
        # A rule must see all of a text, and each batch is padded only to its longest.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def runs(self, word: str) -> list[tuple[int, ...]]:
        """Give a word's tokens at the start of a text, and after a space if those differ."""
        unknown = self._tokenizer.token_to_id(
            getattr(self._tokenizer.model, "unk_token", None) or ""
        )
        found = [
            self._tokenizer.encode(text, add_special_tokens=False).ids
            for text in (word, f" {word}")
        ]
        return list(dict.fromkeys(tuple(run) for run in found if run and unknown not in run))

    def tokenized(self, table: "Table", column: int, inputs: Sequence[Input]) -> "Table":
        """Add the arrays that a column of text gives a model with these inputs."""
        from onnx_ski.data import cells
        from onnx_ski.data.table import Chunk

        filled = {given.name: given for given in inputs if given.name in _FIELDS}
        fields = {name: _FIELDS[name] for name in filled}
        if "input_ids" not in filled:
            first = next((g for g in inputs if "int" in g.dtype and len(g.shape) == 1), None)
            if first is None:
                raise DataError(
                    "the model has no input of token numbers for the tokenizer to fill."
                )
            filled[first.name], fields[first.name] = first, "ids"
        (fixed,) = next(iter(filled.values())).shape
        step = _BATCH if fixed or "attention_mask" in filled else 1

        def chunks() -> Iterator[Chunk]:
            for rows, columns, arrays in table.chunks():
                for part in (slice(at, at + step) for at in range(0, len(rows), step)):
                    encoded = self._tokenizer.encode_batch(
                        cells.as_text(columns[column][part]).fill_null("").to_pylist()
                    )
                    lengths = np.array([len(one.ids) for one in encoded])
                    if (
                        bad := cells.first((lengths > (fixed or np.inf)) | (lengths == 0))
                    ) is not None:
                        takes = f"1 to {fixed}" if fixed else "at least one"
                        raise table.error(
                            int(rows[part][bad]),
                            column,
                            f"this text is {lengths[bad]} tokens, and the model takes {takes}.",
                        )
                    for one in encoded:
                        one.pad(fixed or int(lengths.max()), pad_id=self._padding)
                    made = {
                        name: np.array([getattr(one, field) for one in encoded])
                        for name, field in fields.items()
                    }
                    yield Chunk(
                        rows[part],
                        [c[part] for c in columns],
                        {k: v[part] for k, v in arrays.items()} | made,
                    )

        return replace(
            table, chunks=chunks, arrays=table.arrays | dict.fromkeys(fields, (fixed or 1,))
        )
