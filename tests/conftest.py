import logging
import os
from typing import NamedTuple

import pytest

from onnx_ski.cli import run

# Tests run side by side, and torch's threads would only starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            run([str(argument) for argument in arguments])
        logging.getLogger("onnx_ski").setLevel(logging.NOTSET)
        return Outcome(stop.value.code, *capfd.readouterr())

    return invoke
