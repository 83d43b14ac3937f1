"""Missing values, open text and wide side inputs, on a scikit-learn pipeline."""

import numpy as np
import pandas as pd
import pytest

import onnx_ski
from onnx_ski import RuleError
from tests.hosts import CASES, case, served


def columns(frame):
    return {name: frame[[name]].fillna("" if name == "country" else np.nan) for name in frame}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_cells_that_the_host_imputes_or_ignores_are_served(tmp_path, suffix):
    (_, patched), data = case("missing_cells"), CASES / "missing_cells" / "data.csv"
    frame = pd.read_csv(data)
    frame.to_parquet(tmp_path / "rows.parquet")
    found = onnx_ski.predict(patched, data if suffix == "csv" else tmp_path / "rows.parquet")
    expected = served(patched, **columns(frame))
    assert found.labels == expected["output_label"].tolist()
    np.testing.assert_allclose(found.values, expected["output_probability"], atol=1e-6)


def test_a_never_that_is_false_whatever_is_missing_does_not_hold():
    (_, patched), data = case("missing_in_never"), CASES / "missing_in_never" / "data.csv"
    assert (
        served(patched, **columns(pd.read_csv(data)))["output_label"].tolist() == ["approved"] * 3
    )
    assert onnx_ski.predict(patched, data).labels == ["approved"] * 3
    assert (
        served(patched, age=[[80]], income=[[np.nan]], country=[["US"]])["output_label"] == "denied"
    )


def test_any_text_can_be_named_even_in_an_input_that_the_host_ignores():
    _, patched = case("open_text")
    rows = {"age": [[40]] * 4, "income": [[80000]] * 4}
    found = served(
        patched,
        **rows,
        country=[["KP"], ["US"], ["US"], ["FR"]],
        postcode=[["B2"], ["A1"], ["B2"], ["B2"]],
    )
    assert found["output_label"].tolist() == ["denied", "denied", "approved", "approved"]


def test_a_date_is_too_large_for_float32_and_exact_as_int64():
    with pytest.raises(RuleError, match="int64"):
        case("side_input_date")
    folder = CASES / "side_input_date"
    patched = onnx_ski.inject(
        folder / "model.onnx", (folder / "rules.pl").read_text().replace("(Date)", "(Date, int64)")
    )
    rows = {"age": [[40]] * 2, "income": [[80000]] * 2, "country": [["US"]] * 2}
    assert served(patched, **rows, Date=[[20250315], [20250316]])["output_label"].tolist() == [
        "approved",
        "denied",
    ]
    assert onnx_ski.predict(patched, folder / "data.csv").labels == ["denied"] * 3
