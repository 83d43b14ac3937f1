"""Data that could be read in a wrong way without any error showing."""

import numpy as np
import onnx
import pandas as pd
import pytest

import onnx_ski
from onnx_ski import DataError, ModelError
from tests.hosts import IRIS, IRIS_CLASSES, IRIS_CSV, IRIS_HEADER, IRIS_RULES, MLP, dense

FRAME = pd.read_csv(IRIS_CSV)


@pytest.fixture(scope="module")
def patched():
    return onnx_ski.inject(MLP, IRIS_RULES)


def saved(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    return tmp_path / "rows.csv"


def test_an_open_quote_in_an_ignored_column_does_not_swallow_rows(patched, tmp_path):
    lines = FRAME.assign(note="fine").to_csv(index=False).splitlines()
    lines[5], lines[9] = lines[5].replace("fine", '"odd'), lines[9].replace("fine", 'end"')
    with pytest.raises(DataError, match="row 6: a quote is not closed"):
        onnx_ski.predict(patched, saved(tmp_path, "\n".join(lines)))


def test_an_id_in_front_of_unnamed_columns_does_not_shift_the_features(patched, tmp_path):
    text = FRAME.iloc[:, :4].set_axis(range(100, 400, 2)).to_csv(header=False)
    with pytest.raises(DataError, match="column 5 is no label"):
        onnx_ski.predict(patched, saved(tmp_path, text))


def test_a_first_row_with_true_or_false_is_not_taken_for_a_header(tmp_path):
    text = "True,False,True,False\nFalse,True,True,True\n"
    assert len(onnx_ski.predict(dense(), saved(tmp_path, text)).labels) == 2


def test_a_first_row_that_counts_up_needs_an_option(tmp_path):
    path = saved(tmp_path, "1,2,3,4,5\n0.5,0.1,0.2,0.3,0.4\n")
    with pytest.raises(DataError, match="could be a header or data"):
        onnx_ski.predict(dense((5, 4, 3)), path)
    assert len(onnx_ski.predict(dense((5, 4, 3)), path, header=False).labels) == 2


def test_columns_of_several_labels_are_matched_by_name():
    rules = "never(setosa) :- PetalLength > 2. never(virginica) :- PetalLength < 5."
    host = onnx_ski.inject(dense(last="Sigmoid"), IRIS_HEADER + IRIS_CLASSES + rules)
    answers = onnx_ski.predict(host, IRIS).decisions.astype(int)
    assert len({tuple(column) for column in answers.T}) == 3
    labels = pd.DataFrame(answers, columns=["setosa", "versicolor", "virginica"])
    frame = pd.concat([FRAME.iloc[:, :4], labels.iloc[:, [1, 2, 0]]], axis=1)
    found = onnx_ski.evaluate(host, frame, target=list(frame.columns[4:]))
    assert found.metrics.accuracy == 1


def test_a_missing_value_in_a_nullable_column_is_not_nan(patched):
    frame = FRAME.astype({"PetalWidth": "Float64"})
    frame.loc[3, "PetalWidth"] = pd.NA
    with pytest.raises(DataError, match="PetalWidth"):
        onnx_ski.predict(patched, frame)


def test_models_that_order_their_features_differently_are_not_compared(patched):
    header = ":- features([PetalLength, PetalWidth, SepalLength, SepalWidth]).\n"
    other = onnx_ski.inject(dense(), header + IRIS_CLASSES + "class(setosa) :- PetalLength < 2.")
    with pytest.raises(ModelError, match="in another way"):
        onnx_ski.evaluate(patched, IRIS_CSV, against=other)


def test_r2_of_several_outputs_does_not_credit_the_gap_between_their_means():
    from sklearn.metrics import r2_score

    host = dense((4, 8, 2))
    values = onnx_ski.predict(host, IRIS, task="regression").decisions
    labels = values + np.random.default_rng(0).normal(size=values.shape) * values.std(axis=0)
    found = onnx_ski.evaluate(host, (IRIS, labels), task="regression").metrics.r2
    assert found == pytest.approx(r2_score(labels, values, multioutput="variance_weighted"), 1e-4)


@pytest.mark.parametrize("command", [("predict", "-o"), ("evaluate", "--report")])
def test_a_result_cannot_replace_the_models_external_weights(cli, tmp_path, command):
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    weights = (tmp_path / "m.data").read_bytes()
    status, _, err = cli(command[0], "m.onnx", IRIS_CSV, command[1], "m.data")
    assert (status, "m.data" in err, (tmp_path / "m.data").read_bytes()) == (2, True, weights)
