"""The command line as people use and misuse it."""
# ruff: noqa: E501 (a case reads best on one line)

import argparse
import io
import os
import subprocess
import sys

import pytest
from rich.console import Console

from ascend_kv import cli
from ascend_kv.errors import ConfigError
from ascend_kv.tools.printing import print_table
from tests.tools.deploy.fleets import READY


def _options(parser):
    for action in parser._actions:
        yield parser.prog, action
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _options(command)


def test_every_option_has_help():
    assert [(name, action.dest) for name, action in _options(cli.make_parser()) if not action.help] == []


@pytest.mark.parametrize("width", [20, 60, 200])
def test_a_narrow_terminal_cuts_nothing(width):
    row = ["/models/a-folder/config.json", "datadist (emulated)", "0.000123", "1234567", "192.0.2.100:18000"]
    console = Console(width=width, file=io.StringIO())
    print_table(console, ["workload", "transport", "GB/s", "CPU s/GB", "host"], [row], numbers=3)
    printed = console.file.getvalue()
    assert set(row[2:]) <= set(printed.split())
    assert "".join(line.partition(" ")[0] for line in printed.partition("─\n")[2].splitlines()) == row[0]


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("bench W5 --tokens 2048 --tp 2", ["--tp", "--tokens"]),
        ("bench --devices 0 1 --datadist-mode listen --device-ips a b", ["--devices", "--datadist-mode", "--device-ips"]),
        ("bench --transport pool --api node --threads 2", ["--threads", "--api"]),
        ("bench llama-3-8b --tokens 9 --tp 2 --emulate --devices 0 1 --datadist-mode hixl", []),
        ("demo --devices 0 1", ["--devices"]),
        ("doctor --hccn-conf a --devices 0", ["--devices", "--hccn-conf"]),
        ("weights push 127.0.0.1:1 --version 1 --shared-folder a --transport tcp", ["--transport"]),
    ],
)  # fmt: skip
def test_an_option_that_does_not_apply_is_named(monkeypatch, caplog, command, unused):
    def stop(*_):
        raise ConfigError("the run itself is not the subject")

    for work in (
        "tools.bench.cases.plan",
        "cli.demo.Child",
        "tools.doctor.runner.run_checks",
        "weights.push.push",
    ):
        monkeypatch.setattr(f"ascend_kv.{work}", stop)
    assert cli.main(command.split()) == 2
    assert [message.split()[0] for message in caplog.messages] == unused


def _run(*arguments, **files):
    command = [sys.executable, "-m", "ascend_kv", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **files)


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(tmp_path, flags):
    reading, writing = os.pipe()
    os.close(reading)
    finished = _run("deploy", READY / "cpu-2p2d.yaml", "--output", tmp_path, *flags, stdout=writing)
    os.close(writing)
    assert (finished.returncode, finished.stderr) == (141, "")


@pytest.mark.parametrize("path", ["missing/file.svg", "/dev/null/file.svg", "n" * 300 + ".svg", "folder.svg"])
@pytest.mark.parametrize(
    "command",
    [
        "bench {}",
        "bench --trace {}",
        "bench W9 --plot {}",
        "deploy {}",
        "doctor {}",
        "status --secret-file {}",
        "weights push 127.0.0.1:1 --version 1 --folder {}",
    ],
)
def test_a_wrong_path_is_one_line_that_names_it(tmp_path, monkeypatch, capfd, command, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.svg").mkdir()
    assert cli.main(command.format(path).split()) in (1, 2)
    (line,) = capfd.readouterr().err.splitlines()
    assert path in line
