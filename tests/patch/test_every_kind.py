"""Every command takes every kind of patch."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.hosts import session
from tests.patches import hosts_and_rules

KINDS = hosts_and_rules()


def rows_for(host, rules):
    """Make up inputs, and label them by the host's own scores with some noise."""
    random, (given, *sides) = np.random.default_rng(0), host.graph.input
    shape = [size.dim_value or 6 for size in given.type.tensor_type.shape.dim[1:]]
    rows = {given.name: random.normal(1.5, 1.5, (120, *shape)).astype(np.float32)}
    rows |= {side.name: random.integers(1, 5, (120, 6)) for side in sides}
    if sides:
        rows["attention_mask"] = (np.arange(6) < random.integers(1, 7, (120, 1))).astype(np.int64)
    (scores,) = session(host).run(None, rows)
    noisy = scores + random.normal(0, 0.2, scores.shape)
    last = host.graph.node[-1].op_type
    labels = noisy > 0.5 if last == "Sigmoid" else noisy.argmax(axis=-1)
    rows["y"] = labels.astype(int) if sides or last in ("Sigmoid", "Softmax") else noisy
    if "side_input(K" in rules:
        rows["K"] = random.integers(200, size=120)
    if "side_input(T" in rules:
        rows["T"] = random.choice(["KP", "FR", ""], 120)
    return rows | {"Region": random.choice(["north", "south"], 120)}


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_runs_and_agrees_that_the_guarantees_hold(cli, kind):
    host, rules = KINDS[kind]
    onnx.save(host, "host.onnx")
    Path("rules.pl").write_text(rules)
    np.savez("rows.npz", **rows_for(host, rules))
    task = ["--task", "regression"] * (kind == "bounds")

    def run(*arguments):
        status, out, err = cli(*arguments)
        assert status == 0, err + out
        return out

    run("inject", "host.onnx", "rules.pl", "--reasons", "-o", "new.onnx", *task)
    run("inspect", "new.onnx")
    run("check", "rules.pl")
    run("check", "rules.pl", "--model", "host.onnx", "--data", "rows.npz", *task)
    assert "line " in run("predict", "new.onnx", "rows.npz", "--explain", "--keep", "Region")
    compared = ["--against", "host.onnx", "--by", "Region", "--report", "page.html"]
    run("evaluate", "new.onnx", "rows.npz", *compared)
    result = json.loads(run("evaluate", "new.onnx", "rows.npz", *compared, "--json"))
    assert result["violations"] == 0
    bare = json.loads(
        run("evaluate", "host.onnx", "rows.npz", "--rules", "rules.pl", "--json", *task)
    )
    assert (bare["violations"] > 0) >= (kind != "learned, weighted and guaranteed")
    run("rules", "new.onnx", "-o", "again.pl")
    run("inject", "host.onnx", "again.pl", "-o", "again.onnx", *task)
    again = json.loads(run("evaluate", "again.onnx", "rows.npz", "--against", "new.onnx", "--json"))
    assert again["comparison"]["changed"] == 0
    run("eject", "new.onnx", "-o", "back.onnx")
    assert onnx.load("back.onnx") == host
