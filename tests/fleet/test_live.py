"""deploy/cpu-2p2d.yaml from its own scripts: real vLLM engines behind our proxy, and behind vllm-router."""

import random
import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.cli.test_cli import cli
from tests.connector import environments
from tests.connector.processes import Program
from tests.connector.servers import MODEL, Server
from tests.connector.test_http import RECIPE, STORY
from tests.connector.trio import LOADED
from tests.proxy.proxies import RouterClient
from tests.support import eventually, free_port

from .fleets import PROMPTS, Fleet, client_of, complete

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("fleet"), stack)
        fleet.start("proxy", "prefill-0", "prefill-1", "decode-0")
        alone = client_of(fleet.engines["prefill-0"])
        fleet.expected = {prompt: complete(alone, prompt) for prompt in PROMPTS}
        yield fleet


@contextmanager
def under_load(fleet):
    """Sends requests while the block runs, and requires each to get the text that a single engine gives."""
    outcomes, stop = [], threading.Event()

    def work(stream):
        client = client_of(fleet.proxy)
        while not stop.is_set():
            prompt = random.choice(PROMPTS)
            try:
                outcomes.append(complete(client, prompt, stream=stream) == fleet.expected[prompt])
            except openai.OpenAIError as error:
                outcomes.append(repr(error))

    clients = [threading.Thread(target=work, args=(stream,)) for stream in (False, True)]
    for client in clients:
        client.start()
    try:
        assert eventually(lambda: outcomes, timeout_s=120)
        yield
    finally:
        stop.set()
        for client in clients:
            client.join()
    assert set(outcomes) == {True}


def test_a_decoder_joins_under_load(fleet):
    with under_load(fleet):
        fleet.start("decode-1")
        fleet.await_work("decode-1")
    for name in ("decode-0", "decode-1"):
        assert fleet.counted(name, "ascend_kv_loaded_bytes")
        assert not fleet.counted(name, "ascend_kv_misses") + fleet.counted(name, "ascend_kv_failures")


def test_chat_models_and_status(fleet):
    question = {"model": MODEL, "messages": [{"role": "user", "content": STORY}], "max_tokens": 8}
    ours, alone = (client_of(router) for router in (fleet.proxy, fleet.engines["prefill-0"]))
    chunks = ours.chat.completions.create(**question, temperature=0, stream=True)
    expected = alone.chat.completions.create(**question, temperature=0).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [model.id for model in ours.models.list()] == [MODEL]
    with pytest.raises(openai.BadRequestError, match="1024"):
        ours.chat.completions.create(**question | {"max_tokens": 5000})
    status = cli("status", fleet.proxy.url, "--secret-file", fleet.secret_file, "--json")
    assert any(
        lease_server["links"] for instance in status["instances"] for lease_server in instance["books"]
    )


@pytest.mark.parametrize(("name", "other"), [("prefill-0", "prefill-1"), ("decode-0", "decode-1")])
def test_an_instance_is_drained_under_load(fleet, name, other):
    with under_load(fleet):
        assert fleet.proxy.drain(fleet.address(name)).getresponse().status == 200
        served = fleet.counted(name, "request_success:")
        for _ in range(3):
            fleet.await_work(other)
        assert (fleet.state(name), fleet.counted(name, "request_success:")) == ("drained", served)
        assert fleet.proxy.drain(fleet.address(name), "DELETE").getresponse().status == 200
        fleet.await_work(name)


def test_a_prefiller_is_killed_and_restarted_under_load(fleet):
    with under_load(fleet):
        assert eventually(
            lambda: fleet.proxy.instances()[fleet.address("prefill-1")]["requests"], timeout_s=120
        )
        fleet.programs["prefill-1"].kill()
        fleet.start("prefill-1")
        fleet.await_work("prefill-1")


def test_a_restarted_proxy_serves_within_one_heartbeat(fleet):
    fleet.programs["proxy"].kill()
    fleet.start("proxy")
    assert eventually(lambda: fleet.proxy.answers("/readiness"), timeout_s=1)
    assert complete(client_of(fleet.proxy), STORY) == fleet.expected[STORY]


def test_a_killed_decoder_fails_only_its_own_streams(fleet):
    def begin():
        request = {"model": MODEL, "prompt": RECIPE, "max_tokens": 120, "extra_body": {"ignore_eos": True}}
        stream = client_of(fleet.proxy).completions.create(**request, stream=True)
        next(stream)
        return stream

    def ending(stream):
        try:
            return list(stream)[-1].choices[0].finish_reason
        except openai.APIError as error:
            return error.message

    assert eventually(lambda: fleet.state("decode-0") == fleet.state("decode-1") == "serving")
    streams = [begin(), begin()]
    fleet.programs["decode-1"].kill()
    with under_load(fleet):
        finished, failed = sorted(map(ending, streams), key=len)
    assert finished == "length"
    assert "the decode instance failed" in failed


def test_behind_vllm_router(tmp_path):
    router, discovery = RouterClient(free_port()), free_port()
    flags = (
        f"--host 127.0.0.1 --port {router.port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
        f"--vllm-pd-disaggregation --vllm-discovery-address 127.0.0.1:{discovery} --kv-connector nixl"
    )
    with ExitStack() as stack:
        stack.callback(Program([environments.router(), *flags.split()], tmp_path / "router").kill)
        servers = []
        for role in ("kv_producer", "kv_consumer"):
            extra = {"proxy_ip": "127.0.0.1", "proxy_port": discovery, "http_port": free_port()}
            config = {
                "kv_connector": "AscendKVConnector",
                "kv_role": role,
                "kv_connector_extra_config": extra,
            }
            servers.append(Server(config, tmp_path / role, port=extra["http_port"]))
            stack.callback(servers[-1].process.kill)
        p, d = servers
        for server in servers:
            server.process.await_ready(server.is_up)
        for stream in (False, True):
            before = d.metrics()[LOADED]
            assert complete(client_of(router), STORY, stream=stream) == complete(client_of(p), STORY)
            assert d.metrics()[LOADED] - before > 60
        assert eventually(lambda: not p.metrics()["ascend_kv_leases"])
