"""Decoders that fail a request in place of computing its prompt."""

import pytest

from tests.support import eventually

from .engines import replying
from .proxies import CHAT, COMPLETE, text_in
from .test_faults import ASK, EXPECTED, FAILED_LOAD, STREAM

TALK = {"messages": [{"role": "user", "content": "Hello"}]}
SCORING = [
    (COMPLETE, ASK | {"prompt_logprobs": 0}),
    (COMPLETE, STREAM | {"echo": True, "logprobs": 0}),
    (COMPLETE, ASK | {"use_beam_search": True}),
    (CHAT, TALK | {"prompt_logprobs": 1}),
    (CHAT, TALK | {"echo": True}),
]
MISS = replying(500, "{}")


@pytest.mark.parametrize(
    ("body", "miss"), [(ASK, MISS), (STREAM, replying(200, FAILED_LOAD.decode(), "text/event-stream"))]
)
def test_a_miss_is_prefilled_again_for_the_only_d(proxy, fleet, body, miss):
    p, d = fleet("PD", prefills=False)
    assert proxy.instances()[d.address]["prefills"] is False
    d.script = [miss]
    status, data = proxy.fetch(COMPLETE, body)
    assert (status, text_in(data)) == (200, EXPECTED)
    assert [body["kv_transfer_params"]["id"] for _, body in d.seen] == [
        each.ticket["id"] for each in p.leases
    ]


def test_a_second_miss_reaches_the_client(proxy, fleet):
    _, d = fleet("PD", prefills=False)
    d.script = [MISS] * 3
    assert (proxy.fetch(COMPLETE, ASK)[0], len(d.seen)) == (500, 2)


@pytest.mark.parametrize(("path", "body"), SCORING)
def test_what_cannot_use_loaded_kv_needs_a_d_that_prefills(proxy, fleet, path, body):
    p, d = fleet("PD", prefills=False)
    status, data = proxy.fetch(path, body)
    assert (status, b"on_miss" in data, p.seen) == (400, True, [])

    (able,) = fleet("D")
    assert [proxy.fetch(path, body)[0] for _ in range(3)] == [200] * 3
    assert (len(able.seen), d.seen) == (3, [])


@pytest.mark.parametrize(
    "fields", [{"echo": True}, {"logprobs": 1}, {"prompt_logprobs": None, "echo": False}]
)
def test_what_scores_no_prompt_is_served(proxy, fleet, fields):
    fleet("PD", prefills=False)
    assert proxy.fetch(COMPLETE, ASK | fields)[0] == 200


def test_a_d_that_has_not_said_is_asked_and_its_500_explained(own_proxy, engine):
    p, d = engine("P"), engine("D")
    proxy, (path, body) = own_proxy("--prefill", p.address, "--decode", d.address), SCORING[0]
    assert eventually(lambda: proxy.answers("/readiness"))
    assert proxy.fetch(path, body)[0] == 200
    d.script = [MISS]
    status, data = proxy.fetch(path, body)
    assert (status, b"on_miss" in data, len(d.seen)) == (400, True, 2)
