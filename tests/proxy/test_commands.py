"""`ascend-kv status`, and how `ascend-kv proxy` starts."""

import json
import subprocess
import sys
from contextlib import closing as closed

import psutil
import pytest

from ascend_kv.base import config
from ascend_kv.base.settings import Settings
from ascend_kv.cli import main
from ascend_kv.control.endpoint import Caller
from ascend_kv.leases.client import LeaseClient
from ascend_kv.leases.ticket import Ticket
from tests.support import free_port

from .proxies import COMPLETE


def test_status_shows_instances_links_and_holders(own_proxy, fleet, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    proxy = own_proxy(secret="hush")
    p, d = fleet("PD", at=proxy)
    for _ in range(2):
        proxy.fetch(COMPLETE, {"prompt": "a"})
    assert main(["status", proxy.url]) == 2
    assert "needs its secret" in capsys.readouterr().err

    (tmp_path / "secret").write_text("hush\n")
    status = ["status", proxy.url, "--secret-file", str(tmp_path / "secret")]
    with closed(Caller(config.parse(Settings, {"secret": "hush"}))) as reader:
        LeaseClient(reader).claim(Ticket.parse(p.leases[0].ticket, b"hush")).result()
        assert main([*status, "--json"]) == 0
        printed = capsys.readouterr().out
        assert main(status) == 0
    for_p, for_d = json.loads(printed)["instances"]
    assert [(each["role"], each["address"]) for each in (for_p, for_d)] == [
        ("P", p.address),
        ("D", d.address),
    ]
    (lease_server,) = for_p["books"]
    assert [(lease["state"], lease["blocks"]) for lease in lease_server["leases"]] == [
        ("claimed", 3),
        ("unclaimed", 3),
    ]
    (link,), (holder,) = lease_server["links"], lease_server["leases"][0]["holders"]
    assert (link["name"], link["claims"]) == (holder["name"], 1)
    table = capsys.readouterr().out
    assert all(
        part in table for part in (d.address, f"{holder['name']} for ", "nobody (unclaimed)", "Ready.")
    )
    assert p.leases[0].ticket["id"] not in printed + table


def test_status_fails_without_a_pair_and_names_a_lease_server_that_is_gone(proxy, fleet, capsys):
    (p,) = fleet("P")
    p.endpoint.close()
    p.endpoint = None
    assert main(["status", proxy.url]) == 1
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("NOT ready", f"The leases of {p.address} are unknown"))


def test_status_says_when_there_is_no_proxy(engine, capsys):
    assert main(["status", f"127.0.0.1:{free_port()}", "--json"]) == 1
    assert "cannot reach the proxy" in json.loads(capsys.readouterr().out)["error"]
    assert main(["status", engine("D").address]) == 1
    assert "does not answer as an ascend-kv proxy" in capsys.readouterr().err


def test_the_proxy_runs_without_torch(proxy):
    assert not [
        each.path for each in psutil.Process(proxy.process.pid).memory_maps() if "libtorch" in each.path
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prefill 127.0.0.1:1", "no pair could ever serve"),
        ("--register-port 0 --port {taken}", "cannot listen at 127.0.0.1:{taken}"),
        ("--register-port 0 --port 0 --secret-file {missing}", "cannot read the secret file"),
        ("--prefill ftp://127.0.0.1", "expected a URL"),
    ],
)
def test_a_bad_start_names_its_cause(proxy, tmp_path, flags, message):
    values = {"taken": proxy.port, "missing": tmp_path / "missing"}
    command = [sys.executable, "-m", "ascend_kv", "proxy", *flags.format(**values).split()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, message.format(**values) in ended.stderr) == (2, True), ended.stderr


@pytest.mark.parametrize("secret", ["", "hush"])
def test_an_open_proxy_off_loopback_warns_once(secret):
    """Runs in its own network namespace, where the wildcard address exposes nothing."""
    own_network = ["unshare", "--map-root-user", "--net", "env", f"ASCEND_KV_SECRET={secret}"]
    flags = "--host 0.0.0.0 --port 0 --register-port 0"
    command = [*own_network, sys.executable, "-m", "ascend_kv", "proxy", *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = ""
        while "listening for HTTP" not in log and (line := process.stderr.readline()):
            log += line
        process.terminate()
    if log.startswith("unshare"):
        pytest.skip(log)
    assert (log.count("without a secret"), process.returncode) == (0 if secret else 1, 0)
