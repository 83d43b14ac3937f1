"""Names a model's columns by a data file's header, and tests that guess."""

import logging
from itertools import combinations

import numpy as np

from onnx_ski.circuit.operations import Array
from onnx_ski.circuit.schema import Feature
from onnx_ski.data.batch import Batch
from onnx_ski.data.matching import feature_titles
from onnx_ski.data.sources import Data
from onnx_ski.errors import DataError, listing
from onnx_ski.graph.index import Graph
from onnx_ski.host.head import Head
from onnx_ski.host.host import Host
from onnx_ski.host.inputs import interface
from onnx_ski.language.binding import NAME_THE_FEATURES
from onnx_ski.language.layout import WrongWidth
from onnx_ski.language.program import Program
from onnx_ski.options import Reading
from onnx_ski.patch.answers import Predictor
from onnx_ski.patch.compiling import host_of
from onnx_ski.patch.patch import Patch
from onnx_ski.runtime.runner import take
from onnx_ski.tasks.chance import clearly, deviations, is_at_chance

log = logging.getLogger("onnx_ski")

# Swaps are screened on this many rows in all. The best few are then tested on more.
_SCREENED_ROWS, _TESTED_ROWS, _BEST = 400_000, 10_000, 3


def named_by_header(
    graph: Graph, heads: tuple[Head, ...], program: Program, data: Data, reading: Reading
) -> Host | None:
    """Give the host with the header's names, or None if it has names or there is no header."""
    declared, inputs = program.declarations, interface(graph).inputs
    is_named = declared.features or reading.get("features") or all(g.width == 1 for g in inputs)
    has_positions = reading.get("tokenizer") or any(head.has_positions for head in heads)
    if is_named or has_positions or any(given.width is None for given in inputs[1:]):
        return None
    labels = sum(1 if head.task.gives_one or not head.is_settled else head.width for head in heads)
    if not (titles := feature_titles(data, reading, labels, list(declared.side_inputs))):
        return None
    try:
        host = host_of(graph, heads, program, titles)
    except WrongWidth as error:
        fault = f"by the data's header ({listing(titles)}), {error.cause}. {NAME_THE_FEATURES}"
        # The file may have no labels, as `extract` allows.
        titles = feature_titles(data, reading, 0, list(declared.side_inputs))
        try:
            host = host_of(graph, heads, program, titles)
        except WrongWidth:
            raise DataError(fault) from None
    log.warning("Taking the header's order to be the model's: %s", listing(titles))
    return host


def refuse_untrained_reading(patch: Patch) -> None:
    """Training shows whether a learned rule reads the right column, but not the others."""
    theory = patch.theory
    own = {column for feature in theory.schema.own_features for column in feature.sources}
    for rule in theory.rules:
        if rule.kind != "learned" and not own.isdisjoint(theory.read_by([rule])):
            raise theory.error(
                rule,
                "only the data's header says which column this clause reads, and it acts untrained",
                NAME_THE_FEATURES,
            )
    if not own.isdisjoint(theory.circuit.leaves("column", *theory.exposed.values())):
        raise DataError(
            "only the data's header says which columns an exposed helper reads. "
            f"{NAME_THE_FEATURES}"
        )


def refuse_scrambled(host: Host, rows: Batch, may_be_untrained: bool = False) -> None:
    """Under a wrong order, the host knows nothing, or does better with two columns swapped."""
    sample = rows.part(np.random.default_rng(0).permutation(len(rows.rows))[:_TESTED_ROWS])
    task = host.heads[0].task
    predictor, labels = Predictor(host, host.graph.model), sample.labels[0]
    given = predictor.answer(sample.feeds)[0].decisions
    # Every class counts alike, so that a host with class weights gains nothing by ignoring one.
    weights = 1 / np.bincount(labels)[labels] if task.gives_one else np.ones(len(labels))

    def gains(pair: tuple[Feature, Feature], count: int) -> Array:
        feeds = {name: values.copy() for name, values in take(sample.feeds, slice(count)).items()}
        a, b = [
            feeds[f.columns[0].tensor].reshape(count, -1)[:, f.columns[0].position] for f in pair
        ]
        a[:], b[:] = b.copy(), a.copy()
        found = task.gains(given[:count], predictor.answer(feeds)[0].decisions, labels[:count])
        return np.nan_to_num(found, posinf=0, neginf=0) * weights[:count]

    single = [f for f in host.schema.own_features if len(f.columns) == 1]
    pairs = [
        (a, b) for a, b in combinations(single[:256], 2) if a.columns[0].dtype == b.columns[0].dtype
    ]
    pairs = pairs[:: 1 + len(pairs) * 100 // _SCREENED_ROWS]
    few = min(len(labels), _SCREENED_ROWS // max(len(pairs), 1), 2000)
    for a, b in sorted(pairs, key=lambda pair: -gains(pair, few).sum())[:_BEST]:
        if deviations(gains((a, b), len(labels))) > clearly(len(pairs)):
            raise DataError(
                f"the model does clearly better with {a.name} and {b.name} swapped, "
                f"so the header's order is probably not the model's. {NAME_THE_FEATURES}"
            )
    if not may_be_untrained and is_at_chance(task, given, labels):
        raise DataError(
            "the model does no better than chance on these data, so the header's order is probably "
            f"not the model's. {NAME_THE_FEATURES}"
        )
