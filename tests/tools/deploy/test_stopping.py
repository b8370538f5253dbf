"""A pod's script under the real supervisor, as a container's first process."""

import os
import signal
import sys
from pathlib import Path

import psutil
import yaml

from ascend_kv.tools.deploy import manifests
from ascend_kv.tools.deploy.placement import load
from tests.connector.processes import ROOT, Program
from tests.support import eventually

from .fleets import edited

# A rank has work while its file PORT.busy exists. It notes each time it is asked, and how it ends.
_RANK = f"""#!{sys.executable}
import signal, sys
from pathlib import Path
from ascend_kv.discovery.supervision import Membership

port = sys.argv[sys.argv.index("--port") + 1]

def has_work():
    with open(f"{{port}}.asked", "a") as asked:
        asked.write(".")
    return Path(f"{{port}}.busy").exists()

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
membership = Membership(None, has_work)
Path(f"{{port}}.asked").touch()
signal.sigwait([signal.SIGTERM])
Path(f"{{port}}.stopped").touch()
"""


def test_no_rank_stops_while_a_sibling_has_work(tmp_path, closing):
    path = edited("cpu-2p2d", tmp_path, model="m", decode={"dp": 2}, drain_timeout_s=600)
    objects = yaml.safe_load_all(manifests.files(load(path))["kubernetes.yaml"])
    *_, script = (each["data"]["serve.sh"] for each in objects if each["kind"] == "ConfigMap")
    (tmp_path / "serve.sh").write_text(script)
    (tmp_path / "vllm").write_text(_RANK)
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "7201.busy").touch()
    container = Program(
        ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "bash", "serve.sh"],
        tmp_path / "log",
        PATH=os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.defpath]),
        PYTHONPATH=str(ROOT),
        HOST_IP="127.0.0.1",
    )
    closing.callback(container.kill)
    container.await_ready(lambda: len(list(tmp_path.glob("*.asked"))) == 2)

    (first,) = psutil.Process(container.pid).children()
    first.send_signal(signal.SIGTERM)
    assert eventually(lambda: len((tmp_path / "7200.asked").read_text()) > 10, timeout_s=60)
    assert not list(tmp_path.glob("*.stopped"))
    (tmp_path / "7201.busy").unlink()
    assert container.wait() == 0, container.log.read_text()
    assert len(list(tmp_path.glob("*.stopped"))) == 2
