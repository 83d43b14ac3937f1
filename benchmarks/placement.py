"""Lists what onnxruntime's CUDA provider leaves on the CPU, for each kind of patch.

python benchmarks/placement.py

It needs the provider to load, but runs nothing, so stand-ins for NVIDIA's libraries will do.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
from timing import print_table

import onnx_ski

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.patches import hosts_and_rules

OPSETS = range(9, 24)


def on_cpu(model: object) -> set[str]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CUDAExecutionProvider"]
    )
    if "CUDAExecutionProvider" not in session.get_providers():
        sys.exit("The CUDA provider did not load.")
    parts = [part for part in session.get_provider_graph_assignment_info() if "CPU" in part.ep_name]
    return {
        node.op_type for part in parts for node in part.get_nodes() if node.name.startswith("ski/")
    }


def spans(opsets: list[int]) -> str:
    return "" if opsets == list(OPSETS) else f" ({opsets[0]} to {opsets[-1]})"


if __name__ == "__main__":
    table = defaultdict(list)
    for dtype in (np.float32, np.float16, np.float64):
        left: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for opset in OPSETS:
            for kind, (host, rules) in hosts_and_rules(dtype, opset).items():
                found = left[kind]
                for operator in on_cpu(
                    onnx_ski.inject(host, rules, reasons=kind == "scores").model
                ):
                    found[operator].append(opset)
        for kind, found in left.items():
            table[kind].append(", ".join(name + spans(own) for name, own in sorted(found.items())))
    print_table(
        ["On the CPU (at opsets)", "float32", "float16", "float64"],
        [[kind, *cells] for kind, cells in table.items()],
    )
