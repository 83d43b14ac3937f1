"""Clocks. Rivals take turns within one run, and the best time of each counts."""

import argparse
import compileall
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto

import onnx_ski


def best_times(
    calls: list[Callable[[], object]],
    rounds: int,
    least: float = 0.002,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Give each call's best time in seconds, repeating quick ones for at least `least`."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            repeats = max(1, int(least / best[index]))
            if best[index] < least:
                call()  # The last rival has had the caches.
            start = clock()
            for _ in range(repeats):
                call()
            best[index] = min(best[index], (clock() - start) / repeats)
    return best


def inference_times(
    models: list[ModelProto], x: np.ndarray, rounds: int = 40, **sides: np.ndarray
) -> np.ndarray:
    """Give seconds, with a row for each model and a column for batches of 1 and 1,024."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [
        onnxruntime.InferenceSession(m.SerializeToString(), options, ["CPUExecutionProvider"])
        for m in models
    ]
    rows = {"input": x, **sides}

    def call(session: onnxruntime.InferenceSession, size: int) -> Callable[[], object]:
        names = [given.name for given in session.get_inputs()]
        return partial(session.run, None, {n: np.ascontiguousarray(rows[n][:size]) for n in names})

    return np.array([best_times([call(s, size) for s in sessions], rounds) for size in (1, 1024)]).T


# A child's peak memory starts from its parent's, so a small parent does the measuring.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def process(*arguments: object, runs: int = 3, python: str = sys.executable) -> tuple[float, float]:
    """Run Python with these arguments, and give its best seconds and its peak megabytes."""
    command = [sys.executable, "-S", "-c", _MEASURE, python, *map(str, arguments)]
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


def ratios(values: np.ndarray) -> str:
    return " and ".join(f"{value:.2f}×" if value < 10 else f"{value:.0f}×" for value in values)


def run_parts(
    about: str,
    parts: list[Callable[[argparse.Namespace, Path], None]],
    parser: argparse.ArgumentParser | None = None,
) -> None:
    """Run the parts that the command line asks for, on one core, each in a folder of its own."""
    parser, named = parser or argparse.ArgumentParser(), {part.__name__: part for part in parts}
    parser.description = about
    parser.add_argument("--only", nargs="+", choices=named, default=list(named))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    # Installing a wheel does this, and an editable install may not have.
    compileall.compile_dir(Path(onnx_ski.__file__).parent, quiet=1)
    use_one_core()
    for name in arguments.only:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            named[name](arguments, Path(scratch))
