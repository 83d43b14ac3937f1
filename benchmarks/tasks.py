"""The benchmarks' data sets and hosts. Nothing here uses onnx-ski, so it cannot flatter it."""

import itertools
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

HERE = Path(__file__).parent
RULES = HERE.parent / "rules"


@dataclass(frozen=True)
class Task:
    """Rows as the model takes them, labels as indices, and the rules' text."""

    x: np.ndarray
    y: np.ndarray
    rules: str
    hidden: tuple[int, ...]
    dropout: float = 0.0
    # What each class weighs in the host's loss.
    class_weights: tuple[float, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.x.shape[1], *self.hidden, int(self.y.max()) + 1)

    def split(self, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng(seed).permutation(len(self.y))
        return order[:rows], order[rows:]


def _cells(path: Path) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in path.read_text().splitlines()]


@cache
def splice(folder: Path) -> Task:
    meanings = {"D": "AGT", "N": "ACGT", "R": "AG", "S": "CG"}
    rows = _cells(folder / "splice.data")
    x = [[b in meanings.get(letter, letter) for letter in row[2] for b in "ACGT"] for row in rows]
    y = [["EI", "IE", "N"].index(row[0]) for row in rows]
    return Task(
        np.array(x, np.float32), np.array(y), (RULES / "splice.pl").read_text(), (64, 32), 0.2
    )


@cache
def poker(folder: Path) -> Task:
    table = np.loadtxt(folder / "poker-hand-training-true.data", delimiter=",")
    x, y = table[:, :10].astype(np.float32), table[:, 10].astype(int)
    return Task(x, y, (RULES / "poker.pl").read_text(), (128, 128))


@cache
def cancer(folder: Path) -> Task:
    """The 683 rows with no missing cell."""
    rows = [row for row in _cells(folder / "breast-cancer-wisconsin.data") if "?" not in row]
    table = np.array(rows, np.float32)
    rules = (HERE / "rules" / "cancer.pl").read_text()
    return Task(table[:, 1:10], (table[:, 10] == 4).astype(int), rules, (32, 16))


@cache
def census(folder: Path) -> Task:
    """Both files, the training rows first. The host standardises the numbers itself."""
    header, *rows = _cells(folder / "adult.data.csv") + _cells(folder / "adult.test.csv")[1:]
    columns, declarations = [], [f":- features([{', '.join(header[:-1])}])."]
    for name, cells in zip(header[:-1], np.array(rows).T):
        if cells[0].isdigit():
            columns.append(cells.astype(np.float32)[:, None])
        else:
            values = np.unique(cells)
            columns.append(cells[:, None] == values)
            declarations.append(f":- one_hot({name}, {[str(value) for value in values]}).")
    y = np.array([row[-1].startswith(">") for row in rows], int)
    rules = "\n".join([*declarations, (HERE / "rules" / "census.pl").read_text()])
    return Task(np.hstack(columns).astype(np.float32), y, rules, (64, 32))


@cache
def wine(folder: Path) -> Task:
    """scikit-learn's copy of the UCI wine data."""
    from sklearn.datasets import load_wine

    x, y = load_wine(return_X_y=True)
    return Task(x.astype(np.float32), y, (HERE / "rules" / "wine.pl").read_text(), (32, 16))


def _made_up() -> tuple[np.ndarray, np.ndarray, str]:
    """Six normal features, noise for each row, and their declaration."""
    values = np.random.default_rng(0).normal(size=(7, 60_000)).astype(np.float32)
    return np.ascontiguousarray(values[:6].T), values[6], ":- features([A, B, C, D, E, F]).\n"


@cache
def rare_class(folder: Path) -> Task:
    """The rules are right about two classes, and know nothing of a third on 2% of the rows."""
    x, noise, declared = _made_up()
    y = np.where(x[:, 1] + noise / 20 > 2.05, 2, x[:, 0] > 0)
    return Task(
        x, y, declared + ":- classes([a, b, c]).\nclass(b) :- A > 0.\nclass(a) :- A =< 0.", (32, 16)
    )


@cache
def rough_rules(folder: Path) -> Task:
    """A host gets about 99%, and the rule 88%."""
    x, _, declared = _made_up()
    y = (x[:, 0] + 0.3 * x[:, 1] + 0.25 * x[:, 2] > 0).astype(int)
    return Task(
        x, y, declared + ":- classes([a, b]).\nclass(b) :- A > 0.\nclass(a) :- A =< 0.", (32, 16)
    )


@cache
def class_weighted(folder: Path) -> Task:
    """One row in 14 is positive, and the host weighs it 13 times. The rule is true, and narrow."""
    x, noise, declared = _made_up()
    y = (x[:, 0] + 1.2 * noise + 2 * (x[:, 1] > 2.2) > 2.4).astype(int)
    return Task(
        x, y, declared + ":- classes([a, b]).\nclass(b) :- B > 2.2.", (16,), 0.0, (1.0, 13.0)
    )


def hands_of(cards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn cards numbered 0 to 51 into rows of suits and ranks, and their classes."""
    suits, ranks = cards // 13 + 1, cards % 13 + 1
    order = np.sort(ranks, axis=1)
    counts = np.sort((ranks[:, :, None] == ranks[:, None, :]).sum(axis=2, dtype=np.int8), axis=1)
    most, least = counts[:, 4], counts[:, 0]
    flush = (suits == suits[:, :1]).all(axis=1)
    royal = (order == [1, 10, 11, 12, 13]).all(axis=1)
    straight = royal | ((most == 1) & (order[:, 4] - order[:, 0] == 4))
    cases = [royal & flush, straight & flush, most == 4, (most == 3) & (least == 2), flush]
    cases += [straight, most == 3, counts[:, 1] == 2, most == 2]
    rows = np.stack([suits, ranks], axis=2).reshape(-1, 10).astype(np.float32)
    return rows, np.select(cases, range(9, 0, -1), 0)


def deal(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    keys = np.random.default_rng(seed).random((count, 52), np.float32)
    return hands_of(keys.argsort(axis=1)[:, :5].astype(np.int8))


@cache
def all_hands() -> tuple[np.ndarray, np.ndarray]:
    """All 2,598,960 hands, each with its cards shuffled."""
    cards = np.fromiter(itertools.combinations(range(52), 5), (np.int8, 5))
    return hands_of(np.random.default_rng(0).permuted(cards, axis=1))


def shuffled_rules(rules: str, seed: int) -> str:
    """Keep the rules' form but not their meaning: permute the features, and shift the classes."""
    random = np.random.default_rng(seed)
    lines = rules.splitlines()
    declared = "\n".join(line for line in lines if line.startswith(":-") or line.endswith("])."))
    body = "\n".join(
        line for line in lines if line not in declared.splitlines() and line[:1] != "%"
    )
    categories = set(re.findall(r"one_hot\((\w+)", declared))
    if "run(" in declared:
        names = [f"X_{n}" for n in range(1, 31)] + [f"X{n}" for n in range(1, 31)]
    else:
        names = [
            n
            for n in re.search(r"features\(\[(.*?)\]", declared)[1].split(", ")
            if n not in categories
        ]
    swap = dict(zip(names, random.permutation(names)))
    classes = re.findall(r"\w+", re.search(r"classes\(\[(.*?)\]", declared, re.S)[1])
    shift = int(random.integers(1, len(classes)))
    moved = dict(zip(classes, classes[shift:] + classes[:shift]))
    body = re.sub(r"\b[A-Z]\w*", lambda found: swap.get(found[0], found[0]), body)
    return (
        declared + "\n" + re.sub(r"class\((\w+)\)", lambda found: f"class({moved[found[1]]})", body)
    )


def network(layers: list[tuple[np.ndarray, np.ndarray]], scaler: tuple | None = None) -> ModelProto:
    """Write dense layers with ReLU between them, as torch exports them."""
    nodes, weights, x = [], {}, "input"
    if scaler:
        weights = {"mean": scaler[0], "deviation": scaler[1]}
        nodes = [
            helper.make_node("Sub", [x, "mean"], ["centred"]),
            helper.make_node("Div", ["centred", "deviation"], ["scaled"]),
        ]
        x = "scaled"
    for number, (weight, bias) in enumerate(layers, 1):
        weights |= {f"fc{number}.weight": weight, f"fc{number}.bias": bias}
        out = "logits" if number == len(layers) else f"linear{number}"
        nodes.append(
            helper.make_node("Gemm", [x, f"fc{number}.weight", f"fc{number}.bias"], [out], transB=1)
        )
        if out != "logits":
            x = f"relu{number}"
            nodes.append(helper.make_node("Relu", [out], [x]))
    graph = helper.make_graph(
        nodes,
        "host",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["N", layers[0][0].shape[1]])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", len(layers[-1][1])])],
        [
            numpy_helper.from_array(np.asarray(value, np.float32), name)
            for name, value in weights.items()
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def untrained(sizes: tuple[int, ...], seed: int) -> ModelProto:
    """Glorot's initialisation, which the papers' Keras networks have."""
    random = np.random.default_rng(seed)
    shapes = [(units, width) for width, units in itertools.pairwise(sizes)]
    return network(
        [(random.uniform(-1, 1, s) * (6 / sum(s)) ** 0.5, np.zeros(s[0])) for s in shapes]
    )


def trained(task: Task, rows: np.ndarray, seed: int, epochs: int, batch: int = 32) -> ModelProto:
    """Train a host in plain torch for a fixed number of epochs, as its owner might have."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    x, y, scaler = task.x[rows], torch.tensor(task.y[rows]), None
    if x.max() > 100:
        is_number = x.max(axis=0) > 1
        scaler = (
            x.mean(axis=0) * is_number,
            np.where(is_number, x.std(axis=0), 1).astype(np.float32),
        )
    x = torch.tensor((x - scaler[0]) / scaler[1] if scaler else x)
    dense = [torch.nn.Linear(*pair) for pair in itertools.pairwise(task.sizes)]
    between = [torch.nn.ReLU(), torch.nn.Dropout(task.dropout)]
    model = torch.nn.Sequential(*[part for layer in dense for part in (layer, *between)][:-2])
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    weights = task.class_weights and torch.tensor(task.class_weights)
    for _ in range(epochs):
        for picked in torch.randperm(len(y)).split(batch):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(x[picked]), y[picked], weights).backward()
            optimiser.step()
    return network(
        [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in dense], scaler
    )


def trees(kind: str, task: Task, rows: np.ndarray, seed: int) -> ModelProto:
    """Train a forest or gradient boosting in scikit-learn, and export it without a ZipMap."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

    estimator = {"forest": RandomForestClassifier, "boosting": GradientBoostingClassifier}[kind]
    return to_onnx(
        estimator(random_state=seed).fit(task.x[rows], task.y[rows]),
        task.x[:1],
        options={"zipmap": False},
    )


def scores(model: ModelProto, x: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    name = session.get_inputs()[0].name
    return np.concatenate(
        [session.run(None, {name: x[at : at + 2048]})[-1] for at in range(0, len(x), 2048)]
    )


def macro_f1(answers: np.ndarray, y: np.ndarray) -> float:
    classes = np.union1d(answers, y)
    return float(
        np.mean(
            [
                2 * ((answers == k) & (y == k)).sum() / ((answers == k).sum() + (y == k).sum())
                for k in classes
            ]
        )
    )


def accuracy(model: ModelProto, x: np.ndarray, y: np.ndarray) -> float:
    return 100 * float((scores(model, x).argmax(axis=1) == y).mean())
