"""Makes the example models and their data: python models/make.py (needs scikit-learn and skl2onnx).

The irises are scikit-learn's copy of R. A. Fisher's 1936 data. The poker hands are dealt, and
the loans are invented.
"""

from collections import Counter
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

HERE = Path(__file__).parent
SHAPES = {(2, 1, 1, 1): 1, (2, 2, 1): 2, (3, 1, 1): 3, (3, 2): 6, (4, 1): 7}
HANDS = "nothing pair two_pairs three straight flush full_house four straight_flush royal_flush"


def write_rows(name: str, header: str, x: np.ndarray, labels: list[str]) -> None:
    lines = [",".join([*(f"{value:g}" for value in row), label]) for row, label in zip(x, labels)]
    (HERE / name).write_text("\n".join([header, *lines]) + "\n")


def write_model(
    name: str, x: np.ndarray, y: np.ndarray, hidden: tuple[int, ...], **settings: float
) -> None:
    network = MLPClassifier(hidden, max_iter=1000, random_state=0, **settings)
    pipeline = make_pipeline(StandardScaler(), network).fit(x, y)
    model = to_onnx(
        pipeline, x[:1].astype(np.float32), name=name, options={"zipmap": False}, target_opset=17
    )
    (HERE / f"{name}.onnx").write_bytes(model.SerializeToString())


def iris() -> None:
    data = load_iris()
    header = "SepalLength,SepalWidth,PetalLength,PetalWidth,Species"
    write_rows("iris.csv", header, data.data, data.target_names[data.target])
    write_model("iris", data.data, data.target, (16, 8), alpha=1.0)


def hand(suits: np.ndarray, ranks: np.ndarray) -> int:
    shape = tuple(sorted(Counter(ranks).values(), reverse=True))
    is_flush, is_royal = len(set(suits)) == 1, set(ranks) == {1, 10, 11, 12, 13}
    if shape in SHAPES:
        return SHAPES[shape]
    if is_royal or np.ptp(ranks) == 4:
        return 8 + is_royal if is_flush else 4
    return 5 if is_flush else 0


def poker() -> None:
    cards = np.random.default_rng(0).random((30_000, 52)).argsort(axis=1)[:, :5]
    # Too rare to count on being dealt, and the model must have all ten classes.
    cards[-3:] = [[0, 9, 10, 11, 12], [14, 15, 16, 17, 18], [3, 16, 29, 42, 7]]
    suits, ranks = cards // 13 + 1, cards % 13 + 1
    x = np.stack([suits, ranks], axis=2).reshape(-1, 10)
    y = np.array([hand(*pair) for pair in zip(suits, ranks)])
    header, names = "S1,R1,S2,R2,S3,R3,S4,R4,S5,R5,Hand", np.array(HANDS.split())
    write_rows("poker.csv", header, x[-5000:], names[y[-5000:]])
    write_rows("poker-test.csv", header, x[:2000], names[y[:2000]])
    write_model("poker", x[-25_000:], y[-25_000:], (64, 64))


def applicants(
    count: int, seed: int, minors: float, sanctioned: float
) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    age = np.where(
        random.random(count) < minors,
        random.integers(15, 18, count),
        random.integers(18, 75, count),
    )
    income = random.lognormal(10.9, 0.45, count).round(-2)
    debt = (income * random.beta(2, 5, count)).round(-2)
    is_sanctioned = random.random(count) < sanctioned
    merit = 4 * np.log(income / 42_000) - 9 * (debt / income > 0.4) + random.normal(0, 0.4, count)
    return np.column_stack([age, income, debt, is_sanctioned]), (
        (merit > 0) & (age >= 18) & ~is_sanctioned
    ) * 1


def loan() -> None:
    """The flaw is real: the model's history has no minors and no sanctioned applicants."""
    write_model("loan", *applicants(600, 0, minors=0, sanctioned=0), (16, 8))
    for name, count, seed in (("loan.csv", 1000, 1), ("loan-test.csv", 1000, 2)):
        x, y = applicants(count, seed, minors=0.05, sanctioned=0.04)
        write_rows(name, "Age,Income,Debt,Sanctioned,Decision", x, np.array(["deny", "approve"])[y])
    (HERE / "applicants.csv").write_text(
        "Age,Income,Debt,Sanctioned\n41,72000,9000,0\n17,64000,2000,0\n35,88000,5000,1\n"
    )


if __name__ == "__main__":
    iris()
    poker()
    loan()
