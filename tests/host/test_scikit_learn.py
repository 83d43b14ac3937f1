"""Hosts whose scores are sealed inside one operator, and pipelines with text inputs."""

import numpy as np
import onnx
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC

import onnx_ski
from tests.hosts import IRIS, IRIS_HEADER, IRIS_LABELS, outputs, session

NAMES = np.array(["setosa", "versicolor", "virginica"])
HOSTS = {
    "logistic": (LogisticRegression(max_iter=500), NAMES[IRIS_LABELS], "virginica"),
    "binary logistic": (LogisticRegression(), 2 + 2 * (IRIS_LABELS == 2), 4),
    "linear svm": (LinearSVC(), IRIS_LABELS, 2),
    "forest": (RandomForestClassifier(5, random_state=0), IRIS_LABELS, 2),
    "binary boosting": (GradientBoostingClassifier(n_estimators=5), IRIS_LABELS // 2, 1),
    "neighbours": (KNeighborsClassifier(), IRIS_LABELS, 2),
    "imputer": (make_pipeline(SimpleImputer(), LogisticRegression(max_iter=500)), IRIS_LABELS, 2),
    "binary voting": (
        VotingClassifier(
            [
                ("a", LogisticRegression()),
                ("b", SGDClassifier("log_loss", alpha=0.1, random_state=0)),
            ],
            voting="soft",
            flatten_transform=False,
        ),
        IRIS_LABELS // 2,
        1,
    ),
}


def exported(kind):
    estimator, labels, last = HOSTS[kind]
    return to_onnx(estimator.fit(IRIS, labels), IRIS[:1]), labels, last


@pytest.mark.parametrize("kind", HOSTS)
def test_a_guarantee_changes_the_label_and_the_scores_together(kind):
    host, _, last = exported(kind)
    patched = onnx_ski.inject(host, IRIS_HEADER + f"never({last}) :- PetalWidth > 2.")
    onnx.checker.check_model(patched.model, full_check=True)
    (label, shares), (old_label, old_shares) = (outputs(m, IRIS).values() for m in (patched, host))
    holds = IRIS[:, 3] > 2
    assert (old_label[holds] == last).all()
    assert (label[holds] != last).all()
    assert (shares[holds, -1] < 1e-6).all()
    if kind != "linear svm":
        np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(label[~holds], old_label[~holds])
    np.testing.assert_array_equal(shares[~holds], old_shares[~holds])
    assert onnx_ski.eject(patched).model == host


def test_a_logistic_regression_falls_back_on_its_second_choice():
    patched = onnx_ski.inject(exported("logistic")[0], IRIS_HEADER + "never(virginica).")
    assert set(onnx_ski.predict(patched, IRIS[100:] * 20).labels) == {"versicolor"}


@pytest.mark.parametrize("kind", HOSTS)
def test_learned_rules_go_in_at_the_output_and_train(kind):
    host, labels, last = exported(kind)
    shifted = np.where(IRIS[:, 1] > 3.3, last, labels)
    tuned = onnx_ski.inject(
        host, IRIS_HEADER + f"class({last}) :- SepalWidth > 3.3.", data=(IRIS, shifted)
    )
    assert tuned.at == "output"
    label, _ = outputs(tuned, IRIS).values()
    assert tuned.training.before.accuracy < 0.85 < 0.93 < (label == shifted).mean()


@pytest.mark.parametrize(
    "classifier",
    [SVC(), OneVsRestClassifier(LogisticRegression())],
    ids=["votes", "one against the rest"],
)
def test_a_label_that_is_not_just_the_best_probability_obeys_too(classifier):
    host, holds = to_onnx(classifier.fit(IRIS, IRIS_LABELS), IRIS[:1]), IRIS[:, 3] > 2
    patched = onnx_ski.inject(host, IRIS_HEADER + "never(2) :- PetalWidth > 2.")
    (old, _), (new, _) = outputs(host, IRIS).values(), outputs(patched, IRIS).values()
    np.testing.assert_array_equal(new, np.where(holds, 1, old))


def test_a_linear_regression_takes_bounds():
    host = to_onnx(LinearRegression().fit(IRIS, IRIS_LABELS), IRIS[:1])
    patched = onnx_ski.inject(host, IRIS_HEADER + "always(output >= 0).", task="regression")
    (before,), (after,) = outputs(host, IRIS).values(), outputs(patched, IRIS).values()
    assert before.min() < 0
    np.testing.assert_array_equal(after, np.maximum(before, 0))


def test_rules_read_text_and_integer_inputs_through_the_pipelines_own_encoders(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(10, 80, 400),
            "job": random.choice(["clerk", "none", "self-employed"], 400),
            "grade": random.choice(["a", "b", "c"], 400),
        }
    )
    steps = [
        ("n", StandardScaler(), ["age"]),
        ("h", OneHotEncoder(drop="first"), ["job"]),
        ("o", OrdinalEncoder(), ["grade"]),
    ]
    labels = np.where((frame.job == "none") ^ (frame.grade == "b"), "no", "yes")
    host = to_onnx(
        make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(frame, labels), frame[:1]
    )
    rules = """always(no) :- Job = clerk, Age < 12.
        class(no) :- Job = none, Grade \\= b.
        class(no) :- Job \\= none, Grade = b."""
    frame.assign(label=labels)[["grade", "label", "job", "age"]].to_csv(
        tmp_path / "rows.csv", index=False
    )
    tuned = onnx_ski.inject(host, rules, data=tmp_path / "rows.csv")
    found = session(tuned).run(None, {name: frame[[name]].to_numpy() for name in frame})[0]
    np.testing.assert_array_equal(
        found, np.where((frame.job == "clerk") & (frame.age < 12), "no", labels)
    )
    with pytest.raises(onnx_ski.RuleError, match="'clark' is not a value of job"):
        onnx_ski.inject(host, "never(no) :- Job = clark.")


def test_a_sequence_of_probabilities_is_refused_with_the_cause():
    from sklearn.multioutput import MultiOutputClassifier

    rows = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    several = MultiOutputClassifier(LogisticRegression()).fit(rows, (rows > 0).astype(int))
    host = to_onnx(several, rows[:1], options={"zipmap": False})
    with pytest.raises(onnx_ski.ModelError, match="sequence of tensors"):
        onnx_ski.inject(host, ":- features([A, B]).\nnever(1) :- A > 0.")
