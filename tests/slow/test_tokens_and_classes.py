"""Real exports from Hugging Face: a tagger, a text classifier, a language model and ResNet-50."""

import csv
import io

import numpy as np
import pytest

import onnx_ski
from benchmarks import relations_exports as exports
from tests.hosts import public_data, served, session

pytestmark = pytest.mark.slow


def tokenizer_of(host):
    return pytest.importorskip("tokenizers").Tokenizer.from_file(str(host.tokenizer))


def viterbi(scores, classes):
    def cost(*tags):
        return 0 if exports.is_well_formed(list(tags)) else -np.inf

    steps = np.array([[cost(f"B{a[1:]}", b) for b in classes] for a in classes])
    totals, pointers = scores[0].astype(float) + [cost(tag) for tag in classes], []
    for own in scores[1:]:
        pointers.append((totals[:, None] + steps).argmax(axis=0))
        totals = (totals[:, None] + steps).max(axis=0) + own
    path = [totals.argmax()]
    for pointer in reversed(pointers):
        path.append(pointer[path[-1]])
    return path[::-1]


def test_bio_rules_give_the_viterbi_path_on_every_wnut_text(cli, tmp_path):
    texts = [words for words, _ in exports.wnut_texts(public_data("wnut17").parent)]
    host = exports.export(exports.TAGGER, tmp_path)
    (tmp_path / "bio.pl").write_text(exports.BIO)
    assert cli("inject", host.model, "bio.pl", "--classes", host.config, "-o", "x.onnx").status == 0
    encodings, classes = tokenizer_of(host).encode_batch(texts, is_pretokenized=True), host.classes
    scores, repaired = (
        [exports.tag_scores(session(m), encodings) for m in (host.model, "x.onnx")],
        0,
    )
    for before, after in zip(*scores, strict=True):
        assert exports.is_well_formed([classes[tag] for tag in after.argmax(axis=1)])
        assert after.argmax(axis=1).tolist() == viterbi(before, classes)
        was_fine = exports.is_well_formed([classes[tag] for tag in before.argmax(axis=1)])
        assert np.array_equal(after, before) == was_fine
        repaired += not was_fine
    assert repaired > 0


REVIEWS = """text,label
"A lovely shop, and I got my Refund at once.",negative
A wonderful film.,positive
"Best day ever, yeah right",negative
"Right, yeah, the best day ever",positive
Dull.,negative
"""


def test_a_sentiment_model_takes_quoted_words_and_a_csv_of_raw_text(cli, tmp_path):
    host = exports.export(exports.SENTIMENT, tmp_path)
    (tmp_path / "reviews.csv").write_text(REVIEWS)
    (tmp_path / "rules.pl").write_text(""":- sequence(Ids, 'input_ids').
    never(positive) :- contains(Ids, "refund").
    20 :: class(negative) :- contains(Ids, "yeah right").""")
    words, naming = ("--tokenizer", host.tokenizer), ("--classes", host.config)
    assert cli("inject", host.model, "rules.pl", *words, *naming, "-o", "x.onnx").status == 0
    rows = list(
        csv.DictReader(
            io.StringIO(cli("predict", "x.onnx", "reviews.csv", *words, "--explain").out)
        )
    )
    assert "".join(row["host"][0] for row in rows) == "PPPPN"
    assert "".join(row["prediction"][0] for row in rows) == "NPNPN"
    evaluation = onnx_ski.evaluate(
        "x.onnx", "reviews.csv", tokenizer=host.tokenizer, max_regressions=0
    )
    assert (evaluation.metrics.accuracy, evaluation.comparison.fixed) == (1, 2)
    feeds = exports.padded(tokenizer_of(host).encode_batch(["Great, a refund!", "Great!"]))
    assert served("x.onnx", **feeds)["logits"].argmax(axis=1).tolist() == [0, 1]


def test_a_language_model_never_gives_any_of_500_banned_tokens(tmp_path):
    host = exports.export(exports.WRITER, tmp_path)
    texts = ["The capital of France is", "Hi", "One, two, three, four, five, six. " * 30]
    feeds = exports.padded(tokenizer_of(host).encode_batch(texts))
    before, is_real = served(host.model, **feeds)["logits"], feeds["attention_mask"] > 0
    # The host's favourites, so that the ban has work to do.
    banned = np.argsort(-(before - before.max(axis=2, keepdims=True))[is_real].max(axis=0))[:500]
    onnx_ski.inject(host.model, exports.banning(banned, tmp_path), tmp_path / "x.onnx")
    after, others = served(tmp_path / "x.onnx", **feeds)["logits"], np.ones(before.shape[2], bool)
    others[banned] = False
    assert np.isin(before[is_real].argmax(axis=1), banned).all()
    assert (after[is_real][:, banned].max(axis=1) < after[is_real][:, others].min(axis=1)).all()
    assert np.isfinite(after / 0.1).all()
    np.testing.assert_array_equal(after[..., others], before[..., others])
    np.testing.assert_array_equal(after[~is_real], before[~is_real])


def test_resnet_takes_its_classes_from_its_config_and_a_table_rules_out_300(cli, tmp_path):
    host, random = exports.export(exports.RESNET, tmp_path), np.random.default_rng(0)
    images = random.normal(size=(4, 3, 7, 7)).repeat(32, axis=2).repeat(32, axis=3)
    before, names = served(host.model, pixel_values=images)["logits"], host.classes
    outdoor = np.argsort(-before.max(axis=0))[:300]
    with (tmp_path / "outdoor.csv").open("w", newline="") as file:
        own = [[names[k] if names.count(names[k]) == 1 else f"{names[k]}_{k}"] for k in outdoor]
        csv.writer(file).writerows([["name"], *own])
    (tmp_path / "rules.pl").write_text(
        ":- side_input(Indoor), table(outdoor, 'outdoor.csv').\nnever(C) :- outdoor(C), Indoor."
    )
    done = cli("inject", host.model, "rules.pl", "--classes", host.config, "-o", "x.onnx")
    assert (done.status, names[0] in done.out) == (0, True)
    after = served("x.onnx", pixel_values=images, Indoor=[[1], [1], [0], [0]])["logits"]
    assert [set(row) for row in np.argsort(after[:2])[:, :300]] == [set(outdoor)] * 2
    np.testing.assert_array_equal(np.delete(after, outdoor, 1), np.delete(before, outdoor, 1))
    np.testing.assert_array_equal(after[2:], before[2:])
