"""`--tokenizer` and `--classes FILE`, with a tokenizer of a dozen words."""

import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnx_ski
from tests.hosts import model_of, passing, served

tokenizers = pytest.importorskip("tokenizers")

WORDS = "[PAD] [UNK] [CLS] in new york ann lives sings ##er sing".split()
TAGS = ["O", "B-LOC", "I-LOC"]
RULES = """:- sequence(Ids, 'input_ids').
always('B-LOC') :- Ids = "new", next(Ids = "york").
always('I-LOC') :- previous(predicted('B-LOC')), Ids = "york"."""
TOKENS = "--tokenizer", "tokenizer.json"


def tagger(scores, length="T"):
    """Gives each token its own row of scores."""
    inputs = dict.fromkeys(("input_ids", "attention_mask"), (np.int64, ["N", length]))
    nodes = [helper.make_node("Gather", ["scores", "input_ids"], ["logits"])]
    outputs = {"logits": (np.float32, ["N", length, scores.shape[1]])}
    return model_of(nodes, inputs, outputs, {"scores": scores.astype(np.float32)})


@pytest.fixture
def folder(cli):
    """Has a tokenizer, a config, rules, and a host that tags every word O."""
    pieces = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 2)]
    )
    tokenizer.enable_truncation(3)
    tokenizer.save("tokenizer.json")
    Path("config.json").write_text(json.dumps({"id2label": dict(reversed([*enumerate(TAGS)]))}))
    Path("rules.pl").write_text(RULES)
    onnx.save(tagger(np.tile([2, 1, 0], (len(WORDS), 1))), "host.onnx")


def inject(rules=RULES, host="host.onnx"):
    return onnx_ski.inject(host, rules, "x.onnx", classes="config.json", tokenizer="tokenizer.json")


def ids(text):
    numbers = [[WORDS.index(word) for word in text.split()]]
    return {"input_ids": numbers, "attention_mask": np.ones_like(numbers)}


def save(arrays):
    np.savez("rows.npz", **arrays)
    return "rows.npz"


def test_a_rule_quotes_words_and_the_model_then_needs_no_tokenizer(cli, folder):
    assert cli("inject", "host.onnx", "rules.pl", "--classes", "config.json", *TOKENS).status == 0
    Path("tokenizer.json").unlink()
    feeds = ids("new new york york")
    assert served("host.ski.onnx", **feeds)["logits"].argmax(axis=2).tolist() == [[0, 1, 2, 0]]
    assert cli("evaluate", "host.ski.onnx", save(feeds)).status == 0


def test_a_word_of_several_tokens_is_found_as_a_run(folder):
    inject(":- sequence(Ids, 'input_ids').\nnever('O') :- contains(Ids, \"Singer\").")
    tags = [served("x.onnx", **ids(t))["logits"].argmax() for t in ("sing ##er", "##er sing")]
    assert tags == [1, 0]


@pytest.mark.parametrize(
    ("goal", "fault"),
    [('Ids = "singer"', "one token|2 tokens"), ('contains(Ids, "paris")', "paris")],
)
def test_a_word_that_is_not_what_a_goal_needs_is_an_error(folder, goal, fault):
    with pytest.raises(onnx_ski.RuleError, match=fault):
        inject(f":- sequence(Ids, 'input_ids').\nnever('O') :- {goal}.")


def test_a_quoted_word_is_a_class_of_a_head_over_the_vocabulary(folder):
    host = tagger(np.eye(len(WORDS)))
    patched = onnx_ski.inject(host, 'never("York").', tokenizer="tokenizer.json")
    assert served(patched, **ids("new york"))["logits"].argmax(axis=2).tolist() == [[4, 0]]


def test_raw_text_is_answered_at_each_token_and_never_cut_short(cli, folder):
    inject()
    Path("texts.csv").write_text("text\nAnn lives in New York\nYork\n")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "x.onnx", "texts.csv", *TOKENS).out)))
    assert [f"{row['row']}:{row['position']}" for row in rows[-3:]] == ["2:5", "3:0", "3:1"]
    assert [row["prediction"] for row in rows] == [*"OOOO", "B-LOC", "I-LOC", *"OO"]
    assert onnx_ski.evaluate("x.onnx", "texts.csv", tokenizer="tokenizer.json").positions == 8


def test_a_model_of_one_length_gets_padding_and_refuses_a_longer_text(cli, folder):
    inject(host=tagger(np.tile([2, 1, 0], (len(WORDS), 1)), length=4))
    Path("texts.csv").write_text("text\nNew York\n")
    assert len(cli("predict", "x.onnx", "texts.csv", *TOKENS).out.splitlines()) == 1 + 3
    Path("texts.csv").write_text("text\nYork\nAnn lives in New York\n")
    refused = cli("predict", "x.onnx", "texts.csv", *TOKENS)
    assert (refused.status, "row 3" in refused.err, "6 tokens" in refused.err) == (2, True, True)


def test_a_bare_host_is_judged_by_position_against_labels_that_skip_some(folder):
    rows = ids("in new york ann") | {"labels": [[0, 1, 2, -100]]}
    naming = {"classes": "config.json", "tokenizer": "tokenizer.json"}
    bare = onnx_ski.evaluate("host.onnx", save(rows), rules=RULES, **naming)
    assert (bare.positions, bare.violations) == (4, 1)
    assert bare.metrics.accuracy == pytest.approx(1 / 3)
    assert onnx_ski.evaluate(inject(), "rows.npz", max_regressions=0).comparison.fixed == 2


def test_a_missing_tokenizer_or_library_says_what_to_do(cli, folder, monkeypatch):
    command = "inject", "host.onnx", "rules.pl", "--classes", "config.json"
    assert "--tokenizer" in cli(*command).err
    assert "cannot read the tokenizer" in cli(*command, "--tokenizer", "config.json").err
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "'tokenizer' extra" in cli(*command, *TOKENS).err


@pytest.mark.parametrize("name", ["names.txt", "names", "a,b.txt"])
def test_a_file_has_a_class_on_each_line_and_repeats_are_told_apart_by_index(cli, name):
    Path(name).write_text("crane\r\ntench, Tinca tinca\r\ncrane\r\n")
    patched = onnx_ski.inject(passing([3], "Softmax"), "never(crane_2).", classes=name)
    assert patched.classes == ["crane_0", "tench, Tinca tinca", "crane_2"]
    assert served(patched, x=[[1, 0, 2]])["y"].argmax() == 0


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("names.txt", "a\n\nb\nc", "a class on every line"),
        ("names.txt", None, "cannot read the classes"),
        ("config.json", '{"id2label": {"1": "a"}}', "no 'id2label'"),
        ("config.json", "[", "not valid JSON"),
    ],
)
def test_a_file_of_classes_that_cannot_be_used_says_why(cli, name, text, fault):
    if text:
        Path(name).write_text(text)
    with pytest.raises(onnx_ski.DataError, match=fault):
        onnx_ski.inject(passing([3], "Softmax"), "never(0).", classes=name)
