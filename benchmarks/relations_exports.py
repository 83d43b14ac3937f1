"""Exports of Hugging Face models for rules at each token, and what judges a tagger."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

TAGGER = "dslim/bert-base-NER"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WRITER = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-50"

BIO = "\n".join(
    f"never('I-{kind}') :- \\+ previous((predicted('B-{kind}') ; predicted('I-{kind}')))."
    for kind in ("PER", "ORG", "LOC", "MISC")
)
# WNUT-17's types that CoNLL-2003, on which the tagger was trained, has too.
SHARED_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}


class Export(NamedTuple):
    model: Path
    config: Path
    tokenizer: Path

    @property
    def classes(self) -> list[str]:
        names = json.loads(self.config.read_text())["id2label"]
        return [names[str(index)] for index in range(len(names))]


def export(name: str, folder: Path) -> Export:
    """Export a model with a free batch and length, unless the folder has it already."""
    import torch
    import transformers

    folder /= name.replace("/", "--")
    found = Export(folder / "model.onnx", folder / "config.json", folder / "tokenizer.json")
    if found.model.exists():
        return found
    kind = {
        TAGGER: transformers.AutoModelForTokenClassification,
        SENTIMENT: transformers.AutoModelForSequenceClassification,
        WRITER: transformers.AutoModelForCausalLM,
        RESNET: transformers.AutoModelForImageClassification,
    }[name]
    model = kind.from_pretrained(name).eval()
    model.config.use_cache = False
    model.config.save_pretrained(folder)
    if name == RESNET:
        inputs, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}
    else:
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        inputs = {
            key: torch.ones(2, 8, dtype=torch.int64) for key in ("input_ids", "attention_mask")
        }
        axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        model,
        f=found.model,
        kwargs=inputs,
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(inputs, axes),
        verbose=False,
    )
    return found


def banning(tokens: np.ndarray, folder: Path) -> Path:
    (folder / "banned.csv").write_text("token\n" + "".join(f"{token}\n" for token in tokens))
    (folder / "banned.pl").write_text(":- table(banned, 'banned.csv').\nnever(T) :- banned(T).\n")
    return folder / "banned.pl"


def wnut_texts(folder: Path) -> list[tuple[list[str], list[str]]]:
    """Give the words and tags of each of WNUT-17's test texts."""
    with gzip.open(
        folder / "wnut17" / "emerging.test.annotated.gz", "rt", encoding="utf-8"
    ) as file:
        texts = [text.strip("\n").split("\n") for text in file.read().strip().split("\n\n")]
    pairs = [[line.split("\t") for line in lines] for lines in texts]
    return [([word for word, _ in text], [tag for _, tag in text]) for text in pairs]


def padded(encodings: list) -> dict[str, np.ndarray]:
    ids = np.zeros((len(encodings), max(map(len, encodings))), np.int64)
    mask = np.zeros_like(ids)
    for row, encoding in enumerate(encodings):
        ids[row, : len(encoding)], mask[row, : len(encoding)] = encoding.ids, 1
    return {"input_ids": ids, "attention_mask": mask}


def tag_scores(session, encodings: list) -> list[np.ndarray]:
    """Run texts in padded batches of like lengths, and give each one's own scores."""
    order, found = np.argsort([len(encoding) for encoding in encodings]), {}
    for batch in np.array_split(order, max(1, len(order) // 16)):
        (logits,) = session.run(None, padded([encodings[index] for index in batch]))
        found |= {index: own[: len(encodings[index])] for index, own in zip(batch, logits)}
    return [found[index] for index in range(len(encodings))]


def is_well_formed(tags: list[str]) -> bool:
    pairs = zip(["O", *tags], tags)
    return all(before[2:] == tag[2:] for before, tag in pairs if tag.startswith("I-"))


def entities(tags: list[str]) -> set[tuple[int, int, str]]:
    """Give each entity's start, end and type. As in conlleval, a stray I- tag starts one."""
    found: list[tuple[int, int, str]] = []
    for place, (before, tag) in enumerate(zip(["O", *tags], tags)):
        if tag.startswith("I-") and before[2:] == tag[2:]:
            found[-1] = found[-1][0], place + 1, tag[2:]
        elif tag != "O":
            found.append((place, place + 1, tag[2:]))
    return set(found)
