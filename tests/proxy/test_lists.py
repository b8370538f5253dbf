"""A list of prompts is served as a request for each, and answered as one."""

import json

import pytest

from tests.support import eventually

from . import engines
from .engines import generate, text_of
from .proxies import COMPLETE, events_in, text_in


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["a", "bb", "ccc"], [[97], [98, 98], [99, 99, 99]]])
def test_the_answer_is_one_engines(proxy, fleet, prompts, stream):
    p, _ = fleet("PD")
    body = {"prompt": prompts, "n": 2, "max_tokens": 5, "stream": stream, "stream_options": {"usage": 1}}
    status, data = proxy.fetch(COMPLETE, body)
    outputs = events_in(data) or [json.loads(data)]
    expected = [text_of(generate(prompt, 5)) for prompt in (b"a", b"bb", b"ccc") for _ in range(2)]
    assert (status, [text_in(data, index) for index in range(6)]) == (200, expected)
    assert len({output["id"] for output in outputs}) == 1
    assert [output["usage"] for output in outputs if output.get("usage")] == [
        {"prompt_tokens": 12, "completion_tokens": 30, "total_tokens": 42}
    ]
    assert (data.count(b"[DONE]"), data.endswith(engines.DONE)) == (stream, stream)
    assert sorted(seen["prompt"] for _, seen in p.seen) == prompts


def test_no_ticket_waits_for_another_prompts_prefill(proxy, fleet):
    p, d = fleet("PD")
    p.script = [engines.waiting]
    connection = proxy.send(COMPLETE, {"prompt": list("abcdefgh") * 40})
    assert eventually(lambda: len(d.seen) == 319)
    p.gate.set()
    choices = json.load(connection.getresponse())["choices"]
    assert [choice["index"] for choice in choices] == list(range(320))


def test_embeddings_come_first_as_in_vllm(proxy, fleet):
    _, d = fleet("PD")

    async def echo(engine, request, body):
        text = f"{body.get('prompt_embeds')} {body.get('prompt')}"
        return await engines.replying(200, json.dumps({"choices": [{"index": 0, "text": text}]}))(*[None] * 3)

    for each in (_, d):
        each.script = [echo] * 3
    _, data = proxy.fetch(COMPLETE, {"prompt": "a", "prompt_embeds": ["x", "y"]})
    assert [text_in(data, index) for index in range(3)] == ["x None", "y None", "None a"]


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_prompt_ends_them_all(proxy, fleet, stream):
    p, _ = fleet("PD")
    p.script = [engines.waiting, engines.replying(400, '{"error": {"message": "too long"}}')]
    status, data = proxy.fetch(COMPLETE, {"prompt": ["a", "b"], "stream": stream})
    assert (status, json.loads(data)["error"]["message"]) == (400, "too long")
    assert eventually(lambda: p.cancelled == 1)


def test_a_client_that_leaves_cancels_every_prompt(proxy, fleet):
    p, d = fleet("PD")
    d.script = [engines.waiting] * 3
    connection = proxy.send(COMPLETE, {"prompt": ["a", "b", "c"]})
    assert eventually(lambda: len(d.seen) == 3)
    connection.close()
    assert eventually(lambda: d.cancelled == 3 and all(lease.wait(0) for lease in p.leases))


@pytest.mark.parametrize("prompts", [[["a", "b"]], [""] * 70_000], ids=["nested", "too many"])
def test_a_bad_list_is_refused(proxy, fleet, prompts):
    p, _ = fleet("PD")
    status, data = proxy.fetch(COMPLETE, {"prompt": prompts})
    assert (status, b"a list holds 1 to 65536 prompts" in data, p.seen) == (400, True, [])
