"""Two hosts with the docs' addresses, each a network namespace that reaches only the other."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tests.connector.processes import Program
from tests.support import eventually

from .pages import ROOT

ADDRESSES = "192.0.2.1", "192.0.2.2"


class Host:
    def __init__(self, stack, folder, prefix):
        self._stack, self.folder, self._numbers = stack, folder, count()
        holder = stack.enter_context(subprocess.Popen([*prefix, "--net", "sleep", "infinity"]))
        stack.callback(holder.kill)
        assert eventually(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        self.variables = {
            "PATH": os.pathsep.join(
                [str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
            "PYTHONPATH": str(ROOT),
            "HF_HUB_OFFLINE": "1",
            "no_proxy": "*",
        }

    def start(self, script):
        """Starts a shell script, which ends with the test."""
        log = self.folder / f"{self.pid}-{next(self._numbers)}.log"
        program = Program([*self.enter, "bash", "-ec", script], log, **self.variables)
        self._stack.callback(program.kill)
        return program

    def run(self, script):
        """Runs a shell script that must succeed, and returns what it printed."""
        return finish(self.start(script))

    def python(self, code, interpreter="python"):
        (self.folder / "block.py").write_text(code)
        return self.run(f"{interpreter} block.py")

    def serve(self, script, url):
        program = self.start(script)
        program.await_ready(lambda: self.answers(url))
        return program

    def answers(self, url):
        return (
            subprocess.run([*self.enter, "curl", "-sfm5", "--noproxy", "*", "-o/dev/null", url]).returncode
            == 0
        )

    def add_command(self, name, script):
        (path := self.folder / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)


def finish(program):
    assert program.wait() == 0, program.log.read_text()[-4000:]
    return program.log.read_text()


@contextmanager
def two_hosts(folder):
    """They share `folder`, as if each file had been copied to both."""
    with ExitStack() as stack:
        first = Host(stack, folder, ["unshare", "--map-root-user"])
        second = Host(stack, folder, [*first.enter, "unshare"])
        first.run(f"ip link add eth0 type veth peer name eth0 netns {second.pid}")
        for host, address in zip((first, second), ADDRESSES, strict=True):
            host.run(f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up")
        yield first, second
