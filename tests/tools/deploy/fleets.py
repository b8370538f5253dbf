"""The ready topologies, and fleets made from them that can run beside other tests."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from ascend_kv.base import net
from ascend_kv.errors import ConfigError
from ascend_kv.tools.deploy import output, written
from ascend_kv.tools.deploy.placement import load
from tests.support import PORTS_PER_PROCESS, eventually, process_number

READY = Path(__file__).parents[3] / "deploy"
TOPOLOGIES = sorted(READY.glob("*.yaml"))


def free_ports():
    """Returns topology fields that name free ports. deploy refuses the range that the kernel picks from."""
    firsts = range(8500, 14000, PORTS_PER_PROCESS)
    for first in (firsts[process_number()], *reversed(firsts)):
        with suppress(ConfigError):
            for port in range(first, first + 404):
                net.listen(["127.0.0.1"], [port])[0].close()
            return {"first_port": first, "proxy": {"port": first + 400, "register_port": first + 401}}
    raise AssertionError("no run of free ports")


def edited(name, folder, /, **fields):
    """Copies a ready topology with these top-level fields replaced, and returns the copy's path."""
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load((READY / path.name).read_text()) | fields, sort_keys=False))
    return path


def deployed(path):
    """Runs deploy on a topology, and returns the folder of scripts."""
    output.write(load(path), folder := written.default_folder(path))
    return folder


_RECORDER = f"""#!{sys.executable} -S
import json, os, sys, time
if sys.argv[1] == "supervise":
    supervisor = json.dumps([os.getpid(), *sys.argv[2:5]])
    os.execvpe(sys.argv[5], sys.argv[5:], dict(os.environ, SUPERVISOR=supervisor))
calls = os.environ["CALLS"]
with open(f"{{calls}}/{{os.getpid()}}", "w") as record:
    json.dump({{"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)}}, record)
os.rename(record.name, record.name + ".json")
time.sleep(300)
"""


@contextmanager
def running(script, processes, *arguments, **variables):
    """Runs a script with stand-ins for `vllm` and `ascend-kv`. Gives its process, and their calls."""
    with TemporaryDirectory() as folder:
        for program in (Path(folder, "vllm"), Path(folder, "ascend-kv")):
            program.write_text(_RECORDER)
            program.chmod(0o755)
        env = {"PATH": f"{folder}:{os.defpath}", "CALLS": folder, **variables}
        process = subprocess.Popen(["bash", script, *arguments], env=env, cwd=folder, start_new_session=True)
        try:
            assert eventually(lambda: len(list(Path(folder).glob("*.json"))) == processes, timeout_s=60)
            calls = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
            yield process, sorted(calls, key=lambda call: flag(call, "--port"))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def calls_of(script, processes, *arguments, **variables):
    with running(script, processes, *arguments, **variables) as (_, calls):
        return calls


def flag(call, name):
    return call["argv"][call["argv"].index(name) + 1]
