"""Conversations through the proxy with `share_prefixes`, on live vLLM and in the real vllm-ascend 0.35.

Each fleet has one P and two Ds, and runs from the scripts that `deploy` writes, and so with a secret.
"""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.ascend.conftest import ascend as ascend
from tests.connector.conftest import nurseries as nurseries
from tests.connector.environments import CURRENT
from tests.connector.servers import Server
from tests.connector.test_sharing import BORROWED, NEW, lost
from tests.connector.trio import COMPUTED, new_salt, prompt_of
from tests.proxy.proxies import COMPLETE, Proxy, events_in
from tests.support import eventually, free_port
from tests.tools.deploy.fleets import edited, free_ports

from .running import Running

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

P, DECODERS = "prefill-0", ("decode-0", "decode-1")
PROMPT, ANSWER, SHORT, THRESHOLD = 120, 140, 12, 128
CACHE_TOKENS = 2560
TOLERANCE = 0.16  # in float16, one engine's prefill and decode differ by up to 0.09 over a long answer
_FLAGS = {
    "served-model-name": "tiny",
    "enforce-eager": True,
    "max-model-len": 1024,
    "max-num-seqs": 4,
    "generation-config": "vllm",
    "enable-prefix-caching": True,
    "enable-prompt-tokens-details": True,
    "weight-transfer-config": {"backend": "ascend_kv"},
}


class Setup(NamedTuple):
    topology: str
    family: str
    block_size: int
    tolerance: float  # in log-probability, for two engines' rounding
    flags: dict[str, Any]


ON_ASCEND = {
    "dtype": "float16",
    "kv-cache-memory-bytes": 64 << 20,
    "additional-config": {"weight_nz_mode": 0, "enable_cpu_binding": False},
}
ON_CPU = {
    "dtype": "float32",
    "kv-cache-memory-bytes": 64 << 20,
    "block-size": 32,
    "skip-tokenizer-init": True,
}
SETUPS = {
    "vllm": Setup("cpu-2p2d", "llama", 32, 0.001, ON_CPU),
    **{
        f"ascend-{each}": Setup("qwen-1p1d-a2", each, 128, TOLERANCE, ON_ASCEND)
        for each in ("gqa", "mla", "gdn")
    },
}


class Turn(NamedTuple):
    history: list[int]  # with the answer
    logprobs: list[float]  # of the answer
    counted: Counter[str]  # how P's metrics rose
    decoder: str

    @property
    def next_prompt(self) -> list[int]:
        return self.history + prompt_of(NEW)


class Fleet(Running):
    def __init__(self, nursery: Any, setup: Setup, folder: Path) -> None:
        self.nursery, self.setup, self.model = nursery, setup, Path(nursery.model(setup.family))
        self.decoders_left = list(DECODERS)
        (self.single,) = nursery.engines(setup.family, {})
        flags = {
            "worker-extension-cls": f"{nursery.package}.extension.Extension",
            "num-gpu-blocks-override": CACHE_TOKENS // setup.block_size,
        }
        on_ascend = {"interface": "lo", "vllm_ascend": "0.35.0rc1"}
        topology = edited(
            setup.topology,
            folder,
            model=str(self.model),
            hosts=["127.0.0.1"],
            prefill={"instances": 1},
            decode={"instances": 2},
            args=_FLAGS | setup.flags | flags,
            env={"VLLM_SERVER_DEV_MODE": 1, "VLLM_LOG_STATS_INTERVAL": 1, "OMP_NUM_THREADS": 1},
            connector={"share_prefixes": True, "timeout_s": 120, "on_miss": "compute"},
            **free_ports() if setup.flags is ON_CPU else on_ascend,
        )
        super().__init__(nursery, topology, [])

    def take_turn(
        self,
        prompt: list[int],
        salt: str,
        answer: int = SHORT,
        *,
        stream: bool = False,
        in_mid_pull: Callable[[], object] | None = None,
    ) -> Turn:
        """Requires one engine's answer, a true `cached_tokens`, and that no block stays held."""
        before = {name: self.metrics(name) for name in (P, *self.decoders_left)}
        body = {"prompt": prompt, "cache_salt": salt, "max_tokens": answer, "temperature": 0}
        body |= {
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "logprobs": 0,
        }
        if in_mid_pull:
            self._in_worker("stall_next_read")
        self.scripts.send(
            COMPLETE, body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})
        )
        if in_mid_pull:
            assert eventually(lambda: self._in_worker("is_read_stalled"), timeout_s=60)
            in_mid_pull()
            self._in_worker("resume_read")
        status, text = self.scripts.finish()
        assert status == 200, text
        outputs = events_in(text.encode()) or [json.loads(text)]
        choices = [choice for each in outputs for choice in each["choices"]]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        logprobs = [each for choice in choices for each in choice["logprobs"]["token_logprobs"]]
        assert len(tokens) == answer
        assert self.error_of(prompt, tokens, logprobs) <= self.setup.tolerance
        if self.setup.flags is ON_CPU:  # elsewhere, rounding may break a near tie the other way
            assert tokens == self.single.generate(prompt, salt=salt, max_tokens=answer)["tokens"]

        engines = P, *self.decoders_left
        assert eventually(lambda: not any(self.metrics(name)["kv_cache_usage_perc"] for name in engines))
        counted = {name: self.metrics(name) - before[name] for name in engines}
        (decoder,) = (name for name in self.decoders_left if counted[name]["generation_tokens"] >= answer)
        cached = outputs[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        was_retried = counted[P]["request_success"] > 1
        assert was_retried or cached == counted[P]["prompt_tokens"] - counted[P][COMPUTED]
        return Turn(prompt + tokens, logprobs, counted[P], decoder)

    def first_turn(self) -> tuple[Turn, str]:
        salt = new_salt()
        return self.take_turn(prompt_of(PROMPT), salt, ANSWER), salt

    def error_of(self, prompt: list[int], tokens: list[int], logprobs: list[float]) -> float:
        """How far an answer is from being one engine's choice, or from its log-probabilities."""
        scores = self.single.score(prompt, tokens)
        return max(max(best - own, abs(own - got)) for (own, best), got in zip(scores, logprobs, strict=True))

    def fill_cache(self, name: str) -> None:
        for seed in range(CACHE_TOKENS // 900 + 1):
            status, text = self.complete(
                prompt_of(900, seed), self.ports[name], cache_salt=new_salt(), max_tokens=1
            )
            assert status == 200, text

    def _in_worker(self, method: str) -> Any:
        status, text = self.scripts.ask("/collective_rpc", {"method": method}, self.ports[P])
        assert status == 200, text
        return json.loads(text)["results"][0] in (True, "True")


@pytest.fixture(scope="module", params=SETUPS)
def fleet(request, nurseries, ascend, tmp_path_factory):
    nursery = nurseries(CURRENT) if request.param == "vllm" else ascend("0.35")
    try:
        yield Fleet(nursery, SETUPS[request.param], tmp_path_factory.mktemp("sharing"))
    finally:
        nursery.kill_children()


def test_later_turns_compute_only_what_is_new(fleet):
    turn, salt = fleet.first_turn()
    for answer, stream in (ANSWER, True), (SHORT, False):
        turn = fleet.take_turn(turn.next_prompt, salt, answer, stream=stream)
        assert turn.counted[COMPUTED] <= NEW + fleet.setup.block_size
        assert (turn.counted[BORROWED] >= THRESHOLD, lost(turn)) == (True, {})


def test_another_salt_borrows_nothing_and_an_edited_history_at_most_up_to_the_edit(fleet):
    first, salt = fleet.first_turn()
    turn = fleet.take_turn(first.next_prompt, new_salt())
    assert turn.counted[COMPUTED] == turn.counted["prompt_tokens"]

    prompt, size = first.next_prompt, fleet.setup.block_size
    prompt[240:250] = prompt_of(10)
    turn = fleet.take_turn(prompt, salt)
    # A state can resume only where it was kept, which is past the edit.
    assert turn.counted["prompt_tokens"] - turn.counted[COMPUTED] == 240 // size * size * (
        fleet.setup.family != "gdn"
    )
    assert fleet.error_of(first.next_prompt, turn.history[-SHORT:], turn.logprobs) > 2 * fleet.setup.tolerance


def test_a_lender_that_reuses_the_blocks_in_mid_pull(fleet):
    first, salt = fleet.first_turn()
    turn = fleet.take_turn(first.next_prompt, salt, in_mid_pull=lambda: fleet.fill_cache(first.decoder))
    assert (turn.counted[BORROWED], lost(turn)) == (0, {"lease": 1})
    fleet.take_turn([*first.next_prompt, 5], salt)  # from P's own cache


def test_nothing_is_borrowed_across_a_weight_update(fleet, tmp_path):
    first, salt = fleet.first_turn()
    weights = shutil.copytree(fleet.model, tmp_path / "new") / "model.safetensors"
    torch.manual_seed(1)
    changed = {
        name: w + torch.randn_like(w) * w.std().nan_to_num() / 2 for name, w in load_file(weights).items()
    }
    save_file(changed, weights, {"format": "pt"})
    engines = [f"127.0.0.1:{port}" for port in fleet.ports.values()]
    fleet.command("weights", "push", *engines, "--version", "new", "--folder", str(weights.parent))
    (fleet.single,) = fleet.nursery.build("engine:Engine", ((str(weights.parent),), {}))

    turn = fleet.take_turn(first.next_prompt, salt, ANSWER)
    assert turn.counted[COMPUTED] == turn.counted["prompt_tokens"]
    assert fleet.take_turn(turn.next_prompt, salt).counted[BORROWED] >= THRESHOLD


def test_a_lender_that_is_killed_in_mid_pull(fleet):
    """It comes last, because it kills a D."""

    def kill():
        fleet.scripts.kill_script(first.decoder)
        fleet.decoders_left.remove(first.decoder)

    first, salt = fleet.first_turn()
    turn = fleet.take_turn(first.next_prompt, salt, in_mid_pull=kill)
    assert (turn.counted[BORROWED], sum(lost(turn).values())) == (0, 1)


def test_every_rank_behind_one_api_server_lends(nurseries, tmp_path):
    with ExitStack() as stack:
        proxy, servers = Proxy(tmp_path / "proxy"), []
        stack.callback(proxy.kill)
        for role, ranks in ("kv_producer", "1"), ("kv_consumer", "2"):
            port = free_port()
            keys = {"proxy_ip": f"127.0.0.1:{proxy.register_port}", "http_port": port, "share_prefixes": True}
            config = {"kv_connector": "AscendKVConnector", "kv_role": role, "kv_connector_extra_config": keys}
            flags = "--skip-tokenizer-init", "--data-parallel-size", ranks, "--api-server-count", "1"
            flags += "--max-model-len", "1024"
            servers.append(
                Server(config, tmp_path / role, *flags, model=nurseries(CURRENT).model("llama"), port=port)
            )
            stack.callback(servers[-1].process.kill)
        for server in servers:
            server.process.await_ready(server.is_up)
        assert eventually(lambda: proxy.answers("/readiness"))

        def answer(prompt, rank):
            body = {"prompt": prompt, "max_tokens": ANSWER + 20, "ignore_eos": True, "return_token_ids": True}
            status, data = proxy.fetch(
                COMPLETE, body | {"temperature": 0}, {"X-data-parallel-rank": str(rank)}
            )
            assert status == 200, data
            return json.loads(data)["choices"][0]["token_ids"]

        for rank in range(2):
            prompt, before = prompt_of(PROMPT, rank), servers[0].metrics()
            answer(prompt + answer(prompt, rank) + prompt_of(NEW), rank)
            assert (servers[0].metrics() - before)[BORROWED] == 160
