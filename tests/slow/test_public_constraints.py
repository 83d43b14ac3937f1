"""No row breaks ROAD-R, a public hierarchy or a public linear set, whatever the host's scores."""

import numpy as np
import pytest

import onnx_ski
from benchmarks import relations_sets as sets
from tests.constraints.test_labels import hard_scores
from tests.hosts import passing, public_data, served

pytestmark = pytest.mark.slow


def decided(clauses):
    """Give whether the patch claims to be exact, once its answers have been checked."""
    patched = onnx_ski.inject(passing([clauses.width], "Sigmoid"), clauses.rules())
    scores = hard_scores(np.random.default_rng(0), 1500, clauses.width)
    assert clauses.broken(scores > 0).any()
    assert not clauses.broken(served(patched, x=scores)["y"] > 0.5).any()
    return patched.is_exact


def test_no_row_breaks_road_r():
    assert decided(sets.road(public_data("road").parent))


@pytest.mark.parametrize("name", sets.HIERARCHIES)
def test_no_row_breaks_a_hierarchy_and_each_tree_is_exact(name):
    classes = sets.hierarchy(public_data("hierarchies").parent, sets.HIERARCHIES[name][1])
    is_tree = len({child for child, _ in classes.links}) == len(classes.links)
    assert decided(classes.clauses) == is_tree


@pytest.mark.parametrize("name", sets.LINEAR)
def test_no_row_breaks_a_linear_set_at_any_scale(name):
    system, random = sets.system(public_data("linear").parent, name), np.random.default_rng(0)
    values = random.normal(size=(2000, system.width)) * 10.0 ** random.integers(-6, 7, (2000, 1))
    values[:200] = random.integers(-1, 2, (200, system.width))
    values[200:400] *= 10.0 ** random.integers(-3, 4, system.width)
    patched = onnx_ski.inject(passing([system.width]), system.rules())
    assert system.broken(values).any()
    assert not system.broken(served(patched, x=values)["y"]).any()
