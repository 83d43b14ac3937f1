"""Fine-tuning gains where rules help, and costs nothing where they do not."""

import numpy as np
import pytest

import onnx_ski
from onnx_ski import DataError, TrainingError
from tests.hosts import (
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
    weights_of,
)

ROWS = np.random.default_rng(0).normal(size=(1500, 4)).astype(np.float32)
TRAIN, TEST = slice(1000), slice(1000, None)
FEATURES = ":- features([A, B, C, D]).\n"
A, B, C, D = ROWS.T


def changed(before, after):
    old, new = weights_of(before), weights_of(after)
    return {name for name in old if not name.startswith("ski/") and (old[name] != new[name]).any()}


@pytest.mark.parametrize(
    ("train", "moved"),
    [
        ("rules", set()),
        ("head", {"w2", "b2", "w3", "b3"}),
        ("all", {"w1", "b1", "w2", "b2", "w3", "b3"}),
    ],
)
def test_each_scope_moves_its_own_weights(train, moved):
    patched = onnx_ski.inject(dense(), IRIS_RULES, at="hidden1")
    tuned = onnx_ski.finetune(patched, IRIS_CSV, train=train)
    assert changed(patched, tuned) == moved
    assert tuned.training.after.accuracy > 0.95


def test_exact_rules_make_a_weak_poker_host_right_on_new_hands():
    tuned = onnx_ski.inject(MODELS / "poker.onnx", RULES / "poker.pl", data=MODELS / "poker.csv")
    evaluation = onnx_ski.evaluate(tuned, MODELS / "poker-test.csv", against=MODELS / "poker.onnx")
    assert evaluation.comparison.metrics.accuracy < 0.99
    assert evaluation.metrics.accuracy == 1


def test_a_rule_starts_above_those_that_it_implies_even_with_no_row_of_its_own():
    rules = FEATURES + "class(0) :- A < 0. class(1) :- A >= 0. class(2) :- A >= 0, B > 4."
    tuned = onnx_ski.inject(dense(), rules + ":- scale(0.01).", data=(ROWS, (A >= 0) * 1))
    assert scores(tuned, [[1, 5, 0, 0], [1, 0, 0, 0], [-1, 5, 0, 0]]).argmax(axis=1).tolist() == [
        2,
        1,
        0,
    ]


def test_useless_rules_get_no_weight_and_no_node_but_guarantees_stay(caplog):
    host = dense()
    labels = (scores(host, ROWS) + np.random.default_rng(1).gumbel(size=(1500, 3))).argmax(axis=1)
    rules = FEATURES + "class(0) :- abs(C * 1000 - D * 777) < 3.\nnever(1) :- A > 3."
    tuned = onnx_ski.inject(host, rules, data=(ROWS, labels))
    assert "get no weight" in caplog.text
    assert tuned.training.truths == 0
    np.testing.assert_array_equal(scores(tuned, ROWS)[A <= 3], scores(host, ROWS)[A <= 3])
    assert scores(tuned, [[4, 0, 0, 0]])[0, 1] < -25
    assert onnx_ski.finetune(tuned, (ROWS, labels)).training.truths == 0


def test_rules_on_tiny_units_work_because_scales_are_calibrated():
    tiny, labels = ROWS / 1e4, ((A > 0.5) & (B < 0)) * 1
    tuned = onnx_ski.inject(
        dense((4, 8, 2)),
        FEATURES + "class(1) :- A > 0.00005, B < 0.",
        data=(tiny[TRAIN], labels[TRAIN]),
    )
    assert (scores(tuned, tiny[TEST]).argmax(axis=1) == labels[TEST]).mean() > 0.99


@pytest.mark.parametrize("last", [None, "Sigmoid"])
def test_a_binary_head_learns(last):
    labels = (A * B > 0) * 1
    tuned = onnx_ski.inject(
        dense((4, 8, 1), last),
        FEATURES + "class(1) :- A * B > 0.",
        task="binary",
        data=(ROWS[TRAIN], labels[TRAIN]),
    )
    assert onnx_ski.evaluate(tuned, (ROWS[TEST], labels[TEST])).metrics.accuracy > 0.98


def test_a_multi_label_head_learns_from_columns_named_after_its_labels():
    table = {"D": D, "C": C, "B": B, "A": A, "far": (np.abs(C) > 1) * 1, "same": (A * B > 0) * 1}
    rules = (
        FEATURES + ":- classes([same, far]).\nclass(same) :- A * B > 0.\nclass(far) :- abs(C) > 1."
    )
    tuned = onnx_ski.inject(
        dense((4, 8, 2), "Sigmoid"), rules, data={k: v[TRAIN] for k, v in table.items()}
    )
    assert onnx_ski.evaluate(tuned, {k: v[TEST] for k, v in table.items()}).metrics.accuracy > 0.97
    matrix = np.column_stack([table["same"], table["far"]])
    assert onnx_ski.evaluate(tuned, (ROWS, matrix)).metrics.accuracy > 0.97


def test_a_regression_head_learns_in_any_units():
    values = 5e4 + 1e3 * np.where(A > 0, 2 * B, -3)
    rules = FEATURES + "output(Y) :- A > 0, Y is 50000 + 2000 * B.\noutput(47000)."
    tuned = onnx_ski.inject(
        dense((4, 8, 1)), rules, task="regression", data=(ROWS[TRAIN], values[TRAIN])
    )
    assert onnx_ski.evaluate(tuned, (ROWS[TEST], values[TEST])).metrics.r2 > 0.999


def test_trainable_rules_learn_their_thresholds_and_keep_their_structure():
    labels = ((A > 0.6) & (B > -0.5)) * 1
    rules = FEATURES + ":- trainable(class).\nclass(1) :- A > 0.1, B > -0.1."
    patched = onnx_ski.inject(dense((4, 8, 2)), rules)
    tuned = onnx_ski.finetune(patched, (ROWS, labels), epochs=15)
    learned = {
        n.written: n.learned for n in onnx_ski.inspect(tuned).patch.numbers if n.role == "number"
    }
    assert learned == pytest.approx({0.1: 0.6, -0.1: -0.5}, abs=0.2)
    assert (tuned.training.engine, tuned.training.after.accuracy > 0.97) == ("torch", True)
    with pytest.raises(TrainingError, match="--engine torch"):
        onnx_ski.finetune(patched, (ROWS, labels), engine="ort")


def test_one_seed_gives_one_result():
    patched = onnx_ski.inject(dense(), IRIS_RULES, at="hidden1")
    first, again, other = (
        onnx_ski.finetune(patched, IRIS_CSV, seed=seed, dropout=0.1).model for seed in (1, 1, 2)
    )
    assert first == again != other


def test_inject_with_data_is_inject_and_then_finetune():
    at_once = onnx_ski.inject(dense(), IRIS_RULES, data=IRIS_CSV)
    assert at_once.model == onnx_ski.finetune(onnx_ski.inject(dense(), IRIS_RULES), IRIS_CSV).model


def test_fine_tuning_again_starts_from_what_was_learned():
    first = onnx_ski.inject(dense(), IRIS_RULES, at="hidden1", data=IRIS_CSV)
    assert weights_of(first)["ski/hidden_weights"].any()
    second = onnx_ski.finetune(first, IRIS_CSV, epochs=1, learning_rate=1e-9)
    np.testing.assert_allclose(scores(second, IRIS), scores(first, IRIS), atol=1e-3)


def test_class_weights_shift_the_answers():
    noisy = (A + np.random.default_rng(0).normal(size=1500) > 1.5) * 1
    shares = [
        scores(
            onnx_ski.finetune(
                dense((4, 8, 2)), (ROWS, noisy), train="all", epochs=20, class_weights=weights
            ),
            ROWS,
        )
        .argmax(axis=1)
        .mean()
        for weights in (None, "balanced", {"1": 30})
    ]
    assert shares[0] + 0.1 < shares[1] < shares[2] - 0.1


def test_the_papers_form_joins_class_truths_at_one_layer():
    tuned = onnx_ski.finetune(
        onnx_ski.inject(dense(), IRIS_RULES, at="hidden1", paper=True), IRIS_CSV, train="all"
    )
    assert {n: w.shape for n, w in weights_of(tuned).items() if n.endswith("_weights")} == {
        "ski/hidden_weights": (4, 8)
    }
    assert tuned.training.after.accuracy > 0.9


HEADS_ONLY = (
    "iris(PetalLength, PetalWidth, SepalLength, SepalWidth, setosa) :- PetalWidth < 1."
    + IRIS_CLASSES
)


def test_a_header_names_the_features_and_is_recorded(caplog):
    tuned = onnx_ski.finetune(onnx_ski.inject(MLP, HEADS_ONLY), IRIS_CSV)
    assert "header's order to be the model's: SepalLength, SepalWidth" in caplog.text
    assert onnx_ski.inspect(tuned).patch.binding == {"PetalWidth": "input[3]"}


def test_a_header_in_the_wrong_order_stops_training_unless_all_weights_train():
    scrambled = dict(
        zip(
            ["PetalWidth", "PetalLength", "SepalWidth", "SepalLength", "y"],
            [*IRIS.T[::-1], IRIS_LABELS],
        )
    )
    with pytest.raises(DataError, match=r"no better than chance.*header's order"):
        onnx_ski.inject(MLP, HEADS_ONLY, data=scrambled)
    assert (
        onnx_ski.finetune(
            onnx_ski.inject(MLP, HEADS_ONLY), scrambled, train="all"
        ).training.after.accuracy
        > 0.9
    )


def test_a_diverging_loss_is_exit_2_with_no_output(cli, tmp_path):
    onnx_ski.inject(MLP, IRIS_RULES, "patched.onnx")
    status, _, err = cli("finetune", "patched.onnx", IRIS_CSV, "--train=all", "--learning-rate=1e6")
    assert (status, "the loss diverged" in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["patched.onnx"]


def test_a_row_that_the_host_cannot_answer_is_named():
    rows = IRIS.copy()
    rows[41, 0] = np.nan
    with pytest.raises(DataError, match="row 42"):
        onnx_ski.inject(MLP, IRIS_RULES, data=(rows, IRIS_LABELS))


def test_a_model_with_only_guarantees_has_nothing_to_train_by_default():
    with pytest.raises(TrainingError, match=r"no learned rules.*--train all"):
        onnx_ski.finetune(onnx_ski.inject(MLP, IRIS_HEADER + "never(0)."), (IRIS, IRIS_LABELS))


def test_a_class_with_no_row_is_still_answered(caplog):
    rules = IRIS_HEADER + "class(1) :- PetalWidth > 0.8, PetalWidth < 1.7."
    tuned = onnx_ski.inject(MLP, rules, data=(IRIS[:100], IRIS_LABELS[:100]))
    assert "no row of 2" in caplog.text
    assert (scores(tuned, IRIS[100:]).argmax(axis=1) == 2).mean() > 0.85


def test_data_of_one_class_are_refused():
    with pytest.raises(onnx_ski.DataError, match="one class only"):
        onnx_ski.inject(MLP, IRIS_RULES, data=(IRIS[:50], IRIS_LABELS[:50]))


def test_a_host_that_learns_slowly_is_given_time_on_a_plateau():
    ranks = np.random.default_rng(0).integers(1, 14, (5000, 4)).astype(np.float32)
    has_pair = (np.diff(np.sort(ranks), axis=1) == 0).any(axis=1).astype(int)
    tuned = onnx_ski.finetune(dense((4, 64, 64, 2)), (ranks[:3000], has_pair[:3000]), train="all")
    # A network that gives up on the first plateau gets about 68%.
    assert (scores(tuned, ranks[3000:]).argmax(axis=1) == has_pair[3000:]).mean() > 0.75
