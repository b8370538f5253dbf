"""`ascend-kv supervise` around stand-ins. tests/connector/test_stopping.py has it around vLLM."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest

from ascend_kv import AscendPipe
from ascend_kv.discovery import supervision
from tests.pipe.pipes import make_config
from tests.support import eventually, free_port

SUPERVISE = [sys.executable, "-m", "ascend_kv", "supervise"]
ENGINE = [sys.executable, "-m", "tests.cli.supervised"]
TERMINATED = 128 + signal.SIGTERM


@pytest.fixture
def supervise(tmp_path, closing):
    """Starts a supervisor in a group of its own, as a shell does. Gives it, and the command's first line."""

    def start(*words):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        process = subprocess.Popen(
            [*SUPERVISE, *words], cwd=tmp_path, env=env, stdout=subprocess.PIPE, start_new_session=True
        )
        closing.enter_context(process)
        closing.callback(process.kill)
        return process, process.stdout.readline().decode().strip()

    (tmp_path / "work").touch()
    return start


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def test_it_passes_on_the_arguments_and_the_status_without_importing_torch():
    command = ["--json", "--", "sh", "-c", 'echo "$@"; exit 3', "sh", "--emulate", "--", "--json"]
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    finished = subprocess.run([*SUPERVISE, *command], env=env, capture_output=True, text=True)
    assert (finished.returncode, json.loads(finished.stdout)["exit_status"]) == (3, 3)
    assert "--emulate -- --json" in finished.stderr.splitlines()
    assert " torch\n" not in finished.stderr


@pytest.mark.slow
def test_a_missing_command_is_one_line():
    finished = subprocess.run([*SUPERVISE, "--", "./missing"], capture_output=True, text=True)
    assert finished.returncode == 2
    assert finished.stderr == "ascend-kv: cannot run ./missing: No such file or directory\n"


def test_ctrl_c_stops_the_engine_once_its_work_is_done(supervise, tmp_path):
    process, worker = supervise("--", *ENGINE)
    os.killpg(process.pid, signal.SIGINT)
    assert eventually((tmp_path / "asked").exists)
    assert not eventually(lambda: process.poll() is not None or has_ended(worker), timeout_s=1)
    (tmp_path / "work").unlink()
    assert process.wait(60) == TERMINATED
    assert eventually(lambda: has_ended(worker))


def test_the_timeout_ends_the_wait(supervise):
    process, _ = supervise("--timeout", "1", "--", *ENGINE)
    process.terminate()
    assert process.wait(60) == TERMINATED


def test_a_second_signal_ends_the_wait(supervise):
    process, _ = supervise("--", *ENGINE)
    assert eventually(lambda: process.terminate() or process.poll() is not None, timeout_s=60)


def test_an_engine_that_has_not_started_is_stopped_at_once(supervise):
    process, _ = supervise("--", "sh", "-c", "echo; exec sleep 600")
    process.terminate()
    assert process.wait(60) == TERMINATED


@pytest.mark.slow
def test_a_dead_engine_is_not_waited_for(supervise, tmp_path):
    process, worker = supervise("--", "sh", "-c", '"$@" & exec sleep 600', "sh", *ENGINE)
    process.terminate()
    assert eventually((tmp_path / "asked").exists)
    psutil.Process(int(worker)).parent().kill()
    assert process.wait(60) == TERMINATED


def test_sigkill_leaves_no_orphan(supervise):
    process, _ = supervise("--", "sh", "-c", "sleep 600 & echo; wait")
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert len(descendants) == 3
    assert eventually(lambda: all(has_ended(each.pid) for each in descendants))


def test_a_pipe_is_busy_with_its_servers_requests_and_its_unread_tensors(tmp_path, closing, monkeypatch):
    def ask():
        rank.sendall(supervision.DRAIN)
        return rank.recv(1)

    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=closing.enter_context(server).serve_forever, args=[0.01]).start()
    closing.callback(server.shutdown)
    supervisor = closing.enter_context(socket.socket(socket.AF_UNIX))
    supervisor.bind("")  # any abstract name
    supervisor.listen()
    monkeypatch.setenv(supervision.SOCKET_VARIABLE, supervisor.getsockname()[1:].decode())
    config = make_config("kv_both", free_port(), http_port=server.server_port)
    pipe = closing.enter_context(AscendPipe(0, 0, config))
    rank = closing.enter_context(supervisor.accept()[0])

    for running, answer in [(1.0, supervision.BUSY), (0.0, supervision.IDLE)]:
        (tmp_path / "metrics").write_text(f'vllm:num_requests_running{{model_name="m"}} {running}\n')
        assert ask() == answer
    pipe.send_tensor(None)
    assert ask() == supervision.BUSY
    pipe.recv_tensor()
    assert eventually(lambda: ask() == supervision.IDLE)
