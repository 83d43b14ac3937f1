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
            assert line.startswith(("python3 -m venv", ". .venv/", "pip install", "pytest"))
    return output


def take_rules(text, rest_of_page):
    """A file that is named on its first line is tried by the commands after it."""
    if not (named := re.match(r"% (\S+\.pl)\n", text)):
        assert not onnx_ski.check(text).findings
        return
    assert named[1] in rest_of_page
    if named[1].startswith("rules/"):
        assert (ROOT / named[1]).read_text(encoding="utf-8").endswith(text[named.end() :])
    else:
        Path(named[1]).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, cli):
    source, names, output = page.read_text(encoding="utf-8"), {}, ""
    blocks = list(re.finditer(r"^```(\w*) ?(\S*)\n(.*?)^```", source, re.S | re.M))
    assert blocks or page.name == "architecture.md"
    for block in blocks:
        language, name, text = block.groups()
        if language == "prolog":
            take_rules(text, source[block.end() :])
        elif language == "csv":
            Path(name).write_text(text, encoding="utf-8")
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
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


def test_every_file_that_the_architecture_page_names_exists():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    starts = [
        f"{stage}/{name}"
        for stage, files in re.findall(r"^\| `(\w+)` \|.*\| (`.*\.py`) \|$", page, re.M)
        for name in re.findall(r"[\w.]+", files)
    ]
    named = [*starts, *re.findall(r"`(\w+/\w+\.py)`", page)]
    assert len(named) > len(starts) > 15
    assert not [n for n in named if not ((ROOT / n).exists() or (ROOT / "onnx_ski" / n).exists())]


def test_the_readme_shows_the_bundled_loan_rules():
    shown = re.search(
        r"```prolog\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S
    )[1]
    assert shown in (ROOT / "rules/loan.pl").read_text(encoding="utf-8")
