"""The text of a rule file, and errors that point into it."""

import re
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from onnx_ski.errors import RuleError

_EXCERPT = 60


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_of(self, offset: int) -> int:
        return bisect_right(self._line_starts, offset)

    def error(self, offset: int, message: str, hint: str = "") -> RuleError:
        """Make an error with the file, line and column, and a caret under the fault."""
        line = self.line_of(offset)
        before = self.text[self._line_starts[line - 1] : offset]
        after = self.text[offset : offset + _EXCERPT + 1].partition("\n")[0]
        heading = f"{self.name}:{line}:{len(before) + 1}: {message}"
        before = ("…" + before[-_EXCERPT:] if len(before) > _EXCERPT else before).expandtabs(4)
        after = after[:_EXCERPT] + "…" if len(after) > _EXCERPT else after
        indent = "".join(" " * _width(letter) for letter in before)
        return RuleError(f"{heading}\n  {before}{after}\n  {indent}^\n{hint}".rstrip())


def _width(letter: str) -> int:
    return 2 if unicodedata.east_asian_width(letter) in "WF" else 1
