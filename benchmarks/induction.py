"""Measures `suggest` and `extract`, beside CART, FIGS, RIPPER and PSyKE.

python benchmarks/induction.py DATA_FOLDER [--only PART …]
"""

import argparse
import logging
import re
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import tasks
from onnx import ModelProto
from sklearn.datasets import load_diabetes, load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits
from timing import print_table

import onnx_ski

FIRST_SEED = 4000
CENSUS_ROWS = 32_561


def seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def declarations(task: tasks.Task) -> str:
    """The names and encodings alone. The search sees none of the task's clauses."""
    return "".join(line + "\n" for line in task.rules.splitlines() if line.startswith(":-"))


def patched(host: ModelProto, text: str) -> ModelProto:
    """Every file must pass a strict check, and inject with no option."""
    if not text:
        return host
    if findings := onnx_ski.check(text).findings:
        raise SystemExit(f"{findings}\n{text}")
    return onnx_ski.inject(host, text).model


def hosts(task: tasks.Task, count: int, epochs: int, repeats: int) -> Iterator[tuple]:
    for seed in seeds(repeats):
        own, rest = task.split(count, seed)
        yield tasks.trained(task, own, seed, epochs), own, rest


def summary(name: str, runs: list[tuple[float, float, int]], worst: Callable = min) -> list[str]:
    before, after, rules = np.array(runs).T
    changes = after - before
    return [
        f"{name}, {len(runs)} splits",
        f"{before.mean():.2f}",
        f"{after.mean():.2f}",
        f"{changes.mean():+.2f} ± {changes.std(ddof=1):.2f}",
        f"{worst(changes):+.2f}",
        f"{rules.mean():.1f}, at most {rules.max():.0f}",
    ]


HEADER = ["Host", "With the rules", "Change", "Worst change", "Rules"]


def suggested(
    task: tasks.Task, host: ModelProto, rows: np.ndarray, test: np.ndarray, seen: bool = False
) -> tuple[float, float, int]:
    data, rules = (task.x[rows], task.y[rows]), declarations(task) or None
    text = onnx_ski.suggest(host, data, rules=rules, seen=seen).text
    before, after = [
        tasks.accuracy(model, task.x[test], task.y[test]) for model in (host, patched(host, text))
    ]
    return before, after, text.count("::")


def errors(folder: Path) -> None:
    census, splice = tasks.census(folder), tasks.splice(folder)
    runs = {
        "Census, 32,561 own rows": [
            suggested(census, *host) for host in hosts(census, CENSUS_ROWS, 10, 10)
        ],
        "Splice, 1,000 own rows, `--seen`": [
            suggested(splice, *host, seen=True) for host in hosts(splice, 1000, 30, 30)
        ],
    }
    print_table(["Accuracy, %", *HEADER], [summary(*pair) for pair in runs.items()])


def regressor(x: np.ndarray, y: np.ndarray, seed: int) -> ModelProto:
    """An MLP on standardised rows, whose last layer gives the values in their own units."""
    scaler = x.mean(axis=0), x.std(axis=0)
    mlp = MLPRegressor(hidden_layer_sizes=(32, 16), random_state=seed)
    mlp.fit((x - scaler[0]) / scaler[1], (y - y.mean()) / y.std())
    *hidden, (weight, bias) = zip([own.T for own in mlp.coefs_], mlp.intercepts_)
    return tasks.network([*hidden, (weight * y.std(), bias * y.std() + y.mean())], scaler)


def other_data(folder: Path) -> None:
    """A third of the rows train the host, a third are new to it, and a third test."""
    x, y = load_digits(return_X_y=True)
    digits, runs = tasks.Task(x.astype(np.float32), y, "", (32,)), {}
    for host, own, rest in hosts(digits, 600, 30, 20):
        for name, rows in (("600 new rows", rest[:600]), ("600 own rows, `--seen`", own)):
            found = suggested(digits, host, rows, rest[600:], seen=rows is own)
            runs.setdefault(f"Digits, {name}", []).append(found)
    print_table(["Accuracy, %", *HEADER], [summary(*pair) for pair in runs.items()])

    x, y = load_diabetes(return_X_y=True, scaled=False)
    x, runs = x.astype(np.float32), {}
    for seed in seeds(20):
        own, new, test = np.array_split(np.random.default_rng(seed).permutation(len(y)), 3)
        host = regressor(x[own], y[own], seed)
        for name, rows in (("147 new rows", new), ("148 own rows, `--seen`", own)):
            data = x[rows], y[rows]
            text = onnx_ski.suggest(host, data, task="regression", seen=rows is own).text
            before, after = [
                np.sqrt(np.mean((tasks.scores(model, x[test])[:, 0] - y[test]) ** 2))
                for model in (host, patched(host, text))
            ]
            runs.setdefault(f"Diabetes, {name}", []).append((before, after, text.count("::")))
    print_table(["RMSE", *HEADER], [summary(*pair, max) for pair in runs.items()])


def made_up(seed: int, rows: int, classes: int) -> tuple[ModelProto, np.ndarray, np.ndarray]:
    """A random network on eight normal features, and labels drawn from its probabilities."""
    random = np.random.default_rng(seed)
    shapes = (16, 8), (classes, 16)
    host = tasks.network([(random.normal(size=shape) / 2, np.zeros(shape[0])) for shape in shapes])
    x = random.normal(size=(rows, 8)).astype(np.float32)
    return host, x, (tasks.scores(host, x) + random.gumbel(size=(rows, classes))).argmax(axis=1)


def controls(folder: Path) -> None:
    table = []
    for rows, classes in ((2000, 2), (2000, 3), (20_000, 2)):
        worlds = (made_up(seed, rows, classes) for seed in seeds(20))
        silent = sum(not onnx_ski.suggest(host, (x, y)).text for host, x, y in worlds)
        table.append([f"No fault, {rows:,} rows, {classes} classes: no rule", silent])
    first = 0
    for seed in seeds(20):
        host, x, y = made_up(seed, 5000, 2)
        is_faulty = (x[:, 1] >= 0.6) & (x[:, 4] < -0.6) & (x[:, 6] >= 0.6)
        y[is_faulty] = tasks.scores(host, x[is_faulty]).argmax(axis=1).mean() < 0.5
        found = onnx_ski.suggest(host, (x, y))
        patched(host, found.text)
        goals = re.findall(r"(X\d) (\S+) ", found.clauses[0].text) if found.clauses else []
        first += sorted(goals) == [("X2", ">="), ("X5", "<"), ("X7", ">=")]
    table.append(["A fault of three goals on 2% of 5,000 rows: first, with just its goals", first])
    print_table(["Labels drawn from the host's probabilities", "Seeds, of 20"], table)


class Imitation(NamedTuple):
    answers: np.ndarray
    # The conditions in its rules, and the count that is kindest to trees: each split once, and
    # each value of a set by itself.
    conditions: int
    tests: int


def ours(
    host: ModelProto, task: tasks.Task, x: np.ndarray, test: np.ndarray, size: int
) -> Imitation:
    found = onnx_ski.extract(host, x, rules=declarations(task), max_rules=size)
    text = " ".join(" ".join(clause.text.split()) for clause in found.clauses)
    sets = re.findall(r"member\(\w+, \[(.*?)\]\)", text)
    single = len(re.findall(r" (>=|<|=) |missing\(", text)) + 2 * text.count(" in [")
    answers = tasks.scores(patched(host, found.text), test).argmax(axis=1)
    return Imitation(answers, single + len(sets), single + sum(s.count(",") + 1 for s in sets))


def _paths(node: object, children: Callable, path: frozenset = frozenset()) -> Iterator[tuple]:
    """Give each leaf and its conditions. Two bounds on one side of a feature are one."""
    if not (below := children(node)):
        yield node, len(path)
    for condition, child in below:
        yield from _paths(child, children, path | {condition})


def cart(x: np.ndarray, y: np.ndarray, test: np.ndarray, size: int) -> Imitation:
    """Its rules are the paths to one class, whichever needs fewer conditions."""
    model = DecisionTreeClassifier(max_leaf_nodes=size, random_state=0).fit(x, y)
    tree, totals = model.tree_, [0, 0]

    def children(node: int) -> list:
        sides = enumerate([tree.children_left[node], tree.children_right[node]])
        return [((tree.feature[node], side), child) for side, child in sides if child >= 0]

    for leaf, conditions in _paths(0, children):
        totals[tree.value[leaf].argmax()] += conditions
    return Imitation(model.predict(test), min(totals), model.get_n_leaves() - 1)


def figs(x: np.ndarray, y: np.ndarray, test: np.ndarray, size: int) -> Imitation:
    """Its rules are the paths to all leaves but each tree's deepest, which the bias can take."""
    from imodels import FIGSClassifier

    def children(node: object) -> list:
        sides = enumerate([node.left, node.right])
        return [((node.feature, side), child) for side, child in sides if child is not None]

    model = FIGSClassifier(max_rules=size, random_state=0).fit(x, y)
    sizes = [[count for _, count in _paths(tree, children)] for tree in model.trees_]
    return Imitation(model.predict(test), sum(sum(s) - max(s) for s in sizes), model.complexity_)


def _frame(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x.astype(np.float64), columns=[f"X{k}" for k in range(x.shape[1])])


def ripper(x: np.ndarray, y: np.ndarray, test: np.ndarray, size: int | None) -> Imitation:
    """It reads categories itself, so each run of one-hot columns goes back into one column."""
    from wittgenstein import RIPPER

    ends = np.flatnonzero(
        (x.max(axis=0) > 1) | (np.cumsum(x * (x.max(axis=0) <= 1), 1).var(0) == 0)
    )

    def frame(rows: np.ndarray) -> pd.DataFrame:
        runs = np.split(rows, ends[:-1] + 1, axis=1)
        columns = [
            run.argmax(axis=1).astype(str) if run.shape[1] > 1 else run[:, 0].astype(float)
            for run in runs
        ]
        return pd.DataFrame({f"X{k}": column for k, column in enumerate(columns)})

    model = RIPPER(max_rules=size, random_state=0)
    model.fit(frame(x), y, pos_class=1)
    count = model.ruleset_.count_conds()
    return Imitation(np.array(model.predict(frame(test))), count, count)


def psyke(x: np.ndarray, y: np.ndarray, test: np.ndarray, size: int) -> Imitation:
    """Its CART extractor, which writes the tree as a simplified decision list."""
    from psyke import Extractor

    labels = np.array(["low", "high"], object)[y]
    extractor = Extractor.cart(SimpleNamespace(predict=lambda _: labels), None, size)
    theory = extractor.extract(_frame(x).assign(label=labels))
    count = sum(clause.body_size for clause in theory.clauses if not clause.is_fact)
    return Imitation(np.array(extractor.predict(_frame(test))) == "high", count, size - 1)


LEAVES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
PEERS = {
    "CART": ("sklearn", cart, LEAVES),
    "FIGS": ("imodels", figs, (8, 12, 16, 24, 32, 48, 64)),
    "RIPPER": ("wittgenstein", ripper, (10, 40, 80)),
    "PSyKE": ("psyke", psyke, LEAVES[:11]),
}


def imitation(folder: Path) -> None:
    """For each size of ours, each peer's smallest result that is as faithful, or else its best."""
    task, results = tasks.census(folder), {}
    for host, own, rest in hosts(task, CENSUS_ROWS, 10, 3):
        x, test = task.x[own], task.x[rest]
        y, wanted = [tasks.scores(host, rows).argmax(axis=1) for rows in (x, test)]
        found = {("extract", size): ours(host, task, x, test, size) for size in (5, 10, 20)}
        for name, (package, fit, sizes) in PEERS.items():
            if find_spec(package):
                found |= {(name, size): fit(x, y, test, size) for size in sizes}
        for key, (answers, *counts) in found.items():
            results.setdefault(key, []).append([100 * (answers == wanted).mean(), *counts])
    curves, table = {}, []
    for (name, size), runs in results.items():
        curves.setdefault(name, {})[size] = np.mean(runs, axis=0)
    for size, own in curves.pop("extract").items():
        cells = [own]
        for curve in curves.values():
            enough = [point for point in curve.values() if point[0] >= own[0]]
            cells.append(enough[0] if enough else max(curve.values(), key=lambda point: point[0]))
        table.append([size, *("{:.1f}%, {:.0f} ({:.0f})".format(*cell) for cell in cells)])
    print_table(["`--max-rules`", "`extract`", *curves], table)


def seconds(folder: Path) -> None:
    """The processor's time, the best of two turns. The larger set is the rows ten times over."""
    task = tasks.census(folder)
    host, own, _ = next(hosts(task, CENSUS_ROWS, 10, 1))
    x, y, rules = task.x[own], task.y[own], declarations(task)
    many = np.tile(x, (10, 1)), np.tile(y, 10)
    calls = {
        "`suggest`": lambda: onnx_ski.suggest(host, (x, y), rules=rules),
        "`suggest`, ten times the rows": lambda: onnx_ski.suggest(host, many, rules=rules),
        "`extract --max-rules 10`": lambda: onnx_ski.extract(host, x, rules=rules, max_rules=10),
        "`extract`": lambda: onnx_ski.extract(host, x, rules=rules),
    }
    if find_spec("wittgenstein"):
        calls["RIPPER"] = lambda: ripper(x, y, x[:1], None)
    best = dict.fromkeys(calls, np.inf)
    for name, call in [*calls.items()] * 2:
        start = time.process_time()
        call()
        best[name] = min(best[name], time.process_time() - start)
    table = [[name, f"{own:.1f}", f"{own / best['`suggest`']:.1f}×"] for name, own in best.items()]
    print_table(["Census, 32,561 rows", "Seconds", "Over `suggest`"], table)


PARTS = {part.__name__: part for part in (errors, other_data, controls, imitation, seconds)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the UCI files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    arguments = parser.parse_args()
    FIRST_SEED = arguments.first_seed
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", module="wittgenstein")
    with threadpool_limits(1):
        for part in arguments.only:
            PARTS[part](arguments.data)
