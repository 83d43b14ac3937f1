"""Lists what onnxruntime's CUDA provider leaves on the CPU, for each kind of patch.

python benchmarks/placement.py

It needs the provider to load, but runs nothing, so stand-ins for NVIDIA's libraries will do.
It also rewrites tests/fixtures/cuda_kernels.json, which the tests hold every patch to.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto
from timing import print_table

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from tests.patches import patches, signatures  # noqa: E402

OPSETS = range(9, 24)
TYPES = (np.float32, np.float16, np.float64)


def on_cpu(model: ModelProto) -> set[str]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CUDAExecutionProvider"]
    )
    if "CUDAExecutionProvider" not in session.get_providers():
        sys.exit("The CUDA provider did not load.")
    parts = [part for part in session.get_provider_graph_assignment_info() if "CPU" in part.ep_name]
    return {node.name for part in parts for node in part.get_nodes()}


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    on_gpu: set[str] = set()
    left: dict[str, set[str]] = defaultdict(set)
    for dtype in TYPES:
        for opset in OPSETS:
            for kind, model in patches(dtype, opset).items():
                names, added = on_cpu(model), signatures(model)
                on_gpu |= {added[name] for name in added.keys() - names}
                left[kind] |= {added[name] for name in added.keys() & names}
    found = {
        "onnxruntime": onnxruntime.__version__,
        "cuda": sorted(on_gpu),
        "cpu": {kind: sorted(own) for kind, own in left.items() if own},
    }
    (ROOT / "tests/fixtures/cuda_kernels.json").write_text(json.dumps(found, indent=1) + "\n")
    print_table(["Patch", "On the CPU"], [[k, " ".join(sorted(own))] for k, own in left.items()])
