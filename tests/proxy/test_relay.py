"""What reaches the engines and the client when all is well."""

import json
import re
import time

import openai
import psutil
import pytest

from tests.support import eventually

from . import engines
from .engines import generate, pausing, text_of
from .proxies import CHAT, COMPLETE, finish, text_in

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), [(COMPLETE, {"prompt": "Hello"}), (CHAT, HELLO)])
def test_the_client_gets_ds_bytes_and_d_gets_ps_ticket(proxy, fleet, path, body, stream):
    p, d = fleet("PD")
    body = body | {"stream": stream, "max_completion_tokens": 9, "stream_options": {"a": 1}, "seed": 1 << 80}
    headers = {"Authorization": "Bearer key", "X-Request-Id": "___prefill_addr_192.0.2.1:1___"}
    status, data = proxy.fetch(path, body | {"kv_transfer_params": {"remote_host": "192.0.2.1"}}, headers)
    assert (status, [data]) == (200, d.sent)

    ((p_headers, for_p),), ((d_headers, for_d),) = p.seen, d.seen
    ticket = p.leases[0].ticket | {"do_remote_prefill": True, "of_another_connector": [1 << 70, None]}
    assert for_d == body | {"kv_transfer_params": ticket}
    params = for_p.pop("kv_transfer_params")
    assert {key: value for key, value in params.items() if value} == {"do_remote_decode": True}
    del body["stream_options"]
    limits = {"max_tokens": 1, "min_tokens": 1, "max_completion_tokens": 1 if path == CHAT else 9}
    assert for_p == body | limits | {"stream": False}
    assert p_headers["Authorization"] == d_headers["Authorization"] == "Bearer key"
    assert p_headers["X-Request-Id"] == d_headers["X-Request-Id"]
    assert re.fullmatch("---prefill-addr-192-0-2-1-1----[0-9a-f]{32}", d_headers["X-Request-Id"])


def test_a_clients_params_are_dropped_even_if_p_has_none(proxy, fleet):
    p, d = fleet("PD")
    p.script = [engines.replying(200, '{"choices": [], "kv_transfer_params": null}')]
    assert proxy.fetch(COMPLETE, rb'{"prompt": "a", "kv_transfer_param\u0073": {"port": 1}}')[0] == 200
    assert d.seen[0][1] == {"prompt": "a"}


def test_two_requests_with_one_id_are_told_apart(proxy, fleet):
    _, d = fleet("PD")
    clients = {text: proxy.send(COMPLETE, {"prompt": text}, {"X-Request-Id": "same"}) for text in "ab"}
    for text, client in clients.items():
        assert text_in(finish(client)[1]) == text_of(generate(text.encode(), 16))
    assert len({headers["X-Request-Id"] for headers, _ in d.seen}) == 2


def test_each_event_is_relayed_as_it_comes(proxy, fleet):
    _, d = fleet("PD")
    d.script = [pausing(1)]
    response = proxy.send(COMPLETE, {"prompt": "a", "stream": True}).getresponse()
    assert response.getheader("Content-Type") == "text/event-stream"
    first = response.readline()
    assert text_in(first) == text_of(generate(b"a", 2))
    d.gate.set()
    assert text_in(first + response.read()) == text_of(generate(b"a", 16))


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_events_in_pieces_and_comments_arrive_unchanged(proxy, fleet, ending):
    _, d = fleet("PD")
    sent = ending.join(
        [b": ping", '{"é'.encode(), b'data:{"choices": [{"text": "recomputed"}]}', b"data: [DONE]"]
    )

    async def dribble(engine, request, body):
        response = await engines.begin(request)
        for at in range(0, len(sent), 3):
            await response.write(sent[at : at + 3])
            time.sleep(0.002)
        return response

    d.script = [dribble]
    assert proxy.fetch(COMPLETE, {"prompt": "a", "stream": True}) == (200, sent)


def test_the_openai_client(proxy, fleet):
    fleet("PD")
    before = proxy.metrics()
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="key", max_retries=0)
    models = client.models.list()
    assert (models.data[0].id, models.key) == ("toy", "Bearer key")
    stream = client.chat.completions.create(model="toy", stream=True, max_tokens=5, **HELLO)
    text = "".join(chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta)
    assert text == text_of(generate(engines.tokens_of(HELLO)[0], 5))
    assert eventually(lambda: (proxy.metrics() - before)["requests:200"] == 1)


def test_a_conversation_stays_with_its_p_and_streams_spread_over_ds(proxy, fleet):
    *ps, d1, d2 = fleet("PPDD")
    d1.script, d2.script = [pausing(1)] * 4, [pausing(1)] * 4
    prompts = [letter * 5000 * turn for turn in (1, 2) for letter in "abba"]
    responses = [proxy.send(COMPLETE, {"prompt": prompt, "stream": True}).getresponse() for prompt in prompts]
    assert [{body["prompt"][0] for _, body in p.seen} for p in ps] == [{"a"}, {"b"}]
    assert len(d1.seen) == len(d2.seen) == 4
    for response in responses:
        response.close()


def test_a_slow_reader_holds_d_back_and_costs_no_memory(proxy, fleet):
    _, d = fleet("PD")
    piece, pieces, written = engines.event({"choices": [{"text": "x" * 65536}]}), 2000, []

    async def flood(engine, request, body):
        response = await engines.begin(request)
        for _ in range(pieces):
            written.append(await response.write(piece))
        await response.write(engines.DONE)
        return response

    def has_stalled():
        before = len(written)
        time.sleep(0.5)
        return len(written) == before

    d.script, memory = [flood], psutil.Process(proxy.process.pid).memory_info
    before = memory().rss
    response = proxy.send(COMPLETE, {"prompt": "a", "stream": True}).getresponse()
    assert eventually(has_stalled)
    assert len(written) < pieces / 2  # the rest is in the kernel's socket buffers
    assert memory().rss - before < 16 << 20
    assert len(response.read()) == pieces * len(piece) + len(engines.DONE)
    assert memory().rss - before < 32 << 20


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (COMPLETE, b"{", 400, "not a JSON object"),
        (COMPLETE, b"[]", 400, "not a JSON object"),
        (COMPLETE, b'{"a":' * 100000, 400, "not a JSON object"),
        (COMPLETE, None, 405, "takes POST"),
        ("/v1/embeddings", b"{}", 404, "the routes are"),
        (COMPLETE, b"{}", 503, "no prefill instance"),
        ("/readiness", None, 503, "no prefill instance"),
        ("/v1/models", None, 503, "no decode instance"),
    ],
    ids=range(8),
)
def test_what_cannot_be_served_is_refused_by_cause(proxy, path, body, status, message):
    found, data = proxy.fetch(path, body)
    assert found == status
    assert message in json.loads(data)["error"]["message"]
