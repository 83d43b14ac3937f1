"""What `check` may find in a rule file."""

from dataclasses import dataclass
from typing import Literal

from onnx_ski.circuit.theory import Rule, Theory
from onnx_ski.language.program import Program

Fault = Literal[
    "impossible",
    "shadowed",
    "repeated",
    "conflict",
    "unused",
    "undecided",
    "no_row",
    "every_row",
    "overlap",
]


@dataclass(frozen=True)
class Finding:
    fault: Fault
    file: str
    line: int
    message: str
    # Values of the features on which the fault shows.
    example: dict[str, str] | None = None

    def __str__(self) -> str:
        example = ", ".join(f"{name} = {value}" for name, value in (self.example or {}).items())
        return f"{self.file}:{self.line}: {self.message}" + (
            f" For example: {example}." if example else ""
        )


def finding(
    theory: Theory, rule: Rule, fault: Fault, message: str, example: dict[str, str] | None = None
) -> Finding:
    return Finding(fault, theory.source.name, rule.clause.line, message, example)


def unused_helpers(program: Program) -> list[Finding]:
    source = program.source
    return [
        Finding(
            "unused",
            source.name,
            source.line_of(clause.start),
            f"no rule calls '{clause.head.name}', so it has no effect.",
        )
        for clause in program.unused
    ]
