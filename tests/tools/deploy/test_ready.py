"""What is checked in under deploy/."""

import os

import pytest

from ascend_kv.tools.deploy import output, written
from ascend_kv.tools.deploy.placement import load

from .fleets import TOPOLOGIES


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=lambda path: path.stem)
def test_the_output_is_what_deploy_writes(topology):
    files = [path for path in written.default_folder(topology).iterdir() if path.name != "secret"]
    advice = f"run `ascend-kv deploy deploy/{topology.name} --repack`"
    assert {path.name: path.read_text() for path in files} == output.files(load(topology, {})), advice
    assert all(os.access(path, os.X_OK) for path in files if path.suffix == ".sh")
