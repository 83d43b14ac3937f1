"""Every command and snippet in the README and in docs/ runs, and prints what the page shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import onnx_ski
from tests.hosts import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def assert_shown(expected, output):
    """Each line is in the output. An ellipsis stands for anything, and spacing does not count."""
    for line in expected:
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("…"))
        assert any(re.search(pattern, " ".join(found.split())) for found in output.splitlines()), (
            f"{line!r} is not in:\n{output}"
        )


def run_line(cli, line):
    program, *arguments = shlex.split(line)
    if program == "onnx-ski":
        status, out, err = cli(*arguments)
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        loopback = "lo" if sys.platform == "linux" else "lo0"
        done = subprocess.run(
            [program, *arguments],
            capture_output=True,
            text=True,
            env=os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": loopback},
        )
        status, out, err = done.returncode, done.stdout, done.stderr
    assert status == 0, f"{line}\n{err}"
    return out


def run_shell(cli, text):
    """Installing and testing are left to .ci/run, and a benchmark only has its options checked."""
    output = ""
    for line in re.split(r" && |\n", text.strip()):
        if line.startswith("onnx-ski"):
            onnx_ski.examples()
            output = run_line(cli, line)
        elif line.startswith("python benchmarks/"):
            script = (ROOT / line.split()[1]).read_text(encoding="utf-8")
            assert all(f'"{option}"' in script for option in re.findall(r"--[\w-]+", line))
        else:
            assert line.startswith(("pip install", "pytest"))
    return output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, cli):
    blocks, names, output = (
        re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M),
        {},
        "",
    )
    assert blocks or page.name == "architecture.md"
    for language, text in blocks:
        if language == "prolog":
            assert not [
                found for found in onnx_ski.check(text).findings if found.fault != "conflict"
            ]
            if named := re.match(r"% (\S+\.pl)\n", text):
                Path(named[1]).write_text(text, encoding="utf-8")
        elif language == "console":
            for command, *expected in (
                part.splitlines() for part in re.split(r"^\$ ", text, flags=re.M)[1:]
            ):
                assert_shown(expected, run_line(cli, command))
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            output = run_shell(cli, text)
        else:
            assert language == "text"
            assert_shown(text.splitlines(), output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(
        r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_shows_the_bundled_loan_rules():
    shown = re.search(
        r"```prolog\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S
    )[1]
    assert shown in (ROOT / "rules/loan.pl").read_text(encoding="utf-8")
