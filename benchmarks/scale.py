"""Times what grows: tables, graphs, classes and proofs, on one core (Linux).

python benchmarks/scale.py [--only PART …]
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import clauses
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import tasks
from onnx import ModelProto, helper, numpy_helper
from timing import best_times, command, inference_times, print_table, ratios, run_parts

import onnx_ski

SEED = 7100


def tables(options: Namespace, folder: Path) -> None:
    host, random = tasks.untrained((10, 128, 128, 10), SEED), np.random.default_rng(SEED)
    onnx.save(host, folder / "poker.onnx")
    (folder / "ids.pl").write_text(
        ":- side_input(Account, int64), table(blocked, 'ids.csv').\nnever(0) :- blocked(Account).\n"
    )
    counts, models, costs = (1000, 100_000, 1_000_000), [host], []
    ids = random.choice(10**12, max(counts), replace=False)
    for count in counts:
        pyarrow.csv.write_csv(pa.table({"Account": ids[:count]}), folder / "ids.csv")
        costs.append(command("inject", folder / "poker.onnx", folder / "ids.pl", runs=2))
        models.append(onnx.load(folder / "poker.ski.onnx"))
    # Half of the accounts are in every table.
    accounts = np.where(random.random(1024) < 0.5, random.choice(ids[:1000], 1024), ids[:1024] + 1)
    x = tasks.deal(1024, SEED)[0]
    own, *times = inference_times(models, x, 100, Account=accounts[:, None])
    print_table(
        ["Ids", "Time at batch 1 and 1,024, over the host's", "`inject`, seconds", "Peak MB"],
        [
            [f"{count:,}", ratios(time / own), f"{seconds:.2f}", f"{peak:.0f}"]
            for count, time, (seconds, peak) in zip(counts, times, costs)
        ],
    )


def residual_host(nodes: int) -> ModelProto:
    """Blocks of a dense layer, an activation and a skip, under one output layer."""
    random, made, weights, last = np.random.default_rng(SEED), [], [], "input"
    for block in range(nodes // 3):
        weight = random.normal(0, 0.01, (8, 8)).astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{block}"))
        made += [
            helper.make_node("MatMul", [last, f"w{block}"], [f"dense{block}"]),
            helper.make_node("Relu", [f"dense{block}"], [f"relu{block}"]),
            helper.make_node("Add", [last, f"relu{block}"], [f"sum{block}"]),
        ]
        last = f"sum{block}"
    weights.append(numpy_helper.from_array(random.normal(size=(8, 3)).astype(np.float32), "head"))
    made.append(helper.make_node("MatMul", [last, "head"], ["output"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width])]
        for name, width in (("input", 8), ("output", 3))
    ]
    graph = helper.make_graph(made, "residual", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def deep_graphs(options: Namespace, folder: Path) -> None:
    rules, table = ":- side_input(A).\nnever(0) :- A > 1.\nclass(1) :- A < 0.", []
    for nodes in (1000, 10_000):
        host = residual_host(nodes)
        calls = [partial(onnx_ski.inspect, host), partial(onnx_ski.inject, host, rules)]
        table.append([f"{nodes:,}", *[f"{seconds:.2f}" for seconds in best_times(calls, 2)]])
    print_table(["Nodes", "`inspect`, seconds", "`inject`, seconds"], table)


def many_classes(options: Namespace, folder: Path) -> None:
    random, table = np.random.default_rng(SEED), []
    x = random.random((5000, 20), np.float32)
    names = [f"F{k}" for k in range(20)]
    (folder / "rules.pl").write_text(
        f":- features([{', '.join(names)}]).\nclass(1) :- F0 > 0.8.\nnever(2) :- F1 > 0.5.\n"
    )
    host, patched, data = folder / "host.onnx", folder / "host.ski.onnx", folder / "rows.csv"
    for count, name, more in (
        (30_000, "predict", []),
        (30_000, "evaluate", []),
        (30_000, "evaluate", ["--against", host]),
        (3000, "finetune", ["-o", folder / "tuned.onnx"]),
    ):
        onnx.save(tasks.untrained((20, 32, count), SEED), host)
        y = np.where(x[:, 0] > 0.8, 1, random.integers(count, size=len(x)))
        pyarrow.csv.write_csv(pa.table({**dict(zip(names, x.T)), "y": y}), data)
        onnx_ski.inject(host, folder / "rules.pl", patched)
        seconds, peak = command(name, patched, data, *more, runs=1)
        title = name + " --against" * ("--against" in more)
        table.append([f"`{title}`", f"{count:,}", f"{seconds:.1f}", f"{peak:.0f}"])
    print_table(["5,000 rows", "Classes", "Seconds", "Peak MB"], table)


def proofs(options: Namespace, folder: Path) -> None:
    table = []
    for count in (1000, 10_000):
        drawn, row = clauses.random_clauses(count, SEED), [f"{count:,}"]
        for heads in (["never"], ["never", "always"]):
            (folder / "rules.pl").write_text(clauses.written(drawn, heads))
            checked = onnx_ski.check(folder / "rules.pl")
            assert all(found.fault != "undecided" for found in checked.findings), "time ran out"
            row.append(f"{command('check', folder / 'rules.pl', runs=2)[0]:.1f}")
        table.append(row)
    print_table(["Guarantees", "`check`, seconds: all `never`", "Half `always`"], table)


if __name__ == "__main__":
    run_parts(__doc__, [tables, deep_graphs, many_classes, proofs])
