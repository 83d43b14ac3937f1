"""Compares the methods as the training set grows, and draws the result.

python benchmarks/methods.py DATA_FOLDER [--plot FILE.png]
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import tasks
from accuracy import seeds
from matplotlib import pyplot
from timing import print_table

import onnx_ski

SIZES = {"splice": (100, 250, 500, 1000), "poker": (250, 1000, 5000, 25_000)}
METHODS = ("plain", "KINS", "KILL", "semantic", "KBANN")


def accuracies(name: str, task: tasks.Task, count: int, seed: int) -> list[float]:
    rows, rest = task.split(count, seed)
    if name == "poker":
        unlabelled, test = tasks.deal(200_000, seed)[0], tasks.deal(200_000, seed + 1_000_000)
    else:
        unlabelled, test = task.x[rest[1500:]], (task.x[rest[:1500]], task.y[rest[:1500]])
    start, data = tasks.untrained(task.sizes, seed), (task.x[rows], task.y[rows])
    settings = {"seed": seed, "dropout": task.dropout}
    plain = onnx_ski.finetune(start, data, train="all", **settings)
    results = (
        plain,
        onnx_ski.inject(plain, task.rules, data=data, seen=True, seed=seed),
        onnx_ski.constrain(start, task.rules, data, method="kill", **settings),
        onnx_ski.constrain(start, task.rules, data, unlabelled=unlabelled, **settings),
        onnx_ski.finetune(onnx_ski.compile(task.rules, logic="kbann"), data, seed=seed),
    )
    return [tasks.accuracy(result.model, *test) for result in results]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the UCI files")
    parser.add_argument("--plot", type=Path, default=Path("methods.png"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    table = []
    for axis, (name, counts) in zip(axes, SIZES.items()):
        task = getattr(tasks, name)(arguments.data)
        means = np.array(
            [
                np.mean([accuracies(name, task, count, seed) for seed in seeds(5)], axis=0)
                for count in counts
            ]
        )
        table += [
            [f"{name}, {count:,}", *(f"{mean:.2f}" for mean in row)]
            for count, row in zip(counts, means)
        ]
        for method, curve, style in zip(METHODS, means.T, ("k.:", "o-", "x--", "s-", "^-.")):
            axis.semilogx(counts, curve, style, label=method, fillstyle="none")
        axis.set(title=name.capitalize(), xlabel="Labelled rows", ylabel="Accuracy, %")
        axis.set_xticks(counts, [f"{count:,}" for count in counts])
        axis.minorticks_off()
    axes[0].legend(frameon=False)
    figure.savefig(arguments.plot, dpi=110)
    print_table(["Accuracy, %", *METHODS], table)
