"""The command line's own promises: exit statuses, streams, default names and start-up cost."""

import contextlib
import json
import os
import pty
import shlex
import shutil
import subprocess
import sys

import pytest

import onnx_ski
from tests.hosts import IRIS_CLASSES, IRIS_CSV, IRIS_HEADER, IRIS_RULES, MLP


@pytest.fixture
def files(tmp_path):
    for source, name in ((MLP, "model.onnx"), (IRIS_RULES, "rules.pl"), (IRIS_CSV, "rows.csv")):
        shutil.copy(source, tmp_path / name)
    (tmp_path / "three.pl").write_text(":- features([A, B, C]).\nclass(0) :- A > 1.")
    (tmp_path / "two.pl").write_text(IRIS_HEADER + ":- classes([a, b]).\nclass(a).")
    return {path.name: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("arguments", [["--help"], ["inject", "--help"], ["predict", "--help"]])
def test_help_imports_no_heavy_library(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnx_ski", *arguments],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & {"onnx", "onnxruntime", "torch", "numpy", "pyarrow"}


def test_inject_ends_with_a_summary_and_writes_beside_its_input(cli, files, tmp_path):
    status, out, err = cli("inject", "model.onnx", "rules.pl", "--at", "hidden1")
    assert (status, err) == (0, "")
    for said in (
        "PetalWidth → input[3]",
        "hidden1 (/1/Relu_output_0)",
        "Nodes          5 → ",
        "full checker",
        "until they are trained",
    ):
        assert said in out
    assert out.endswith("onnx-ski finetune model.ski.onnx DATA\n")
    assert {path.name for path in tmp_path.iterdir()} - files.keys() == {"model.ski.onnx"}


def test_the_next_command_quotes_an_awkward_name(cli, files):
    name = "my model; $(touch x).onnx"
    out = cli("inject", "model.onnx", "rules.pl", "-o", name).out
    assert shlex.split(out.splitlines()[-1])[3] == name


def test_every_command_gives_json_and_leaves_its_inputs_alone(cli, files, tmp_path):
    for command, key in (
        ("inject model.onnx rules.pl", "binding"),
        ("finetune model.ski.onnx rows.csv --class-weights setosa=2", "training"),
        ("inspect model.ski.tuned.onnx", "patch"),
        ("constrain model.onnx rules.pl rows.csv --epochs 1", "training"),
        ("compile rules.pl", "nodes"),
        ("check rules.pl --data rows.csv", "confusion"),
        ("evaluate model.ski.tuned.onnx rows.csv --against model.onnx", "comparison"),
        ("eject model.ski.tuned.onnx", "is_original"),
    ):
        assert cli(*command.split()).status == 0
        assert json.loads(cli(*command.split(), "--json").out)[key]
    assert len(json.loads(cli("predict", "rules.fuzzy.onnx", "rows.csv", "--json").out)) == 150
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("inject rules.pl model.onnx", "Are the arguments swapped?"),
        ("inject model.onnx model.onnx", "Are the arguments swapped?"),
        ("predict rows.csv model.onnx", "Are the arguments swapped?"),
        ("constrain model.onnx rows.csv rules.pl", "Are the arguments swapped?"),
        ("inject missing.onnx rules.pl", "cannot read missing.onnx"),
        ("inject model.onnx missing.pl", "cannot read missing.pl"),
        ("predict model.onnx missing.csv -o out.csv", "cannot read missing.csv"),
        (
            "inject model.onnx three.pl",
            "the features fill 3 columns, but the model takes input (4)",
        ),
        ("inject model.onnx two.pl", "2 classes (a, b), but the model has 3"),
        ("inject model.onnx rules.pl --features A,B,C,D", "differ from --features"),
        ("inject model.onnx rules.pl --task binary", "does not fit"),
        ("inject model.onnx rules.pl -o rules.pl", "is an input of this command"),
        ("inject model.onnx rules.pl -o nowhere/out.onnx", "there is no folder nowhere"),
        ("predict model.onnx rows.csv -o rows.csv", "is an input of this command"),
        ("evaluate model.onnx rows.csv", "unknown label 'setosa'"),
        (
            "evaluate model.onnx rows.csv --rules rules.pl --report model.onnx",
            "is an input of this command",
        ),
        ("finetune model.onnx rows.csv --train all --epochs 0", "--epochs must be above zero"),
        ("eject model.onnx", "no injected rules"),
        ("predict model.onnx rows.csv --explain", "no injected rules"),
    ],
)
def test_bad_input_is_exit_2_with_one_message_and_nothing_written(
    cli, files, tmp_path, command, says
):
    status, out, err = cli(*command.split())
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert says in err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_training_shows_a_progress_bar_on_a_terminal(files, tmp_path):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "onnx_ski", "inject", "model.onnx", "rules.pl", "--data=rows.csv"],
        cwd=tmp_path,
        stderr=terminal,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    # A terminal holds only a few frames, and on Linux its end is an error.
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as frames:
        while frame := frames.read(4096):
            shown += frame
    assert process.wait() == 0
    assert b"loss" in shown


def test_examples_never_overwrite_a_changed_file(cli, tmp_path):
    assert cli("examples").status == cli("examples").status == 0
    (tmp_path / "rules/loan.pl").write_text("mine")
    assert (cli("examples").status, (tmp_path / "rules/loan.pl").read_text()) == (2, "mine")


def test_a_misspelt_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="clases"):
        onnx_ski.inject(MLP, IRIS_RULES, clases="a,b,c")


def test_redirected_output_is_utf_8_whatever_the_code_page(files, tmp_path):
    rules = "% Ирисы\n" + IRIS_HEADER + "never(0) :- PetalWidth > 2.\n"
    onnx_ski.inject(MLP, rules, tmp_path / "patched.onnx")
    done = subprocess.run(
        [sys.executable, "-m", "onnx_ski", "rules", tmp_path / "patched.onnx"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.stdout.decode().splitlines() == rules.splitlines()


def test_a_command_that_reads_its_data_twice_says_each_thing_once(cli, files, tmp_path):
    (tmp_path / "bare.pl").write_text("class(setosa) :- PetalWidth < 0.7.")
    err = cli("check", "bare.pl", "--data", "rows.csv").err
    assert err == "Taking column 'Species' as the label.\n"


def test_check_counts_a_clause_on_the_models_scores_only_with_the_model(cli, files, tmp_path):
    rules = "never(0) :- PetalWidth > 1.\nnever(1) :- confidence > 0.\n"
    (tmp_path / "sure.pl").write_text(IRIS_HEADER + IRIS_CLASSES + rules)
    counts = [
        [clause["holds"] for clause in json.loads(found.out)["clauses"]]
        for more in ([], ["--model", "model.onnx"])
        for found in [cli("check", "sure.pl", "--data", "rows.csv", "--json", *more)]
    ]
    assert counts == [[93], [93, 150]]
