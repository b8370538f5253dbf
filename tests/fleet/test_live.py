"""deploy/cpu-2p2d.yaml from its own scripts: real vLLM engines behind our proxy, and behind vllm-router."""

import random
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pytest

from ascend_kv.tools.deploy.placement import load
from tests.cli.test_cli import cli
from tests.connector import environments
from tests.connector.processes import Program, variables_for
from tests.connector.servers import MODEL, Server
from tests.connector.test_http import RECIPE, STORY
from tests.connector.trio import LOADED
from tests.proxy.proxies import RouterClient
from tests.support import eventually, free_port
from tests.tools.deploy.fleets import deployed, edited, free_ports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), pytest.mark.filterwarnings("ignore:deprecated")]

PROMPTS = STORY, RECIPE, "One, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve,"


class Fleet:
    """The processes of deploy/cpu-2p2d.yaml, started from its scripts, and clients for them."""

    def __init__(self, folder, stack):
        path = edited("cpu-2p2d", folder, **free_ports())
        placement, self._scripts, self._stack = load(path), deployed(path), stack
        self.secret_file = self._scripts / "secret"
        self.proxy = RouterClient(placement.topology.proxy.port, self.secret_file.read_text().strip())
        self.engines = {group.name: RouterClient(group.ports.http[0]) for group in placement.groups}
        self.programs = {}
        vllm = folder / "vllm"
        python = environments.environment(environments.CURRENT).python
        vllm.write_text(f'#!/bin/sh\nexec {python} -m vllm.entrypoints.cli.main "$@"\n')
        vllm.chmod(0o755)
        self._variables = variables_for(environments.CURRENT)
        self._variables["PATH"] = f"{folder}:{Path(sys.executable).parent}:/usr/bin:/bin"

    def start(self, *names):
        for name in names:
            log = self._scripts.parent / f"{name}-{time.monotonic_ns()}.log"
            self.programs[name] = Program([self._scripts / f"{name}.sh"], log, **self._variables)
            self._stack.callback(self.programs[name].kill)
        for name in names:
            self.programs[name].await_ready(lambda n=name: self.engines.get(n, self.proxy).answers("/health"))
        for name in set(names) - {"proxy"}:
            assert eventually(lambda name=name: self.state(name) == "serving", timeout_s=5)

    def address(self, name):
        return f"127.0.0.1:{self.engines[name].port}"

    def state(self, name):
        return self.proxy.states().get(self.address(name))

    def counted(self, name, metric):
        return sum(n for key, n in self.engines[name].metrics().items() if key.startswith(f"vllm:{metric}"))

    def await_work(self, name):
        before = self.counted(name, "request_success:")
        assert eventually(lambda: self.counted(name, "request_success:") > before, timeout_s=120)


def _client(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0, timeout=120)


def _complete(client, prompt, *, stream=False):
    salt = {"cache_salt": str(random.random())}  # so that D never has the prompt already
    answer = client.completions.create(
        model=MODEL, prompt=prompt, max_tokens=6, temperature=0, stream=stream, extra_body=salt
    )
    return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("fleet"), stack)
        fleet.start("proxy", "prefill-0", "prefill-1", "decode-0")
        alone = _client(fleet.engines["prefill-0"])
        fleet.expected = {prompt: _complete(alone, prompt) for prompt in PROMPTS}
        yield fleet


@contextmanager
def under_load(fleet):
    """Sends requests while the block runs, and requires each to get the text that a single engine gives."""
    outcomes, stop = [], threading.Event()

    def work(stream):
        client = _client(fleet.proxy)
        while not stop.is_set():
            prompt = random.choice(PROMPTS)
            try:
                outcomes.append(_complete(client, prompt, stream=stream) == fleet.expected[prompt])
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
    ours, alone = (_client(router) for router in (fleet.proxy, fleet.engines["prefill-0"]))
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
    assert _complete(_client(fleet.proxy), STORY) == fleet.expected[STORY]


def test_a_killed_decoder_fails_only_its_own_streams(fleet):
    def begin():
        request = {"model": MODEL, "prompt": RECIPE, "max_tokens": 120, "extra_body": {"ignore_eos": True}}
        stream = _client(fleet.proxy).completions.create(**request, stream=True)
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
    assert f"the decode instance at {fleet.address('decode-1')} failed" in failed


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
            assert _complete(_client(router), STORY, stream=stream) == _complete(_client(p), STORY)
            assert d.metrics()[LOADED] - before > 60
        assert eventually(lambda: not p.metrics()["ascend_kv_leases"])
