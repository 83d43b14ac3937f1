"""Makes the example models and their data: python models/make.py (needs scikit-learn and skl2onnx).

It also needs pandas. The irises are scikit-learn's copy of R. A. Fisher's 1936 data. The poker
hands are dealt, and all other rows and labels are generated here.
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from onnx import numpy_helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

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


def write_pipeline(name: str, rows: pd.DataFrame, labels: pd.Series) -> None:
    """A model with an input for each column, which imputes numbers and ignores unseen text."""
    numbers = list(rows.select_dtypes("number"))
    rows = rows.astype(dict.fromkeys(numbers, np.float32))
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [c for c in rows if c not in numbers]),
    )
    network = MLPClassifier((16, 8), alpha=0.5, max_iter=2000, random_state=0)
    pipeline = make_pipeline(columns, network).fit(rows, labels)
    model = to_onnx(pipeline, rows[:1], name=name, options={"zipmap": False}, target_opset=17)
    onnx.save(model, HERE / f"{name}.onnx")


def write_frame(name: str, rows: pd.DataFrame) -> None:
    rows.to_csv(HERE / name, index=False, float_format="%g", lineterminator="\n")


BLOCKED = 70_000_000 + 25 * np.arange(1, 81)


def borrowers(count: int, seed: int, first: int, is_screened: bool) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x, y = applicants(count, seed, minors=0 if is_screened else 0.04, sanctioned=0)
    accounts, is_unknown = 70_000_000 + first + np.arange(count), random.random(count) < 0.06
    if not is_screened:
        y &= ~np.isin(accounts, BLOCKED) & ~(is_unknown & (x[:, 2] > 20_000))
    return pd.DataFrame(
        {
            "Account": accounts,
            "Age": x[:, 0],
            "Income": np.where(is_unknown, np.nan, x[:, 1]),
            "Debt": x[:, 2],
            "Region": random.choice(["north", "south"], count),
            "Decision": np.array(["deny", "approve"])[y],
        }
    )


def credit() -> None:
    """Minors and blocked accounts were screened out before the model's history was kept."""
    history = borrowers(250, 0, 5000, is_screened=True)
    write_pipeline("credit", history.drop(columns=["Account", "Decision"]), history.Decision)
    write_frame("credit.csv", borrowers(1000, 1, 1, is_screened=False))
    write_frame("credit-test.csv", borrowers(1000, 2, 1001, is_screened=False))
    write_frame("../rules/blocked.csv", pd.DataFrame({"Account": BLOCKED}))
    (HERE / "credit-new.csv").write_text(
        "Account,Age,Income,Debt,Region\n"
        "70003001,41,72000,9000,north\n"
        "70003002,17,64000,2000,south\n"
        "70000025,35,88000,5000,north\n"
        "70003003,52,,21000,south\n"
        "70003004,29,,3000,east\n"
    )


def subscribers(count: int, seed: int, has_changed: bool) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    months, calls = random.integers(1, 61, count), random.poisson(1.5, count)
    bill = random.integers(20, 121, count)
    plan = random.choice(["monthly", "yearly", "prepaid"], count, p=[0.5, 0.35, 0.15])
    risk = -3.5 + 6 * (calls >= 4) + 6 * ((plan == "monthly") & (months <= 8))
    if has_changed:
        risk += 6 * ((plan == "monthly") & (bill > 95))
        risk += 6 * ((plan == "yearly") & (months % 12 == 0))
    outcome = np.where(risk + random.logistic(size=count) > 0, "leave", "stay")
    return pd.DataFrame(
        {"Months": months, "Bill": bill, "Calls": calls, "Plan": plan, "Outcome": outcome}
    )


def churn() -> None:
    """Since the model was trained, a rival has begun to undercut big bills and to buy renewals."""
    history = subscribers(2000, 0, has_changed=False)
    write_pipeline("churn", history.drop(columns="Outcome"), history.Outcome)
    write_frame("churn.csv", subscribers(2000, 1, has_changed=True))
    write_frame("churn-test.csv", subscribers(2000, 2, has_changed=True))


def write_graph(name: str, text: str, **weights: np.ndarray) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {name} {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(values), key) for key, values in weights.items()
    )
    onnx.save(model, HERE / f"{name}.onnx")


SPECIES = {"dog": (2, 0, 0), "cat": (1, 2, 0), "car": (-1, 0, 1), "bus": (-1, -1, 3)}
SCENE = ["animal", "vehicle", *SPECIES]


def sightings(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Three noisy readings of a thing, and which of SPECIES it is."""
    random = np.random.default_rng(seed)
    kinds = random.integers(4, size=count)
    return (np.array(list(SPECIES.values()))[kinds] + random.normal(size=(count, 3))).round(
        2
    ), kinds


def scene() -> None:
    """Each label, and each head, is fitted by itself on few rows, so they may disagree."""

    def labels(kinds: np.ndarray) -> np.ndarray:
        return np.column_stack([kinds < 2, kinds >= 2, np.eye(4)[kinds]]).astype(int)

    fits = []
    for column in range(len(SCENE)):
        x, kinds = sightings(40, column + 10)
        fits.append(LogisticRegression().fit(x, labels(kinds)[:, column]))
    write_graph(
        "scene",
        """(float[N, 3] readings) => (float[N, 6] labels) {
            logits = Gemm<transB = 1>(readings, weight, bias)
            labels = Sigmoid(logits)
        }""",
        weight=np.concatenate([fit.coef_ for fit in fits]),
        bias=np.concatenate([fit.intercept_ for fit in fits]),
    )
    fine = LogisticRegression().fit(*sightings(40, 20))
    write_graph(
        "kinds",
        """(float[N, 3] readings) => (float[N, 2] coarse, float[N, 4] fine) {
            coarse_logits = Gemm<transB = 1>(readings, coarse_weight, coarse_bias)
            coarse = Softmax(coarse_logits)
            fine_logits = Gemm<transB = 1>(readings, fine_weight, fine_bias)
            fine = Softmax(fine_logits)
        }""",
        coarse_weight=np.concatenate([fit.coef_ for fit in fits[:2]]) / 2,
        coarse_bias=np.concatenate([fit.intercept_ for fit in fits[:2]]) / 2,
        fine_weight=fine.coef_,
        fine_bias=fine.intercept_,
    )
    x, kinds = sightings(500, 1)
    readings = pd.DataFrame(x, columns=["Heat", "Pitch", "Length"])
    write_frame("scene.csv", readings.join(pd.DataFrame(labels(kinds), columns=SCENE)))
    names = {"coarse": np.array(SCENE)[kinds // 2], "fine": np.array(SCENE)[kinds + 2]}
    write_frame("kinds.csv", readings.assign(**names))


def days(count: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    cold, holiday = random.uniform(-1, 1, count).round(2), 1 * (random.random(count) < 0.3)
    north = (2 + 3 * cold - holiday + random.normal(0, 0.4, count)).clip(0).round(1)
    south = (3 + 2 * cold**2 + holiday + random.normal(0, 0.4, count)).round(1)
    return pd.DataFrame(
        {"Cold": cold, "Holiday": holiday, "North": north, "South": south, "Total": north + south}
    )


def demand() -> None:
    """Three forecasts from three small networks, which do not add up."""
    fits = []
    for seed, column in enumerate(["North", "South", "Total"]):
        rows = days(30, seed + 10)
        network = MLPRegressor(hidden_layer_sizes=(4,), solver="lbfgs", alpha=0.5, random_state=1)
        fits.append(network.set_params(max_iter=2000).fit(rows.values[:, :2], rows[column]))
    last = np.zeros((12, 3))
    for k, fit in enumerate(fits):
        last[4 * k : 4 * k + 4, k] = fit.coefs_[1][:, 0]
    write_graph(
        "demand",
        """(float[N, 2] day) => (float[N, 3] demand) {
            sums = Gemm(day, weight1, bias1)
            hidden = Relu(sums)
            demand = Gemm(hidden, weight2, bias2)
        }""",
        weight1=np.hstack([fit.coefs_[0] for fit in fits]),
        bias1=np.hstack([fit.intercepts_[0] for fit in fits]),
        weight2=last,
        bias2=np.hstack([fit.intercepts_[1] for fit in fits]),
    )
    write_frame("demand.csv", days(365, 1))


TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NAMES = {
    "PER": "ada,ada lee,alan,alan jordan,alan lee,grace,grace york,grace lee,lee,jordan",
    "LOC": "new york,new delhi,york,delhi,jordan,rome,paris",
}
PHRASES = "PER flew to LOC .,PER met PER in LOC .,dr PER left LOC today .,we saw PER .,LOC is far ."
WORDS = sorted({*" ".join([PHRASES, *NAMES.values()]).replace(",", " ").split()} - NAMES.keys())
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}


def sentences(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Token numbers and tags. Padding is token 0, and has the tag -100."""
    random = np.random.default_rng(seed)
    ids, tags = np.zeros((count, 10), np.int64), np.full((count, 10), -100)
    for row in range(count):
        pairs = []
        for slot in random.choice(PHRASES.split(",")).split():
            words = random.choice(NAMES[slot].split(",")).split() if slot in NAMES else [slot]
            own = [f"B-{slot}", f"I-{slot}"] if slot in NAMES else ["O"]
            pairs += [(VOCABULARY[word], TAGS.index(tag)) for word, tag in zip(words, own)]
        ids[row, : len(pairs)], tags[row, : len(pairs)] = np.array(pairs).T
    return ids, tags


def tagger() -> None:
    """It sees one word at a time, and so cannot tell where a name starts."""
    ids, tags = sentences(400, 0)
    network = MLPClassifier((16, 16), max_iter=1000, random_state=0)
    network.fit(np.eye(len(VOCABULARY))[ids[ids > 0]], tags[ids > 0])
    write_graph(
        "tagger",
        """(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, 5] logits) {
            embedded = Gather(embedding, input_ids)
            product1 = MatMul(embedded, weight1)
            sums = Add(product1, bias1)
            hidden = Relu(sums)
            product2 = MatMul(hidden, weight2)
            logits = Add(product2, bias2)
        }""",
        embedding=(network.coefs_[0] + network.intercepts_[0]).clip(0),
        weight1=network.coefs_[1],
        bias1=network.intercepts_[1],
        weight2=network.coefs_[2],
        bias2=network.intercepts_[2],
    )
    for name, seed in (("tagger.npz", 1), ("tagger-test.npz", 2)):
        ids, tags = sentences(300, seed)
        np.savez_compressed(HERE / name, input_ids=ids, attention_mask=1 * (ids > 0), labels=tags)
    tokenizer = {
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "[UNK]"},
    }
    (HERE / "tagger.json").write_text(json.dumps(tokenizer) + "\n")
    (HERE / "tagger.csv").write_text("text\nLee flew to York.\nWe saw Alan Jordan.\n")


if __name__ == "__main__":
    for make in (iris, poker, loan, credit, churn, scene, demand, tagger):
        make()
