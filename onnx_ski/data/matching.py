"""Decides which column of a table holds each feature, and which the labels."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
from pyarrow import ArrowException

from onnx_ski.circuit.schema import TEXT, Feature, Input, Names, Schema
from onnx_ski.data import cells
from onnx_ski.data.sources import LABELS, Data, open_table, spread
from onnx_ski.data.table import Cells, Table
from onnx_ski.data.text_files import Expected
from onnx_ski.errors import DataError, counted, listing, suggestion
from onnx_ski.options import Reading

log = logging.getLogger("onnx_ski")


class Wanted(NamedTuple):
    """One column of the file: a feature, or a whole run with a letter for each position."""

    name: str | None
    features: tuple[Feature, ...]


@dataclass(frozen=True)
class Matching:
    table: Table
    columns: list[tuple[int, Wanted]]
    # The array that fills each input as a whole.
    arrays: dict[str, str]
    targets: list[int]
    # The last column, if only its place says that it is a label and can be ignored.
    presumed_label: int | None
    # The array that holds a label for each position.
    label_array: str | None = None


class Labelling(NamedTuple):
    """The labels that are wanted: their columns' titles, and how much of a column could be one."""

    titles: Sequence[str]
    share: Callable[[Cells], float]
    has_positions: bool = False


class NoLabels(DataError):
    """The table has no column to spare for labels."""


def _layouts(features: Sequence[Feature]) -> list[list[Wanted]]:
    """List the forms that a file may have: runs in one cell, then spelt out, then all encoded."""
    apart = [Wanted(feature.name, (feature,)) for feature in features]
    joined = [
        wanted
        for run, group in groupby(features, lambda feature: feature.run)
        for wanted in (
            [Wanted(run, tuple(group))] if run else [Wanted(f.name, (f,)) for f in group]
        )
    ]
    encoded = [
        Wanted(f.name, (f,)) if len(f.columns) == 1 else Wanted(None, (Feature(columns=(column,)),))
        for f in features
        for column in f.columns
    ]
    return [joined, apart, encoded]


def _fed(schema: Schema) -> list[Feature]:
    return [feature for feature in schema.features if feature.columns]


def expectation(schema: Schema) -> Expected:
    features = _fed(schema)
    joined, apart, _ = _layouts(features)
    names = list(dict.fromkeys(wanted.name for wanted in [*joined, *apart] if wanted.name))
    has_numbers = any(f.encoding == "number" and f.columns[0].dtype != TEXT for f in features)
    return Expected(names, len(joined), has_numbers)


def feature_titles(data: Data, options: Reading, labels: int, others: Sequence[str]) -> list[str]:
    """List a header's names, less those of the labels and of `others`."""
    table = open_table(data, Expected((), 2, has_numbers=True), options)
    if not table.header or table.arrays:
        return []
    taken = _given_targets(table, options, None)
    titled = [column for column, title in enumerate(table.header) if title and column not in taken]
    titles = [table.header[c] for c in titled if Names(others).find(table.header[c]) is None]
    return titles if taken else titles[: -labels or None]


def match(
    table: Table,
    schema: Schema,
    options: Reading,
    labelling: Labelling | None,
    reserved: Collection[int] = (),
    needed: Callable[[Feature], bool] | None = None,
) -> Matching:
    """`reserved` columns are not the label. Under a header, only `needed` features must exist."""
    if labelling and labelling.has_positions:
        found = match(table, schema, {}, None, reserved, needed)
        return replace(found, label_array=_label_array(found.table, found.arrays, options))
    table, arrays = _match_arrays(table, schema)
    labels = labelling and labelling.titles
    features = [feature for feature in _fed(schema) if feature.columns[0].tensor not in arrays]
    covered = {column.tensor for feature in features for column in feature.columns} | arrays.keys()
    for given in (given for given in schema.inputs if given.name not in covered):
        shape = " × ".join(str(size or "n") for size in given.shape)
        raise DataError(
            f"{table.name} has nothing for the input '{given.name}' ({shape} for each row). "
            f"Give an .npz file with an array called '{given.name}'"
            + (", or --tokenizer and a column of text." if "int" in given.dtype else ".")
        )
    if labels is not None and len(labels) > 1 and len(table.arrays) == len(arrays) + 1:
        (key,) = table.arrays.keys() - arrays.values()
        if prod(table.arrays[key]) == len(labels):
            table, options = spread(table, key, list(labels)), {**options, "target": labels}
    if labels is not None and LABELS in table.arrays:
        raise DataError(
            "the labels have several columns. Give one class, as a name or an index, for each row."
        )
    targets = _given_targets(table, options, labels)
    free = [column for column in range(table.width) if column not in targets]
    wants = 0 if labels is None or targets else max(1, len(labels))
    titles = Names(table.header or ())
    if labels and wants > 1:
        _all_or_none(table, titles, [name for name in labels if schema.names.find(name) is None])
    if needed and any(titles.find(f.run or f.name or "") is not None for f in features):
        idle = [titles.find(f.run or f.name or "") for f in features if not needed(f)]
        features, free = list(filter(needed, features)), [c for c in free if c not in idle]
    by_name = _by_name(table, features, free, wants)
    columns = by_name or _by_position(
        table, features, [c for c in free if c not in reserved], wants, [*free]
    )
    if wants and labelling:
        rest = [column for column in free if column not in dict(columns)]
        targets = _default_targets(
            table, [c for c in rest if c not in reserved] or rest, wants, labelling.share
        )
        log.info("Taking %s as the label.", listing(map(table.title, targets)))
    if labels and len(labels) > 1:
        targets = _in_class_order(table, targets, labels)
    rest = [column for column in free if column not in dict(columns) and column not in reserved]
    rest = [column for column in rest if column or not _counts_rows(table)]
    is_presumed = (
        not (targets or by_name)
        and len(rest) == 1
        and rest[0] > max(dict(columns), default=rest[0])
    )
    return Matching(table, columns, arrays, targets, rest[0] if is_presumed else None)


def _label_array(table: Table, arrays: dict[str, str], options: Reading) -> str:
    spare = [key for key in table.arrays if key not in arrays.values()]
    named = [key for key in spare if key in (options.get("target"), LABELS, "y", "labels")]
    if len(named or spare) == 1:
        return (named or spare)[0]
    if spare:
        raise DataError(f"the labels could be {listing(spare)}. Name their array with --target.")
    raise NoLabels(f"{table.name} has no array with a label for each position.")


def _in_class_order(table: Table, targets: list[int], labels: Sequence[str]) -> list[int]:
    titles = Names((table.header or [""] * table.width)[column] for column in targets)
    found = _all_or_none(table, titles, labels)
    return [targets[index] for index in found] or targets


def _all_or_none(table: Table, titles: Names, labels: Sequence[str]) -> list[int]:
    found = [titles.find(label) for label in labels]
    if None in found and any(index is not None for index in found):
        lacking = labels[found.index(None)]
        hint = suggestion(lacking, titles.exact, "Add it, or list the columns with --target.")
        raise DataError(f"{table.name} has no column for the label '{lacking}'. {hint}")
    return [index for index in found if index is not None]


def _match_arrays(table: Table, schema: Schema) -> tuple[Table, dict[str, str]]:
    inputs = [*schema.inputs, *schema.side_inputs]
    keys = {given.name: given.name for given in inputs if given.name in table.arrays}
    spare = [key for key in table.arrays if key not in keys and key != LABELS]
    lacking = [
        g for g in schema.inputs if g.name not in keys and g.name not in (table.header or ())
    ]
    spare = [key for key in spare if key.lower() in ("", "x")] or [
        k for k in spare if k not in ("y", "labels")
    ]
    if len(spare) == 1 and len(lacking) == 1:
        keys[lacking[0].name] = spare[0]
    arrays = {}
    for given in (given for given in inputs if given.name in keys):
        if _fits(table.arrays[keys[given.name]], given):
            arrays[given.name] = keys[given.name]
        elif len(table.arrays[keys[given.name]]) > 1 or not _fed(schema):
            found, wanted = (
                " × ".join(str(s or "n") for s in shape)
                for shape in (table.arrays[keys[given.name]], given.shape)
            )
            raise DataError(
                f"{table.name} has rows of {found}, but the input '{given.name}' takes {wanted}."
            )
        else:
            spare = [keys[given.name]]
    # What is left is a plain matrix, whose columns are taken by position.
    if (
        len(spare) == 1
        and spare[0] not in arrays.values()
        and lacking
        and lacking[0].name not in arrays
    ):
        table = spread(table, spare[0], [""] * prod(table.arrays[spare[0]]))
    return table, arrays


def _fits(shape: tuple[int, ...], given: Input) -> bool:
    if given.width is not None and len(shape) != len(given.shape):
        return prod(shape) == given.width
    return len(shape) == len(given.shape) and all(
        want in (None, size) for size, want in zip(shape, given.shape)
    )


def _given_targets(table: Table, options: Reading, labels: Sequence[str] | None) -> list[int]:
    header = Names(table.header or ())
    target = options.get("target")
    named = [target] if isinstance(target, str) else list(target or ())
    if not named and LABELS in header.exact:
        named = [LABELS]
    elif not named and table.arrays and "y" in header.exact:
        named = ["y"]
    elif (
        not named and labels and len(labels) > 1 and all(header.find(n) is not None for n in labels)
    ):
        named = list(labels)
    elif len(named) == 1 and header.find(named[0]) is None:
        named = named[0].split(",")
    targets = [table.column_named(name, " for --target") for name in named]
    if labels is not None and targets and len(targets) != max(1, len(labels)):
        raise DataError(
            f"--target must name {counted(max(1, len(labels)), 'column')}, not {len(targets)}."
        )
    return targets


def _by_name(
    table: Table, features: list[Feature], free: list[int], wants: int
) -> list[tuple[int, Wanted]]:
    titles = [table.header[c] if table.header and c in free else "" for c in range(table.width)]
    if not any(titles) or not any(feature.name for feature in features):
        return []
    header = Names(title or None for title in titles)
    layouts = _layouts(features)[:2]
    layout = min(
        layouts, key=lambda form: any(w.name and header.find(w.name) is None for w in form)
    )
    found: dict[int, Wanted] = {}
    unnamed = [wanted for wanted in layout if wanted.name is None]
    is_partly_bare = sum(not titles[column] for column in free) >= len(layout) - 1 > 0
    for wanted in (wanted for wanted in layout if wanted.name):
        name = wanted.name or ""
        column = header.find(name)
        if column is None:  # An input of one column also goes by its own name.
            column = header.exact.get(wanted.features[0].columns[0].tensor)
        if column is None and is_partly_bare:
            return []
        if column is None or column in found:
            hint = suggestion(
                name, header.exact, f"Its columns are: {listing(filter(None, titles))}."
            )
            raise DataError(
                f"{table.name} has no column '{name}'. {hint} "
                "To rename them, give --header --columns."
            )
        if titles.count(titles[column]) > 1:
            raise DataError(f"{table.name} has two columns called '{titles[column]}'. Remove one.")
        found[column] = wanted
    rest = [column for column in free if column not in found]
    placed = _in_order(table, [unnamed], rest, wants) if unnamed else []
    return [*found.items(), *placed]


def _counts_rows(table: Table, column: int = 0) -> bool:
    """Whether a column goes up by one from row to row, as an index does."""
    try:
        values = cells.numbers(table.top.columns[column], ".") if table.top else np.zeros(0)
    except (cells.BadCell, ArrowException):
        return False
    is_long = len(values) > 2 or (len(values) == 2 and values[0] in (0, 1))
    return bool(is_long and values[0] % 1 == 0 and (np.diff(values.astype(float)) == 1).all())


def _is_blank(column: Cells) -> bool:
    return cells.distinct(column)[0] == [""]


def _by_position(
    table: Table, features: list[Feature], free: list[int], wants: int, with_reserved: list[int]
) -> list[tuple[int, Wanted]]:
    if not features:
        return []
    layouts = _layouts(features)
    if not any(len(layout) + wants <= len(free) for layout in layouts):
        free = with_reserved
    # Some writers end each line with a delimiter.
    is_over = all(len(layout) + max(wants, 1) < len(free) for layout in layouts)
    if is_over and not table.header and table.top and _is_blank(table.top.columns[free[-1]]):
        free = free[:-1]
    is_bare = not (table.header and table.header[0])
    if (
        is_bare
        and free[:1] == [0]
        and all(len(layout) != len(free) for layout in layouts)
        and _counts_rows(table)
    ):
        if any(len(layout) + 1 == len(free) for layout in layouts) and not (
            table.header and any(table.header)
        ):
            raise DataError(
                f"column 1 of {table.name} counts its rows, so it could be an index or the first "
                "feature. Name the columns with --columns, and write _ for one to skip."
            )
        if not any(len(layout) + wants == len(free) for layout in layouts):
            free = free[1:]
    return _in_order(table, layouts, free, wants)


def _in_order(
    table: Table, layouts: list[list[Wanted]], free: list[int], wants: int
) -> list[tuple[int, Wanted]]:
    titled = [column for column in free if table.header and table.header[column]]
    # A header's blank cells are an index that pandas wrote, or a spreadsheet's empty columns.
    candidates = [titled, free] if len(titled) >= len(free) - 2 else [free]
    for columns in candidates:
        for spare in (wants,) if wants else (0, 1):
            for layout in layouts:
                if len(layout) + spare == len(columns):
                    if table.header and any(table.header[c] for c in columns[: len(layout)]):
                        order = listing(table.header[column] for column in columns[: len(layout)])
                        log.info(
                            "Taking the columns of %s to be in the model's order: %s",
                            table.name,
                            order,
                        )
                    return list(zip(columns, layout))
    needed = counted(len(layouts[0]), "feature") + (" and the label" if wants else "")
    raise (NoLabels if wants else DataError)(
        f"{table.name} has {counted(len(free), 'column')} for {needed}, and no names to match. "
        "Name the file's columns with --columns (_ skips one), and the model's with --features or, "
        "if it has categories, with the declarations of a --rules file."
    )


def _default_targets(
    table: Table, rest: list[int], wants: int, share: Callable[[Cells], float]
) -> list[int]:
    """Of several spare columns, the labels are those that hold what labels do."""
    titled = [column for column in rest if table.header and table.header[column]]
    rest = titled if len(titled) >= wants else rest
    if len(rest) > wants and table.top:
        shares = {
            c: share(table.top.columns[c])
            for c in rest
            if not (len(table.top.rows) > 9 and _counts_rows(table, c))
        }
        fitting = next(
            filter(None, ([c for c in shares if shares[c] > least] for least in (1.5, 1, 0.5, 0))),
            [],
        )
        if len(fitting) > wants or 0 < len(fitting) < wants:
            raise DataError(
                f"the label could be {listing(map(table.title, fitting))}. Name it with --target."
            )
        if not fitting:
            raise NoLabels(
                f"none of {listing(map(table.title, rest))} in {table.name} holds labels. "
                "Name it with --target."
            )
        rest = fitting
    if len(rest) < wants:
        raise NoLabels(f"{table.name} has no column of labels.")
    return rest[-wants:]
