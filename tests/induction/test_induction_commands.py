"""`suggest` and `extract` on the command line."""

import json

import numpy as np
import onnx
import pytest

from tests.training.linear_hosts import binary, drawn, normal_rows

ROWS = normal_rows(600)
A, B = ROWS.T[:2]


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(binary(2), tmp_path / "host.onnx")
    header = "age (years),debt,Monthly income,2nd,label"
    for name, logits in (("faulty", 2 * A + 6 * (B >= 0.5)), ("null", 2 * A)):
        table = np.column_stack([ROWS, drawn(logits)])
        np.savetxt(tmp_path / f"{name}.csv", table, "%g", ",", header=header, comments="")


@pytest.mark.parametrize("command", ["suggest", "extract"])
def test_the_file_passes_a_strict_check_and_injects_with_no_option(command, cli, tmp_path):
    status, out, _ = cli(command, "host.onnx", "faulty.csv", "-o", "found.pl")
    assert (status, "onnx-ski inject host.onnx found.pl" in out) == (0, True)
    assert cli("check", "--strict", "found.pl").status == 0
    assert cli("check", "--strict", "found.pl", "--data", "faulty.csv").status == 0
    assert cli("inject", "host.onnx", "found.pl").status == 0
    assert cli("evaluate", "host.ski.onnx", "faulty.csv").status == 0
    assert cli(command, "host.onnx", "faulty.csv").out == (tmp_path / "found.pl").read_text()


def test_no_rule_is_exit_0_and_writes_nothing(cli, tmp_path):
    status, out, _ = cli("suggest", "host.onnx", "null.csv", "-o", "found.pl")
    assert (status, "No rule helps" in out, (tmp_path / "found.pl").exists()) == (0, True, False)


def test_json_has_each_clause_and_its_figures(cli):
    first = json.loads(cli("suggest", "host.onnx", "faulty.csv", "--json").out)["clauses"][0]
    assert "Debt" in first["text"]
    assert first["breaks"] < first["fixes"] <= first["held_back"] < first["rows"]


@pytest.mark.parametrize("victim", ["host.onnx", "faulty.csv"])
def test_neither_the_model_nor_the_data_is_overwritten(victim, cli, tmp_path):
    before = (tmp_path / victim).read_bytes()
    assert cli("suggest", "host.onnx", "faulty.csv", "-o", victim).status == 2
    assert (tmp_path / victim).read_bytes() == before
