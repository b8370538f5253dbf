"""Engines that fail, and clients that leave."""

import json

import pytest

from ascend_kv.discovery.registration import Withdraw
from tests.support import eventually

from . import engines
from .engines import DONE, event, generate, pausing, replying, text_of, waiting
from .proxies import CHAT, COMPLETE, events_in, finish, text_in

ASK = {"prompt": "Hello"}
STREAM = ASK | {"stream": True}
EXPECTED = text_of(generate(b"Hello", 16))
FAILED_LOAD = event({"error": {"message": "Internal server error", "code": 500}}) + DONE


def assert_released(lease):
    assert lease.wait(10)


@pytest.mark.parametrize("body", [ASK, STREAM])
@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("role", "PD")
def test_an_engines_error_reaches_the_client(proxy, fleet, role, status, body):
    p, d = fleet("PD")
    {"P": p, "D": d}[role].script = [replying(status, '{"error": "no"}')]
    assert proxy.fetch(COMPLETE, body) == (status, b'{"error": "no"}')
    assert (len(p.seen), len(d.seen)) == (1, role == "D")
    for lease in p.leases:
        assert_released(lease)


def test_a_ticket_that_d_quotes_is_hidden(proxy, fleet):
    async def quote(engine, request, body):
        return await replying(400, json.dumps({"input": body}))(engine, request, body)

    p, d = fleet("PD")
    d.script = [quote]
    quoted = json.loads(proxy.fetch(COMPLETE, ASK)[1])["input"]["kv_transfer_params"]
    assert quoted["id"] == quoted["boot"] == "<hidden>"
    assert p.leases[0].ticket["id"] not in proxy.log.read_text()


@pytest.mark.parametrize("body", [ASK, STREAM])
@pytest.mark.parametrize("failure", [replying(500, "{}"), replying(429, "{}"), replying(200, ""), None])
def test_a_d_that_fails_before_the_first_byte_is_replaced(proxy, fleet, failure, body):
    p, bad, good = fleet("PDD")
    bad.script = [failure or (pausing(0) if body is STREAM else waiting)]
    client = proxy.send(COMPLETE, body)
    if not failure:
        assert eventually(lambda: bad.seen)
        bad.kill_http()
    status, data = finish(client)
    assert (status, text_in(data)) == (200, EXPECTED)
    sent = [d.seen[0][1]["kv_transfer_params"]["id"] for d in (bad, good)]
    assert sent == [lease.ticket["id"] for lease in p.leases]
    assert bad.seen[0][0]["X-Request-Id"] != good.seen[0][0]["X-Request-Id"]
    assert_released(p.leases[0])
    assert not p.leases[1].wait(0)


@pytest.mark.parametrize("failure", [replying(503, "{}"), replying(200, "<html>"), waiting])
def test_a_p_that_fails_is_replaced(proxy, fleet, failure):
    bad, good, _ = fleet("PPD")
    bad.script = [failure]
    client = proxy.send(COMPLETE, ASK)
    if failure is waiting:
        assert eventually(lambda: bad.seen)
        bad.kill_http()
    assert text_in(finish(client)[1]) == EXPECTED
    assert len(bad.seen) == len(good.seen) == 1


def test_many_dead_ds_cost_no_request(proxy, fleet):
    _, *dead, _ = fleet("P" + "D" * 7)
    for d in dead:
        d.kill_http()
    assert text_in(proxy.fetch(COMPLETE, ASK)[1]) == EXPECTED


def test_a_dead_pair_is_a_503_until_it_is_back(proxy, fleet, engine):
    _, d = fleet("PD")
    d.kill_http()
    assert proxy.fetch(COMPLETE, ASK)[0] == proxy.fetch("/readiness")[0] == 503
    engine("D", d.port)
    assert eventually(lambda: proxy.answers("/readiness"))
    assert text_in(proxy.fetch(COMPLETE, ASK)[1]) == EXPECTED


@pytest.mark.parametrize("how", ["killed", "ends early", "ends inside an event", "says so"])
def test_a_d_that_fails_after_the_first_byte_ends_the_stream_with_an_error(proxy, fleet, how):
    p, bad, other = fleet("PDD")
    bad.script = [
        pausing(2, then={"ends inside an event": b'data: {"cho', "says so": FAILED_LOAD}.get(how, b""))
    ]
    response = proxy.send(COMPLETE, STREAM).getresponse()
    data = b"".join(response.readline() for _ in range(4))
    bad.kill_http() if how == "killed" else bad.gate.set()
    data += response.read()
    assert text_in(data) == EXPECTED[:4]
    assert events_in(data)[-1]["error"]["code"] == (500 if how == "says so" else 502)
    assert (DONE in data) == (how == "says so")
    assert not other.seen
    assert_released(p.leases[0])


def test_a_failed_load_after_a_chats_role_is_retried_with_another_p(proxy, fleet):
    *ps, d = fleet("PPD")
    d.script = [pausing(1, then=FAILED_LOAD)]
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 6}
    response = proxy.send(CHAT, body).getresponse()
    d.gate.set()
    data = response.read()
    assert text_in(data) == text_of(generate(engines.tokens_of(body)[0], 6))
    assert (data.count(b"role"), data.count(DONE), len({each["id"] for each in events_in(data)})) == (1, 1, 1)
    assert [len(p.seen) for p in ps] == [1, 1]


def test_an_error_event_with_nowhere_to_retry_is_relayed(proxy, fleet):
    _, d = fleet("PD")
    d.script = [replying(200, FAILED_LOAD.decode(), "text/event-stream")]
    assert proxy.fetch(COMPLETE, STREAM) == (200, FAILED_LOAD)


@pytest.mark.parametrize(
    ("role", "step", "body"), [("P", waiting, ASK), ("D", waiting, ASK), ("D", pausing(1), STREAM)]
)
def test_a_client_that_leaves_cancels_upstream_and_frees_p(proxy, fleet, role, step, body):
    p, d = fleet("PD")
    busy, before = {"P": p, "D": d}[role], proxy.metrics()
    busy.script = [step]
    client = proxy.send(COMPLETE, body)
    assert eventually(lambda: busy.seen)
    client.close()
    assert eventually(lambda: busy.cancelled)
    assert len(p.leases) == len(d.seen) == (role == "D")
    for lease in p.leases:
        assert_released(lease)
    assert (proxy.metrics() - before)["requests:499"] == 1


def test_a_prefill_whose_ticket_never_came_is_withdrawn_by_name(proxy, fleet):
    p, _ = fleet("PD")
    withdrawn, p.script = [], [waiting]
    p.endpoint.server.handle(Withdraw, lambda message: withdrawn.append(message.request))
    client = proxy.send(COMPLETE, ASK)
    assert eventually(lambda: p.seen)
    client.close()
    assert eventually(lambda: withdrawn) == [p.seen[0][0]["X-Request-Id"][-32:]]


def test_a_silent_engine_is_timed_out(own_proxy, fleet):
    proxy = own_proxy("--timeout", "2")
    p, d = fleet("PD", at=proxy)
    d.script = [waiting]
    status, data = proxy.fetch(COMPLETE, ASK)
    assert (status, b"no byte moved for 2 s" in data) == (504, True)
    assert_released(p.leases[0])


@pytest.mark.slow
def test_a_frozen_engine_loses_its_requests_to_another(proxy, fleet):
    _, frozen, _ = fleet("PDD")
    frozen.is_frozen = True
    assert text_in(proxy.fetch(COMPLETE, ASK)[1]) == EXPECTED
    assert proxy.states()[frozen.address] == "unreachable"
