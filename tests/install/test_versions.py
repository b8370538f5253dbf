"""The quick tests on the oldest and the newest of everything that is declared, with conda-forge's Python."""

import re
import shutil
import subprocess
from importlib.metadata import requires

import pytest

from tests.connector.environments import once, pip
from tests.docs.pages import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba"),
]

_TOOLS = "hypothesis jsonschema kubernetes-validate msgpack openai pillow psutil pytest-timeout pytest-xdist"
_BUILD_TOOLS = "pybind11", "setuptools>=77"  # for the release that tests/compat builds
_FLOORS = [
    f"{name}=={version}.*" if "." in version else f"{name}=={version}.0.*"
    for name, version in re.findall(
        r"^([\w-]+)>=([\d.]+)(?!.*dev)(?:;|$)", "\n".join(requires("ascend-kv")), re.M
    )
    if name != "torch"
]
ENDS = {
    "oldest": (["python=3.10", "pytorch=2.5.1=cpu*"], _FLOORS),
    "newest": (["python=3.13", "pytorch=*=cpu*"], ["transformers", "matplotlib"]),
}


def _build(end, folder):
    programs, packages = ENDS[end]
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "pip", *programs], check=True
    )
    pip(folder / "bin/python", "install", *packages, *_TOOLS.split(), *_BUILD_TOOLS)


@pytest.mark.parametrize("end", ENDS)
def test_the_quick_tests_pass(end, tmp_path):
    python = once(end, _build, (ENDS[end], _TOOLS, _BUILD_TOOLS)) / "bin/python"
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    pip(python, "install", "--editable", str(tmp_path), *ENDS[end][1])
    command = [python, "-m", "pytest", "-q", "--numprocesses=3", "--dist=worksteal", "--ignore=tests/native"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-20_000:]
