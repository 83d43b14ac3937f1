"""Data as people save them give the clean file's result, or a message that names the cause."""

import gzip
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import onnx_ski
from onnx_ski import DataError
from onnx_ski.data import text_files
from tests.hosts import IRIS, IRIS_CSV, IRIS_LABELS, IRIS_RULES, MLP, dense, scores

CLEAN, FRAME = IRIS_CSV.read_text(), pd.read_csv(IRIS_CSV)
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture(scope="module")
def patched():
    return onnx_ski.inject(MLP, IRIS_RULES)


def semicolons(text):
    return text.replace(",", ";")


SAVED = {
    "semicolons": semicolons(CLEAN),
    "decimal commas": semicolons(CLEAN).replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d)\.(\d)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.rstrip(),
    "title": "Irises, measured in 1936\n\n" + CLEAN,
    "padded title": 'Irises,,,,\n"two\nlines",,,,\n,,,,\n' + CLEAN,
    "sep line": "sep=;\n" + semicolons(CLEAN),
    "empty rows": CLEAN.replace("\n", "\n\n", 9).replace(
        "versicolor\n", "versicolor\n,,,,\n  \n", 3
    )
    + ",,,,\n\n",
    "padded cells": CLEAN.replace(",", " ,  "),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "other order": FRAME[FRAME.columns[[4, 3, 0, 2, 1]]].to_csv(index=False),
    "extra columns": FRAME.assign(id=range(150), note="a, b")[
        ["id", "note", *FRAME.columns]
    ].to_csv(index=False),
    "pandas index": FRAME.to_csv(),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "other case": CLEAN.upper(),
    "spaced names": re.sub(r"l(Length|Width)", r"l \1 (cm)", CLEAN),
    "full stops": CLEAN.replace("a\n", "a.\n"),
    "indices": FRAME.assign(Species=IRIS_LABELS * 1.0).to_csv(index=False),
    "signs and exponents": CLEAN.replace("5.1,", "+0.51e1,"),
    "no header": BODY,
    "no header, decimal commas": semicolons(BODY).replace(".", ","),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_files_result(patched, tmp_path, form):
    (tmp_path / "rows.csv").write_bytes(SAVED[form].encode())
    assert (
        onnx_ski.evaluate(patched, tmp_path / "rows.csv").metrics
        == onnx_ski.evaluate(patched, IRIS_CSV).metrics
    )
    np.testing.assert_array_equal(
        onnx_ski.predict(patched, tmp_path / "rows.csv").values,
        onnx_ski.predict(patched, IRIS).values,
    )


def test_every_kind_of_container_gives_the_same_result(patched, tmp_path):
    FRAME.set_index(FRAME.index[::-1] ** 2).to_parquet(tmp_path / "rows.parquet")
    np.save(tmp_path / "rows.npy", np.column_stack([IRIS, IRIS_LABELS]))
    np.savez(tmp_path / "xy.npz", X=IRIS, y=IRIS_LABELS)
    np.savez(
        tmp_path / "named.npz",
        **{name: np.array(FRAME[name].tolist()) for name in FRAME.columns[::-1]},
    )
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    in_memory = [
        FRAME,
        FRAME.astype({"Species": "category"}),
        pa.table(FRAME),
        (IRIS, FRAME.Species),
        (FRAME.iloc[:, 3::-1], IRIS_LABELS),
    ]
    expected = onnx_ski.evaluate(patched, IRIS_CSV).metrics
    for data in [
        *tmp_path.iterdir(),
        *in_memory,
        (IRIS.tolist(), IRIS_LABELS.tolist()),
        pd.DataFrame(FRAME.to_numpy()),
    ]:
        assert onnx_ski.evaluate(patched, data).metrics == expected


def spoilt(row, text):
    lines = CLEAN.splitlines()
    lines[row - 1] = text
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (spoilt(7, "5.1,,1.4,0.2,setosa"), "row 7, column 'SepalWidth': the cell is empty"),
        (
            spoilt(2, "#DIV/0!,3.5,1.4,0.2,setosa"),
            "row 2, column 'SepalLength': '#DIV/0!' is not a number",
        ),
        ("#DIV/0!,3.5,1.4,0.2,setosa\n" + BODY, "row 1, column 1: '#DIV/0!' is not a number"),
        (spoilt(9, "5.1,3.5,?,0.2,setosa"), r"row 9, column 'PetalLength': '\?' is not a number"),
        (spoilt(9, "5.1,3.5,1.4,NA,setosa"), "row 9, column 'PetalWidth': 'NA' is not a number"),
        (spoilt(2, "5.1,3.5,1.4,setosa"), "row 2: 4 cells where 5 are expected"),
        (spoilt(151, "5.1,3.5,1.4,0.2,setosa,x"), "row 151: 6 cells where 5 are expected"),
        (
            "Title\n\n" + spoilt(5, " ").replace("5.4,3.9,1.3", "x,3.9,1.3"),
            "row 20, column 'SepalLength'",
        ),
        (spoilt(9, '5.1,3.5,1.4,"0.2,setosa'), "row 9: 4 cells"),
        (
            spoilt(9, "5.1,3.5,1.4,0.2,setosaa"),
            "row 9, column 'Species': unknown label 'setosaa'. Did you mean 'setosa'",
        ),
        (spoilt(9, "5.1,3.5,1.4,0.2,"), "row 9, column 'Species': the cell is empty"),
        (spoilt(9, "1e50,3.5,1.4,0.2,setosa"), "row 9, column 'SepalLength': .* does not fit"),
        (spoilt(9, '"5,1",3.5,1.4,0.2,setosa'), "row 9, .* does not use the file's decimal mark"),
        (
            HEADER + '\n"1,234",3,1,2,setosa',
            "row 2, .*could be a fraction or thousands. Give --decimal",
        ),
        (semicolons(HEADER) + "\n1.234;3;1;2;setosa", "could be a fraction or thousands"),
        (
            CLEAN.replace("PetalWidth", "PetalWidht"),
            "no column 'PetalWidth'. Did you mean 'PetalWidht'",
        ),
        (spoilt(1, "a,b,c,d,e"), "no column 'SepalLength'.*--columns"),
        (
            FRAME.assign(x=1).to_csv(index=False).replace(",x", ",PetalWidth"),
            "two columns called 'PetalWidth'",
        ),
        (FRAME.assign(guess=FRAME.Species).to_csv(index=False), "Name it with --target"),
        ("1,2,3\n4,5,6", "3 columns for 4 features and the label"),
        ("0,1,2,3,4\n" + BODY, "--header or --no-header"),
        (HEADER + "\n", "has no rows"),
        ("\n\n", "is empty"),
    ],
)
def test_a_fault_is_reported_with_its_row_and_column(patched, tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        onnx_ski.evaluate(patched, tmp_path / "rows.csv", max_regressions=0)


def test_an_option_settles_an_ambiguous_number(patched, tmp_path):
    (tmp_path / "rows.csv").write_text(HEADER + '\n"1,234",3,1,2,setosa')
    for mark, meant in ((",", 1.234), (".", 1234)):
        found = onnx_ski.predict(patched, tmp_path / "rows.csv", decimal=mark).values
        np.testing.assert_array_equal(found, onnx_ski.predict(patched, [[meant, 3, 1, 2]]).values)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_in_another_encoding_reads_like_the_clean_file(patched, tmp_path, encoding):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "rows.csv").write_text("Größen\n" + CLEAN, encoding=encoding)
    found = [
        onnx_ski.predict(patched, tmp_path / name).values for name in ("clean.csv", "rows.csv")
    ]
    np.testing.assert_array_equal(*found)


def test_a_large_file_streams_in_batches_and_keeps_its_row_numbers(patched, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1)
    (tmp_path / "rows.csv").write_text(HEADER + "\n" + (BODY + " \n") * 40)
    batches = list(onnx_ski.predict_batches(patched, tmp_path / "rows.csv"))
    assert len(batches) > 5
    expected = [2 + 151 * copy + row for copy in range(40) for row in range(150)]
    assert np.concatenate([batch.rows for batch in batches]).tolist() == expected


DECLARED = """:- features([Age, Job, _, Grade, Base]), classes([no, yes]).
    :- standardised(Age, 40, 10), one_hot(Job, ['?', clerk, 'Self-employed'], drop_first).
    :- coded(Grade, [low = 1, high]), run(Base, [1..2]), one_hot(Base, [a, c]), alias(n, [a, c])."""


def test_declared_features_are_encoded_from_their_raw_values(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "Base,Grade,spare,Job,Age\nAC,low,7,?,50\n nA ,2,8,self-employed,25\n"
    )
    host, encoded = (
        dense((9, 2), "Softmax"),
        [[1, 0, 0, 7, 1, 1, 0, 0, 1], [-1.5, 0, 1, 8, 2, 1, 1, 1, 0]],
    )
    np.testing.assert_array_equal(
        onnx_ski.predict(host, tmp_path / "rows.csv", rules=DECLARED).values, scores(host, encoded)
    )
    for row, message in (
        ("AC,low,7,nurse,50", "row 2, column 'Job': 'nurse' is not a declared value"),
        ("ACA,low,7,?,50", "3 letters where Base has 2"),
    ):
        (tmp_path / "rows.csv").write_text("Base,Grade,spare,Job,Age\n" + row)
        with pytest.raises(DataError, match=message):
            onnx_ski.predict(host, tmp_path / "rows.csv", rules=DECLARED)


def test_columns_and_target_describe_a_file_with_no_header(patched, tmp_path):
    FRAME.assign(id=range(150))[["Species", "id", *FRAME.columns[:4]]].to_csv(
        tmp_path / "rows.data", header=False, index=False
    )
    named = onnx_ski.evaluate(
        patched, tmp_path / "rows.data", columns=["Species", "_", *FRAME.columns[:4]]
    )
    assert named.metrics == onnx_ski.evaluate(patched, IRIS_CSV).metrics
    FRAME[["Species", *FRAME.columns[:4]]].to_csv(tmp_path / "rows.data", header=False, index=False)
    assert onnx_ski.evaluate(patched, tmp_path / "rows.data", target="1").metrics == named.metrics


def test_numeric_labels_are_the_models_own_before_they_are_indices():
    own = onnx_ski.evaluate(MLP, (IRIS, IRIS_LABELS + 1), classes="1,2,3").metrics.accuracy
    assert (
        own == onnx_ski.evaluate(MLP, (IRIS, IRIS_LABELS), classes="1,2,3").metrics.accuracy > 0.95
    )


def test_pickles_in_numpy_files_are_not_loaded(patched, tmp_path):
    np.save(tmp_path / "rows.npy", FRAME.to_numpy(), allow_pickle=True)
    with pytest.raises(DataError, match="cannot read"):
        onnx_ski.predict(patched, tmp_path / "rows.npy")
