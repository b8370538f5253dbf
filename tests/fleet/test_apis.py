"""The real `openai` and `anthropic` clients get the same from the proxy as from one real engine."""

import json
import re
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

import anthropic
import openai
import pytest

from tests.connector.environments import CURRENT, environment
from tests.connector.processes import variables_for
from tests.connector.servers import MODEL, Server
from tests.connector.test_http import STORY
from tests.connector.trio import COMPUTED, new_salt
from tests.proxy.proxies import Proxy, RouterClient, events_in
from tests.support import eventually, free_port

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

KEY = "key"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
TALK = [{"role": "user", "content": STORY}]
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [False, True])


class Fleet(NamedTuple):
    """A proxy and its engines. Asked directly, P is the one engine that we compare with."""

    proxy: Proxy
    p: Server
    d: Server

    @property
    def alone(self):
        return RouterClient(int(self.p.url.rpartition(":")[2]))

    def compare(self, ask):
        """Asks both twice, cold and then cached, and requires D to have computed only the last token."""
        before, answers = self.d.metrics(), []
        for url in self.proxy.url, self.p.url:
            salt = {"cache_salt": new_salt()}
            answers.append([ask(url, salt), ask(url, salt)])
        assert answers[0] == answers[1]
        assert eventually(lambda: (self.d.metrics() - before)["request_success"] == 2)
        assert (self.d.metrics() - before)[COMPUTED] == 2
        return answers[0]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    logs = tmp_path_factory.mktemp("apis")
    with ExitStack() as stack:
        proxy = Proxy(logs / "proxy")
        stack.callback(proxy.kill)
        servers = []
        for role in "kv_producer", "kv_consumer":
            keys = {"proxy_ip": "127.0.0.1", "proxy_port": proxy.register_port, "http_port": free_port()}
            config = {"kv_connector": "AscendKVConnector", "kv_role": role, "kv_connector_extra_config": keys}
            flags = "--enable-prompt-tokens-details", "--api-key", KEY, "--enable-scale-out"
            flags += "--allowed-origins", '["*"]'
            storing = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
            servers.append(Server(config, logs / role, *flags, port=keys["http_port"], **storing))
            stack.callback(servers[-1].process.kill)
        for server in servers:
            server.process.await_ready(server.is_up)
        assert eventually(lambda: proxy.answers("/readiness"))
        yield Fleet(proxy, *servers)


def open_ai(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def claude(url):
    return anthropic.Anthropic(base_url=url, auth_token=KEY, max_retries=0)


def without_ids(document):
    """Drops what differs between any two answers."""
    if isinstance(document, list):
        return [without_ids(each) for each in document]
    if not isinstance(document, dict):
        return document
    varies = re.compile(r"(.*_)?id|created(_at)?|completed_at")
    return {key: without_ids(value) for key, value in document.items() if not varies.fullmatch(key)}


@STREAMED_OR_NOT
def test_chat(fleet, stream):
    def ask(url, salt):
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        answer = open_ai(url).chat.completions.create(
            model=MODEL, messages=TALK, max_tokens=8, temperature=0, extra_body=salt, **options
        )
        if not stream:
            return answer.choices[0].message.content, answer.usage
        *chunks, last = answer
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage

    cached = [usage.prompt_tokens_details.cached_tokens for _, usage in fleet.compare(ask)]
    assert cached == [0, 96]


@STREAMED_OR_NOT
def test_responses(fleet, stream):
    def ask(url, salt):
        answer = open_ai(url).responses.create(
            model=MODEL, input=STORY, max_output_tokens=8, temperature=0, stream=stream, extra_body=salt
        )
        events = list(answer) if stream else []
        final = events[-1].response if stream else answer
        return final.output_text, final.status, final.usage, list(dict.fromkeys(each.type for each in events))

    assert all(text for text, *_ in fleet.compare(ask))


@STREAMED_OR_NOT
def test_messages(fleet, stream):
    def ask(url, salt):
        question = {"model": MODEL, "messages": TALK, "max_tokens": 8, "system": "Be brief."}
        question["extra_body"] = salt | {"temperature": 0}
        if not stream:
            return without_ids(claude(url).messages.create(**question).model_dump())
        with claude(url).messages.stream(**question) as events:
            return without_ids(events.get_final_message().model_dump())

    assert all(answer["content"][0]["text"] for answer in fleet.compare(ask))


@STREAMED_OR_NOT
def test_tokens_in_and_out(fleet, stream):
    def ask(url, salt):
        body = {"token_ids": list(range(100, 200)), "sampling_params": {"max_tokens": 8, "temperature": 0}}
        body |= salt | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})
        client = fleet.proxy if url == fleet.proxy.url else fleet.alone
        status, data = client.fetch("/inference/v1/generate", body, HEADERS)
        assert status == 200, data
        outputs = events_in(data) or [json.loads(data)]
        return [token for each in outputs for c in each["choices"] for token in c["token_ids"]], outputs[-1][
            "usage"
        ]

    assert all(len(tokens) == 8 for tokens, _ in fleet.compare(ask))


def test_a_stored_response_is_found_and_continued(fleet):
    def converse(url):
        responses, options = (
            open_ai(url).responses,
            {"model": MODEL, "max_output_tokens": 6, "temperature": 0},
        )
        first = responses.create(input=STORY, **options)
        second = responses.create(input="Again.", previous_response_id=first.id, **options)
        return responses.retrieve(first.id).output_text, second.output_text, second.usage.input_tokens

    assert converse(fleet.proxy.url) == converse(fleet.p.url)
    with pytest.raises(openai.NotFoundError):
        open_ai(fleet.proxy.url).responses.retrieve("resp_none")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"model": MODEL, "prompt": STORY}),
        ("/tokenize", {"model": "another", "prompt": STORY}),
        ("/tokenize", b"{"),
        ("/detokenize", {"tokens": [100, 200]}),
        ("/version", None),
        ("/v1/models", None),
        ("/v1/messages/count_tokens", {"model": MODEL, "messages": TALK}),
        ("/v1/messages", {"model": "another", "messages": TALK, "max_tokens": 1}),
        ("/v1/responses", {"model": "another", "input": "a"}),
        ("/v1/chat/completions", {"messages": TALK, "max_tokens": 5000}),
    ],
)
def test_other_answers_and_errors(fleet, path, body):
    ours, alone = (client.fetch(path, body, HEADERS) for client in (fleet.proxy, fleet.alone))
    assert (ours[0], without_ids(json.loads(ours[1]))) == (alone[0], without_ids(json.loads(alone[1])))


def test_the_api_key_is_the_engines_to_check(fleet):
    assert (
        fleet.proxy.fetch("/v1/completions", {"prompt": "a"})[0] == fleet.proxy.fetch("/v1/models")[0] == 401
    )


def test_a_browsers_preflight_and_request(fleet):
    origin = HEADERS | {"Origin": "https://example.org"}
    for method, body, more in (
        ("OPTIONS", None, {"Access-Control-Request-Method": "POST"}),
        ("POST", {"prompt": "a"}, {}),
    ):
        response = fleet.proxy.send("/v1/completions", body, origin | more, method).getresponse()
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, "*"), (
            response.read()
        )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": STORY, "max_tokens": 2}),
        ("/v1/responses", {"input": STORY, "max_output_tokens": 2}),
    ],
)
def test_one_id_finds_the_request_everywhere(fleet, path, body):
    name = f"trace{new_salt()[:8]}"
    response = fleet.proxy.send(
        path, body | {"cache_salt": name}, HEADERS | {"X-Request-Id": name}
    ).getresponse()
    answer_id = json.load(response)["id"]
    assert (response.getheader("X-Request-Id"), name in answer_id, "127." in answer_id) == (name, True, False)
    (line,) = eventually(lambda: [each for each in fleet.proxy.request_lines() if each["id"] == name])
    assert eventually(
        lambda: re.search(f"load request=\\S*{line['engine_id']}", fleet.d.process.log.read_text())
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_vllm_bench_serve_has_no_warning(fleet, backend):
    endpoint = "/v1/chat/completions" if backend == "openai-chat" else "/v1/completions"
    flags = (
        f"--base-url {fleet.proxy.url} --backend {backend} --endpoint {endpoint} --dataset-name random "
        "--random-input-len 128 --random-output-len 8 --num-prompts 8 --temperature 0"
    )
    command = [
        environment(CURRENT).python,
        "-m",
        "vllm.entrypoints.cli.main",
        "bench",
        "serve",
        *flags.split(),
    ]
    command += ["--header", f"Authorization=Bearer {KEY}"]
    variables = variables_for(CURRENT) | {"OPENAI_API_KEY": KEY}
    printed = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=600, check=True
    ).stdout
    assert re.search(r"Successful requests: +8\b", printed), printed
    assert not re.search(r"^WARNING: |Error", printed, re.MULTILINE), printed
