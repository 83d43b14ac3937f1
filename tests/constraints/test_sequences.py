"""Rules at each position, and between neighbours."""

import itertools

import numpy as np
import pytest

import onnx_ski
from onnx_ski import RuleError
from tests.hosts import passing, served

SIDES = {"ids": (np.int64, ["N", "T"]), "attention_mask": (np.int64, ["N", "T"])}
BIO = """:- classes([o, b, i]), sequence(Ids, 'ids').
never(i) :- \\+ previous((predicted(b) ; predicted(i))).
"""


def tagger(width, last="Identity", opset=17):
    return passing(["T", width], last, opset=opset, **SIDES)


def random_transitions(random, width):
    """Each is a kind, a class, a side, a neighbour's class, whether it is negated, and a token."""
    return [
        (
            random.choice(["never", "never", "always"]),
            random.integers(width),
            random.choice([-1, 1]),
            random.integers(width),
            random.random() < 0.3,
            random.integers(-3, 2),
        )
        for _ in range(random.integers(1, 5))
    ]


def written(transitions, width):
    lines = [f":- classes([{', '.join(f'c{k}' for k in range(width))}]), sequence(Ids, 'ids')."]
    for kind, label, side, other, is_negated, token in transitions:
        goal = (
            "\\+ " * bool(is_negated) + f"{'previous' if side < 0 else 'next'}(predicted(c{other}))"
        )
        lines.append(f"{kind}(c{label}) :- {goal}{f', Ids = {token}' * bool(token >= 0)}.")
    return "\n".join(lines)


def allowed(transitions, tags, ids):
    padded, fine = np.pad(tags, [(0, 0), (1, 1)], constant_values=-1), np.ones(len(tags), bool)
    for kind, label, side, other, is_negated, token in transitions:
        holds = ((padded[:, 1 + side : padded.shape[1] - 1 + side] == other) != is_negated) & (
            (ids == token) | (token < 0)
        )
        fine &= ~(holds & ((tags == label) == (kind == "never"))).any(axis=1)
    return fine


@pytest.mark.parametrize("seed", range(40))
def test_decoding_gives_what_brute_force_gives(seed):
    random = np.random.default_rng(seed)
    width = int(random.integers(2, 5))
    transitions, host = (
        random_transitions(random, width),
        tagger(width, ["Identity", "Softmax"][seed % 2], [11, 13, 17, 22, 9][seed % 5]),
    )
    try:
        patched = onnx_ski.inject(host, written(transitions, width))
    except RuleError as error:
        assert "no answer satisfies" in str(error)
        for length in range(1, 6):
            everything = np.array(list(itertools.product(range(width), repeat=length)))
            assert not allowed(transitions, everything, np.full(length, 9)).any()
        return
    for length in (1, 2, 6):
        scores, ids = (
            random.normal(size=(12, length, width)).astype(np.float32),
            random.integers(0, 2, (12, length)),
        )
        scores[8:] = scores[8:].round()
        ends = np.sort(random.integers(0, length + 1, (12, 2)), axis=1)
        ends[::3] = 0, length
        mask = (np.arange(length) >= ends[:, :1]) & (np.arange(length) < ends[:, 1:])
        feeds = {"x": scores, "ids": ids, "attention_mask": mask}
        before, after = served(host, **feeds)["y"], served(patched, **feeds)["y"]
        np.testing.assert_array_equal(after[~mask], before[~mask])
        for own, tokens, real, old, new in zip(scores, ids, mask, before, after):
            everything = np.array(list(itertools.product(range(width), repeat=real.sum())), int)
            options, answer = (
                everything[allowed(transitions, everything, tokens[real])],
                new[real].argmax(axis=1),
            )
            if real.any() and len(options):
                assert allowed(transitions, answer[None], tokens[real])[0]
                totals = [
                    own[real][np.arange(real.sum()), tags].sum(axis=-1)
                    for tags in (answer, options)
                ]
                assert totals[0] == pytest.approx(totals[1].max(), abs=1e-4)
                if allowed(transitions, old[real].argmax(axis=1)[None], tokens[real])[0]:
                    np.testing.assert_array_equal(new, old)


def tags_of(rules, ids, mask=None):
    ids = np.array([ids])
    feeds = {
        "x": np.tile([1, 0, 0], (*ids.shape, 1)),
        "ids": ids,
        "attention_mask": np.ones_like(ids) if mask is None else [mask],
    }
    patched = onnx_ski.inject(tagger(3), ":- classes([o, b, i]), sequence(Ids, 'ids').\n" + rules)
    return "".join("obi"[tag] for tag in served(patched, **feeds)["y"][0].argmax(axis=1))


@pytest.mark.parametrize(
    ("rules", "ids", "mask", "tags"),
    [
        ("always(b) :- Ids = 5.", [5, 1, 5], None, "bob"),
        ("always(b) :- Ids = 5.", [5, 1, 5], [1, 1, 0], "boo"),
        ("always(b) :- previous(Ids = 5).", [5, 1, 5], None, "obo"),
        ("always(b) :- \\+ previous(true).", [1, 1, 1], [0, 1, 1], "obo"),
        ("always(b) :- \\+ next(true).", [1], None, "b"),
        ("always(b) :- next(next(Ids = 5)).", [1, 1, 5, 5], [1, 1, 1, 0], "booo"),
        ("2 :: class(i) :- Ids > 3, \\+ contains(Ids, [7, 8]).", [8, 7, 1], None, "iio"),
        ("2 :: class(i) :- Ids > 3, \\+ contains(Ids, [7, 8]).", [7, 8, 1], None, "ooo"),
        ("always(b) :- last(Ids, 5).", [1, 5, 9], [1, 1, 0], "bbo"),
        ("always(b) :- last(Ids, 5).", [1, 5, 9], None, "ooo"),
        ("always(i) :- Ids = 5.\nnever(i) :- \\+ previous(predicted(b)).", [1, 1, 5], None, "obi"),
    ],
)
def test_a_rule_applies_at_each_position_and_reads_no_padding(rules, ids, mask, tags):
    assert tags_of(rules, ids, mask) == tags


def test_a_window_that_can_run_off_a_sequence_points_to_sequence():
    with pytest.raises(RuleError, match="sequence"):
        onnx_ski.inject(
            tagger(3), ":- classes([o, b, i]), tensor(Third, 'ids', 2).\nnever(i) :- Third = 1."
        )


def test_predict_and_evaluate_go_by_position_and_skip_padding_and_ignored_labels(cli):
    scores = np.eye(3)[[[0, 2, 2], [1, 2, 0]]] * [3, 1, 1] + [0, 0.5, 0]
    np.savez(
        "rows.npz",
        x=scores,
        ids=np.ones((2, 3), int),
        attention_mask=[[1, 1, 1], [1, 1, 0]],
        labels=[[-100, 1, 2], [1, 2, -100]],
    )
    onnx_ski.inject(tagger(3), BIO, "patched.onnx")
    lines = cli("predict", "patched.onnx", "rows.npz").out.splitlines()
    assert [line.rpartition(",")[0] for line in lines] == [
        "row,position,prediction",
        "1,0,o",
        "1,1,b",
        "1,2,i",
        "2,0,b",
        "2,1,i",
    ]
    evaluation = onnx_ski.evaluate("patched.onnx", "rows.npz", max_regressions=0)
    assert (evaluation.positions, evaluation.metrics.accuracy, evaluation.comparison.fixed) == (
        5,
        1,
        1,
    )
    assert not onnx_ski.check(BIO).findings


@pytest.mark.parametrize(
    ("more", "lines"),
    [
        ("never(o) :- Ids = 3.\nalways(i) :- \\+ previous(true).", "2, 4"),
        ("never(b).\nalways(i) :- \\+ next(true).", "2, 3, 4"),
        ("never(o).\nnever(b) :- \\+ previous(predicted(i)).", "2, 3, 4"),
    ],
)
def test_rules_that_allow_no_sequence_of_any_length_name_a_smallest_conflict(more, lines):
    with pytest.raises(RuleError, match=f"satisfies the guarantees on lines {lines}\n"):
        onnx_ski.inject(tagger(3), BIO + more)


def test_rules_that_need_a_few_positions_are_kept_and_a_shorter_text_is_a_conflict():
    patched = onnx_ski.inject(tagger(3), BIO + "always(i) :- \\+ next(true).")
    rows = {"x": np.zeros((2, 2, 3)), "ids": np.ones((2, 2)), "attention_mask": np.tri(2)}
    assert served(patched, **rows)["y"][1].argmax(axis=1).tolist() == [1, 2]
    evaluation = onnx_ski.evaluate(patched, rows)
    assert (evaluation.conflicts, evaluation.violations) == (1, 0)
