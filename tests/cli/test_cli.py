import json
import re
import subprocess
import sys

import pytest

from ascend_kv import KVError
from ascend_kv.tools.bench import workloads
from ascend_kv.tools.bench.backends import NodeBackend
from ascend_kv.tools.bench.harness import measure
from ascend_kv.transports.datadist import profiles
from tests.rigs import CANN_MODES

MIB = 1 << 20
slow = pytest.mark.slow


def cli(*arguments, status=0, launcher=(sys.executable,), never=None):
    finished = subprocess.run(
        [*launcher, "-m", "ascend_kv", *map(str, arguments)], capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stderr
    assert not (never and never in finished.stderr)
    return json.loads(finished.stdout) if "--json" in arguments else finished.stdout


def test_bench_prints_a_table_that_explains_itself_in_60_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    printed = cli("bench", "w5", "--pulls", 5)
    assert max(map(len, printed.splitlines())) <= 60
    assert len(re.findall(r"^W5 .* 4KiB +4KiB( +[\d.]+){4}$", printed, re.MULTILINE)) == 3
    assert all(f"\n{word}:" in printed for word in ("W5", "local", "local, empty()", "tcp", "block"))


def test_bench_takes_a_models_config(tmp_path):
    model = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 512}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": model}))
    report = cli("bench", tmp_path, "--tokens", 200, "--tp", 2, "--transport", "tcp", "--pulls", 3, "--json")
    (result,) = report["results"]
    assert (report["format_version"], result["bytes"], result["pulls"]) == (1, 2 * 2 * 256 * 2 * 64 * 2, 3)
    assert result["gb_per_s"] > 0


def test_an_emulated_bench_shows_no_speed():
    report = cli("bench", "--emulate", "W5", "--json")
    (result,) = report["results"]
    assert report["emulated"]
    assert "emulated" in result["transport"]
    assert (result["npu"], result["cann"], result["mode"]) == ("Ascend910B (emulated)", "9.1", "listen")
    assert [result[key] for key in ("gb_per_s", "p50_ms", "p99_ms", "cpu_s_per_gb")] == [None] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "W9"], "'W9' is not one of W1"),
        (["bench", "W5", "--transport", "datadist"], "install the CANN toolkit"),
        (["bench", "--emulate", "--write-profile", "link.json"], "needs a real link"),
        (["bench", "--emulate", "8.2", "W5"], "datadist needs CANN 8.5"),
        (["bench", "llama-3-8b", "--tokens", "99999999"], "GiB of memory on this host"),
        (["demo", "--transport", "pool"], "--device-ips"),
    ],
)
def test_a_mistake_is_one_json_error(arguments, cause):
    assert cause in cli(*arguments, "--json", status=2)["error"]


@slow
def test_bench_writes_a_profile_that_a_node_reads(tmp_path):
    report = cli(
        "bench", "--transport", "tcp", "--pulls", 1, "--write-profile", tmp_path / "link.json", "--json"
    )
    measured = [round(result["gb_per_s"], 3) for result in report["results"]]
    assert list(profiles.load(str(tmp_path / "link.json")).gb_per_s) == measured


class _Careless(NodeBackend):
    def pull(self, offered, blocks):
        super().pull(offered, blocks)
        self._node._agent.store.caches.tensors[-1][blocks[-1], -1] ^= 1


def test_bench_notices_one_wrong_bit():
    with pytest.raises(KVError, match="wrong bytes arrived in cache 1"):
        measure(_Careless("careless"), workloads.Workload("two", (64, 2 * MIB), blocks=4, pulled=2), pulls=1)


def _on_the_emulator(cann, *arguments):
    return pytest.param(
        [*arguments, "--emulate", cann], marks=[] if cann == "9.1" and "hixl" not in arguments else slow
    )


@pytest.mark.engine
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "route",
    [
        ["local"],
        ["tcp"],
        *(_on_the_emulator(cann, "pool") for cann in ("8.2", "8.5", "9.0", "9.1")),
        *(_on_the_emulator(cann, "datadist", "--datadist-mode", mode) for cann, mode in CANN_MODES),
    ],
    ids=" ".join,
)
def test_the_demo_gives_a_single_processes_tokens(route):
    report = cli("demo", "--max-tokens", 12, "--json", "--transport", *route, never="past_key_values")
    assert report["tokens"] == report["single_process_tokens"]
    assert len(report["tokens"]) == 12
    assert report["bytes"] == report["prompt_tokens"] * 30 * 2 * 3 * 64 * 4


@pytest.mark.engine
@pytest.mark.timeout(600)
def test_damaged_kv_changes_the_demos_tokens():
    assert "DIFFER" in cli("demo", "--max-tokens", 12, "--damage", status=1)
