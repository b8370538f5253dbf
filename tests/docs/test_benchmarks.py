"""docs/benchmarks.md, with TCP or the emulator in place of NPUs."""

import json

import pytest

from ascend_kv.transports.datadist import profiles

from .hosts import ADDRESSES, finish
from .pages import claim

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

NAME_THE_HOST = claim("benchmarks", "export VLLM_HOST_IP")
STEPS = [
    claim("benchmarks", words) for words in ("doctor", "W1 W2", "auto --plot", "--write-profile", "2p2d")
]
ACCEPT = claim("ascend", "ascend-kv accept")
ONE_HOST = claim("benchmarks", "--trace")
FIRST_RUN = claim("ascend", "pytest -m npu")


def on_both(hosts, step):
    """Returns what each printed. The second works in a folder of its own."""
    scripts = (
        NAME_THE_HOST,
        "mkdir -p second; cd second; " + NAME_THE_HOST.replace(*ADDRESSES).replace("=0", "=1"),
    )
    started = [host.start(script + step) for host, script in zip(hosts, scripts, strict=True)]
    return [finish(program) for program in started]


def test_two_hosts_give_a_table_a_plot_and_a_profile(hosts, tmp_path):
    printed = [on_both(hosts, step.replace("datadist --datadist-mode auto", "tcp")) for step in STEPS]
    assert "2 pairs moved 4 MiB" in printed[0][0]
    assert ["GB/s" in each for each in printed[1]] == [True, False]
    assert "2M" in (tmp_path / "segments.svg").read_text()
    assert len(profiles.load(str(tmp_path / "link.json")).gb_per_s) == len(profiles.SEGMENT_BYTES)
    assert len(json.loads((tmp_path / "2p2d.json").read_text())["results"][0]["pairs"]) == 4
    assert [path.name for path in (tmp_path / "second").iterdir() if path.stat().st_size] == []


def test_the_table_on_emulated_npus_names_them(host):
    """The emulator links only within one network namespace, so both launchers share the first host."""
    host.run(f"ip address add {ADDRESSES[1]}/32 dev lo")
    step = STEPS[1].rstrip() + " --emulate --devices $NODE_RANK"
    assert "Ascend910B (emulated), CANN 9.1, hixl mode" in on_both([host, host], step)[0]


def test_one_host(host, tmp_path):
    (tmp_path / "trace.jsonl").write_text('{"input_length": 600.0, "hash_ids": [1, 2]}\n' * 3)
    printed = host.run(ONE_HOST)
    assert printed.count("Every byte of every pull was verified") == ONE_HOST.count("\n") - 1  # one is JSON
    assert "warning" not in printed


@pytest.mark.engine
def test_the_first_run_on_hardware_works_on_the_emulator(host, model):
    _, bench, demo = (line.partition("#")[0] for line in FIRST_RUN.splitlines())
    assert "Wrote accept.md" in host.run(f"{ACCEPT.strip()} --emulate")
    assert "shows no speed" in host.run(f"{bench} --emulate")
    demo = demo.replace("P_IP D_IP", "198.51.100.1 198.51.100.2")
    assert "are identical" in host.run(f"{demo} --emulate 8.2")
