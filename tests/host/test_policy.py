"""A lender's policy, on three kinds of host, against the same policy written in pandas."""

import numpy as np
import onnx
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import onnx_ski
from tests.hosts import ROOT, served, session, sigmoid

NUMBERS = ["Age", "Income", "Debt", "Late"]
BLOCKED = 10**15 + np.arange(0, 3000, 37)
CAPS = {"A1": 9000, "É2": 15000}
POLICY = """
:- classes([deny, approve]), side_input(Account, int64).
:- side_input(Postcode, text), side_input(Verified).
:- table(blocked, 'blocked.csv'), table(cap, 'caps.csv'), expose(refer).
ratio(R) :- R is Debt / (Income + 1).
1.5 :: class(approve) :- Verified, Late = 0.
-0.5 :: class(approve) :- missing(Income).
0.7 :: class(deny) :- Late >= 2.
0.4 :: class(deny) :- log(Debt + 1) > 9.7.
0.2 :: class(approve) :- Country = "DE".
never(approve) :- blocked(Account).
never(approve) :- member(Country, ["KP", "IR"]).
never(approve) :- Age < 18.
never(approve) :- Age > 75, Income < 20000.
never(approve) :- cap(Postcode, Most), Debt > Most.
never(approve) :- ratio(R), R > 0.9, Late > 1.
never(approve) :- Age < 25, probability(approve) < 0.8.
never(approve) :- missing(Country), missing(Income).
never(approve) :- Account mod 97 = 0.
never(approve) :- Postcode = "Z9", \\+ Verified.
never(approve) :- floor(Age / 10) = 8, sqrt(Debt) > 100.
always(approve) :- Income > 90000, Late = 0.
always(approve) :- Verified, Debt < 1000.
always(approve) :- Country \\= "US", Postcode = "B7", Late ** 2 < 1.
always(probability(approve) =< 0.9) :- Late >= 1.
refer :- missing(Income) ; confidence < 0.6.
"""


def applicants(seed, count=3000):
    random = np.random.default_rng(seed)

    def gappy(values):
        return np.where(random.random(count) < 0.07, np.nan, values).astype(np.float32)

    rows = pd.DataFrame(
        {
            "Age": gappy(random.integers(15, 90, count)),
            "Income": gappy(random.integers(0, 110, count) * 1000),
            "Debt": (random.integers(0, 200, count) * 100 + 50).astype(np.float32),
            "Late": random.poisson(0.8, count).astype(np.float32),
            "Country": random.choice(["US", "DE", "FR", "KP", ""] if seed else ["US", "DE"], count),
            "Account": 10**15 + random.integers(0, 3000, count),
            "Postcode": random.choice(["A1", "É2", "B7", "Z9", "C3"], count),
            "Verified": random.random(count) < 0.3,
        }
    )
    merit = (
        rows.Income.fillna(3e4) / 2e4 - rows.Debt / 1e4 - rows.Late + random.logistic(size=count)
    )
    return rows, (merit > 0) * 1


def in_pandas(rows, shares):
    """Give whether each applicant is approved, and whether referred."""
    age, income, debt, late, country, account, postcode, verified = (rows[name] for name in rows)
    is_blank, unknown = country == "", pd.Series(pd.NA, rows.index, "boolean")

    def maybe(truth, *read):
        return truth.astype("boolean").mask(
            np.any([own.isna() | (own == "") for own in read], axis=0), unknown
        )

    added = (
        1.5 * (verified & (late == 0))
        - 0.5 * income.isna()
        - 0.7 * (late >= 2)
        - 0.4 * (np.log(debt + 1) > 9.7)
        + 0.2 * (country == "DE")
    )
    shares = pd.Series(sigmoid((np.log(shares[:, 1] / shares[:, 0]) + added).to_numpy()))
    nevers = [
        account.isin(BLOCKED),
        maybe(country.isin(["KP", "IR"]), country),
        maybe(age < 18, age),
        maybe(age > 75, age) & maybe(income < 20000, income),
        debt > postcode.map(CAPS),
        maybe(debt / (income + 1) > 0.9, income) & (late > 1),
        maybe(age < 25, age) & (shares < 0.8),
        is_blank & income.isna(),
        account % 97 == 0,
        (postcode == "Z9") & ~verified,
        maybe(age // 10 == 8, age) & (np.sqrt(debt) > 100),
    ]
    barred = pd.concat(nevers, axis=1).astype("boolean")
    forced = (
        ((income > 90000) & (late == 0))
        | (verified & (debt < 1000))
        | ((country != "US") & ~is_blank & (postcode == "B7") & (late < 1))
    )
    approved = ~barred.fillna(False).any(axis=1) & (
        forced | (~barred.fillna(True).any(axis=1) & (shares > 0.5))
    )
    return approved.to_numpy(bool), (
        income.isna() | (np.maximum(shares, 1 - shares) < 0.6)
    ).to_numpy()


def pipeline():
    rows, labels = applicants(0)
    steps = [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        ("text", OneHotEncoder(handle_unknown="ignore"), ["Country"]),
    ]
    rows = rows[[*NUMBERS, "Country"]].astype({"Country": object})
    return to_onnx(
        make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(rows, labels), rows[:1]
    )


@pytest.mark.parametrize("kind", ["pipeline", "xgboost", "lightgbm"])
def test_a_policy_agrees_with_pandas_on_every_row(kind, tmp_path):
    host = (
        pipeline()
        if kind == "pipeline"
        else onnx.load(ROOT / "tests/fixtures/boosted" / f"{kind}.onnx")
    )
    pd.DataFrame({"account": BLOCKED}).to_csv(tmp_path / "blocked.csv", index=False)
    pd.DataFrame({"postcode": list(CAPS), "most": CAPS.values()}).to_csv(
        tmp_path / "caps.csv", index=False, encoding="cp1252"
    )
    declared = (
        ""
        if kind == "pipeline"
        else f":- features([{', '.join(NUMBERS)}]), side_input(Country, text)."
    )
    (tmp_path / "policy.pl").write_text(declared + POLICY)
    patched, rows = onnx_ski.inject(host, tmp_path / "policy.pl", reasons=True), applicants(1)[0]
    assert not [
        found
        for found in onnx_ski.check(tmp_path / "policy.pl", rows, model=host).findings
        if found.fault != "conflict"
    ]
    assert onnx_ski.check(tmp_path / "policy.pl", rows).rows == len(rows)

    def run(model):
        names = [given.name for given in session(model).get_inputs()]
        return served(
            model, **{name: rows[NUMBERS if name == "input" else [name]] for name in names}
        )

    approved, referred = in_pandas(rows, list(run(host).values())[1].astype(float))
    label, shares, refer, reasons = run(patched).values()
    assert 0.2 < approved.mean() < 0.8
    np.testing.assert_array_equal(label, approved)
    np.testing.assert_array_equal(refer, referred)
    assert reasons.shape == (len(rows), 20) and reasons.any(axis=0).all()
    np.testing.assert_array_equal(reasons[:, 5], rows.Account.isin(BLOCKED))
    assert shares[(rows.Late >= 1) & ~reasons[:, 16:19].any(axis=1), 1].max() <= 0.9

    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.replace({"Country": {"": None}}).to_parquet(tmp_path / "rows.parquet")
    for data in (rows, tmp_path / "rows.csv", tmp_path / "rows.parquet"):
        found = onnx_ski.predict(patched, data, keep="Account")
        np.testing.assert_array_equal(found.decisions, approved)
        np.testing.assert_array_equal(found.exposed["refer"], referred)
        assert found.kept["Account"].tolist() == rows.Account.astype(str).tolist()
    assert onnx_ski.evaluate(patched, rows).violations == 0
