"""Files as spreadsheets and other programs save them, read for the bundled examples."""

import pytest

import onnx_ski
from onnx_ski import DataError
from tests.hosts import ROOT

MODELS, RULES = ROOT / "models", ROOT / "rules"
HEADER = "Account,Age,Income,Debt,Region\n"


@pytest.fixture(scope="module")
def credit():
    rules = """:- side_input(Account, int64).
        never(approve) :- Account = 9007199254740993.
        never(approve) :- Region = "Côte".
        never(approve) :- missing(Income)."""
    return onnx_ski.inject(MODELS / "credit.onnx", rules)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="rows.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def test_a_long_id_written_with_a_point_keeps_its_last_digit(credit, saved):
    rows = "9007199254740993.0,41,72000,9000,north\n9007199254740992.0,41,72000,9000,north\n"
    assert onnx_ski.predict(credit, saved(HEADER + rows)).labels == ["deny", "approve"]


def test_an_id_that_a_spreadsheet_shortened_is_refused(credit, saved):
    with pytest.raises(DataError, match=r"row 2, column 'Account': .* has lost digits"):
        onnx_ski.predict(credit, saved(HEADER + "9.00720E+15,41,72000,9000,north\n"))


def test_an_accent_stored_apart_from_its_letter_still_meets_the_rule(credit, saved):
    path = saved(HEADER + "1,41,72000,9000,Co\u0302te\n")
    assert onnx_ski.predict(credit, path).labels == ["deny"]


def test_text_that_the_model_has_never_seen_is_served_and_counted(credit, saved, cli):
    credit.save("credit.onnx")
    rows = "".join(f"1,41,72000,9000,{text}\n" for text in ("north", "nroth", "Côte", "nroth"))
    status, _, err = cli("predict", "credit.onnx", saved(HEADER + rows))
    assert (status, err) == (
        0,
        "Serving 2 cells of Region that the model has never seen, such as 'nroth'.\n",
    )


def test_a_padded_cell_is_in_its_group(credit, saved):
    path = saved(HEADER + "1,41,72000,9000,north\n2,41,72000,9000, north \n")
    (group,) = onnx_ski.evaluate(credit, path, by="Region").groups.groups
    assert (group.name, group.rows) == ("north", 2)


def test_an_empty_cell_is_explained_as_missing(credit, saved):
    (row,) = onnx_ski.predict(credit, saved(HEADER + "1,41,,9,north\n"), explain=True).explanations
    assert str(row.reasons[0]).endswith("[Income = missing]")


def test_a_delimiter_at_the_end_of_each_line_is_no_column(saved):
    path = saved("5.1,3.5,1.4,0.2,0,\n6.9,3.1,5.4,2.1,2,\n")
    assert onnx_ski.evaluate(MODELS / "iris.onnx", path).metrics.accuracy == 1


def test_one_absent_column_of_several_labels_is_named(saved):
    path = saved("Heat,Pitch,Length,animal,vehicle,dog,cat,car\n2,0,0,1,0,1,0,0\n")
    with pytest.raises(DataError, match="no column for the label 'bus'"):
        onnx_ski.evaluate(MODELS / "scene.onnx", path, rules=RULES / "scene.pl")


def test_nan_in_a_table_is_a_bad_cell(saved):
    saved("Region,Most\nnorth,100\nsouth,nan\n", "caps.csv")
    rules = ":- table(cap, 'caps.csv').\nnever(approve) :- cap(Region, Most), Debt > Most."
    with pytest.raises(DataError, match="row 3, column 'Most': 'nan' is not a number"):
        onnx_ski.inject(MODELS / "credit.onnx", saved(rules, "rules.pl"))


def test_a_column_of_numbers_is_not_taken_for_raw_text(saved):
    with pytest.raises(DataError, match="is the text"):
        onnx_ski.predict(
            MODELS / "tagger.onnx", saved("id\n1\n2\n"), tokenizer=MODELS / "tagger.json"
        )


def test_a_header_with_no_label_names_every_feature(saved):
    lines = (MODELS / "iris.csv").read_text().splitlines()
    path = saved("\n".join(line.rpartition(",")[0] for line in lines))
    found = onnx_ski.extract(MODELS / "iris.onnx", path, max_rules=2)
    assert "features([SepalLength, SepalWidth, PetalLength, PetalWidth])" in found.text


@pytest.mark.parametrize(("name", "right"), [("approve", 0), ("deny", 47)])
def test_rules_about_one_class_find_the_label_beside_a_column_of_flags(name, right):
    checked = onnx_ski.check(f"always({name}) :- Age < 18.", MODELS / "loan.csv")
    assert (checked.clauses[0].holds, checked.clauses[0].right) == (47, right)
