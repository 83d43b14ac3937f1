"""Rules at each token of real models: the time that they add, and a tagger's entity F1.

python benchmarks/relations_tokens.py DATA_FOLDER [--exports FOLDER] [--only PART …]
(needs the 'slow' extra, and downloads about 800 MB)
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import relations_exports as exports
from timing import best_times, print_table, use_one_core
from tokenizers import Tokenizer

import onnx_ski

LENGTHS, ROUNDS = (32, 256), 40


def sessions(host: exports.Export, rules: str | Path, folder: Path, **naming: Path) -> list:
    """Give the host's session, and the patched model's."""
    patched = onnx_ski.inject(host.model, rules, folder / "patched.onnx", **naming)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return [
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for path in (host.model, patched.output)
    ]


def latency(data: Path, models: Path, folder: Path) -> None:
    tagger, writer = exports.export(exports.TAGGER, models), exports.export(exports.WRITER, models)
    banned = exports.banning(np.random.default_rng(0).choice(50_257, 500, replace=False), folder)
    text, table = " ".join(" ".join(words) for words, _ in exports.wnut_texts(data)[:50]), []
    for name, host, rules, naming in (
        ("bert-base-NER, BIO", tagger, exports.BIO, {"classes": tagger.config}),
        ("distilgpt2, 500 banned", writer, banned, {}),
    ):
        pair = sessions(host, rules, folder, **naming)
        tokens = exports.padded([Tokenizer.from_file(str(host.tokenizer)).encode(text)])
        for length in LENGTHS:
            feeds = {key: values[:, :length] for key, values in tokens.items()}
            calls = [partial(session.run, None, feeds) for session in pair]
            before, after = best_times(calls, ROUNDS, clock=time.process_time)
            times = f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{after / before - 1:+.1%}"
            table.append([name, length, *times])
    print_table(["One text", "Tokens", "Host, ms", "Patched, ms", "Added"], table)


def tagging(data: Path, models: Path, folder: Path) -> None:
    """A word's tag is that of its first token. Entities of other types count on neither side."""
    host, texts, table = exports.export(exports.TAGGER, models), exports.wnut_texts(data), []
    tokenizer, shared = Tokenizer.from_file(str(host.tokenizer)), exports.SHARED_TYPES
    encodings = tokenizer.encode_batch([words for words, _ in texts], is_pretokenized=True)
    pair, classes = sessions(host, exports.BIO, folder, classes=host.config), host.classes
    for name, session in zip(("Host", "With BIO rules"), pair):
        counts = Counter[str]()
        scores = exports.tag_scores(session, encodings)
        for (words, gold), encoding, own in zip(texts, encodings, scores):
            tags = [classes[best] for best in own.argmax(axis=1)]
            spans = map(encoding.word_to_tokens, range(len(words)))
            found = exports.entities([tags[span[0]] if span else "O" for span in spans])
            given = {entity for entity in found if entity[2] in shared.values()}
            true = {(a, b, shared[kind]) for a, b, kind in exports.entities(gold) if kind in shared}
            counts.update(given=len(given), true=len(true), right=len(given & true))
            counts.update(ill_formed=int(not exports.is_well_formed(tags)))
        wholes = counts["given"], counts["true"], (counts["given"] + counts["true"]) / 2
        table.append([name, counts["ill_formed"], *[f"{counts['right'] / n:.2%}" for n in wholes]])
    print_table([f"{len(texts):,} texts", "Ill-formed", "Precision", "Recall", "F1"], table)


PARTS = {part.__name__: part for part in (latency, tagging)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--exports", type=Path, help="where to keep the exports between runs")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.only:
            PARTS[part](options.data, options.exports or Path(scratch), Path(scratch))
