"""AUC, calibration, groups, the verdict's caveats, and clauses that differ between patches."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import onnx_ski
from onnx_ski.analysis.report import summary
from onnx_ski.patch import answers
from tests.hosts import passing

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(4000, 2)).astype(np.float32)
SHARES = 1 / (1 + np.exp(LOGITS[:, 0] - LOGITS[:, 1]))
LABELS = (RANDOM.random(4000) < SHARES).astype(int)
GROUPS = RANDOM.choice(["north", "south", "=west"], 4000, p=[0.6, 0.3, 0.1])
FRAME = pd.DataFrame({"A": LOGITS[:, 0], "B": LOGITS[:, 1], "Region": GROUPS, "y": LABELS})
HOST, HEADER = passing([2], last="Softmax"), ":- features([A, B]).\n"
READING = {"features": "A,B", "target": "y"}


@pytest.fixture(autouse=True)
def several_portions(monkeypatch):
    monkeypatch.setattr(answers, "_CELLS", 1000)


def test_auc_agrees_with_scikit_learn():
    found = onnx_ski.evaluate(HOST, FRAME, **READING).metrics
    assert found.auc == pytest.approx(metrics.roc_auc_score(LABELS, SHARES), abs=1e-3)


def test_calibration_error_grows_when_the_scores_are_sharpened():
    sharp = FRAME.assign(A=5 * FRAME.A, B=5 * FRAME.B)
    true, false = (onnx_ski.evaluate(HOST, f, **READING).metrics for f in (FRAME, sharp))
    assert true.calibration_error < 0.03 < 0.15 < false.calibration_error
    assert true.auc == pytest.approx(false.auc, abs=0.01)


def test_each_groups_rates_and_the_gaps_agree_with_pandas():
    found = onnx_ski.evaluate(HOST, FRAME, by="Region", **READING).groups
    frame = FRAME.assign(given=SHARES > 0.5)
    rate = frame.groupby("Region").given.mean()
    hits, alarms = (frame[frame.y == y].groupby("Region").given.mean() for y in (1, 0))
    assert [group.name for group in found.groups] == list(rate.index)
    assert [group.rate[0] for group in found.groups] == pytest.approx(list(rate))
    assert [group.true_positive_rate[0] for group in found.groups] == pytest.approx(list(hits))
    assert found.parity_gap == pytest.approx(np.ptp(rate))
    assert found.equal_odds_gap == pytest.approx(max(np.ptp(hits), np.ptp(alarms)))


def test_a_group_with_no_known_label_still_has_its_rate():
    rows = {"x": np.zeros((2, 3, 2), np.float32), "y": np.array([[0, 1, 0], [-100] * 3])}
    rows["Region"] = np.array(["a", "b"])
    found = onnx_ski.evaluate(passing(["T", 2], last="Softmax"), rows, by="Region").groups
    assert [(group.rows, group.accuracy) for group in found.groups] == [(3, 2 / 3), (3, None)]


def test_a_verdict_of_better_names_the_class_that_lost():
    rare = FRAME.assign(y=LABELS * (RANDOM.random(4000) < 0.3))
    patched = onnx_ski.inject(HOST, HEADER + "never(1) :- A > -100.")
    result = onnx_ski.evaluate(patched, rare, against=HOST, target="y")
    said = summary(result)
    assert result.comparison.fixed > result.comparison.broken
    assert said.title == "Better overall, but worse in part"
    assert "1" in result.comparison.worse[0]
    assert "AUC" in said.detail


def test_changed_rows_are_put_down_to_the_clauses_that_differ():
    old = onnx_ski.inject(HOST, HEADER + "never(1) :- B > 1, A < 0.\nnever(0) :- A > 2.")
    new = onnx_ski.inject(HOST, HEADER + "never(0) :- A > 1.\nnever(1) :- A < 0, 1 < B, A < 1e30.")
    same = onnx_ski.inject(HOST, HEADER + "never(0) :- 2 < A.\nnever(1) :- A < 0, B > 1.")
    assert not onnx_ski.evaluate(same, FRAME, against=old, target="y").comparison.revisions
    comparison = onnx_ski.evaluate(new, FRAME, against=old, target="y").comparison
    added = next(r for r in comparison.revisions if (r.change, r.line) == ("added", 2))
    a, b = LOGITS.T
    assert added.changed == comparison.changed == ((a > 1) & (a <= 2) & (a > b)).sum()


def test_the_report_has_a_reliability_plot_and_the_groups(cli, tmp_path):
    import onnx

    onnx.save(HOST, "host.onnx")
    FRAME.to_csv("rows.csv", index=False)
    options = ["--features", "A,B", "--target", "y", "--by", "Region", "--report", "page.html"]
    status, out, _ = cli("evaluate", "host.onnx", "rows.csv", *options)
    page = (tmp_path / "page.html").read_text()
    assert status == 0
    assert all(word in out for word in ("AUC", "Calibration error", "Parity gap", "=west"))
    assert all(word in page for word in ("<svg", "Calibration", "=west"))
