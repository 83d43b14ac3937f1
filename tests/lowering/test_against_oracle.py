"""The compiled graph against two evaluators that share no code with it."""

import shutil
import subprocess

import numpy as np
import pytest

import onnx_ski
from tests import oracle
from tests.hosts import dense, scores, truth


def expected(program, rows, logic):
    return np.array([oracle.Evaluator(program, row, logic).classes() for row in rows])


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.parametrize("logic", ["crisp", "fuzzy"])
def test_random_programs_agree_with_the_plain_evaluator(seed, logic):
    program = oracle.Generator(seed).program()
    specials = [np.nan, np.inf, -np.inf] if logic == "crisp" else [np.nan]
    rows = np.vstack([oracle.rows(seed), oracle.rows(seed + 1, 30, specials)])
    found = truth(oracle.source(program), rows, logic)
    np.testing.assert_allclose(found, expected(program, rows, logic), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_kbann_classifies_as_the_crisp_rules_do_before_training(seed):
    program, rows = oracle.Generator(seed).program(), oracle.rows(seed, 100, [np.inf, np.nan])
    found = truth(oracle.source(program), rows, "kbann")
    np.testing.assert_array_equal(found > 0.5, expected(program, rows, "crisp"))
    assert ((found > 0) & (found < 1)).any(), "its units are sigmoids"


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 18, 21])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_enforced_programs_decide_alike_at_every_opset_and_precision(opset, dtype):
    host = dense(dtype=dtype, opset=opset, between="Tanh")
    for seed in range(opset, opset + 3):
        program, rows = oracle.Generator(seed).program(), oracle.rows(seed, 80, [np.nan])
        program.is_ordered = True
        patched = onnx_ski.inject(host, oracle.source(program), enforce=True, verify=False)
        decided = expected(program, rows, "crisp")
        holds = decided.any(axis=1)
        np.testing.assert_array_equal(
            scores(patched, rows).argmax(axis=1)[holds], decided.argmax(axis=1)[holds]
        )


PROLOG = r"""
:- style_check(-singleton), style_check(-discontiguous).
value(count(G), V) :- !, (call(G) -> V = 1 ; V = 0).
value(T, V) :- number(T), !, V = T.
value(T, V) :- T =.. [F | As], maplist(value, As, Vs), E =.. [F | Vs], V is E.
holds(T) :- T =.. [F | As], maplist(value, As, Vs), G =.. [F | Vs], call(G).
main :- forall(row(A, B, C, D),
    (forall(member(K, [c0, c1, c2]), (class(A, B, C, D, K) -> write('1 ') ; write('0 '))), nl)).
"""


@pytest.mark.skipif(not shutil.which("swipl"), reason="SWI-Prolog is not installed")
@pytest.mark.parametrize("seed", range(1000, 1060))
def test_the_crisp_reading_is_what_swi_prolog_answers(seed, tmp_path):
    program, rows = oracle.Generator(seed).program(), oracle.rows(seed)
    program.is_ordered = False
    facts = "\n".join(f"row({', '.join(map(str, row))})." for row in rows)
    (tmp_path / "rules.pl").write_text(PROLOG + oracle.source(program, swi=True) + facts)
    command = ["swipl", "-q", "-g", "main", "-t", "halt", str(tmp_path / "rules.pl")]
    answers = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    np.testing.assert_array_equal(
        truth(oracle.source(program), rows), np.loadtxt(answers.splitlines())
    )
