"""Opens data for a model, whose features the header names if nothing else does."""

import logging
from dataclasses import replace

from onnx_ski.analysis.metrics import is_at_chance
from onnx_ski.api.opening import Reading, names_in
from onnx_ski.data.batch import Batch
from onnx_ski.data.dataset import Dataset, Labels
from onnx_ski.data.matching import feature_titles
from onnx_ski.data.sources import Data
from onnx_ski.data.table import DataOptions
from onnx_ski.errors import DataError, RuleError, listing
from onnx_ski.host.inputs import interface
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.patch import Patch

log = logging.getLogger("onnx_ski")


def data_options(reading: Reading) -> DataOptions:
    columns = names_in(reading.get("columns"))
    return DataOptions(
        reading.get("target"), columns, reading.get("header"), reading.get("decimal")
    )


def open_data(patch: Patch, data: Data, reading: Reading, labels: Labels) -> Dataset:
    return Dataset(patch, data, data_options(reading), labels)


def named_by_header(patch: Patch, data: Data, reading: Reading) -> Patch | None:
    """Give the patch with the header's names, or None if it has names or there is no header."""
    declared = patch.program.declarations
    if declared.features or any(patch.choices.features or ()):
        return None
    inputs = interface(patch.graph, patch.head.scores).inputs
    if all(given.width == 1 for given in inputs) or any(
        given.width is None for given in inputs[1:]
    ):
        return None
    labels = patch.head.width if patch.known_task in ("multilabel", "regression") else 1
    titles = feature_titles(data, data_options(reading), labels, declared.side_inputs)
    if not titles:
        return None
    named = replace(patch, choices=replace(patch.choices, features=list(titles)))
    try:
        named.schema  # noqa: B018 (the layout is what checks the count)
    except RuleError as error:
        if "the features fill" not in str(error):
            raise
        cause = str(error).partition(". ")[0]
        raise DataError(
            f"by the data's header ({listing(titles)}), {cause}. {NAME_THE_FEATURES}"
        ) from None
    log.warning("Taking the header's order to be the model's: %s", listing(titles))
    return named


def refuse_scrambled(patch: Patch, rows: Batch) -> None:
    """A header in the wrong order shows as a host that knows nothing."""
    sample = rows.part(slice(None, None, 1 + len(rows.rows) // 20_000))
    answers = Predictor(patch, patch.graph.model).answer(sample.feeds)
    if sample.labels is not None and is_at_chance(answers, sample.labels):
        raise DataError(
            "the model does no better than chance on these data, so the header's order is probably "
            f"not the model's. {NAME_THE_FEATURES}"
        )
