"""Rules between labels and classes: what is served is the most probable allowed answer."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import onnx_ski
from onnx_ski import ModelError, RuleError
from tests.hosts import model_of, passing, served, sigmoid


def names(count):
    return (
        f":- classes([{', '.join(f'c{k}' for k in range(count))}]), side_input(P), side_input(Q).\n"
    )


def random_relations(random, count):
    """Give rules as text, and a function that marks the answers that they allow."""
    lines, tests = [], []
    for _ in range(random.integers(1, count + 2)):
        chosen = random.permutation(count)[: random.integers(2, min(count, 4) + 1)]
        if random.random() < 0.25:
            kind, bound = (
                random.choice(["at_most", "at_least"]),
                int(random.integers(1, len(chosen))),
            )
            lines.append(f":- {kind}({bound}, [{', '.join(f'c{k}' for k in chosen)}]).")
            sign = 1 if kind == "at_most" else -1
            tests.append(lambda on, _, c=chosen, b=bound, s=sign: s * on[:, c].sum(axis=1) <= s * b)
            continue
        signs, condition = random.random(len(chosen)) < 0.6, random.choice([-1, -1, 0, 1])
        goals = ["\\+ " * (not sign) + f"predicted(c{k})" for k, sign in zip(chosen[1:], signs[1:])]
        goals += ["PQ"[condition]] * int(condition >= 0)
        lines.append(f"{'always' if signs[0] else 'never'}(c{chosen[0]}) :- {', '.join(goals)}.")
        tests.append(
            lambda on, flags, c=chosen, s=signs, k=condition: (
                (on[:, c[0]] == s[0]) | ~((on[:, c[1:]] == s[1:]).all(axis=1) & (k < 0 or flags[k]))
            )
        )
    return "\n".join(lines), lambda on, flags: np.all([test(on, flags) for test in tests], axis=0)


def hard_scores(random, count, width):
    """A third are plain, a third have ties, and a third infinities too."""
    scores = random.normal(size=(count, width)) * 3
    scores[count // 3 :] = random.integers(-2, 3, scores[count // 3 :].shape)
    wild = (random.random(scores.shape) < 0.2) & (np.arange(count) >= 2 * count // 3)[:, None]
    return np.where(wild, random.choice([-np.inf, np.inf], scores.shape), scores).astype(np.float32)


def costs(answers, scores):
    """How much less probable each answer is than the host's. An infinity outweighs the rest."""
    return (answers != (scores > 0)) @ np.abs(scores).clip(max=1e6).astype(float)


@pytest.mark.parametrize("seed", range(60))
def test_random_relations_give_what_brute_force_gives(seed):
    random = np.random.default_rng(seed)
    width, last = int(random.integers(2, 15)), ["Sigmoid", "Identity"][seed % 2]
    rules, allowed = random_relations(random, width)
    everything = np.array(list(itertools.product([False, True], repeat=width)))
    flags = random.random((45, 2)) < 0.5
    host = passing([width], last, opset=[9, 11, 13, 17, 22][seed % 5])
    try:
        patched = onnx_ski.inject(host, names(width) + rules, task="multilabel")
    except RuleError as error:
        assert "no answer satisfies" in str(error)
        assert not any(
            allowed(everything, own).any() for own in itertools.product([False, True], repeat=2)
        )
        return
    scores = hard_scores(random, 45, width)
    before, after = (
        served(host, x=scores)["y"],
        served(patched, x=scores, P=flags[:, :1], Q=flags[:, 1:])["y"],
    )
    for row, own, old, new in zip(scores, flags, before, after):
        options, answer = (
            everything[allowed(everything, own)],
            new > (0.5 if last == "Sigmoid" else 0),
        )
        if len(options):
            assert allowed(answer[None], own)[0]
            assert costs(answer, row) == pytest.approx(costs(options, row).min(), abs=1e-4)
            np.testing.assert_array_equal(new[answer == (row > 0)], old[answer == (row > 0)])


def random_tree(random, count):
    return [-1, *(int(random.integers(max(0, k - 6), k)) for k in range(1, count))]


def best_on_tree(parents, scores):
    gains = scores.astype(float)
    for child in reversed(range(1, len(parents))):
        gains[:, parents[child]] += gains[:, child].clip(0)
    return gains[:, 0].clip(0)


@pytest.mark.parametrize("count", [2, 12, 300])
def test_a_tree_from_a_table_gets_its_best_subtree(tmp_path, count):
    random = np.random.default_rng(count)
    parents = random_tree(random, count)
    (tmp_path / "tree.csv").write_text(
        "child,parent\n" + "".join(f"c{k},c{p}\n" for k, p in enumerate(parents) if k)
    )
    (tmp_path / "rules.pl").write_text(
        names(count)
        + ":- table(parent, 'tree.csv').\nalways(P) :- parent(C, P), predicted(C).".replace(
            "P", "Up"
        )
    )
    patched, scores = (
        onnx_ski.inject(passing([count], "Sigmoid"), tmp_path / "rules.pl"),
        random.normal(size=(200, count)) * 2,
    )
    shares = served(patched, x=scores, P=scores[:, :1], Q=scores[:, :1])["y"]
    assert patched.is_exact
    assert ((shares > 0.5)[:, 1:] <= (shares > 0.5)[:, parents[1:]]).all()
    np.testing.assert_allclose(
        ((shares > 0.5) * scores).sum(axis=1), best_on_tree(parents, scores), atol=1e-3
    )


def test_a_large_graph_of_labels_stays_coherent_and_says_that_it_is_not_exact(cli):
    random, count = np.random.default_rng(0), 600
    links = {(k, int(p)) for k in range(1, count) for p in random.integers(0, k, 2)}
    Path("rules.pl").write_text(
        names(count) + "\n".join(f"always(c{p}) :- predicted(c{k})." for k, p in links)
    )
    Path("host.onnx").write_bytes(passing([count], "Sigmoid").SerializeToString())
    assert (
        "coherent, but not always the most probable" in cli("inject", "host.onnx", "rules.pl").out
    )
    scores = random.normal(size=(100, count)) * 2 - 1
    on, (children, parents) = (
        served("host.ski.onnx", x=scores, P=scores[:, :1], Q=scores[:, :1])["y"] > 0.5,
        np.array(list(links)).T,
    )
    assert (on[:, children] <= on[:, parents]).all()


def test_a_threshold_moves_where_a_label_is_on():
    rules = ":- classes([animal, dog]), threshold(0.2).\nalways(animal) :- predicted(dog)."
    scores = np.array([[-1.6, -0.5], [-4, -1], [-1, -1]])
    shares = served(onnx_ski.inject(passing([2], "Sigmoid"), rules), x=scores)["y"]
    assert (shares > 0.2).tolist() == [[True, True], [False, False], [True, True]]
    np.testing.assert_allclose(shares[2], sigmoid(scores[2]), rtol=1e-6)


def two_heads():
    nodes = [
        helper.make_node("Softmax", [name], [out]) for name, out in (("a", "coarse"), ("b", "fine"))
    ]
    return model_of(
        nodes,
        {"a": ("f", ["N", 2]), "b": ("f", ["N", 3])},
        {"coarse": ("f", ["N", 2]), "fine": ("f", ["N", 3])},
    )


TWO_HEADS = """:- classes(coarse, [animal, vehicle]), classes(fine, [dog, cat, car]).
always(animal) :- predicted(dog) ; predicted(cat).
always(vehicle) :- predicted(car)."""


def test_two_heads_agree_on_the_most_probable_pair():
    random, patched = np.random.default_rng(0), onnx_ski.inject(two_heads(), TWO_HEADS)
    feeds = {"a": random.normal(size=(300, 2)), "b": random.normal(size=(300, 3))}
    found, best = served(patched, **feeds), (feeds["b"] + feeds["a"][:, [0, 0, 1]]).argmax(axis=1)
    np.testing.assert_array_equal(found["fine"].argmax(axis=1), best)
    np.testing.assert_array_equal(found["coarse"].argmax(axis=1), best // 2)
    predicted = onnx_ski.predict(patched, feeds)
    assert (predicted.head, predicted.others["fine"].decisions.tolist()) == (
        "coarse",
        best.tolist(),
    )


def test_rules_that_nothing_satisfies_name_a_smallest_conflict():
    rules = (
        names(5)
        + "always(c1) :- predicted(c0).\n:- at_most(1, [c3, c4]).\n"
        + "never(c1) :- predicted(c0).\n:- at_least(1, [c0])."
    )
    for refuse in (
        lambda: onnx_ski.inject(passing([5], "Sigmoid"), rules),
        lambda: onnx_ski.check(rules),
    ):
        with pytest.raises(RuleError, match="no answer satisfies the guarantees on lines 2, 4, 5"):
            refuse()


def test_where_no_answer_is_left_the_guarantees_on_inputs_win_and_a_conflict_is_counted():
    rules = names(2) + "always(c0) :- P.\nnever(c1) :- Q.\nalways(c1) :- predicted(c0)."
    patched, rows = (
        onnx_ski.inject(passing([2], "Sigmoid"), rules),
        {"x": -np.ones((2, 2)), "P": [[1], [1]], "Q": [[0], [1]]},
    )
    assert (served(patched, **rows)["y"] > 0.5).tolist() == [[True, True], [True, False]]
    evaluation = onnx_ski.evaluate(
        patched, {name: np.array(values) for name, values in rows.items()}
    )
    assert (evaluation.conflicts, evaluation.violations) == (1, 0)


def test_a_bare_host_shows_how_often_it_is_incoherent_and_why_it_was_changed():
    host, rules = (
        passing([2], "Sigmoid"),
        ":- classes([animal, dog]).\nalways(animal) :- predicted(dog).",
    )
    rows = np.array([[-1, 3], [1, 3], [-3, 1], [-1, -1]])
    assert onnx_ski.evaluate(host, rows, rules=rules).violations == 2
    assert onnx_ski.evaluate(host, rows, rules=rules, max_regressions=0).passed is False
    explained = onnx_ski.predict(onnx_ski.inject(host, rules), rows, explain=True).explanations
    assert [(row.final, len(row.reasons)) for row in explained] == [
        ("animal, dog", 1),
        ("animal, dog", 0),
        ("(none)", 1),
        ("(none)", 0),
    ]


def test_raw_scores_must_say_whether_they_are_labels():
    with pytest.raises(ModelError, match="--task multilabel"):
        onnx_ski.inject(passing([3]), names(3) + "always(c0) :- predicted(c1).")


def test_raw_scores_that_are_said_to_be_classes_give_the_best_allowed_one():
    rules = ":- classes([a, b, c]), at_most(0, [a])."
    patched = onnx_ski.inject(passing([3]), rules, task="multiclass")
    assert served(patched, x=[[3, 1, 2], [3, 2, 1]])["y"].argmax(axis=1).tolist() == [2, 1]


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("dtype", "lead"), [(np.float32, 1e-9), (np.float16, 1e-4)])
def test_a_lead_too_small_to_be_served_does_not_hand_a_tie_to_a_barred_class(last, dtype, lead):
    patched = onnx_ski.inject(passing([2], last, dtype), ":- classes([a, b]), at_most(0, [a]).")
    assert served(patched, x=[[0, lead], [0, 0]])["y"].argmax(axis=1).tolist() == [1, 1]


def test_too_many_ties_between_labels_are_refused():
    random, count = np.random.default_rng(0), 200
    triples = [random.permutation(count)[:3] for _ in range(500)]
    rules = "\n".join(f"never(c{a}) :- predicted(c{b}), predicted(c{c})." for a, b, c in triples)
    with pytest.raises(RuleError, match="limit"):
        onnx_ski.inject(passing([count], "Sigmoid"), names(count) + rules)


@pytest.mark.parametrize(
    "link", ["always(c2) :- predicted(c1).", "always(c2) :- predicted(c1), \\+ predicted(c4)."]
)
def test_guarantees_with_no_condition_count_toward_a_conflict(link):
    rules = [
        "always(c0).",
        "always(c1) :- predicted(c0).",
        "always(c3) :- predicted(c0).",
        link,
        "never(c2). never(c4).",
    ]
    with pytest.raises(RuleError, match=r"satisfies the guarantees on lines 2, 3, 5, 6\b"):
        onnx_ski.inject(passing([5], "Sigmoid"), names(5) + "\n".join(rules))
