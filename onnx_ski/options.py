"""Each option that several commands share, declared once for Python and for the command line."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    get_args,
    get_origin,
    get_type_hints,
)

from onnx_ski.errors import SkiError, TrainingError, listing, suggestion

Names = str | Sequence[str]
TaskName = Literal["multiclass", "binary", "multilabel", "regression"]
Device = Literal["cpu", "cuda"]
Scope = Literal["rules", "head", "all"]
Method = Literal["semantic", "kill"]
Logic = Literal["fuzzy", "crisp", "kbann"]
# Called as work goes on with a title, the steps done, the most there may be, and the loss.
Progress = Callable[[str, int, int, float], None]


class About(NamedTuple):
    help: str
    metavar: str | None = None
    # The range that a number must be in, and the same in words.
    allows: Callable[[float], bool] | None = None
    wanted: str = ""


def _positive(help: str) -> About:
    return About(help, None, lambda value: 0 < value < 1e30, "above zero")


class Naming(TypedDict, total=False):
    """What the model's columns and outputs are, where neither it nor the rules say."""

    features: Annotated[Names | None, About("The model's input columns, in order.", "A,B,…")]
    classes: Annotated[
        Names | PathLike[str] | None,
        About("The model's classes, in order, or a file of them.", "a,b,…|FILE"),
    ]
    head: Annotated[str | None, About("The head to use, by one of its outputs.", "OUTPUT")]
    task: Annotated[TaskName | None, About("What the scores mean, where the model cannot say.")]
    class_axis: Annotated[int | None, About("Which axis of the scores holds the classes.")]
    threshold: Annotated[
        float | None,
        About(
            "The probability above which a label is on.",
            "P",
            lambda p: 0 < p < 1,
            "between 0 and 1",
        ),
    ]
    tokenizer: Annotated[
        str | PathLike[str] | None,
        About("A tokenizer.json, for quoted words and for raw text in data.", "FILE"),
    ]


class Reading(Naming, total=False):
    """How to read a data file, where it cannot say so itself."""

    target: Annotated[
        Names | None, About("The label column, by name or by position from 1.", "NAME")
    ]
    columns: Annotated[Names | None, About("Names for the data's columns. _ skips one.", "A,B,…")]
    header: Annotated[
        bool | None, About("Whether a text file has a header, where that is unclear.")
    ]
    decimal: Annotated[Literal[".", ","] | None, About("The decimal mark, where that is unclear.")]


class Drawing(Reading, total=False):
    """For work that draws rows at random, and takes a while."""

    seed: Annotated[
        int, About("One seed gives one result.", None, lambda n: n >= 0, "zero or more")
    ]
    progress: Progress | None


class Evidence(Drawing, total=False):
    """What the rows are to the host."""

    seen: Annotated[bool, About("The host was trained on these rows.")]


class Weighing(Evidence, total=False):
    """How learned rules are weighed against the host."""

    recalibrate: Annotated[bool, About("Also move the host's operating point to fit the rows.")]
    say: Annotated[
        float | None,
        About(
            "Fix the factor on the host's scores.", None, lambda s: 0.01 <= s <= 1, "from 0.01 to 1"
        ),
    ]


class Descent(Drawing, total=False):
    """How an engine trains. Whatever is left out is chosen from the data."""

    engine: Annotated[Literal["auto", "ort", "torch"], About("What to train on.")]
    epochs: Annotated[
        int | None, _positive("Train for just this many epochs, and do not stop early.")
    ]
    learning_rate: Annotated[float | None, _positive("Adam's rate.")]
    batch_size: Annotated[int | None, _positive("Rows in a step.")]
    dropout: Annotated[
        float | None,
        About(
            "The share of hidden units dropped in training.",
            None,
            lambda d: 0 <= d < 1,
            "from 0 to below 1",
        ),
    ]
    class_weights: Annotated[
        str | Mapping[str, float] | None, About("Weights on the classes' losses.", "balanced|a=2,…")
    ]
    device: Annotated[Device, About("Where to run.")]


class Tuning(Weighing, Descent, total=False):
    """All that `finetune` may be told."""


def declared(group: Any) -> dict[str, tuple[Any, About]]:
    """Give the type and the description of each option in a group that the command line has."""
    hints = get_type_hints(group, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Annotated}


def choices_of(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) is Literal:
        return get_args(hint)
    return next((get_args(part) for part in get_args(hint) if get_origin(part) is Literal), ())


def require_choice(name: str, value: object, hint: Any, error: type[SkiError] = SkiError) -> None:
    if value is not None and value not in (choices := choices_of(hint)):
        raise error(f"unknown {name} '{value}'. {suggestion(str(value), choices, '')}")


def check(given: Mapping[str, Any], group: Any) -> None:
    """Refuse a keyword that is not in the group, and a value that its option does not allow."""
    for name in given.keys() - group.__optional_keys__:
        raise TypeError(f"unexpected keyword argument '{name}'")
    for name, (hint, about) in declared(group).items():
        error, value = (
            SkiError if name in Reading.__optional_keys__ else TrainingError,
            given.get(name),
        )
        if choices_of(hint):
            require_choice(name, value, hint, error)
        if about.allows and value is not None and not about.allows(value):
            raise error(f"--{name.replace('_', '-')} must be {about.wanted}, not {value}.")


def names_in(names: Names | None) -> list[str] | None:
    """Take a list, or text with commas as on the command line."""
    if names is None:
        return None
    listed = [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names)]
    if not listed or not all(listed):
        raise SkiError(
            f"'{listing(listed)}' has an empty name. List names with commas between, as in a,b,c."
        )
    return listed
