"""No guess gives a wrong model, and no default loses one."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon
import pandas as pd
import pytest

import onnx_ski
from onnx_ski import DataError, RuleError
from onnx_ski.cli.printing import command
from tests.hosts import IRIS, IRIS_CSV, IRIS_RULES, MLP, MODELS, dense, passing, scores

LOANS = pd.read_csv(MODELS / "loan.csv")


def test_a_headers_order_binds_no_guarantee():
    with pytest.raises(RuleError, match=r"(?s)only the data's header.*features"):
        onnx_ski.inject(
            MODELS / "loan.onnx",
            ":- classes([deny, approve]).\nnever(approve) :- Age < 18.",
            data=LOANS,
        )


def test_a_header_is_refused_if_the_host_does_better_with_two_columns_swapped():
    rules, swapped = (
        ":- classes([deny, approve]).\nclass(deny) :- Age < 21.",
        ["Sanctioned", "Income", "Debt", "Age", LOANS.columns[-1]],
    )
    assert onnx_ski.inject(MODELS / "loan.onnx", rules, data=LOANS).binding == {"Age": "X[0]"}
    with pytest.raises(DataError, match="better with Sanctioned and Age swapped"):
        onnx_ski.inject(MODELS / "loan.onnx", rules, data=LOANS[swapped])
    with pytest.raises(DataError, match="better with Sanctioned and Age swapped"):
        onnx_ski.constrain(MODELS / "loan.onnx", rules, LOANS[swapped])
    with pytest.raises(DataError, match="better with Sanctioned and Age swapped"):
        onnx_ski.finetune(MODELS / "loan.onnx", LOANS[swapped], train="all", classes="deny,approve")


def test_of_two_columns_that_could_be_the_label_the_one_with_class_names_is():
    patched, rows = (
        onnx_ski.inject(MLP, IRIS_RULES),
        pd.read_csv(IRIS_CSV).assign(fold=np.arange(150) % 3),
    )
    assert onnx_ski.evaluate(patched, rows).metrics.accuracy > 0.9
    with pytest.raises(DataError, match="--target"):
        onnx_ski.evaluate(patched, rows.assign(Species=np.arange(150) // 50))


def test_a_row_counter_does_not_shift_the_features(cli):
    np.savetxt("rows.csv", np.column_stack([np.arange(150), IRIS]), delimiter=",", fmt="%g")
    status, _, err = cli("predict", MLP, "rows.csv")
    assert (status, "counts its rows" in err) == (2, True)


def test_a_trained_model_is_not_replaced_by_an_untrained_one_by_default(cli):
    onnx.save(dense(), "model.onnx")
    assert [
        cli("inject", "model.onnx", IRIS_RULES, *more).status
        for more in ([], [], ["--data", IRIS_CSV])
    ] == [0, 0, 0]
    trained = Path("model.ski.onnx").read_bytes()
    status, _, err = cli("inject", "model.onnx", IRIS_RULES)
    assert (status, "Give -o" in err, Path("model.ski.onnx").read_bytes() == trained) == (
        2,
        True,
        True,
    )
    assert cli("inject", "model.onnx", IRIS_RULES, "-o", "model.ski.onnx").status == 0


def test_no_default_writes_through_a_link_to_an_input(cli):
    shutil.copy(MLP, "model.onnx")
    Path("model.ski.onnx").symlink_to("model.onnx")
    assert cli("inject", "model.onnx", IRIS_RULES, "--data", IRIS_CSV).status == 2
    assert cli("constrain", "model.onnx", IRIS_RULES, IRIS_CSV, "-o", "model.onnx").status == 2
    assert Path("model.onnx").read_bytes() == MLP.read_bytes()


def test_a_graphsurgeon_graph_is_a_model():
    patched = onnx_ski.inject(onnx_graphsurgeon.import_onnx(dense()), IRIS_RULES, enforce=True)
    np.testing.assert_array_equal(
        scores(patched, IRIS), scores(onnx_ski.inject(dense(), IRIS_RULES, enforce=True), IRIS)
    )


@pytest.mark.parametrize("name", ["classes.txt", "config.json"])
def test_classes_come_from_a_file_and_repeats_are_told_apart_by_index(cli, name):
    names = ["tench, Tinca tinca", "crane", "crane"]
    Path(name).write_text(
        json.dumps({"id2label": dict(enumerate(names))})
        if "json" in name
        else "\r\n".join(names) + "\r\n"
    )
    patched = onnx_ski.inject(passing([3]), "never('tench, Tinca tinca').\nnever(2).", classes=name)
    assert onnx_ski.predict(patched, [[3, 1, 2]]).labels == ["crane_1"]


def test_a_printed_command_has_only_quotes_that_cmd_exe_knows():
    assert (
        command("evaluate", "my models/a.onnx", "--against", "b&c.onnx")
        == 'onnx-ski evaluate "my models/a.onnx" --against "b&c.onnx"'
    )


def test_a_tagger_is_verified_on_tokens_that_make_its_rules_act():
    patched = onnx_ski.inject(MODELS / "tagger.onnx", MODELS.parent / "rules/tagger.pl")
    assert int(patched.verified[1].removeprefix("guarantees kept on the ").split()[0]) > 50
