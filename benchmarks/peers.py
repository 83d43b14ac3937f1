"""Runs a peer in its own environment, for speed.py. This file needs nothing of onnx-ski.

python peers.py psyki NAME.json  turns it and NAME.pl into NAME.psyki.onnx
python peers.py training MODEL   prints the seconds that a step of onnxruntime-training takes
"""

import json
import sys
import tempfile
import time
from pathlib import Path


def psyki(description: Path) -> None:
    import pandas as pd
    import tensorflow as tf
    import tf2onnx
    from psyki.logic import Theory
    from psyki.ski import Injector

    task = json.loads(description.read_text())
    inputs = hidden = tf.keras.Input((len(task["features"]),))
    for units in task["hidden"]:
        hidden = tf.keras.layers.Dense(units, activation="relu")(hidden)
    host = tf.keras.Model(inputs, tf.keras.layers.Dense(len(task["classes"]))(hidden))
    frame = pd.DataFrame(columns=[*task["features"], "class"])
    classes = {name: index for index, name in enumerate(task["classes"])}
    theory = Theory(str(description.with_suffix(".pl")), frame, classes)
    injected = Injector.kins(host, injection_layer=len(task["hidden"])).inject(theory)
    signature = [tf.TensorSpec((None, len(task["features"])), tf.float32, name="input")]
    tf2onnx.convert.from_keras(
        injected, signature, opset=17, output_path=str(description.with_suffix(".psyki.onnx"))
    )


def training(model: Path) -> None:
    import numpy as np
    import onnx
    import onnxruntime
    from onnxruntime.training import api, artifacts

    host, folder = onnx.load(model), Path(tempfile.mkdtemp())
    artifacts.generate_artifacts(
        host,
        requires_grad=[tensor.name for tensor in host.graph.initializer],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimiser = api.Optimizer(folder / "optimizer_model.onnx", module)
    random = np.random.default_rng(0)
    x, y = (random.random((1000, 240)) < 0.25).astype(np.float32), random.integers(0, 3, 1000)
    module.train()
    best = float("inf")
    for batches in random.integers(0, 1000, (15, 200, 32)):
        start = time.perf_counter()
        for rows in batches:
            module(x[rows], y[rows])
            optimiser.step()
            module.lazy_reset_grad()
        best = min(best, (time.perf_counter() - start) / len(batches))
    print(best)


if __name__ == "__main__":
    {"psyki": psyki, "training": training}[sys.argv[1]](Path(sys.argv[2]))
