"""A detector and a segmenter as torch exports them, with free image sizes and random weights."""

import numpy as np
import pytest
import torch

import onnx_ski
from tests.hosts import served

pytestmark = pytest.mark.slow

SIZES = [(64, 64), (97, 160), (320, 71)]
RULES = """:- classes([road, car, sky, sofa, nothing]), side_input(Indoor).
never(sky) :- Indoor.
never(car) :- Indoor, probability(car) < 0.9."""


class Tensors(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, image):
        results = self.model(image)
        return tuple(results[name] for name in self.names)


def exported(model, outputs, path):
    torch.onnx.export(
        Tensors(model, outputs).eval(),
        (torch.randn(2, 3, 96, 128),),
        path,
        input_names=["image"],
        output_names=outputs,
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        verbose=False,
    )
    return path


def detector(transformers, path):
    backbone = transformers.ResNetConfig(
        depths=[1] * 4, hidden_sizes=[16] * 4, embedding_size=16, out_features=["stage4"]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_queries=20,
        num_labels=4,
        init_std=0.3,
    )
    return exported(transformers.DetrForObjectDetection(config), ["logits", "pred_boxes"], path)


def segmenter(transformers, path):
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=16,
        num_labels=5,
    )
    return exported(transformers.SegformerForSemanticSegmentation(config), ["logits"], path)


@pytest.mark.parametrize(("make", "axis"), [(detector, 2), (segmenter, 1)])
def test_every_box_and_pixel_is_guarded_at_any_image_size(make, axis, tmp_path):
    torch.manual_seed(0)
    host = make(pytest.importorskip("transformers"), tmp_path / "host.onnx")
    patched = onnx_ski.inject(host, RULES, tmp_path / "patched.onnx").output
    for size in SIZES:
        image = np.random.default_rng(0).normal(size=(2, 3, *size))
        before, after = served(host, image=image), served(patched, image=image, Indoor=[[0], [1]])
        old, new = [np.moveaxis(own.pop("logits"), axis, 1) for own in (before, after)]
        assert (new[1, [1, 2]].max(axis=0) < new[1, [0, 3, 4]].min(axis=0) - 20).all()
        np.testing.assert_array_equal(new[1, [0, 3, 4]], old[1, [0, 3, 4]])
        np.testing.assert_array_equal(new[0], old[0])
        np.testing.assert_equal(after, before)
