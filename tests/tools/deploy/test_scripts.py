"""The generated scripts under real bash, and the folder that holds them."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from ascend_kv.errors import ConfigError
from tests.cli.test_cli import cli

from .fleets import READY, calls_of, deployed, edited, flag, running

AWKWARD = "a b'c\"d $HOME $(echo run) `echo run` \\ * ; # }} ü\n{1..3} !"


def test_each_rank_gets_its_own_port_devices_and_number(tmp_path):
    calls = calls_of(deployed(edited("qwen3-235b-a3", tmp_path)) / "decode-0-1.sh", 4, "--seed", "a b")
    assert [flag(call, "--data-parallel-rank") for call in calls] == ["4", "5", "6", "7"]
    assert [call["env"]["ASCEND_RT_VISIBLE_DEVICES"] for call in calls] == [
        "0,1,2,3",
        "4,5,6,7",
        "8,9,10,11",
        "12,13,14,15",
    ]
    for port, call in enumerate(calls, 7200):
        transfer = json.loads(flag(call, "--kv-transfer-config"))
        assert int(flag(call, "--port")) == transfer["kv_connector_extra_config"]["http_port"] == port
        assert flag(call, "--host") == call["env"]["VLLM_HOST_IP"] == call["env"]["HCCL_IF_IP"] == "192.0.2.3"
        assert (transfer["kv_role"], flag(call, "--data-parallel-address")) == ("kv_consumer", "192.0.2.2")
        assert (call["env"]["HCCL_BUFFSIZE"], call["argv"][-2:]) == ("1024", ["--seed", "a b"])


def test_topology_values_stay_text(tmp_path):
    model = AWKWARD.replace("\n", "")
    args = {"one": AWKWARD, "two": [AWKWARD, "b"], "json": {AWKWARD: AWKWARD}, "minus": "--port"}
    fields = {"args": args, "env": {"ODD": AWKWARD}, "connector": {"link_profile": AWKWARD}}
    (call,) = calls_of(deployed(edited("cpu-2p2d", tmp_path, model=model, **fields)) / "decode-0.sh", 1)
    assert call["argv"][:2] == ["serve", model]
    assert flag(call, "--one") == flag(call, "--two") == call["env"]["ODD"] == AWKWARD
    assert json.loads(flag(call, "--json")) == {AWKWARD: AWKWARD}
    assert "--minus=--port" in call["argv"]
    assert (
        json.loads(flag(call, "--kv-transfer-config"))["kv_connector_extra_config"]["link_profile"] == AWKWARD
    )


@pytest.mark.parametrize("before", [{}, {"LD_LIBRARY_PATH": "/cann lib"}])
def test_a_search_path_is_extended(tmp_path, before):
    side = {"prepend_path": {"LD_LIBRARY_PATH": ["/a", AWKWARD]}}
    path = edited("cpu-2p2d", tmp_path, prepend_path={"LD_LIBRARY_PATH": "/usr/local/lib"}, decode=side)
    (call,) = calls_of(deployed(path) / "decode-0.sh", 1, **before)
    assert call["env"]["LD_LIBRARY_PATH"] == ":".join(["/a", AWKWARD, "/usr/local/lib", *before.values()])


@pytest.mark.parametrize("script", ["proxy.sh", "prefill-0.sh"])
def test_a_lone_process_takes_the_scripts_place_and_has_the_secret(tmp_path, script):
    folder = deployed(edited("cpu-2p2d", tmp_path))
    with running(folder / script, 1) as (process, (call,)):
        assert call["pid"] == process.pid
    assert call["env"]["ASCEND_KV_SECRET_FILE"] == str(folder / "secret")
    assert (folder / "secret").read_text().strip() not in json.dumps(call)


@pytest.mark.parametrize("victim", ["script", "rank"])
def test_a_groups_ranks_end_together(tmp_path, victim):
    with running(deployed(edited("qwen3-235b-a3", tmp_path)) / "decode-0-0.sh", 4) as (process, calls):
        os.kill(*((process.pid, signal.SIGTERM) if victim == "script" else (calls[2]["pid"], signal.SIGKILL)))
        assert (process.wait(30) == 0) == (victim == "script")
        assert not [call for call in calls if psutil.pid_exists(call["pid"])]


@pytest.mark.parametrize(("decode", "ranks"), [({}, 1), ({"dp": 3}, 3)])
def test_one_supervisor_takes_the_scripts_place_and_has_all_its_ranks(tmp_path, decode, ranks):
    path = edited("cpu-2p2d", tmp_path, decode=decode, drain_timeout_s=7.5, args={"odd": AWKWARD})
    with running(deployed(path) / "decode-0.sh", ranks, AWKWARD) as (process, calls):
        for call in calls:
            assert json.loads(call["env"]["SUPERVISOR"]) == [process.pid, "--timeout", "7.5", "--"]
            assert flag(call, "--odd") == call["argv"][-1] == AWKWARD


@pytest.mark.parametrize(
    ("proxy", "proxy_ip"),
    [
        ({"replicas": 1}, "127.0.0.1"),
        ({"replicas": 2}, "127.0.0.1:8001,127.0.0.1:8003"),
        ({"hosts": "127.0.0.2, 127.0.0.3, 127.0.0.2"}, "127.0.0.2:8001,127.0.0.3:8001,127.0.0.2:8003"),
    ],
)
def test_engines_register_with_every_proxy(tmp_path, proxy, proxy_ip):
    folder = deployed(edited("cpu-2p2d", tmp_path, proxy=proxy))
    proxies = [calls_of(script, 1)[0] for script in folder.glob("proxy*.sh")]
    (engine,) = calls_of(folder / "decode-0.sh", 1)
    extra = json.loads(flag(engine, "--kv-transfer-config"))["kv_connector_extra_config"]
    assert (extra["proxy_ip"], extra["proxy_port"]) == (proxy_ip, 8001)
    assert {f"{flag(call, '--host')}:{flag(call, '--register-port')}" for call in proxies} == {
        entry if ":" in entry else f"{entry}:8001" for entry in proxy_ip.split(",")
    }


def test_every_proxy_gets_the_topologys_flags(tmp_path):
    proxy = {"replicas": 2, "skip_prefill": "Auto", "shutdown_timeout_s": 90}
    folder = deployed(edited("cpu-2p2d", tmp_path, proxy=proxy))
    for script, port in ("proxy.sh", "8000"), ("proxy-1.sh", "8002"):
        (call,) = calls_of(folder / script, 1)
        assert [flag(call, f"--{name}") for name in ("port", "skip-prefill", "shutdown-timeout")] == [
            port,
            "auto",
            "90",
        ]


def test_a_script_does_not_start_without_its_secret(tmp_path):
    folder = deployed(edited("cpu-2p2d", tmp_path))
    (folder / "secret").unlink()
    refused = subprocess.run([folder / "proxy.sh"], env={"PATH": os.defpath}, capture_output=True, text=True)
    assert (refused.returncode, "every host needs a copy" in refused.stderr) == (2, True)
    (call,) = calls_of(folder / "proxy.sh", 1, ASCEND_KV_SECRET="from elsewhere")
    assert "ASCEND_KV_SECRET_FILE" not in call["env"]


def test_the_secret_is_private_random_kept_and_nowhere_else(tmp_path):
    path = edited("qwen-1p1d-a2", tmp_path)
    printed = cli("deploy", path)
    secret = (tmp_path / path.stem / "secret").read_text()
    folder = deployed(path)
    assert ((folder / "secret").read_text(), (folder / "secret").stat().st_mode & 0o777) == (secret, 0o600)
    assert secret != (deployed(edited("cpu-2p2d", tmp_path)) / "secret").read_text()
    assert [file.name for file in folder.iterdir() if secret.strip() in file.read_text()] == ["secret"]
    assert secret.strip() not in printed
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    subprocess.run(["git", "check-ignore", "--quiet", "secret"], cwd=folder, check=True)


def test_the_secret_can_be_turned_off(tmp_path):
    folder = deployed(edited("qwen-1p1d-a2", tmp_path, secret=False))
    assert not [
        file
        for file in folder.iterdir()
        if file.name != ".gitignore" and "secret" in file.read_text().lower()
    ]
    assert not (folder / "secret").exists()


def test_only_our_own_files_are_replaced_or_removed(tmp_path):
    folder = deployed(edited("cpu-2p2d", tmp_path))
    (folder / "mine.sh").write_text((folder / "prefill-1.sh").read_text())
    deployed(edited("cpu-2p2d", tmp_path, prefill={"instances": 1}))
    assert [(folder / name).exists() for name in ("mine.sh", "prefill-1.sh")] == [True, False]

    (folder / "proxy.sh").write_text("mine")
    with pytest.raises(ConfigError, match=r"did not write .*proxy\.sh"):
        deployed(edited("cpu-2p2d", tmp_path))
    assert (folder / "proxy.sh").read_text() == "mine"
    assert not (folder / "prefill-1.sh").exists()


def test_the_command_reports_in_json(tmp_path):
    report = cli("deploy", READY / "pipe-v0-a2.yaml", "--output", tmp_path, "--json")
    assert sorted(report["files"]) == sorted(path.name for path in tmp_path.iterdir())
    assert report["scripts"][2] == {
        "script": "decode-0.sh",
        "host": "192.0.2.2",
        "devices": [0, 1],
        "ports": [7200],
        "status": "new",
        "moved_from": None,
    }
    assert "No such file" in cli("deploy", tmp_path / "none.yaml", "--json", status=2)["error"]
