"""Measures what rules gain, with default settings and on seeds that nothing was tuned on.

python benchmarks/accuracy.py DATA_FOLDER [--only PART …]
"""

import argparse
import logging
from functools import partial
from pathlib import Path

import numpy as np
import tasks
from onnx import ModelProto
from scipy import special, stats
from timing import print_table

import onnx_ski

FIRST_SEED = 2000


def seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def spread(values: object, digits: int = 2) -> str:
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def splice_ensembles(folder: Path) -> None:
    """The paper's protocol: 1,000 rows, ten models on 900 each, their mean softmax, 30 repeats."""
    task, results = tasks.splice(folder), {}
    for seed in seeds(30):
        rows, test = task.split(1000, seed)
        votes: dict[str, np.ndarray] = {}
        for fold in range(10):
            part = np.delete(rows, np.s_[100 * fold : 100 * fold + 100])
            data, start = (
                (task.x[part], task.y[part]),
                tasks.untrained(task.sizes, 10 * seed + fold),
            )
            # The dropout is the paper's network's own.
            as_published = {"train": "all", "dropout": task.dropout, "seed": fold, "verify": False}
            plain = onnx_ski.finetune(start, data, **as_published)
            models = {
                "The plain network": plain,
                "KINS as published (`--paper`, `--train all`)": onnx_ski.finetune(
                    onnx_ski.inject(start, task.rules, at="hidden1", paper=True, verify=False),
                    data,
                    **as_published,
                ),
                "The plain network, then `inject --data --seen`": onnx_ski.inject(
                    plain, task.rules, at="hidden1", data=data, seen=True, seed=fold, verify=False
                ),
                "`inject` untrained, then `--train all`": onnx_ski.finetune(
                    onnx_ski.inject(start, task.rules, at="hidden1", verify=False),
                    data,
                    **as_published,
                ),
            }
            for name, result in models.items():
                votes[name] = votes.get(name, 0) + special.softmax(
                    tasks.scores(result.model, task.x[test]), axis=1
                )
        for name, total in votes.items():
            right = 100.0 * (total.argmax(axis=1) == task.y[test])
            results.setdefault(name, []).append(
                [right.mean(), *(right[task.y[test] == k].mean() for k in range(3))]
            )
    baseline, table = np.array(results["The plain network"])[:, 0], []
    for name, repeats in results.items():
        overall, *by_class = np.array(repeats).T
        test = (
            ""
            if (overall == baseline).all()
            else f"p = {stats.ttest_rel(overall, baseline).pvalue:.1g}"
        )
        table.append(
            [name, spread(overall), *(f"{figures.mean():.2f}" for figures in by_class), test]
        )
    print_table(
        ["Ensembles of ten", "Accuracy, %", "ei", "ie", "n", "Paired t-test against plain"], table
    )


def gained(
    task: tasks.Task,
    host: ModelProto,
    rows: np.ndarray,
    test: np.ndarray,
    declaration: str = "",
    seen: bool = False,
) -> float:
    data, x, y = (task.x[rows], task.y[rows]), task.x[test], task.y[test]
    patched = onnx_ski.inject(host, task.rules + declaration, at="hidden1", data=data, seen=seen)
    return tasks.accuracy(patched.model, x, y) - tasks.accuracy(host, x, y)


def one_host(folder: Path) -> None:
    """Each patch is tested on rows that neither it nor its host has seen."""
    table = []
    for name, count, epochs, repeats in (
        ("splice", 1000, 30, 30),
        ("cancer", 230, 100, 30),
        ("census", 16_000, 10, 10),
        ("wine", 40, 100, 30),
    ):
        task, figures = getattr(tasks, name)(folder), []
        for seed in seeds(repeats):
            own, rest = task.split(count, seed)
            new, test = rest[:count], rest[count:]
            host = tasks.trained(task, own, seed, epochs)
            gain = partial(gained, task, host)
            alone = gain(own, rest, declaration=":- say(0).")
            before = tasks.accuracy(host, task.x[rest], task.y[rest])
            figures.append(
                [
                    before,
                    before + alone,
                    gain(new, test),
                    gain(own, rest, seen=True),
                    gain(own, rest),
                ]
            )
        before, alone, *gains = np.array(figures).T
        table.append(
            [
                f"{name}, {count:,} rows, {repeats} splits",
                spread(before),
                spread(alone),
                *(f"{g.mean():+.2f}" for g in gains),
            ]
        )
    print_table(
        ["Accuracy, %", "Host", "Truths, no host", "New rows", "Own rows, `--seen`", "Own rows"],
        table,
    )


def on_all_hands(model: ModelProto) -> tuple[float, float]:
    x, y = tasks.all_hands()
    answers = tasks.scores(model, x).argmax(axis=1)
    return 100 * (answers == y).mean(), tasks.macro_f1(answers, y)


def summary(name: str, runs: list[tuple[float, float]]) -> list[str]:
    accuracies, f1s = np.array(runs).T
    return [
        name,
        f"{accuracies.mean():.4f}",
        f"{accuracies.min():.4f}",
        f"{f1s.mean():.3f}",
        f"{f1s.min():.3f}",
    ]


HANDS_HEADER = ["All 2,598,960 hands", "Accuracy, %: mean", "worst", "Macro-F1: mean", "worst"]


def poker_host(folder: Path) -> None:
    """Three trained hosts of each size, patched, and constrained."""
    task, results = tasks.poker(folder), {}
    for count in (len(task.y), 1000):
        for seed in seeds(3):
            rows = task.split(count, seed)[0]
            host, data = tasks.trained(task, rows, seed, epochs=200), (task.x[rows], task.y[rows])
            models = {
                "the host": host,
                f"`inject --data{' --seen' * (count == 1000)}`": onnx_ski.inject(
                    host, task.rules, data=data, seen=count == 1000
                ).model,
            }
            if count > 1000:
                extra = tasks.deal(1_000_000, seed)[0]
                models["`constrain`"] = onnx_ski.constrain(host, task.rules, data).model
                models["`constrain`, 1,000,000 unlabelled hands"] = onnx_ski.constrain(
                    host, task.rules, data, unlabelled=extra
                ).model
            for name, model in models.items():
                results.setdefault(f"{count:,} rows, {name}", []).append(on_all_hands(model))
    print_table(HANDS_HEADER, [summary(*pair) for pair in results.items()])


def no_harm(folder: Path) -> None:
    """Where rules have little or nothing to add, the change in accuracy and in macro-F1."""
    table = []
    for title, name, count, kind, repeats in (
        ("A rare class with no rule", "rare_class", 2000, 30, 20),
        ("A good host with rough rules", "rough_rules", 1000, 50, 20),
        ("Class weights", "class_weighted", 3000, 20, 20),
        ("Shuffled rules, splice", "splice", 1000, 30, 20),
        ("Shuffled rules, cancer", "cancer", 230, 100, 30),
        ("Shuffled rules, census", "census", 16_000, 10, 5),
        ("A forest with rough rules", "rough_rules", 1000, "forest", 10),
        ("A forest, a rare class", "rare_class", 2000, "forest", 10),
        ("Boosting, census", "census", 8000, "boosting", 5),
        ("A near-perfect host, splice", "splice", 1000, "perfect", 10),
    ):
        task, changes = getattr(tasks, name)(folder), []
        for seed in seeds(repeats):
            own, rest = task.split(count, seed)
            new, test = rest[:count], rest[count:]
            if kind == "perfect":
                # It is trained on the test rows too, so it really is that good on them.
                host = tasks.trained(task, np.arange(len(task.y)), seed, 30)
            else:
                host = (
                    tasks.trees(kind, task, own, seed)
                    if isinstance(kind, str)
                    else tasks.trained(task, own, seed, kind)
                )
            rules = tasks.shuffled_rules(task.rules, seed) if "Shuffled" in title else task.rules
            ways = [(new, False), (own, False), (own, True)][: 2 if kind == "perfect" else 3]
            models = [
                onnx_ski.inject(host, rules, data=(task.x[rows], task.y[rows]), seen=seen).model
                for rows, seen in ways
            ]
            answers = [
                tasks.scores(model, task.x[test]).argmax(axis=1) for model in (host, *models)
            ]
            before, *after = 100 * np.array(
                [[(a == task.y[test]).mean(), tasks.macro_f1(a, task.y[test])] for a in answers]
            )
            changes.append([before, *(after - before)])
        before, *means = np.mean(changes, axis=0)
        table.append(
            [
                title,
                "{:.2f}, {:.1f}".format(*before),
                *("{:+.2f}, {:+.1f}".format(*mean) for mean in means),
                "",
            ][:5]
        )
    print_table(
        ["Accuracy and macro-F1, in points", "Host", "New rows", "Own rows", "Own rows, `--seen`"],
        table,
    )


def kill(folder: Path) -> None:
    """From untrained networks, as in the slides, over five seeds."""
    task, results = tasks.poker(folder), {}
    for seed in seeds(5):
        start, data = tasks.untrained(task.sizes, seed), (task.x, task.y)
        nonsense = tasks.shuffled_rules(task.rules, seed)
        for name, result in {
            "Plain training": onnx_ski.finetune(start, data, train="all", seed=seed),
            "KILL": onnx_ski.constrain(start, task.rules, data, method="kill", seed=seed),
            "KILL, shuffled rules": onnx_ski.constrain(
                start, nonsense, data, method="kill", seed=seed
            ),
            "Semantic": onnx_ski.constrain(start, task.rules, data, seed=seed),
            "Semantic, shuffled rules": onnx_ski.constrain(start, nonsense, data, seed=seed),
        }.items():
            results.setdefault(name, []).append(on_all_hands(result.model))
    table = [
        [name, spread(np.array(runs)[:, 0]), spread(np.array(runs)[:, 1], 3)]
        for name, runs in results.items()
    ]
    print_table(["All 2,598,960 hands", "Accuracy, %", "Macro-F1"], table)


def kbann(folder: Path) -> None:
    task, errors = tasks.splice(folder), []
    network = onnx_ski.compile(task.rules, logic="kbann")
    for seed in seeds(10):
        rows, test = task.split(1000, seed)
        models = network, onnx_ski.finetune(network, (task.x[rows], task.y[rows]), seed=seed)
        errors.append(
            [100 - tasks.accuracy(result.model, task.x[test], task.y[test]) for result in models]
        )
    print_table(
        ["KBANN on splice, 1,000 rows", "Untrained", "Trained"],
        [["Error, %", *map(spread, np.array(errors).T)]],
    )


PARTS = {
    part.__name__: part for part in (splice_ensembles, one_host, poker_host, no_harm, kill, kbann)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the UCI files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    FIRST_SEED = arguments.first_seed
    logging.disable(logging.WARNING)
    for part in arguments.only:
        PARTS[part](arguments.data)
