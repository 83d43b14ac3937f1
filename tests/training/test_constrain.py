"""KILL, the semantic loss and KBANN."""

import itertools

import numpy as np
import pytest

import onnx_ski
from onnx_ski import RuleError
from onnx_ski.graph.emitter import Emitter
from onnx_ski.training.kill import cost
from onnx_ski.training.ort_engine import OrtEngine
from onnx_ski.training.semantic import Verdicts, rare_first, weigh_rules
from tests.hosts import (
    IRIS,
    IRIS_CSV,
    IRIS_LABELS,
    IRIS_RULES,
    dense,
    model_of,
    outputs,
    scores,
    truth,
    weights_of,
)

ROWS = np.random.default_rng(0).normal(size=(9000, 4)).astype(np.float32)
LABELS = (ROWS[:, 0] * ROWS[:, 1] > 0) * 1
RULES = ":- features([A, B, C, D]).\nclass(1) :- A * B > 0.\nclass(0) :- A * B =< 0."


@pytest.mark.parametrize("engine", ["ort", "torch"])
@pytest.mark.parametrize("method", ["kill", "semantic"])
def test_constrain_gives_the_hosts_own_graph_with_new_weights(method, engine):
    host = dense()
    result = onnx_ski.constrain(
        host, IRIS_RULES, IRIS_CSV, method=method, engine=engine, epochs=30, learning_rate=0.02
    )
    assert (result.training.engine, result.training.after.accuracy > 0.9) == (engine, True)
    assert all(
        (weights_of(result)[name] != weight).any() for name, weight in weights_of(host).items()
    )
    for model in (host, result.model):
        for tensor in model.graph.initializer:
            tensor.ClearField("raw_data")
    assert result.model == host


def test_constrain_refuses_a_guarantee_and_points_to_inject():
    with pytest.raises(RuleError, match=r"(?s)cannot keep a guarantee.*onnx-ski inject"):
        onnx_ski.constrain(
            dense(), IRIS_RULES.read_text() + "never(setosa) :- PetalWidth > 1.", IRIS_CSV
        )


# Each penalty is worked out by hand from the slides' table, at X = 0.5 and Y = 0.2.
@pytest.mark.parametrize(
    ("body", "penalty"),
    [
        ("X = Y", 0.3),
        ("X \\= Y", 0.7),
        ("X > Y", 0.2),
        ("Y >= X", 0.3),
        ("X >= Y", 0.0),
        ("X < Y", 0.8),
        ("X =< Y", 0.3),
        ("\\+ X > Y", 0.8),
        ("X > Y, X < Y", 0.8),
        ("X > Y ; X < Y", 0.2),
        ("X + 2 * Y = 0.5", 0.4),
        ("p. p :- X < Y. p :- X = Y", 0.3),
        ("true", 0.0),
        ("false", 1.0),
    ],
)
def test_kills_cost_is_the_slides(body, penalty):
    found = (
        1
        - truth(
            f":- features([X, Y]), classes([a, b]), unordered.\nclass(a) :- {body}.",
            [[0.5, 0.2]],
            "fuzzy",
        )[0, 0]
    )
    emit, shares = Emitter(), np.float32([[0, 0.3, 0.9, 1]])
    result = cost(emit, emit.constant(np.float32([found])), "y")
    model = model_of(emit.nodes, {"y": (np.float32, ["N", 4])}, {result: (np.float32, ["N", 4])})
    model.graph.initializer.extend(emit.initializers)
    np.testing.assert_allclose(
        outputs(model, shares)[result], np.clip(penalty - (1 - shares), 0, 1), atol=1e-6
    )


def test_kills_loss_is_the_cross_entropy_of_the_lambda_layers_output(monkeypatch):
    from onnx_ski.training.loop import Trainer

    objectives, search = [], Trainer.search
    monkeypatch.setattr(
        Trainer,
        "search",
        lambda self, *rest: objectives.append(self.objective) or search(self, *rest),
    )
    rules = ":- features([A, B, C, D]), classes([a, b, c]).\nclass(b) :- D > 1.2."
    onnx_ski.constrain(dense(last="Softmax"), rules, (IRIS, IRIS_LABELS), method="kill", epochs=1)
    shares = scores(dense(last="Softmax"), IRIS).astype(float)
    raised = shares.copy()
    raised[:, 1] *= 1 + np.clip(np.clip(0.5 - IRIS[:, 3] + 1.2, 0, 1) - (1 - shares[:, 1]), 0, 1)
    assert np.abs(raised - shares).max() > 0.01
    expected = -np.log(raised[np.arange(150), IRIS_LABELS] / raised.sum(axis=1))
    found = OrtEngine(objectives[0], 150, "cpu").evaluate(np.arange(150))[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def accuracy(model):
    found = scores(model, ROWS[-2000:])
    return (
        (found.argmax(axis=1) if found.shape[1] > 1 else found[:, 0] > 0.5) == LABELS[-2000:]
    ).mean()


@pytest.mark.parametrize(
    "host", [dense((4, 32, 2)), dense((4, 32, 1), "Sigmoid")], ids=["softmax", "sigmoid"]
)
def test_unlabelled_rows_teach_what_few_labels_cannot(host):
    few = ROWS[:60], LABELS[:60]
    assert accuracy(onnx_ski.finetune(host, few, train="all")) < 0.9
    assert (
        accuracy(onnx_ski.constrain(host, RULES, few, unlabelled=ROWS[60:7000], epochs=25)) > 0.97
    )


def test_wrong_rules_do_not_drag_the_model_below_plain_training(caplog):
    wrong, data = RULES.replace("A * B", "C * D"), (ROWS[:600], LABELS[:600])
    constrained = onnx_ski.constrain(dense((4, 32, 2)), wrong, data, unlabelled=ROWS[600:7000])
    assert "plain fine-tuning" in caplog.text
    assert (
        accuracy(constrained)
        > accuracy(onnx_ski.finetune(dense((4, 32, 2)), data, train="all")) - 0.01
    )


def test_the_most_specific_rule_speaks_and_the_labels_have_the_last_word():
    pair, two_pairs, neither = [True, False, False], [True, True, False], [False, False, False]
    holds, covered = (
        np.array([pair] * 200 + [neither] * 200 + [two_pairs]),
        np.array([True, True, False]),
    )
    allowed = weigh_rules(holds, covered, np.repeat([0, 2], 200)).allowed
    assert allowed[[0, 200, 400]].tolist() == [pair, [False, False, True], [False, True, False]]
    allowed = weigh_rules(holds, covered, np.repeat([0, 1, 2], [170, 30, 200])).allowed
    assert allowed[[0, 200, 400]].tolist() == [two_pairs, [False, False, True], [True, True, True]]


@pytest.mark.parametrize(("unlabelled", "least", "most"), [(0, 1.1, 2), (10_000, 4, 20)])
def test_rare_patterns_are_drawn_more_often_and_far_more_given_new_rows(unlabelled, least, most):
    pattern = (np.arange(10_000 + unlabelled) % 500 == 0) * 1
    lessons = rare_first(Verdicts(pattern, np.eye(2, dtype=bool)[pattern]), 10_000, seed=0)
    epoch = lessons.draw(np.arange(10_000))(np.random.default_rng(0))
    assert least < pattern[epoch].mean() / pattern.mean() < most


def test_kbann_has_links_of_omega_and_trains_beyond_its_rules():
    rules = """:- features([A, B, C, D]), classes([no, yes]).
        class(yes) :- A > 0, \\+ B > 0.
        class(no) :- \\+ class(yes)."""
    network = onnx_ski.compile(rules, logic="kbann", omega=4)
    assert sorted(weights_of(network)["ski/level1.weight"].ravel()) == [-4, 0, 0, 0, 0, 4]
    assert weights_of(network)["ski/level1.bias"].tolist() == [-2]
    labels = ((ROWS[:, 0] > 0) & (ROWS[:, 1] <= 0) & (ROWS[:, 2] > -0.5)) * 1
    trained = onnx_ski.finetune(network, (ROWS[:1000], labels[:1000]))
    before, after = [
        (scores(model, ROWS[1000:]).argmax(axis=1) == labels[1000:]).mean()
        for model in (network, trained)
    ]
    assert before < 0.94 < 0.97 < after
    assert trained.training.truths == 0


def test_unlabelled_rows_teach_a_separate_label_what_few_labels_cannot():
    labels = np.column_stack([LABELS, ROWS[:, 2] > 0])
    rules = ":- features([A, B, C, D]), classes([same, up]).\nclass(same) :- A * B > 0."
    few, host = (ROWS[:40], labels[:40]), dense((4, 32, 2), "Sigmoid")
    plain, taught = [
        scores(model, ROWS[8000:])[LABELS[8000:] == 1, 0]
        for model in (
            onnx_ski.finetune(host, few, train="all", epochs=60, learning_rate=0.02),
            onnx_ski.constrain(
                host, rules, few, unlabelled=ROWS[40:3000], epochs=60, learning_rate=0.02
            ),
        )
    ]
    assert (taught < 0.5).mean() < (plain < 0.5).mean() / 2


def test_a_relation_in_the_loss_makes_answers_coherent_and_adds_no_node():
    dog = (ROWS[:, 0] > 0) & (ROWS[:, 1] > 0)
    labels = np.column_stack([dog | (ROWS[:, 2] > 1), dog]) * 1
    rules = ":- classes([animal, dog]).\nalways(animal) :- predicted(dog)."
    few, host = (ROWS[:40], labels[:40]), dense((4, 32, 2), "Sigmoid")
    plain = onnx_ski.finetune(host, few, train="all", epochs=30, learning_rate=0.02)
    taught = onnx_ski.constrain(
        host, rules, few, unlabelled=ROWS[40:3000], epochs=30, learning_rate=0.02
    )
    before, after = [
        (scores(model, ROWS[8000:]) * [-1, 1] + [1, 0]).prod(axis=1).mean()
        for model in (plain, taught)
    ]
    assert after < 0.7 * before
    assert list(taught.model.graph.node) == list(host.graph.node)


def test_the_loss_of_relations_is_less_the_log_of_the_probability_that_all_are_met(monkeypatch):
    rules = (
        ":- features([A, B, C, D]), classes([a, b, c]), at_least(1, [a, b, c]).\n"
        "always(a) :- predicted(b).\nnever(c) :- predicted(a), A > 0."
    )
    host, rows, losses, evaluate = dense(last="Sigmoid"), ROWS[:50], {}, OrtEngine.evaluate

    def first_losses(engine, picked):
        losses.setdefault("all", evaluate(engine, np.arange(50))[0].ravel())
        return evaluate(engine, picked)

    monkeypatch.setattr(OrtEngine, "evaluate", first_losses)
    onnx_ski.constrain(host, rules, (rows, np.tile([1, 0, 0], (50, 1))), epochs=1)
    shares, allowed = scores(host, rows), 0
    for a, b, c in itertools.product([False, True], repeat=3):
        is_met = (a or b or c) & (a or not b) & ~((a and c) & (rows[:, 0] > 0))
        allowed += is_met * np.where([a, b, c], shares, 1 - shares).prod(axis=1)
    supervised = -np.log(np.where([1, 0, 0], shares, 1 - shares)).sum(axis=1)
    np.testing.assert_allclose(losses["all"], supervised - np.log(allowed), rtol=1e-4)
