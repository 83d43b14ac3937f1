"""Times inference, injection, training and every command, on one core (Linux).

python benchmarks/speed.py DATA_FOLDER [--psyki PYTHON] [--ort-training PYTHON] [--only PART …]
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

import clauses
import numpy as np
import onnx
import psyki_rules
import pyarrow as pa
import pyarrow.csv
import tasks
from timing import best_times, command, inference_times, print_table, process, ratios, run_parts

import onnx_ski

SEED = 7000
IMPORT = "import onnx, onnxruntime"
GUARANTEES = f""":- features([{", ".join(psyki_rules.POKER)}]).
never(0) :- R1 = R2.
never(5) :- S1 \\= S2.
always(7) :- R1 = R2, R1 = R3, R1 = R4.
"""


def describe_for_psyki(folder: Path) -> None:
    for name, features, classes, hidden in (
        ("poker", psyki_rules.POKER, psyki_rules.HANDS, [128, 128]),
        ("splice", psyki_rules.SPLICE, ["ei", "ie", "n"], [64, 32]),
    ):
        (folder / f"{name}.pl").write_text(getattr(psyki_rules, name)())
        (folder / f"{name}.json").write_text(
            json.dumps({"features": features, "classes": classes, "hidden": hidden})
        )


def with_psyki(python: str, folder: Path, name: str) -> tuple[float, float]:
    """Inject and export in a process of its own, and give its seconds and peak megabytes."""
    return process(tasks.HERE / "peers.py", "psyki", folder / f"{name}.json", runs=1, python=python)


def inference(options: argparse.Namespace, folder: Path) -> None:
    describe_for_psyki(folder)
    table = []
    for name, naming in (
        ("poker", {"features": psyki_rules.POKER, "classes": psyki_rules.HANDS}),
        ("splice", {"features": psyki_rules.SPLICE, "classes": "ei,ie,n"}),
    ):
        task = getattr(tasks, name)(options.data)
        rows = task.split(len(task.y) if name == "poker" else 1000, SEED)[0]
        host = tasks.trained(task, rows, SEED, epochs=30)
        # Splice has so few rows that the host knows them by heart.
        training = {"data": (task.x[rows], task.y[rows]), "seen": name == "splice"}
        patched = {
            f"`rules/{name}.pl`": onnx_ski.inject(host, task.rules, **training),
            "the rules that PSyKI is given": onnx_ski.inject(
                host, getattr(psyki_rules, name)(), **training, **naming
            ),
        }
        assert all(result.truths for result in patched.values()), "untrained rules would be free"
        models = {title: result.model for title, result in patched.items()}
        if name == "poker":
            models["three guarantees"] = onnx_ski.inject(host, GUARANTEES).model
        if options.psyki:
            with_psyki(options.psyki, folder, name)
            models["PSyKI's export"] = onnx.load(folder / f"{name}.psyki.onnx")
        host_times, *times = inference_times([host, *models.values()], task.x, rounds=100)
        table.append(
            [
                f"{name}, the host",
                len(host.graph.node),
                " and ".join(f"{1e6 * t:.1f} µs" for t in host_times),
                "",
            ]
        )
        for (title, model), own in zip(models.items(), times):
            lead = ratios(times[-1] / own) if options.psyki and title in patched else ""
            table.append(
                [f"{name}, {title}", len(model.graph.node), ratios(own / host_times), lead]
            )
    print_table(
        ["Model", "Nodes", "Time at batch 1 and 1,024, over the host's", "Faster than PSyKI"], table
    )


def many_clauses(options: argparse.Namespace, folder: Path) -> None:
    host, counts, measured = tasks.untrained(clauses.SIZES, SEED), (10, 100, 1000, 3000), []
    for count in counts:
        drawn = clauses.random_clauses(count, SEED)
        x, y = clauses.rows_for(drawn, 3000, SEED)
        patched = onnx_ski.inject(host, clauses.written(drawn), data=(x, y))
        assert patched.truths, "untrained rules would be free"
        guarded = onnx_ski.inject(host, clauses.written(drawn, ["never", "always"]))
        models = [host, patched.model, clauses.node_for_each_operator(host, drawn), guarded.model]
        measured.append(
            (inference_times(models, x, rounds=15), [len(m.graph.node) for m in models])
        )
    table = [
        [
            f"{n:,}",
            f"{nodes[1]} and {nodes[2]:,}",
            ratios(t[1] / t[0]),
            ratios(t[2] / t[1]),
            ratios(t[3] / t[0]),
        ]
        for n, (t, nodes) in zip(counts, measured)
    ]
    print_table(
        [
            "Clauses",
            "Nodes: grouped, and one for each operator",
            "Time over the host's",
            "Grouped is faster by",
            "As guarantees, over the host's",
        ],
        table,
    )
    if options.plot:
        from matplotlib import pyplot

        figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
        times = 1e6 * np.array([times for times, _ in measured])
        for batch, axis in enumerate(axes):
            for model, name, style in (
                (2, "one node for each operator", "s-"),
                (1, "onnx-ski, learned", "o-"),
                (3, "onnx-ski, guarantees", "^-"),
                (0, "the host alone", "k:"),
            ):
                axis.loglog(counts, times[:, model, batch], style, label=name)
            axis.set(
                title=f"Batch of {(1, 1024)[batch]:,}",
                xlabel="Clauses of four goals",
                ylabel="Microseconds",
            )
        axes[0].legend(frameon=False)
        figure.savefig(options.plot, dpi=110)


def injection(options: argparse.Namespace, folder: Path) -> None:
    unit, memory = process("-c", IMPORT, runs=9)
    onnx.save(tasks.untrained((10, 128, 128, 10), SEED), folder / "poker.onnx")
    onnx.save(tasks.untrained(clauses.SIZES, SEED), folder / "wide.onnx")
    measured = {"poker": command("inject", folder / "poker.onnx", tasks.RULES / "poker.pl", runs=9)}
    for count in (10_000, 100_000):
        (folder / "many.pl").write_text(clauses.written(clauses.random_clauses(count, SEED)))
        measured[f"{count:,} clauses"] = command(
            "inject", folder / "wide.onnx", folder / "many.pl", runs=2
        )
    table = [
        [f"`inject`, {name}", f"{seconds:.2f}", f"{seconds / unit:.2f}×", f"{peak:.0f}"]
        for name, (seconds, peak) in measured.items()
    ]
    seconds, peak = command("--help", runs=9)
    table = [
        [f'`python -c "{IMPORT}"`', f"{unit:.2f}", "1×", f"{memory:.0f}"],
        ["`--help`", f"{seconds:.2f}", f"{seconds / unit:.2f}×", f"{peak:.0f}"],
        *table,
    ]
    print_table(["Whole process", "Seconds", "Over the import", "Peak MB"], table)


def beside_psyki(options: argparse.Namespace, folder: Path) -> None:
    """Both tools turn the same rule file into ONNX, in a whole process, taking turns twice."""
    if not options.psyki:
        return
    describe_for_psyki(folder)
    table = []
    for name in ("poker", "splice"):
        task = json.loads((folder / f"{name}.json").read_text())
        sizes = (len(task["features"]), *task["hidden"], len(task["classes"]))
        onnx.save(tasks.untrained(sizes, SEED), folder / "host.onnx")
        naming = [f"--{key}={','.join(task[key])}" for key in ("features", "classes")]
        files = folder / "host.onnx", folder / f"{name}.pl"
        turns = [
            (command("inject", *files, *naming, runs=1), with_psyki(options.psyki, folder, name))
            for _ in range(2)
        ]
        (own, _), (theirs, _) = map(min, zip(*turns))
        table.append([name, f"{own:.2f}", f"{theirs:.1f}", f"{theirs / own:.0f}×"])
    print_table(["Rules to ONNX, seconds", "onnx-ski", "PSyKI and tf2onnx", "Ratio"], table)


def training_step(options: argparse.Namespace, folder: Path) -> None:
    import torch

    from onnx_ski.api.opening import open_any
    from onnx_ski.data.dataset import Dataset
    from onnx_ski.training.engine import start_engine
    from onnx_ski.training.examples import gather
    from onnx_ski.training.network import Network
    from onnx_ski.training.ridge import OperatingPoint
    from onnx_ski.training.trunk import Trunk
    from onnx_ski.training.weights import weights_to_train

    task = tasks.splice(options.data)
    host = tasks.untrained(task.sizes, SEED)
    batches = np.random.default_rng(SEED).integers(0, 1000, (200, 32))
    patch = open_any(onnx_ski.inject(host, task.rules)).patch()
    rows = Dataset(patch.host, patch.theory, (task.x[:1000], task.y[:1000]), {}, "required")
    trunk, point = Trunk(patch.host, 0, rows.whole(), "cpu"), OperatingPoint(1.0, np.zeros(3))
    weights = weights_to_train(patch, 0, "all")
    network = Network(patch, trunk, gather(patch, trunk, 0), point, None, weights)
    engine = start_engine(network.objective(1.0, {}), 32, {})

    torch.set_num_threads(1)
    dense, x, y = torch.nn.Linear, torch.tensor(task.x), torch.tensor(task.y)
    eager = torch.nn.Sequential(
        dense(240, 64), torch.nn.ReLU(), dense(64, 32), torch.nn.ReLU(), dense(32, 3)
    )
    optimiser = torch.optim.Adam(eager.parameters(), fused=True)

    def with_engine() -> None:
        for rows in batches:
            engine.step(rows, rows, 1e-3)

    def with_torch() -> None:
        for rows in torch.tensor(batches):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(eager(x[rows]), y[rows]).backward()
            optimiser.step()

    times = dict(
        zip(
            ["onnx-ski, `ort` engine", "eager torch, fused Adam"],
            np.array(best_times([with_engine, with_torch], 15)) / len(batches),
        )
    )
    if options.ort_training:
        onnx.save(host, folder / "splice.onnx")
        peer = [options.ort_training, tasks.HERE / "peers.py", "training", folder / "splice.onnx"]
        times["onnxruntime-training 1.19.2"] = float(
            subprocess.run(peer, capture_output=True, check=True).stdout.split()[-1]
        )
    own = next(iter(times.values()))
    print_table(
        ["Training step", "µs", "Over onnx-ski's"],
        [[name, f"{1e6 * t:.0f}", f"{t / own:.2f}×"] for name, t in times.items()],
    )


READ_AND_RUN = """
import sys, numpy, onnxruntime, pyarrow.csv
table = pyarrow.csv.read_csv(sys.argv[2])
x = numpy.column_stack([column.to_numpy() for column in table.columns[:10]]).astype("float32")
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
for start in range(0, len(x), 2048):
    session.run(None, {"input": x[start : start + 2048]})
"""


def write_hands(path: Path, count: int) -> Path:
    x, y = tasks.deal(min(count, 1_000_000), SEED)
    table = pa.table({**dict(zip(psyki_rules.POKER, x.T.astype(int))), "Hand": y})
    pyarrow.csv.write_csv(pa.concat_tables([table] * max(1, count // 1_000_000)), path)
    return path


def large_files(options: argparse.Namespace, folder: Path) -> None:
    model = folder / "patched.onnx"
    onnx_ski.inject(
        tasks.untrained((10, 128, 128, 10), SEED),
        tasks.RULES / "poker.pl",
        model,
        data=tasks.deal(5000, 1),
    )
    million, ten_million = (
        write_hands(folder / f"{count}.csv", count) for count in (1_000_000, 10_000_000)
    )
    unit, memory = process("-c", READ_AND_RUN, model, million)
    table = [["Reading the file and running the session", f"{unit:.2f}", "1×", f"{memory:.0f}", ""]]
    for name in ("predict", "evaluate"):
        (seconds, peak), (_, later) = (
            command(name, model, million),
            command(name, model, ten_million, runs=1),
        )
        table.append(
            [f"`{name}`", f"{seconds:.2f}", f"{seconds / unit:.2f}×", f"{peak:.0f}", f"{later:.0f}"]
        )
    print_table(["1,000,000 rows", "Seconds", "Ratio", "Peak MB", "At 10,000,000 rows"], table)


def every_command(options: argparse.Namespace, folder: Path) -> None:
    """Time each command and its function on iris, and on 1,000 clauses with 50,000 rows."""
    drawn = clauses.random_clauses(1000, SEED + 1)
    x, y = clauses.rows_for(drawn, 50_000, SEED + 1)
    onnx.save(tasks.untrained(clauses.SIZES, SEED), folder / "large.onnx")
    (folder / "large.pl").write_text(clauses.written(drawn))
    pyarrow.csv.write_csv(
        pa.table({**{f"F{k}": column for k, column in enumerate(x.T)}, "y": y}),
        folder / "large.csv",
    )
    models = tasks.HERE.parent / "models"
    sizes = [
        (models / "iris.onnx", tasks.RULES / "iris.pl", models / "iris.csv"),
        [folder / f"large.{end}" for end in ("onnx", "pl", "csv")],
    ]
    table: dict[str, list[str]] = {}
    for (host, rules, data), runs in zip(sizes, (3, 1)):
        patched, tuned, out = (folder / name for name in ("patched.onnx", "tuned.onnx", "out.onnx"))
        for name, arguments, keywords in (
            ("inject", [host, rules], {"output": patched}),
            ("finetune", [patched, data], {"output": tuned}),
            ("constrain", [host, rules, data], {"output": out}),
            ("compile", [rules], {"output": out}),
            ("check", [rules], {"data": data}),
            ("inspect", [tuned], {}),
            ("predict", [tuned, data], {}),
            ("evaluate", [tuned, data], {"against": host}),
            ("suggest", [tuned, data], {"output": folder / "suggested.pl"}),
            ("extract", [tuned, data], {"output": folder / "extracted.pl"}),
            ("rules", [tuned], {}),
            ("eject", [tuned], {"output": out}),
        ):
            whole, _ = command(
                name,
                *arguments,
                *(f"--{key}={value}" for key, value in keywords.items()),
                runs=runs,
            )
            (call,) = best_times([partial(getattr(onnx_ski, name), *arguments, **keywords)], runs)
            table.setdefault(f"`{name}`", []).extend([f"{whole:.2f}", f"{call:.3f}"])
    print_table(
        ["Seconds", "Small: command", "Small: function", "Large: command", "Large: function"],
        [[name, *cells] for name, cells in table.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="a folder with the UCI files")
    parser.add_argument("--psyki", metavar="PYTHON", help="an interpreter that has PSyKI")
    parser.add_argument(
        "--ort-training", metavar="PYTHON", help="one that has onnxruntime-training"
    )
    parser.add_argument(
        "--plot", type=Path, help="where to draw latency against the number of clauses"
    )
    parts = [
        inference,
        many_clauses,
        injection,
        beside_psyki,
        training_step,
        large_files,
        every_command,
    ]
    run_parts(__doc__, parts, parser)
