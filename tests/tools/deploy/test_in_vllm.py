"""Each ready topology's commands, read by the real vLLM that it targets."""

import json
import os
import subprocess
import sys

import pytest

from ascend_kv.tools.deploy.placement import load
from tests.ascend import releases
from tests.connector.environments import CURRENT, environment
from tests.connector.processes import variables_for
from tests.pipe.test_vllm_0_9_1 import python as python_0_9_1  # noqa: F401 (a fixture)

from .fleets import READY, TOPOLOGIES, calls_of, deployed, edited, flag

pytestmark = pytest.mark.engine

READER = "tests.tools.deploy.inside_vllm"
# From 0.35 the fleets have values that vLLM takes only with vllm-ascend loaded, such as an int8 cache.
ASCEND = releases.RELEASES["0.35"]
WITH_ASCEND = f"import runpy, tests.ascend.inside.preload; runpy.run_module({READER!r}, run_name='__main__')"


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "name", [pytest.param(p.stem, marks=[] if "cpu" in p.stem else pytest.mark.slow) for p in TOPOLOGIES]
)
def test_vllm_reads_every_command(request, tmp_path, name):
    placement = load(path := edited(name, tmp_path))
    topology, folder = placement.topology, deployed(path)
    engines = [
        (group, rank, call)
        for group in placement.groups
        for rank, call in zip(
            group.ranks, calls_of(folder / f"{group.name}.sh", len(group.ranks)), strict=True
        )
    ]
    program = ["-m", READER]
    if topology.release == ASCEND.vllm_ascend:
        folders = os.pathsep.join(map(str, [*releases.python_path(ASCEND), READY.parent]))
        python, variables = releases.python(), {"PYTHONPATH": folders, "HOME": str(tmp_path)}
        program = ["-c", WITH_ASCEND]
    elif not topology.uses_pipe:
        version = topology.release if topology.on_npus else CURRENT
        python, variables = environment(version).python, variables_for(version)
    elif sys.version_info < (3, 12):
        python, variables = request.getfixturevalue("python_0_9_1"), {"VLLM_PLUGINS": ""}
    else:
        pytest.skip("vllm-ascend 0.9.1 has no build for this Python")

    commands, results = tmp_path / "commands.json", tmp_path / "results.json"
    commands.write_text(json.dumps([call["argv"][1:] for *_, call in engines]))
    reader = [python, *program, commands, results]
    subprocess.run(reader, cwd=READY.parent, env=os.environ | variables | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert json.loads(results.read_text()) == [
        {
            "port": int(flag(call, "--port")),
            "workers": topology.sides[group.side].workers,
            "dcp": topology.sides[group.side].dcp,
            "rank": rank if topology.sides[group.side].dp > 1 else None,
            "produces": group.side == "prefill",
            "registered_port": int(flag(call, "--port")),
        }
        for group, rank, call in engines
    ]
