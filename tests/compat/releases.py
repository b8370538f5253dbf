"""Earlier releases of ascend_kv, built from this repository's history, and processes that run them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from tests.connector import processes
from tests.connector.environments import once, pip

RELEASES = ("c15d4b2",)
TODAY = "today"
BOTH_WAYS = [pair for release in RELEASES for pair in ((release, TODAY), (TODAY, release))]


def folder_of(release: str) -> Path:
    """The folder that, on PYTHONPATH, gives that release's `ascend_kv`."""
    if release == TODAY:
        return processes.ROOT
    if subprocess.run(["git", "cat-file", "-e", release], cwd=processes.ROOT, capture_output=True).returncode:
        pytest.skip(f"this checkout lacks the commit {release}; fetch the whole history")
    return once(f"ascend_kv-{release}", lambda _, folder: _build(release, folder))


def _build(release: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.check_output(["git", "archive", release], cwd=processes.ROOT)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        pip(sys.executable, "install", "--no-deps", "--no-build-isolation", "--target", str(folder), source)


class Nursery(processes.Nursery):
    """Builds the objects of `peers` under one release, which is its `version`."""

    package = __package__

    def _start(self, arguments: Sequence[str]) -> processes.Program:
        path = os.pathsep.join(map(str, [folder_of(self.version), processes.ROOT]))
        return processes.Program([sys.executable, "-m", *arguments], self.log, PYTHONPATH=path)
