"""Each ready NPU fleet, from the scripts that `deploy` writes, with a tiny model and small parallel sizes."""

from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.connector.trio import prompt_of
from tests.fleet.running import Running
from tests.support import eventually
from tests.tools.deploy.fleets import READY, TOPOLOGIES, edited

from .releases import PIPE_LINE
from .setups import LINES, TOKENS, W8A8_MARGIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# All that is added to a fleet's own flags. No graph can be captured here, and no memory measured. The
# tiny models are saved in float32, and the real ones in bfloat16.
ON_CPU = ["--enforce-eager", "--dtype", "bfloat16", "--kv-cache-memory-bytes", str(256 << 20)]


class Small(NamedTuple):
    family: str
    prefill: dict[str, int]
    decode: dict[str, int]
    prefills: bool


FLEETS = {
    "qwen-1p1d-a2": Small("qwen2", {}, {}, prefills=True),
    "qwen3-235b-a3": Small("qwen3-moe", {"dp": 1, "tp": 4}, {"dp": 2, "tp": 2}, prefills=False),
    "deepseek-2p1d-a3": Small("deepseek", {"instances": 1, "dp": 2, "tp": 2}, {"dp": 2}, prefills=False),
}
# Their families' operators have no stand-ins, so their workers have real caches but compute nothing.
WITHOUT_TOKENS = {
    "glm5.2-a3": Small("glm5.2", {"dp": 1, "tp": 2, "dcp": 2}, {"dp": 1, "tp": 2, "dcp": 2}, prefills=False),
    "deepseek-v4-pool-a2": Small("v4-dspark", {"dp": 1, "pcp": 2}, {"dp": 1}, prefills=False),
}
NEED_THE_CHECKPOINT = (
    "quantization",
    "tokenizer-mode",
    "enable-auto-tool-choice",
    "tool-call-parser",
    "reasoning-parser",
)
WITHOUT_MODEL = [
    *("--worker-cls", "tests.ascend.inside.extension.WorkerWithoutModel"),
    *("--distributed-executor-backend", "mp", "--no-async-scheduling", "--load-format", "dummy"),
    *("--max-model-len", "2048", "--kv-cache-memory-bytes", str(512 << 20)),
]


def shrunk(name: str, nursery, folder: Path, **fields) -> Path:
    small, ready = (FLEETS | WITHOUT_TOKENS)[name], yaml.safe_load((READY / f"{name}.yaml").read_text())
    sides = {"prefill": ready["prefill"] | small.prefill, "decode": ready["decode"] | small.decode}
    options = sides["decode"].get("args", {}).get("additional-config", {})
    if "finegrained_tp_config" in options:
        options["finegrained_tp_config"]["lmhead_tensor_parallel_size"] = small.decode["dp"]
    if name in WITHOUT_TOKENS:
        options.pop("multistream_overlap_shared_expert", None)  # it runs the experts as they load
    where = {"hosts": ["127.0.0.1"], "interface": "lo", "vllm_ascend": nursery.release.vllm_ascend}
    return edited(name, folder, model=nursery.model(small.family), **where, **sides, **fields)


def test_every_ready_npu_fleet_is_run():
    assert {path.stem for path in TOPOLOGIES} == {*FLEETS, *WITHOUT_TOKENS, "pipe-v0-a2", "cpu-2p2d"}


@pytest.mark.parametrize("name", FLEETS)
@pytest.mark.parametrize("line", LINES)
def test_a_ready_fleet_serves(nursery, tmp_path, name):
    small = FLEETS[name]
    (single,) = nursery.engines(small.family, {"dtype": "bfloat16"})
    cases = [single.clear_case(prompt_of(length), TOKENS, W8A8_MARGIN) for length in (300, 128, 0)]
    single.kill()
    fleet = Running(nursery, shrunk(name, nursery, tmp_path), ON_CPU)

    assert {each["prefills"] for each in fleet.serving() if each["role"] == "D"} == {small.prefills}
    assert eventually(lambda: "linked ahead" in fleet.log("decode-0"), timeout_s=60)
    for prompt, expected in cases:
        assert fleet.tokens(prompt) == fleet.tokens(prompt, stream=True) == expected
    assert eventually(lambda: fleet.counted_on_decoders("ascend_kv_loaded_bytes_total"))
    assert not fleet.counted_on_decoders("ascend_kv_misses_total")

    prompt, expected = cases[0]
    assert fleet.complete(prompt, echo=True)[0] == 200
    for scoring in ({"prompt_logprobs": 0}, {"echo": True, "logprobs": 1}):
        status, text = fleet.complete(prompt, **scoring)
        assert (status, "on_miss" in text) == ((200, False) if small.prefills else (400, True))
        # Past the proxy, and so with no ticket either
        assert fleet.complete(prompt, fleet.decoders[0], **scoring)[0] == (200 if small.prefills else 500)
    assert fleet.tokens(prompt) == expected
    fleet.require_alive()


@pytest.mark.parametrize("name", WITHOUT_TOKENS)
@pytest.mark.parametrize("line", ["0.35"])
def test_a_ready_fleet_moves_kv(nursery, tmp_path, name):
    ready = yaml.safe_load((READY / f"{name}.yaml").read_text())
    args = {flag: value for flag, value in ready["args"].items() if flag not in NEED_THE_CHECKPOINT}
    (pool := tmp_path / "mmc.conf").touch()
    env = ready["env"] | {"MMC_LOCAL_CONFIG_PATH": str(pool), "VLLM_RPC_BASE_PATH": str(tmp_path)}
    fleet = Running(nursery, shrunk(name, nursery, tmp_path, args=args, env=env), ON_CPU + WITHOUT_MODEL)

    assert {each["prefills"] for each in fleet.serving() if each["role"] == "D"} == {False}
    status, text = fleet.complete(prompt_of(300), max_tokens=1)
    assert status == 200, text
    assert eventually(lambda: fleet.counted_on_decoders("ascend_kv_loaded_bytes_total"))
    assert not fleet.counted_on_decoders("ascend_kv_misses_total")
    fleet.require_alive()


def test_the_ready_pipe_fleet_serves(ascend, tmp_path):
    nursery, name = ascend(PIPE_LINE), "pipe-v0-a2"
    try:
        (single,) = nursery.engines("qwen2", {"dtype": "bfloat16"})
        cases = [single.clear_case(prompt_of(length), TOKENS, W8A8_MARGIN) for length in (300, 128, 0)]
        host = {
            "address": "127.0.0.1",
            "devices": "0-3",
            "device_ips": [f"198.51.100.{n}" for n in range(1, 5)],
        }
        path = edited(name, tmp_path, model=nursery.model("qwen2"), hosts=[host], interface="lo")
        fleet = Running(
            nursery,
            path,
            [
                "--enforce-eager",
                "--dtype",
                "bfloat16",
                "--num-gpu-blocks-override",
                "64",
                "--swap-space",
                "0",
            ],
        )
        for prompt, expected in cases:
            assert fleet.tokens(prompt) == fleet.tokens(prompt, stream=True) == expected
        assert "redo model forwarding" not in fleet.log("decode-0")
        fleet.require_alive()
    finally:
        nursery.kill_children()
