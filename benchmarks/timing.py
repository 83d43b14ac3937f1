"""Clocks. Rivals take turns within one run, and the best time of each counts."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from onnx import ModelProto


def best_times(calls: list[Callable[[], object]], rounds: int, least: float = 0.002) -> list[float]:
    """Give each call's best time in seconds, repeating quick ones for at least `least`."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            repeats = max(1, int(least / best[index]))
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[index] = min(best[index], (time.perf_counter() - start) / repeats)
    return best


def inference_times(models: list[ModelProto], x: np.ndarray, rounds: int = 40) -> np.ndarray:
    """Give seconds, with a row for each model and a column for batches of 1 and 1,024."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [
        onnxruntime.InferenceSession(m.SerializeToString(), options, ["CPUExecutionProvider"])
        for m in models
    ]
    batches = [{"input": np.ascontiguousarray(x[:size])} for size in (1, 1024)]
    return np.array(
        [best_times([partial(s.run, None, feeds) for s in sessions], rounds) for feeds in batches]
    ).T


# A child's peak memory starts from its parent's, so a small parent does the measuring.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def process(*arguments: object, runs: int = 3) -> tuple[float, float]:
    """Run Python with these arguments, and give its best seconds and its peak megabytes."""
    command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, *map(str, arguments)]
    results = []
    for _ in range(runs):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{arguments} failed: {done.stderr}")
        results.append(tuple(map(float, done.stdout.split())))
    return min(results)


def command(*arguments: object, runs: int = 3) -> tuple[float, float]:
    return process("-m", "onnx_ski", *arguments, runs=runs)


def use_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)
