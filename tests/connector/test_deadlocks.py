"""Real servers behind the real proxy, with caches too small for what they are sent."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.proxy.proxies import Proxy
from tests.support import eventually, free_port

from .environments import CURRENT
from .servers import Server
from .trio import BLOCK_BYTES, LOADED, TO_PREFILL, new_salt, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

COMPLETE = "/v1/completions"
CACHE_TOKENS = 2048
ASKED = {"max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


class Fleet:
    def __init__(self, stack, model, logs, *roles, **extra):
        self.proxy = Proxy(logs / "proxy")
        stack.callback(self.proxy.kill)
        cache = (CACHE_TOKENS // 32 + 1) * BLOCK_BYTES
        flags = "--skip-tokenizer-init", "--max-model-len", "1024", "--kv-cache-memory-bytes", str(cache)
        self.servers = []
        for number, role in enumerate(roles):
            joins = {
                "proxy_ip": "127.0.0.1",
                "proxy_port": self.proxy.register_port,
                "http_port": free_port(),
            }
            config = {"kv_connector": "AscendKVConnector", "kv_role": role}
            config["kv_connector_extra_config"] = joins | extra
            options = {"model": model, "port": joins["http_port"], "VLLM_SERVER_DEV_MODE": "1"}
            self.servers.append(Server(config, logs / str(number), *flags, **options))
            stack.callback(self.servers[-1].process.kill)
        for server in self.servers:
            server.process.await_ready(server.is_up)
        assert eventually(lambda: list(self.proxy.states().values()) == ["serving"] * len(roles))

    def alone(self, prompt, **more):
        return tokens_in(
            self.servers[0].post(COMPLETE, ASKED | {"prompt": prompt, "cache_salt": new_salt()} | more)
        )

    def proxied(self, prompt):
        status, data = self.proxy.fetch(COMPLETE, ASKED | {"prompt": prompt, "temperature": 0})
        assert status == 200, data
        return tokens_in(json.loads(data))

    def counted(self, name):
        return sum(server.metrics()[name] for server in self.servers)

    def require_no_lease_to_be_left_or_to_have_expired(self):
        assert eventually(lambda: not self.counted("ascend_kv_leases"))
        assert not self.counted("ascend_kv_expired_leases")


def tokens_in(answer):
    return [choice["token_ids"] for choice in answer["choices"]]


def start(nurseries, tmp_path_factory, *roles, **extra):
    with ExitStack() as stack:
        yield Fleet(
            stack, nurseries(CURRENT).model("llama"), tmp_path_factory.mktemp("fleet"), *roles, **extra
        )


@pytest.fixture(scope="module")
def both(nurseries, tmp_path_factory):
    yield from start(nurseries, tmp_path_factory, "kv_both", "kv_both", on_miss="fail")


@pytest.fixture(scope="module")
def apart(nurseries, tmp_path_factory):
    yield from start(nurseries, tmp_path_factory, "kv_producer", "kv_consumer")


def test_engines_in_both_roles_finish_a_burst(both):
    prompts = [prompt_of(600, seed) for seed in range(24)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(both.proxied, prompts))
    assert answers == [both.alone(prompt) for prompt in prompts]
    both.require_no_lease_to_be_left_or_to_have_expired()
    assert both.counted(LOADED)


def test_two_engines_that_are_full_of_each_others_leases(both):
    def prefill(server, prompt):
        body = ASKED | {"prompt": prompt, "cache_salt": new_salt()}
        answer = server.post(COMPLETE, body | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})
        return body | {"kv_transfer_params": answer["kv_transfer_params"]}

    prompts, before = [prompt_of(600, seed) for seed in range(6)], both.counted("ascend_kv_misses:deadlock")
    bodies = list(map(prefill, both.servers * 3, prompts))
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = clients.map(
            lambda server, body: server.post(COMPLETE, body), both.servers[::-1] * 3, bodies
        )
        assert list(map(tokens_in, answers)) == [both.alone(prompt) for prompt in prompts]
    assert both.counted("ascend_kv_misses:deadlock") > before
    both.require_no_lease_to_be_left_or_to_have_expired()


def test_a_list_larger_than_the_cache_is_handed_over_whole_by_the_proxy(apart):
    prompts, before = [prompt_of(1000, seed) for seed in range(6)], apart.counted(LOADED)
    assert apart.proxied(prompts) == apart.alone(prompts)
    assert apart.counted(LOADED) - before == 6 * 999
    apart.require_no_lease_to_be_left_or_to_have_expired()


def test_another_router_gets_as_much_of_it_as_fits(apart):
    (p, d), prompts = apart.servers, [prompt_of(1000, seed) for seed in range(6)]
    body, before = ASKED | {"prompt": prompts, "cache_salt": new_salt()}, apart.counted(LOADED)
    ticket = p.post(COMPLETE, body | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})[
        "kv_transfer_params"
    ]
    assert tokens_in(d.post(COMPLETE, body | {"kv_transfer_params": ticket})) == apart.alone(prompts)
    assert apart.counted(LOADED) - before == 2 * 999
    apart.require_no_lease_to_be_left_or_to_have_expired()


def test_a_queued_request_keeps_its_lease_until_its_producer_is_paused(apart):
    p, d = apart.servers
    body = ASKED | {"prompt": prompt_of(300), "cache_salt": new_salt()}
    d.post("/pause?mode=keep", {"": ""})
    ticket = p.post(COMPLETE, body | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})[
        "kv_transfer_params"
    ]
    client = d.send(COMPLETE, body | {"kv_transfer_params": ticket})
    time.sleep(12)  # longer than a claim's term, and than a pause's grace
    assert p.metrics()["ascend_kv_leases"] == 1
    p.post("/pause?mode=wait", {"": ""})
    for server in (d, p):
        server.post("/resume", {"": ""})
    assert tokens_in(json.load(client.getresponse())) == apart.alone(prompt_of(300))
    apart.require_no_lease_to_be_left_or_to_have_expired()
