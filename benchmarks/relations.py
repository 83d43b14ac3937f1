"""Rules between outputs: time and quality beside PiShield, and what they do to trained hosts.

python benchmarks/relations.py DATA_FOLDER [--only PART …]   (needs pishield, for the part 'peer')
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import relations_sets as sets
import torch
from timing import best_times, print_table, use_one_core

import onnx_ski

FEATURES, BATCHES, ROUNDS = 64, (1, 1024), 20


def exported(module: torch.nn.Module, features: int) -> onnx.ModelProto:
    # The default exporter drops PiShield's linear layer.
    file, batch = io.BytesIO(), {0: "batch"}
    torch.onnx.export(
        module.eval(),
        (torch.randn(2, features),),
        file,
        input_names=["input"],
        output_names=["output"],
        dynamic_axes={"input": batch, "output": batch},
        opset_version=17,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())


def runner(model: onnx.ModelProto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x: session.run(None, {"input": x})[0]


def random_host(constraints: sets.Clauses | sets.System) -> torch.nn.Sequential:
    """One layer, which hides little of what is added. Its scores have a deviation of about 2."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(FEATURES, constraints.width)
    torch.nn.init.normal_(layer.weight, std=2 / FEATURES**0.5)
    return torch.nn.Sequential(layer, *[torch.nn.Sigmoid()] * isinstance(constraints, sets.Clauses))


def random_rows(count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(count, FEATURES)).astype(np.float32)


class Shield(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, **options: bool) -> None:
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return self.layer(scores, **self.options)


def shields(constraints: sets.Clauses | sets.System, folder: Path) -> list[Shield]:
    """Give PiShield's layer in each of its modes."""
    from pishield.shield_layer import build_shield_layer

    with contextlib.redirect_stdout(io.StringIO()):
        if isinstance(constraints, sets.System):
            return [Shield(build_shield_layer(constraints.width, str(constraints.path)))]
        lines = [
            " or ".join("not " * (k < 0) + f"y_{abs(k) - 1}" for k in clause)
            for clause in constraints.clauses
        ]
        (folder / "clauses.txt").write_text("\n".join(lines))
        order = ",".join(map(str, range(constraints.width)))
        layer = build_shield_layer(constraints.width, str(folder / "clauses.txt"), "custom", order)
    return [Shield(layer, iterative=iterative) for iterative in (True, False)]


def added_times(host, patched: onnx.ModelProto, layers: list[Shield], size: int) -> list[float]:
    """Give the seconds that onnx-ski adds, and PiShield's best in torch and as an export."""
    x, count = random_rows(size), len(layers)
    shielded = [exported(torch.nn.Sequential(host, layer), FEATURES) for layer in layers]
    calls = [partial(runner(m), x) for m in (exported(host, FEATURES), patched, *shielded)]
    with torch.no_grad():
        calls += [partial(layer, host(torch.from_numpy(x))) for layer in layers]
        # A slow rival leaves the caches cold, so each call is made twice in a row.
        twice = [call for call in calls for _ in range(2)]
        # On a busy machine the wall clock would count against the longer calls.
        times = best_times(twice, ROUNDS, clock=time.process_time)
    alone, ours, *theirs = np.reshape(times, (-1, 2)).min(axis=1)
    return [ours - alone, min(theirs[count:]), min(theirs[:count]) - alone]


def quality(constraints, own: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> str:
    if isinstance(constraints, sets.System):
        moves = [np.linalg.norm(values - own, axis=1).mean() for values in (ours, theirs)]
        return "values move {:.3f}, against {:.3f}".format(*moves)
    logits = np.log(own.astype(np.float64)) - np.log1p(-own.astype(np.float64))
    lead = (((ours > 0.5) * 1 - (theirs > 0.5)) * logits).sum(axis=1)
    return f"{(lead > 0).mean():.1%} of rows more probable, {(lead < 0).sum()} less"


def peer(data: Path, folder: Path) -> None:
    table = []
    for name, constraints in {
        "ROAD-R": sets.road(data),
        "FunCat's tree": sets.hierarchy(data, "cellcycle_FUN.test").clauses,
        "Botnet": sets.system(data, "botnet"),
        "URL": sets.system(data, "url"),
    }.items():
        host, layers = random_host(constraints), shields(constraints, folder)
        patched = onnx_ski.inject(exported(host, FEATURES), constraints.rules()).model
        times = np.array([added_times(host, patched, layers, size) for size in BATCHES]).T
        own = runner(exported(host, FEATURES))(x := random_rows(4096))
        table.append(
            [
                name,
                *[" and ".join(f"{1e3 * seconds:.3g}" for seconds in row) for row in times],
                " and ".join(f"{ratio:.1f}×" for ratio in times[1:].min(axis=0) / times[0]),
                quality(
                    constraints, own, runner(patched)(x), layers[0](torch.from_numpy(own)).numpy()
                ),
            ]
        )
    header = ["onnx-ski, ms", "PiShield in torch, ms", "Its export, ms", "Faster by", "Quality"]
    print_table(["Batch 1 and 1,024", *header], table)


def coherence(data: Path, _: Path) -> None:
    table, x = [], random_rows(10_000)
    for name, constraints in {
        "ROAD-R": sets.road(data),
        **{n: sets.hierarchy(data, test).clauses for n, (_, test) in sets.HIERARCHIES.items()},
        **{name: sets.system(data, name) for name in sets.LINEAR},
    }.items():
        host = exported(random_host(constraints), FEATURES)
        patched = onnx_ski.inject(host, constraints.rules())
        served = [runner(model)(x) for model in (host, patched.model)]
        answers = [y > 0.5 if isinstance(constraints, sets.Clauses) else y for y in served]
        counts = [f"{constraints.broken(own).sum():,}" for own in answers]
        table.append([name, f"{constraints.width:,}", *counts, patched.nodes[1] - patched.nodes[0]])
    print_table(["10,000 rows", "Outputs", "Host breaks", "Patched breaks", "Nodes added"], table)


def trained_host(x: np.ndarray, labels: np.ndarray, steps: int = 3000) -> onnx.ModelProto:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(x.shape[1], 256), torch.nn.ReLU(), torch.nn.Dropout(0.5)]
    host = torch.nn.Sequential(*layers, torch.nn.Linear(256, labels.shape[1]))
    optimiser = torch.optim.Adam(host.parameters(), 1e-3, weight_decay=1e-5)
    rows, targets = torch.from_numpy(x), torch.from_numpy(labels).float()
    for batch in torch.randint(len(x), (steps, 32)):
        optimiser.zero_grad()
        logits = host(rows[batch])
        torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch]).backward()
        optimiser.step()
    return exported(host.append(torch.nn.Sigmoid()), x.shape[1])


def hierarchies(data: Path, _: Path) -> None:
    from sklearn.metrics import average_precision_score

    table = []
    for name, files in sets.HIERARCHIES.items():
        classes = sets.hierarchy(data, files[0])
        (x, labels), (test, truth) = [sets.examples(data, file, classes) for file in files]
        mean, deviation = np.nanmean(x, axis=0), np.nanstd(x, axis=0) + 1e-6
        x, test = [np.nan_to_num((rows - mean) / deviation) for rows in (x, test)]
        host = trained_host(x, labels)
        patched = onnx_ski.inject(host, classes.clauses.rules())
        served = [runner(model)(test) for model in (host, patched.model)]
        table.append(
            [
                name,
                f"{len(test):,}",
                " → ".join(f"{classes.clauses.broken(y > 0.5).sum():,}" for y in served),
                " → ".join(
                    f"{average_precision_score(truth, y, average='micro'):.4f}" for y in served
                ),
                "exact" if patched.is_exact else "coherent",
            ]
        )
    print_table(["Trained host", "Test rows", "Incoherent", "AU(PRC)", "Answer"], table)


PARTS = {part.__name__: part for part in (peer, coherence, hierarchies)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.only:
            PARTS[part](options.data, Path(scratch))
