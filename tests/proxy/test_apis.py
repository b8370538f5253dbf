"""What tests/fleet/test_apis.py cannot make a real engine do, or see it receive."""

import json
import re

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support import eventually

from .engines import DONE, event, recomputed, replying
from .proxies import CHAT, COMPLETE, events_in, text_in
from .test_faults import ASK, EXPECTED, STREAM

MESSAGES, RESPONSES, GENERATE = "/v1/messages", "/v1/responses", "/inference/v1/generate"
TALK = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


def named(name, **fields):
    return b"event: %s\n" % name.encode() + event({"type": name, **fields})


def streaming(*events):
    return replying(200, b"".join(events).decode(), "text/event-stream")


START, STOP = named("message_start", message={"id": "1"}), named("message_stop")
TEXT = named("content_block_start", index=0, content_block={"type": "text", "text": "a"})
HANDED_BACK = named("message_delta", delta={"stop_reason": "stop_sequence", "stop_sequence": "recomputed"})
CREATED, DELTA, COMPLETED = (
    named(f"response.{name}") for name in ("created", "output_text.delta", "completed")
)


@pytest.mark.parametrize(
    ("path", "body", "for_p"),
    [
        (MESSAGES, TALK, {"max_tokens": 1}),
        (
            RESPONSES,
            {"input": "a", "background": True},
            {"max_output_tokens": 1, "store": False, "background": False},
        ),
        (
            GENERATE,
            {"token_ids": [1], "sampling_params": {"seed": 1}},
            {"sampling_params": {"seed": 1, "max_tokens": 1, "min_tokens": 1}},
        ),
    ],
)
def test_p_is_asked_for_one_token_in_each_apis_words(proxy, fleet, path, body, for_p):
    p, d = fleet("PD")
    d.script = [replying(200, "{}")]
    assert proxy.fetch(path, body)[0] == 200
    (_, asked), (_, decoded) = p.seen[0], d.seen[0]
    assert decoded.pop("kv_transfer_params")["id"] == p.leases[0].ticket["id"]
    assert asked.pop("kv_transfer_params")["do_remote_decode"]
    assert asked.pop("request_id", None) == decoded.pop("request_id", None)
    assert (asked, decoded) == (body | for_p | {"stream": False}, body)


@pytest.mark.parametrize(
    ("path", "failed", "whole"),
    [
        (MESSAGES, [START, named("error", error={"message": "no"})], [START, TEXT, STOP]),
        (MESSAGES, [START, HANDED_BACK, STOP], [START, TEXT, STOP]),
        (RESPONSES, [CREATED], [CREATED, DELTA, COMPLETED]),
    ],
)
def test_a_stream_that_fails_after_its_opening_events_is_retried_unseen(proxy, fleet, path, failed, whole):
    _, d = fleet("PD", prefills=False)
    d.script = [streaming(*failed), streaming(*whole)]
    assert proxy.fetch(path, TALK | {"stream": True}) == (200, b"".join(whole))


@pytest.mark.parametrize(
    ("ending", "message"), [([], "ended early"), ([HANDED_BACK, STOP], "cannot be taken up")]
)
def test_the_anthropic_client_hears_of_a_cut_stream(proxy, fleet, ending, message):
    fleet("PD")[1].script = [streaming(START, TEXT, *ending)]
    client = anthropic.Anthropic(base_url=proxy.url, api_key="key", max_retries=0)
    with pytest.raises(anthropic.APIStatusError, match=message):
        list(client.messages.create(**TALK, stream=True))


def test_the_openai_client_hears_of_a_cut_response(proxy, fleet):
    fleet("PD")[1].script = [streaming(CREATED, DELTA)]
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="key", max_retries=0)
    with pytest.raises(openai.APIError, match="ended early"):
        list(client.responses.create(model="toy", input="a", stream=True))


@pytest.mark.parametrize(
    ("path", "cut"),
    [(MESSAGES, {"stop_sequence": "recomputed"}), (GENERATE, {"choices": [{"stop_reason": "recomputed"}]})],
)
def test_an_answer_that_was_handed_back_starts_anew(proxy, fleet, path, cut):
    fleet("PD")[1].script = [replying(200, json.dumps(cut)), replying(200, '{"whole": true}')]
    assert proxy.fetch(path, TALK) == (200, b'{"whole": true}')


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["recomputed", ["end", "recomputed"]])
def test_a_stop_string_that_is_also_a_stop_reason_is_an_ordinary_stop(proxy, fleet, stop, stream):
    _, d = fleet("PD", recomputes=False)
    d.script = [recomputed(4)]
    status, data = proxy.fetch(COMPLETE, ASK | {"stop": stop, "stream": stream})
    assert (status, [data], text_in(data)) == (200, d.sent, EXPECTED[:4])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("of_p", "params", "expected"),
    [({"cached_tokens": 0}, {}, 0), (None, {}, None), (None, {"remote_prefill_cached_tokens": 199}, 199)],
)
def test_cached_tokens_are_ps(proxy, fleet, of_p, params, expected, stream):
    def usage(details):
        return {"choices": [], "usage": {"prompt_tokens": 200, "prompt_tokens_details": details}}

    p, d = fleet("PD")
    p.script = [replying(200, json.dumps(usage(of_p) | {"kv_transfer_params": params}))]
    of_d = usage({"cached_tokens": 199})
    d.script = [streaming(event(of_d), DONE) if stream else replying(200, json.dumps(of_d))]
    _, data = proxy.fetch(COMPLETE, ASK | {"stream": stream})
    told = (events_in(data) or [json.loads(data)])[0]["usage"]
    assert (told["prompt_tokens"], told.get("prompt_tokens_details", {}).get("cached_tokens")) == (
        200,
        expected,
    )


def test_end_to_end_headers_pass_both_ways_and_others_do_not(proxy, fleet):
    async def with_headers(engine, request, body):
        return web.json_response(
            {}, headers={"X-Load": "1", "Keep-Alive": "timeout=5", "X-Request-Id": "inner"}
        )

    p, d = fleet("PD")
    d.script = [with_headers]
    passing = {"X-Vllm-Priority": "-3", "Anthropic-Version": "1", "User-Agent": "ours"}
    others = {"Connection": "X-Hop", "X-Hop": "1", "Proxy-Authorization": "x", "X-Data-Parallel-Rank": "3"}
    response = proxy.send(COMPLETE, ASK, passing | others | {"X-Request-Id": "outer"}).getresponse()
    assert [response.getheader(name) for name in ("X-Load", "Keep-Alive", "X-Request-Id")] == [
        "1",
        None,
        "outer",
    ]
    for engine, also in (p, []), (d, ["X-Data-Parallel-Rank"]):
        seen = engine.seen[0][0]
        assert ({name: seen[name] for name in passing}, [name for name in others if name in seen]) == (
            passing,
            also,
        )


@pytest.mark.parametrize("given", ["a" * 5000, "___prefill_addr_192.0.2.1:1___decode_addr_x", "é", "a b\t%s"])
def test_a_callers_id_reaches_engines_bounded_and_harmless(proxy, fleet, given):
    _, d = fleet("PD")
    response = proxy.send(COMPLETE, ASK, {"X-Request-Id": given}).getresponse()
    assert (response.status, 0 < len(response.getheader("X-Request-Id")) <= 256) == (200, True)
    assert re.fullmatch(r"[A-Za-z0-9-]{0,65}[0-9a-f]{32}", d.seen[0][0]["X-Request-Id"])


@pytest.mark.parametrize("body", [ASK, STREAM])
def test_a_v0_engines_addresses_stay_out_of_the_answer(proxy, fleet, engine, body):
    async def quote_id(engine, request, body):
        output = {"id": f"cmpl-{request.headers['X-Request-Id']}", "choices": []}
        step = streaming(event(output), DONE) if body.get("stream") else replying(200, json.dumps(output))
        return await step(engine, request, body)

    fleet("P")
    d = engine("D")
    d.kv_address, d.script = "127.0.0.1:9", [quote_id]  # as our pipe has a port of its own
    d.join(proxy.register_port)
    assert eventually(lambda: proxy.answers("/readiness"))
    status, data = proxy.fetch(COMPLETE, body)
    assert (status, b"addr" in data, b"127.0.0.1" in data) == (200, False, False)
    assert "___decode_addr_127.0.0.1:9_" in d.seen[0][0]["X-Request-Id"]


@pytest.mark.parametrize("key", [None, "key"])
def test_several_models_share_the_endpoint(proxy, fleet, key):
    """With a key, the proxy can learn the models only through a client."""
    fleets = {model: fleet("PDD", model=model, key=key) for model in ("a", "b")}
    headers = {"Authorization": "Bearer key"}
    for model in "ab" * 6:
        assert proxy.fetch(CHAT, TALK | {"model": model}, headers)[0] == 200
        assert proxy.fetch("/tokenize", {"model": model, "prompt": "a"}, headers)[0] == 200
    listed = json.loads(proxy.fetch("/v1/models", headers=headers)[1])["data"]
    assert sorted(model["id"] for model in listed) == ["a", "b"]
    assert set(proxy.states().values()) == {"serving"}
    assert proxy.fetch(CHAT, TALK | {"model": "c"}, headers)[0] == 404

    for _ in range(8):
        assert proxy.fetch(COMPLETE, ASK, headers)[0] == 200
    for p, *decoders in fleets.values():
        tickets = {
            body["kv_transfer_params"]["id"]
            for d in decoders
            for _, body in d.seen
            if "kv_transfer_params" in body
        }
        assert tickets <= {lease.ticket["id"] for lease in p.leases}

    for d in fleets["b"][1:]:
        proxy.drain(d.address).getresponse()
    status, data = proxy.fetch(CHAT, TALK | {"model": "b"}, headers)
    assert (status, b"no decode instance is serving the model 'b'" in data) == (503, True)


@pytest.mark.parametrize(
    "path", ["/reset_prefix_cache", "/sleep", "/v1/load_lora_adapter", "/v1/responses/../../sleep"]
)
def test_administrative_routes_are_not_reachable(proxy, fleet, path):
    started = fleet("PD")
    assert (proxy.fetch(path, {})[0], [each.seen for each in started]) == (404, [[], []])


@pytest.mark.parametrize("body", [ASK, STREAM])
def test_a_request_explains_its_time(proxy, fleet, body):
    p, bad, good = fleet("PDD")
    bad.script, name = [replying(500, "{}")], f"timed-{len(body)}"
    assert eventually(lambda: proxy.instances()[good.address]["models"])
    response = proxy.send(COMPLETE, body, {"X-Request-Id": name}).getresponse()
    assert text_in(response.read()) == EXPECTED
    stages = re.findall(r"(\w+);dur=[\d.]+", response.getheader("Server-Timing"))
    assert stages == ["receive", "retries", "prefill", "first_output", *["decode"] * (body is ASK)]
    (line,) = eventually(lambda: [each for each in proxy.request_lines() if each["id"] == name])
    assert [line[key] for key in ("p", "d", "model", "status")] == [p.address, good.address, "toy", 200]
    assert (line["engine_id"], line["failures"]) == (
        good.seen[0][0]["X-Request-Id"],
        [f"D at {bad.address}: it answered 500"],
    )
    assert (
        sum(line[f"{stage}_ms"] for stage in {*stages, "decode"}) <= line["total_ms"] + 0.5
    )  # each is rounded


def test_a_body_from_a_file_with_a_byte_order_mark(proxy, fleet):
    _, d = fleet("PD")
    _, data = proxy.fetch(COMPLETE, json.dumps(ASK).encode("utf-8-sig"), {"X-User": "José".encode()})
    assert (text_in(data), d.seen[0][0]["X-User"]) == (EXPECTED, "José")
