"""Conversations through the proxy on live vLLM, with `share_prefixes` and a secret."""

import json
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.connector.servers import Server
from tests.connector.test_sharing import ANSWER, BLOCK, BORROWED, NEW
from tests.connector.trio import COMPUTED, prompt_of
from tests.proxy.proxies import COMPLETE, Proxy, events_in
from tests.support import eventually, free_port
from tests.weights.test_live import folders as folders
from tests.weights.trainers import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SECRET = "correct horse battery staple"
ASK = {"max_tokens": ANSWER, "ignore_eos": True, "return_token_ids": True, "temperature": 0}
_FLAGS = (
    *("--skip-tokenizer-init", "--served-model-name", "policy", "--enable-prompt-tokens-details"),
    *("--weight-transfer-config", '{"backend": "ascend_kv"}'),
)


class Fleet(NamedTuple):
    proxy: Proxy
    p: Server
    d: Server
    single: Server

    def take_turn(self, prompt, stream=False):
        """Requires one engine's tokens. Gives the next prompt, and what P computed and borrowed."""
        before, body = self.p.metrics(), ASK | {"prompt": prompt}
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        status, data = self.proxy.fetch(COMPLETE, body | options)
        assert status == 200, data
        outputs = events_in(data) or [json.loads(data)]
        tokens = [token for each in outputs for choice in each["choices"] for token in choice["token_ids"]]
        assert tokens == self.single.post(COMPLETE, body)["choices"][0]["token_ids"]
        assert eventually(lambda: not any(each.metrics()["kv_cache_usage_perc"] for each in (self.p, self.d)))
        counted = self.p.metrics() - before
        assert (
            outputs[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - counted[COMPUTED]
        )
        return prompt + tokens + prompt_of(NEW), counted[COMPUTED], counted[BORROWED]


@pytest.fixture(scope="module")
def fleet(folders, tmp_path_factory):
    logs = tmp_path_factory.mktemp("sharing")
    with ExitStack() as stack:
        proxy = Proxy(logs / "proxy", secret=SECRET)
        stack.callback(proxy.kill)
        servers = []
        for role in "kv_producer", "kv_consumer", "kv_both":
            port = free_port()
            keys = {"proxy_ip": f"127.0.0.1:{proxy.register_port}", "http_port": port, "share_prefixes": True}
            config = {"kv_connector": "AscendKVConnector", "kv_role": role}
            config["kv_connector_extra_config"] = {} if role == "kv_both" else keys
            variables = {"VLLM_SERVER_DEV_MODE": "1", "ASCEND_KV_SECRET": SECRET}
            servers.append(
                Server(config, logs / role, *_FLAGS, model=str(folders["old"]), port=port, **variables)
            )
            stack.callback(servers[-1].process.kill)
        for server in servers:
            server.process.await_ready(server.is_up)
        assert eventually(lambda: proxy.answers("/readiness"))
        yield Fleet(proxy, *servers)


@pytest.mark.parametrize("stream", [False, True])
def test_later_turns_compute_only_what_is_new(fleet, stream):
    prompt, *_ = fleet.take_turn(prompt_of(10 + stream), stream)
    for _ in range(2):
        prompt, computed, borrowed = fleet.take_turn(prompt, stream)
        assert (computed <= NEW + BLOCK, borrowed >= ANSWER - BLOCK) == (True, True)


def test_an_edited_answer_is_borrowed_up_to_the_edit(fleet):
    prompt, *_ = fleet.take_turn(prompt_of(20))
    del prompt[170:180]
    assert fleet.take_turn(prompt)[1:] == (len(prompt) - 160, 160)


def test_nothing_is_borrowed_across_a_weight_update(fleet, folders, spawn, monkeypatch):
    monkeypatch.setenv("ASCEND_KV_SECRET", SECRET)
    prompt, *_ = fleet.take_turn(prompt_of(30))
    trainer = spawn(Trainer)
    trainer.publish("new", folders["new"])
    trainer.push([server.url for server in fleet[1:]])
    later, *counts = fleet.take_turn(prompt)
    assert counts == [len(prompt), 0]
    assert fleet.take_turn(later)[2]
