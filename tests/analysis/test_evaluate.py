"""Evaluation, attribution, the gate and the report."""

import csv
import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics

import onnx_ski
from onnx_ski.patch import answers
from onnx_ski.tasks.chance import sign_test
from tests.hosts import (
    EXPORTS,
    IRIS,
    IRIS_CLASSES,
    IRIS_CSV,
    IRIS_HEADER,
    IRIS_LABELS,
    IRIS_RULES,
    MLP,
    MODELS,
    RULES,
    dense,
    scores,
)

WIDTH, SEPAL = IRIS[:, 3], IRIS[:, 1]
MEDDLING = (
    IRIS_HEADER
    + IRIS_CLASSES
    + "never(virginica) :- PetalWidth > 2.3.\n"
    + "50 :: class(versicolor) :- SepalWidth > 4.\n"
    + "always(virginica) :- PetalWidth > 1.7."
)


@pytest.fixture(autouse=True)
def small_portions(monkeypatch):
    """Every figure must add up across batches."""
    monkeypatch.setattr(answers, "_CELLS", 1)


def test_figures_agree_with_scikit_learn():
    host = dense(seed=3)
    found, answers = (
        onnx_ski.evaluate(host, IRIS_CSV, rules=IRIS_RULES).metrics,
        scores(host, IRIS).argmax(axis=1),
    )
    assert found.accuracy == metrics.accuracy_score(IRIS_LABELS, answers)
    assert found.macro_f1 == pytest.approx(metrics.f1_score(IRIS_LABELS, answers, average="macro"))
    assert found.confusion == metrics.confusion_matrix(IRIS_LABELS, answers).tolist()
    precision = metrics.precision_score(IRIS_LABELS, answers, average=None, zero_division=0)
    assert [figures.precision for figures in found.classes] == pytest.approx(precision)


def test_a_regressions_errors_agree_with_scikit_learn():
    host = EXPORTS / "skl_regressor.onnx"
    patched = onnx_ski.inject(
        host, IRIS_HEADER + "always(output >= 0).\nalways(output =< 1.9).", task="regression"
    )
    found, values = (
        onnx_ski.evaluate(patched, (IRIS, IRIS_LABELS), against=host),
        scores(patched, IRIS),
    )
    assert found.metrics.r2 == pytest.approx(metrics.r2_score(IRIS_LABELS, values))
    assert found.metrics.mean_absolute_error == pytest.approx(
        metrics.mean_absolute_error(IRIS_LABELS, values)
    )
    floor, ceiling = found.clauses
    assert floor.fixed == floor.changed == (scores(host, IRIS) < 0).sum() > 0
    assert (ceiling.right, ceiling.broken > 0, found.violations) == (100, True, 0)


@pytest.mark.parametrize(("better", "worse"), [(0, 0), (5, 0), (3, 9), (40, 40), (5200, 5000)])
def test_significance_is_mcnemars_exact_test(better, worse):
    assert sign_test(better, worse) == pytest.approx(
        binomtest(better, better + worse).pvalue if better else 1
    )


def test_fixed_and_broken_rows_are_attributed_to_their_clauses():
    patched = onnx_ski.inject(MLP, MEDDLING)
    found = onnx_ski.evaluate(patched, IRIS_CSV, against=MLP)
    was, now = (scores(model, IRIS).argmax(axis=1) == IRIS_LABELS for model in (MLP, patched))
    assert (found.comparison.fixed, found.comparison.broken) == (
        (now & ~was).sum(),
        (was & ~now).sum(),
    )
    never, weighted, always = found.clauses
    assert (never.holds, never.right, never.broken) == (6, 0, 6)
    assert (weighted.holds, weighted.broken, always.contradicted) == (3, 3, 6)
    assert (found.conflicts, found.violations, found.comparison.unattributed) == (6, 0, 0)
    assert [example.row for example in found.comparison.examples] == (
        np.flatnonzero(was & ~now) + 2
    ).tolist()
    assert found.comparison.cost_after.nodes > found.comparison.cost_before.nodes


def test_without_labels_what_changed_is_still_reported():
    found = onnx_ski.evaluate(onnx_ski.inject(MLP, MEDDLING), IRIS, against=MLP)
    assert (found.metrics, found.comparison.broken) == (None, None)
    assert found.comparison.changed == sum(clause.changed for clause in found.clauses) >= 9


def test_a_host_can_be_held_against_rules_that_it_does_not_have():
    found = onnx_ski.evaluate(MODELS / "loan.onnx", MODELS / "loan.csv", rules=RULES / "loan.pl")
    assert found.violations > 20
    assert found.clauses[2].contradicted > 10


def test_another_export_of_the_same_network_changes_no_row():
    found = onnx_ski.evaluate(
        MLP, (IRIS, IRIS_LABELS), against=EXPORTS / "torch_legacy13_batch1.onnx"
    )
    assert (found.comparison.changed, found.comparison.p_value) == (0, 1)


def test_dynamic_int8_models_are_compared_on_the_same_batches():
    host = EXPORTS / "ort_int8_dynamic.onnx"
    rows = np.random.default_rng(0).uniform(0, 8, (5000, 4)) * np.linspace(0.1, 9, 5000)[:, None]
    assert (
        onnx_ski.evaluate(
            onnx_ski.inject(host, IRIS_RULES, at="hidden1"), rows, against=host
        ).comparison.changed
        == 0
    )


def test_the_gate_fails_with_exit_1(cli):
    onnx_ski.inject(MLP, MEDDLING, "patched.onnx")
    broken = json.loads(cli("evaluate", "patched.onnx", IRIS_CSV, "--against", MLP, "--json").out)[
        "comparison"
    ]["broken"]
    passed, failed = (
        cli("evaluate", "patched.onnx", IRIS_CSV, "--max-regressions", limit)
        for limit in (broken, broken - 1)
    )
    assert (passed.status, failed.status) == (0, 1)
    assert "Gate failed" in failed.out
    assert cli("evaluate", MLP, IRIS_CSV, "--max-regressions", 0).status == 2


def test_an_explanation_has_both_answers_the_clause_its_line_and_the_values():
    explained = onnx_ski.predict(
        onnx_ski.inject(MLP, MEDDLING), IRIS_CSV, explain=True
    ).explanations
    assert (explained[0].host, explained[0].final, explained[0].reasons) == ("setosa", "setosa", [])
    assert (explained[100].host, explained[100].final) == ("virginica", "versicolor")
    assert [str(reason) for reason in explained[100].reasons] == [
        "line 3: never(virginica) :- PetalWidth > 2.3. [PetalWidth = 2.5]"
    ]


def test_changes_that_learned_rules_make_are_explained_too():
    tuned = onnx_ski.inject(MODELS / "poker.onnx", RULES / "poker.pl", data=MODELS / "poker.csv")
    changed = [
        e
        for e in onnx_ski.predict(tuned, MODELS / "poker-test.csv", explain=True).explanations
        if e.host != e.final
    ]
    assert len(changed) > 10
    assert all(e.reasons[0].text.startswith(f"class({e.final})") for e in changed)


HOSTILE = ["<script>alert(1)</script>", "=1+1", "[red]@x\x1b[2J"]


def hostile_files():
    names = ", ".join(f"'{name}'" for name in HOSTILE)
    rules = (
        IRIS_HEADER
        + f":- classes([{names}]).\n"
        + f"always('{HOSTILE[0]}') :- /* </code><img src=x> */ PetalWidth > 2."
    )
    onnx_ski.inject(MLP, rules, "patched.onnx")
    pd.read_csv(IRIS_CSV).assign(Species=np.array(HOSTILE)[IRIS_LABELS]).to_csv(
        "rows.csv", index=False
    )


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_users_text_stays_text(cli, tmp_path):
    hostile_files()
    status, out, _ = cli("evaluate", "patched.onnx", "rows.csv", "--report", "report.html")
    assert (status, "\x1b" in out, "[red]" in out) == (0, False, True)
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert HOSTILE[0] in page.text
    assert "</code><img src=x>" in page.text
    titles = ["Worse", "Where the rules join", "Confusion matrices", "Clauses", "Broken rows"]
    assert sorted(titles, key=page.text.index) == titles


def test_no_cell_of_a_prediction_is_a_formula(cli):
    hostile_files()
    rows = list(
        csv.reader(
            cli(
                "predict", "patched.onnx", "rows.csv", "--explain", "--probabilities"
            ).out.splitlines()
        )
    )
    assert rows[60][1] == "'=1+1"
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row)
    assert (
        json.loads(cli("predict", "patched.onnx", "rows.csv", "--json").out)[59]["prediction"]
        == "=1+1"
    )


def test_the_p_value_of_several_heads_is_that_of_the_counts_beside_it():
    host, data = MODELS / "kinds.onnx", MODELS / "kinds.csv"
    patched = onnx_ski.inject(host, RULES / "kinds.pl")
    found = onnx_ski.evaluate(patched, data, against=host).comparison
    assert found.p_value == pytest.approx(binomtest(found.fixed, found.fixed + found.broken).pvalue)
