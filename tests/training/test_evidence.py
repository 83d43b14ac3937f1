"""What the rows are to the host, and what the summary says of them."""

import numpy as np
import onnx
import pytest

import onnx_ski
from onnx_ski import SkiError
from onnx_ski.training.ort_engine import OrtEngine
from tests.hosts import dense, scores, sigmoid
from tests.training.linear_hosts import (
    FEATURES,
    accuracy,
    answers,
    binary,
    drawn,
    memorising,
    normal_rows,
)

ROWS = normal_rows(1000)
A, B, C, D = ROWS.T
RULE = FEATURES + "class(1) :- B > 1."
LABELS = drawn(2 * A + 4 * (B > 1))


@pytest.fixture
def files(tmp_path):
    def write(host, rules, rows, labels):
        onnx.save(host, tmp_path / "host.onnx")
        (tmp_path / "rules.pl").write_text(rules)
        np.savez(tmp_path / "data.npz", x=rows, y=labels)

    return write


def test_seen_lets_rules_overrule_a_host_that_has_its_rows_by_heart():
    host, declared, own, new = memorising()
    default, seen = [
        onnx_ski.inject(host, declared + "class(1) :- A > 0.", data=own, seen=flag)
        for flag in (False, True)
    ]
    assert accuracy(host, *own) == accuracy(default, *own) == 1
    assert accuracy(host, *new) < 0.8 < 0.93 < accuracy(seen, *new)
    assert (default.training.is_too_good, default.training.is_out_of_fold) == (True, False)
    assert (seen.training.is_too_good, seen.training.is_out_of_fold) == (False, True)
    assert seen.training.before.accuracy < 0.85


def test_the_summary_names_seen_if_the_host_is_too_good_to_judge_rules(cli, files):
    host, declared, own, _ = memorising()
    files(host, declared + "class(1) :- A > 0.", *own)
    status, out, _ = cli("inject", "host.onnx", "rules.pl", "--data", "data.npz")
    assert (status, "If it was trained on them, give --seen." in out) == (0, True)
    status, out, _ = cli(
        "inject", "host.onnx", "rules.pl", "--data", "data.npz", "--seen", "-o", "seen.onnx"
    )
    assert (status, "give --seen" in out, "copies standing in" in out) == (0, False, True)


def test_seen_on_a_host_that_cannot_be_trained_says_so_and_is_the_default(caplog):
    trees = pytest.importorskip("sklearn.tree").DecisionTreeClassifier(max_depth=2)
    host = pytest.importorskip("skl2onnx").to_onnx(trees.fit(ROWS, (A > 0) * 1), ROWS[:1])
    seen = onnx_ski.inject(host, RULE, data=(ROWS, LABELS), seen=True)
    assert "--seen needs copies of the host" in caplog.text
    assert seen.model == onnx_ski.inject(host, RULE, data=(ROWS, LABELS)).model


@pytest.mark.parametrize("command", ["inject", "finetune"])
def test_recalibrate_moves_the_operating_point_that_the_default_keeps(command, cli, files):
    files(binary(2, bias=2), FEATURES + "class(1) :- B > 2.", ROWS, drawn(2 * A + 6 * (B > 2)))
    cli("inject", "host.onnx", "rules.pl", "-o", "patched.onnx")
    given = ["host.onnx", "rules.pl", "--data"] if command == "inject" else ["patched.onnx"]
    assert cli(command, *given, "data.npz", "-o", "kept.onnx").status == 0
    assert cli(command, *given, "data.npz", "-o", "moved.onnx", "--recalibrate").status == 0
    kept, moved = [answers(name, ROWS[B < 0]).mean() for name in ("kept.onnx", "moved.onnx")]
    assert kept == pytest.approx((A[B < 0] > -1).mean(), abs=0.03)
    assert moved == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("command", ["inject", "finetune"])
def test_say_is_the_factor_on_the_hosts_logits(command, cli, files):
    files(binary(4), RULE, ROWS, LABELS)
    cli("inject", "host.onnx", "rules.pl", "-o", "patched.onnx")
    given = ["host.onnx", "rules.pl", "--data"] if command == "inject" else ["patched.onnx"]
    status, out, _ = cli(command, *given, "data.npz", "-o", "tuned.onnx", "--say", "0.25")
    assert (status, "0.25, beside" in out) == (0, True)
    low, high = scores("tuned.onnx", [[0, 0, 0, 0], [1, 0, 0, 0]])[:, 0]
    assert high == pytest.approx(sigmoid(np.log(low / (1 - low)) + 1), abs=1e-4)


def test_the_say_of_a_host_that_is_too_sure_is_fitted():
    assert onnx_ski.inject(binary(8), RULE, data=(ROWS, LABELS)).training.say == pytest.approx(
        2 / 8, abs=0.05
    )


@pytest.mark.parametrize("option", [{"seen": True}, {"recalibrate": True}, {"say": 0.5}])
def test_an_option_for_training_needs_data(option):
    with pytest.raises(SkiError, match="needs --data"):
        onnx_ski.inject(binary(2), RULE, **option)


@pytest.mark.parametrize("train", ["rules", "all"])
@pytest.mark.parametrize("epochs", [1, 14])
def test_every_run_has_just_the_epochs_that_were_asked_for(train, epochs):
    told = []
    tuned = onnx_ski.finetune(
        onnx_ski.inject(binary(2), RULE),
        (ROWS[:300], LABELS[:300]),
        train=train,
        epochs=epochs,
        progress=lambda title, done, most, loss: told.append((title, done)),
    )
    trained = [done for title, done in told if title.startswith("Training")]
    assert tuned.training.epochs == epochs
    assert trained == [*range(1, epochs + 1)] * trained.count(1)


def test_an_epoch_is_one_pass_over_the_rows(monkeypatch):
    seen, step = [], OrtEngine.step
    monkeypatch.setattr(OrtEngine, "step", lambda *args: (seen.append(args[1]), step(*args)))
    onnx_ski.finetune(binary(0.1), (ROWS, LABELS), train="all", epochs=3, batch_size=50)
    assert np.bincount(np.concatenate(seen[-60:])).tolist() == [3] * 1000


def test_the_summarys_figures_are_from_rows_that_were_held_back():
    noise = np.random.default_rng(2).integers(0, 2, 200)
    tuned = onnx_ski.finetune(
        dense((4, 64, 64, 2)), (ROWS[:200], noise), train="all", epochs=150, learning_rate=0.01
    )
    assert tuned.training.held_back in (40, 200)
    assert tuned.training.after.accuracy < 0.7


def test_held_back_figures_foretell_those_on_new_rows():
    tuned, new = onnx_ski.inject(binary(2), RULE, data=(ROWS, LABELS)), normal_rows(20_000, 5)
    labels, training = drawn(2 * new[:, 0] + 4 * (new[:, 1] > 1), 6), tuned.training
    assert (training.held_back, training.lost) == (1000, [])
    assert training.before.accuracy == accuracy(binary(2), ROWS, LABELS)
    assert training.before.accuracy + 0.03 < training.after.accuracy
    assert training.after.accuracy == pytest.approx(accuracy(tuned, new, labels), abs=0.03)


def test_the_summary_names_a_class_that_lost(cli, files):
    labels = drawn(A - 3 + 2 * (B > 1))
    files(
        binary(1, bias=-1), FEATURES + ":- classes([no, yes]).\nclass(yes) :- B > 1.", ROWS, labels
    )
    status, out, _ = cli("inject", "host.onnx", "rules.pl", "--data", "data.npz", "--recalibrate")
    lost = next(line for line in out.splitlines() if line.startswith("Lost F1"))
    assert (status, "yes (" in lost, "no (" in lost) == (0, True, False)
