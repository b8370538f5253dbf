"""`ascend-kv bench` in topologies, by itself and under torchrun."""

import json
import subprocess
from itertools import product

import pytest

from ascend_kv import KVError
from ascend_kv.tools.bench import drivers, launch, workloads
from ascend_kv.tools.bench.job import Job, TransportChoice
from ascend_kv.tools.bench.topology import Topology
from tests.cli.test_cli import cli
from tests.support import OWN_NETWORK, TORCHRUN, free_port

slow = pytest.mark.slow

TOKEN_BYTES = 2 * 2 * 4 * 64 * 2


@pytest.fixture
def model(tmp_path):
    fields = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return tmp_path


def torchrun(ranks, *arguments, **expected):
    return cli(
        "bench", *arguments, launcher=[*OWN_NETWORK, *TORCHRUN, f"--nproc-per-node={ranks}"], **expected
    )


def pairs(result, field="name"):
    return [(pair["decode"][field], pair["prefill"][field]) for pair in result["pairs"]]


@pytest.mark.slow
def test_unequal_tp_by_node_and_by_pipe(model):
    flags = "--topology 1p2d --prefill-tp 2 --decode-tp 4 --concurrency 2 --pulls 3 --api node --api pipe"
    report = cli("bench", model, *flags.split(), "--tokens", 256, "--transport", "tcp", "--json")
    assert [result["api"] for result in report["results"]] == ["node", "pipe"]
    assert report["settings"]["concurrency"] == 2
    assert report["machine"]["memory_bytes"] > 0
    assert {"ascend-kv", "torch", "python", "linux"} <= report["versions"].keys()
    for result in report["results"]:
        assert pairs(result) == [(f"D{d}.{rank}", f"P0.{rank // 2}") for d in range(2) for rank in range(4)]
        assert (result["pulls"], result["bytes"]) == (6, 256 * TOKEN_BYTES)
        assert 0 < result["fairness"] <= 1
        assert 0 < result["p50_ms"] <= result["p99_ms"]


@pytest.mark.slow
def test_a_trace_moves_only_what_prefix_hits_leave(model):
    lines = [(1000, [1, 2]), (5000, [1, 2, *range(10, 18)]), (1000, [1, 2]), (7, [3])]
    trace = model / "trace.jsonl"
    trace.write_text("".join(json.dumps({"input_length": n, "hash_ids": ids}) + "\n" for n, ids in lines))
    report = cli("bench", model, "--trace", trace, "--prefill-tp", 2, "--transport", "local", "--json")
    for result in report["results"]:
        assert (result["pulls"], result["trace"]) == (3, {"requests": 4, "hit_rate": pytest.approx(16 / 57)})
        assert sum(pair["total_bytes"] for pair in result["pairs"]) == (8 + 32 + 1) * 128 * TOKEN_BYTES


@pytest.mark.slow
def test_plots(model):
    shared = ["bench", model, "--transport", "tcp", "--pulls", 1, "--plot"]
    assert "D1: rank 2, cpu" in cli(*shared, model / "a.svg", "--topology", "1p1d", "--topology", "1p2d")
    assert all(word in (model / "a.svg").read_text() for word in ("1P1D", "1P2D", "tcp", "GB/s"))
    cli(*shared, model / "b.svg")
    assert all(word in (model / "b.svg").read_text() for word in ("64K", "segment", "tcp"))


@pytest.mark.slow
def test_emulated_devices_under_torchrun(model):
    flags = "--transport datadist --transport pool --emulate --devices 5 3 --json"
    report = torchrun(2, model, *flags.split())
    assert [pairs(result, "device") for result in report["results"]] == [[("npu:3", "npu:5")]] * 2
    for result in report["results"]:
        assert (result["gb_per_s"], result["p99_ms"], result["pairs"][0]["gb_per_s"]) == (None, None, None)


@slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "flags", ["--transport local --transport tcp", "--transport datadist --transport pool --emulate"]
)
def test_2p4d_under_torchrun(model, flags):
    report = torchrun(
        6, model, "--topology", "2p4d", *flags.split(), "--api", "node", "--api", "pipe", "--json"
    )
    assert len(report["results"]) == (3 if report["emulated"] else 5)
    for result in report["results"]:
        assert pairs(result, "rank") == list(product(range(2, 6), range(2)))


@slow
def test_two_launchers_make_one_topology_over_tcp(model):
    """Two torchrun launchers stand in for two hosts."""
    port = free_port()
    start = " ".join([*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"])
    bench = f"-m ascend_kv bench {model} --json"
    both = f"{start} --node-rank=1 {bench} & {start} --node-rank=0 {bench} && wait $!"
    finished = subprocess.run([*OWN_NETWORK, "sh", "-c", both], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    (result,) = json.loads(finished.stdout)["results"]
    assert (result["transport"], pairs(result)) == ("tcp", [("D0", "P0")])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--topology 0p4d", "not a topology"),
        ("--prefill-tp 3", "8 KV heads cannot be shared among 3"),
        ("llama-3-8b --decode-tp 2 --tp 2", "--prefill-tp"),
        ("--transport tcp --write-profile link.json --topology 2p1d", "between two ranks"),
        ("--trace missing.jsonl", "No such file"),
        ("--plot plot.txt", ".svg"),
        ("--concurrency 1 --transport tcp --tokens 99999999 llama-3-8b", "GiB of memory"),
    ],
)
def test_a_bad_argument_is_explained(flags, cause):
    assert cause in cli("bench", *flags.split(), "--json", status=2)["error"]


def test_a_launch_of_the_wrong_size_is_refused(monkeypatch):
    for name, value in {
        "RANK": "0",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert "has 6 ranks, but 4" in cli("bench", "--topology", "2p4d", "--json", status=2)["error"]


def _corrupting_rank(job, place, name):
    receive = drivers.PipeDriver.receive

    def flip_a_bit(driver, flow, offered):
        receive(driver, flow, offered)
        driver._tensors[flow][0, -1] ^= 1

    drivers.PipeDriver.receive = flip_a_bit
    drivers.NodeDriver.receive = lambda *_: None
    return launch._rank(job, place, name)


@pytest.mark.parametrize("api", ["node", "pipe"])
def test_wrong_or_missing_bytes_end_the_run(monkeypatch, api):
    monkeypatch.setattr(launch, "_rank", _corrupting_rank)
    topology, workload = Topology(1, 1), workloads.PATTERNS["W5"]
    with pytest.raises(KVError, match="wrong bytes"):
        launch.run(Job(TransportChoice("tcp", api), topology, workload, topology.waves(workload, [1], 1)))
