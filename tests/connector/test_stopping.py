"""SIGTERM to `ascend-kv supervise`, around real servers."""

import os
import signal

import pytest

from tests.proxy.proxies import COMPLETE, Proxy, events_in
from tests.support import eventually, free_port

from .environments import CURRENT
from .servers import Server
from .trio import LOADED, TO_PREFILL, prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ASK = {"prompt": prompt_of(100), "max_tokens": 4}
LONG = ASK | {"max_tokens": 800, "ignore_eos": True, "stream": True, "return_token_ids": True}


@pytest.fixture
def proxy(tmp_path, closing):
    proxy = Proxy(tmp_path / "proxy")
    closing.callback(proxy.kill)
    return proxy


@pytest.fixture
def serve(proxy, nurseries, tmp_path, closing):
    def start(role, *flags, family="llama"):
        port = free_port()
        keys = {"proxy_ip": f"localhost:{proxy.register_port}", "http_port": port}
        transfer = {"kv_connector": "AscendKVConnector", "kv_role": role, "kv_connector_extra_config": keys}
        flags = "--skip-tokenizer-init", "--max-model-len", "1024", *flags
        model = nurseries(CURRENT).model(family)
        server = Server(transfer, tmp_path / str(port), *flags, model=model, port=port, supervised=True)
        closing.callback(server.process.kill)
        return server

    return start


def stop(*servers):
    for server in servers:
        os.kill(server.process.pid, signal.SIGTERM)


def state_of(server, proxy):
    return proxy.states().get(server.url.removeprefix("http://"))


def count_tokens(stream):
    return sum(len(event["choices"][0]["token_ids"]) for event in events_in(stream.read()))


def test_a_stream_and_an_unpulled_lease_outlast_the_signal(proxy, serve):
    p, d = serve("kv_producer"), serve("kv_consumer")
    for server in (p, d):
        server.process.await_ready(lambda server=server: state_of(server, proxy) == "serving")

    ticket = p.post(COMPLETE, ASK | {"max_tokens": 1, "kv_transfer_params": TO_PREFILL})["kv_transfer_params"]
    stream = proxy.send(COMPLETE, LONG | {"prompt": prompt_of(50)}).getresponse()
    stop(p)
    assert eventually(lambda: state_of(p, proxy) == "draining")
    assert not eventually(lambda: state_of(p, proxy) != "draining", timeout_s=2)
    d.post(COMPLETE, ASK | {"kv_transfer_params": ticket})
    assert eventually(lambda: d.metrics()[LOADED] == 99 + 49)

    direct = d.send(COMPLETE, LONG).getresponse()  # of which no proxy knows
    assert eventually(lambda: d.metrics()["num_requests_running"])
    stop(d)
    assert (count_tokens(stream), count_tokens(direct)) == (800, 800)
    assert (p.process.wait(), d.process.wait()) == (0, 0)
    assert proxy.log.read_text().count("it said goodbye") == 2


@pytest.mark.parametrize("family", ["llama", "mla"], ids=["dense", "experts"])
def test_a_headless_rank_stays_while_its_api_server_has_work(proxy, serve, family):
    """vLLM cannot spread experts over CPUs. It steps "mla" as if it did, although each layer is dense."""
    flags = "--block-size", "16" if family == "mla" else "32"
    flags += "--data-parallel-size", "2", "--data-parallel-size-local", "1"
    flags += "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(free_port())
    head = serve("kv_both", *flags, "--api-server-count", "1", family=family)
    headless = serve("kv_both", *flags, "--headless", "--data-parallel-start-rank", "1", family=family)
    head.process.await_ready(head.is_up)

    head.headers["X-data-parallel-rank"] = "0"
    stream = head.send(COMPLETE, LONG).getresponse()
    stop(headless)
    assert not eventually(lambda: "sending SIGTERM" in headless.process.log.read_text(), timeout_s=2)
    if family == "mla":  # its ranks step together, so the first cannot go on alone
        assert eventually(lambda: state_of(head, proxy) in ("draining", "drained"))
    stop(head)
    assert count_tokens(stream) == 800
    for server in (head, headless):
        server.process.wait()
        assert "work is left" not in server.process.log.read_text()
    assert "it said goodbye" in proxy.log.read_text()
