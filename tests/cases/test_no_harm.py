"""Default training leaves alone what the rules do not speak of."""

import numpy as np
import onnx

import onnx_ski
from tests.hosts import CASES, case, served, weights_of


def rows_of(name):
    table = np.loadtxt(CASES / name / "data.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]


def test_a_rare_class_with_no_rule_keeps_its_recall():
    host, tuned = case("rare_class", data=CASES / "rare_class" / "data.csv")
    new = np.random.default_rng(7).normal(size=(50_000, 6))
    before, after = [
        (served(model, X=new[new[:, 1] > 2.1])["label"] == 2).mean() for model in (host, tuned)
    ]
    assert 0.6 < before < after + 0.03


def test_a_class_weighted_host_keeps_its_operating_point_unless_it_is_recalibrated():
    (x, y), data = rows_of("class_weighted"), CASES / "class_weighted" / "data.csv"
    models = [
        *case("class_weighted", data=data),
        case("class_weighted", data=data, recalibrate=True)[1],
    ]
    before, after, recalibrated = [served(model, X=x)["label"] for model in models]
    assert recalibrated[y == 1].mean() < 0.3 < 0.85 < after[y == 1].mean()
    assert (before != after)[x[:, 0] >= 20].mean() < 0.03


def test_a_regression_that_ends_in_exp_stays_positive():
    (x, y), (host, tuned) = (
        rows_of("positive_regressor"),
        case("positive_regressor", data=CASES / "positive_regressor" / "data.csv"),
    )
    before, after = [
        served(model, X=np.vstack([x, 10 * x, -x]))["variable"][:, 0] for model in (host, tuned)
    ]
    assert after.min() > 0
    assert np.mean((after[: len(y)] - y) ** 2) <= np.mean((before[: len(y)] - y) ** 2)


def test_biases_that_an_exporter_merged_train_apart():
    folder = CASES / "merged_biases"
    tuned = onnx_ski.finetune(
        folder / "model.onnx", folder / "data.csv", train="all", features="A,B,C"
    )
    onnx.checker.check_model(tuned.model, full_check=True)
    first, second = [weight for weight in weights_of(tuned).values() if weight.ndim == 1]
    assert first.any() and second.any() and (first != second).all()
