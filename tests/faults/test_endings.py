"""However a process ends or forks, it neither hangs nor crashes, and leaves nothing behind."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from ascend_kv import Node


@contextmanager
def _busy(ending):
    """The process, once it has transferred something, and a ticket of its."""
    command = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        Path(__file__).with_name("busy.py"),
        ending,
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)

    def hear_interrupts():  # a shell's background jobs ignore them
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, bufsize=0, preexec_fn=hear_interrupts, **pipes) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()


def test_the_interpreter_exits_in_mid_transfer():
    with _busy("exit") as (process, _):
        assert (*process.communicate(timeout=60), process.returncode) == (b"", b"", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_ends_the_process_and_leaves_no_file_or_port(number):
    with _busy("signal") as (process, ticket):
        shared = [mapping.path for mapping in psutil.Process(process.pid).memory_maps()]
        assert any("memfd:ascend_kv" in path for path in shared)
        assert not any(path.startswith("/dev/shm") for path in shared)
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == -number
    assert errors.endswith(b"KeyboardInterrupt\n") if number == signal.SIGINT else not errors
    Node(port=ticket["port"]).close()


def test_a_forked_child_is_told_to_make_its_own_nodes_and_harms_nothing():
    with _busy("fork") as (process, _):
        output, errors = process.communicate(timeout=100)
    assert (process.returncode, errors) == (0, b"")
    refusal, status = output.decode().splitlines()
    assert "forked" in refusal
    assert status == "the child's status: 0"


def test_a_forked_child_does_not_keep_its_dead_parents_port():
    with _busy("orphan") as (process, ticket):
        assert process.stdout.readline() == b"forked\n"
        process.kill()
        process.wait()
        Node(port=ticket["port"]).close()
