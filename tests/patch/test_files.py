"""Reading a bad model is a clear error, and writing never harms a file."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_ski
from onnx_ski import ModelError
from tests.hosts import EXPORTS, IRIS, IRIS_CSV, IRIS_RULES, MLP, ROOT, dense, scores

EXTERNAL = "torch_dynamo_default.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def external(tmp_path):
    for name in (EXTERNAL, f"{EXTERNAL}.data"):
        shutil.copy(EXPORTS / name, tmp_path)
    return tmp_path / EXTERNAL


def test_a_second_run_neither_appends_to_nor_overwrites_a_data_file(external, tmp_path):
    onnx_ski.inject(external, IRIS_RULES, tmp_path / "out.onnx")
    first = contents(tmp_path)
    onnx_ski.inject(external, IRIS_RULES, tmp_path / "out.onnx")
    assert contents(tmp_path) == first
    onnx.save(
        dense((4, 64, 3)),
        tmp_path / "other.onnx",
        save_as_external_data=True,
        location="other.data",
    )
    onnx_ski.inject(tmp_path / "other.onnx", IRIS_RULES, tmp_path / "out.onnx")
    assert all(contents(tmp_path)[name] == first[name] for name in first if name != "out.onnx")
    np.testing.assert_allclose(
        scores(tmp_path / "out.onnx", IRIS), scores(dense((4, 64, 3)), IRIS), atol=1e-5
    )


def test_a_patched_model_does_not_need_the_originals_files(external, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    onnx_ski.inject(external, IRIS_RULES, tmp_path / "elsewhere/out.onnx", data=IRIS_CSV)
    external.with_suffix(".onnx.data").unlink()
    assert onnx_ski.evaluate(tmp_path / "elsewhere/out.onnx", IRIS_CSV).metrics.accuracy > 0.95


def test_the_record_holds_no_path():
    record = [
        entry.value
        for entry in onnx_ski.inject(MLP, IRIS_RULES, data=IRIS_CSV).model.metadata_props
    ]
    assert json.loads(record[0])["rules_name"] == "iris.pl"
    assert str(ROOT) not in "".join(record)


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))


def test_a_full_disk_leaves_every_file_whole_and_no_new_one(external, tmp_path):
    onnx.save(
        dense((4, 2000, 3)),
        tmp_path / "wide.onnx",
        save_as_external_data=True,
        location="wide.data",
    )
    onnx_ski.inject(MLP, IRIS_RULES, tmp_path / "out.onnx")
    before = contents(tmp_path)
    for host in (external, tmp_path / "wide.onnx"):
        command = [
            sys.executable,
            "-B",
            "-m",
            "onnx_ski",
            "inject",
            host,
            IRIS_RULES,
            "-o",
            tmp_path / "out.onnx",
        ]
        done = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
        assert (done.returncode, "cannot write" in done.stderr) == (2, True), done.stderr
        assert contents(tmp_path) == before
        assert len(list(tmp_path.iterdir())) == len(before)


KILLED = """
import os, signal, sys
from onnx_ski.cli import main
syncs = iter(range(1, 9))
def fsync(descriptor, when=int(sys.argv.pop()), how=getattr(signal, sys.argv.pop())):
    if next(syncs) == when:
        os.kill(os.getpid(), how)
os.fsync = fsync
main()
"""


@pytest.mark.parametrize(
    ("how", "when"), [("SIGKILL", 1), ("SIGKILL", 2), ("SIGTERM", 2), ("SIGINT", 1)]
)
def test_a_kill_during_a_write_leaves_every_file_whole(external, tmp_path, how, when):
    onnx.save(
        dense((4, 64, 3)),
        tmp_path / "other.onnx",
        save_as_external_data=True,
        location="other.data",
    )
    onnx_ski.inject(external, IRIS_RULES, tmp_path / "out.onnx")
    before = contents(tmp_path)
    command = [
        sys.executable,
        "-c",
        KILLED,
        "inject",
        tmp_path / "other.onnx",
        IRIS_RULES,
        "-o",
        tmp_path / "out.onnx",
        how,
        str(when),
    ]
    assert subprocess.run(command, capture_output=True).returncode not in (0, 2)
    after = contents(tmp_path)
    assert {name: after[name] for name in before} == before
    assert how == "SIGKILL" or after == before


def with_record(change):
    model = onnx_ski.inject(MLP, IRIS_RULES).model
    model.metadata_props[0].value = change(model.metadata_props[0].value)
    return model.SerializeToString()


def pointing_at(location):
    model = onnx.load(EXPORTS / EXTERNAL, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = location
    return model.SerializeToString()


BAD_MODELS = {
    "not an ONNX model": lambda: b"\x89PNG\r\n\x1a\n" + bytes(range(256)),
    "empty": lambda: b"",
    "cut short": lambda: MLP.read_bytes()[:2000],
    "needs its weights file 'gone.data'": lambda: pointing_at("gone.data"),
    "outside its own folder": lambda: pointing_at("../secret.data"),
    "outside its own folder.": lambda: pointing_at(str(EXPORTS / f"{EXTERNAL}.data")),
    "'short.data' is cut short": lambda: pointing_at("short.data"),
    "is damaged": lambda: with_record(lambda text: text[:-20]),
    "is damaged.": lambda: with_record(lambda text: text.replace("iris.pl", "rose.pl")),
    "newer onnx-ski": lambda: with_record(lambda text: text.replace('"format":2', '"format":3')),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_exit_2_with_one_message_and_no_output(cli, tmp_path, cause):
    (tmp_path / "bad.onnx").write_bytes(BAD_MODELS[cause]())
    (tmp_path / "short.data").write_bytes(bytes(10))
    for command in (
        ["inject", "bad.onnx", IRIS_RULES],
        ["finetune", "bad.onnx", IRIS_CSV],
        ["predict", "bad.onnx", IRIS_CSV],
        ["inspect", "bad.onnx"],
        ["eject", "bad.onnx"],
    ):
        status, out, err = cli(*command)
        assert (status, out, err.count("error:")) == (2, "", 1)
        assert cause in err
    assert set(contents(tmp_path)) == {"bad.onnx", "short.data"}


def test_a_model_that_another_tool_rewrote_still_runs_but_cannot_be_ejected():
    model = onnx_ski.inject(MLP, IRIS_RULES, enforce=True).model
    for node in model.graph.node:
        node.name = ""
    assert onnx_ski.evaluate(model, IRIS_CSV).violations == 0
    with pytest.raises(ModelError, match="another tool has rewritten"):
        onnx_ski.eject(model)


def test_eject_says_so_when_the_hosts_weights_were_trained(cli):
    cli("inject", MLP, IRIS_RULES, "-o", "a.onnx")
    cli("finetune", "a.onnx", IRIS_CSV, "--train", "head", "-o", "b.onnx")
    status, out, err = cli("eject", "b.onnx", "-o", "c.onnx")
    assert (status, "not the original model" in err, "trained weights" in out) == (0, True, True)
    assert onnx.load("c.onnx").graph.node == onnx.load(MLP).graph.node
