"""Exports two models from Hugging Face, and measures the latency that a trained patch adds.

python benchmarks/backbones.py (needs the 'slow' extra, and downloads about 320 MB)
"""

import itertools
import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

IMAGE_RULES = """:- side_input(Age).
class(7) :- Age < 30.
class(8) :- Age >= 30.
never(440) :- Age < 18.  % ImageNet's beer bottle
"""
TEXT_RULES = """:- side_input(Stars), classes([negative, positive]).
class(positive) :- Stars >= 4.
class(negative) :- Stars =< 3.
never(positive) :- Stars = 1.
"""


def resnet18(folder: Path) -> Path:
    """Load timm's weights into transformers' twin of the model, as timm needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    model, weights = ResNetForImageClassification(config).eval(), {}
    parts = {
        "conv1": "layer.0.convolution",
        "bn1": "layer.0.normalization",
        "conv2": "layer.1.convolution",
    }
    parts |= {
        "bn2": "layer.1.normalization",
        "downsample.0": "shortcut.convolution",
        "downsample.1": "shortcut.normalization",
    }
    modules = {
        "conv1": "resnet.embedder.embedder.convolution",
        "bn1": "resnet.embedder.embedder.normalization",
        "fc": "classifier.1",
    }
    for stage, block, (theirs, ours) in itertools.product(range(4), range(2), parts.items()):
        modules[f"layer{stage + 1}.{block}.{theirs}"] = (
            f"resnet.encoder.stages.{stage}.layers.{block}.{ours}"
        )
    for name, value in load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    ).items():
        module, _, kind = name.rpartition(".")
        weights[f"{modules[module]}.{kind}"] = value
    model.load_state_dict(weights)
    shapes = ({0: "batch"},)
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, 224, 224),),
        folder / "resnet18.onnx",
        input_names=["image"],
        dynamic_shapes=shapes,
        verbose=False,
    )
    return folder / "resnet18.onnx"


def distilbert(folder: Path) -> tuple[Path, dict[str, np.ndarray]]:
    """Give the export, and some tokenised sentences."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    words = (
        ["The film", "Our room", "This soup", "The service"],
        ["was", "is never", "seemed", "felt"],
        ["good", "dull", "fine", "slow", "odd", "superb"],
    )
    sentences = [" ".join(parts) for parts in itertools.product(*words)]
    encoded = AutoTokenizer.from_pretrained(name)(
        sentences, padding="max_length", max_length=32, return_tensors="np"
    )
    tokens = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    torch.onnx.export(
        AutoModelForSequenceClassification.from_pretrained(name).eval(),
        tuple(torch.tensor(values[:2]) for values in tokens.values()),
        folder / "distilbert.onnx",
        input_names=list(tokens),
        dynamic_shapes=({0: "batch", 1: "tokens"},) * 2,
        verbose=False,
    )
    return folder / "distilbert.onnx", tokens


def main(folder: Path) -> None:
    import onnxruntime
    from timing import best_times, print_table, use_one_core

    import onnx_ski

    random, table = np.random.default_rng(0), []
    ages, stars = random.integers(5, 60, 96), random.integers(1, 6, 96)
    images = {"image": random.normal(size=(96, 3, 224, 224)).astype(np.float32)}
    cases = [
        (resnet18(folder), images, IMAGE_RULES, {"Age": ages}, np.where(ages < 30, 7, 8)),
        (*distilbert(folder), TEXT_RULES, {"Stars": stars}, (stars >= 4) * 1),
    ]
    use_one_core()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for host, inputs, rules, side, labels in cases:
        patched = onnx_ski.inject(
            host, rules, folder / "patched.onnx", data={**inputs, **side, "label": labels}
        )
        assert patched.truths, "untrained rules would be free"
        feeds = {name: values[:1] for name, values in inputs.items()}
        facts = {name: values[:1, None].astype(np.float32) for name, values in side.items()}
        sessions = [
            onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            for path in (host, patched.output)
        ]
        before, after = best_times(
            [partial(s.run, None, given) for s, given in zip(sessions, (feeds, feeds | facts))], 200
        )
        table.append(
            [host.stem, f"{1e3 * before:.2f}", f"{1e3 * after:.2f}", f"{after / before - 1:+.1%}"]
        )
    print_table(["One row", "Host, ms", "Patched, ms", "Added"], table)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
