"""An engine that fails what its peers serve is rested."""

import select
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_kv.proxy import resting
from tests.support import eventually

from .engines import answer, pausing, replying, waiting
from .proxies import COMPLETE, text_in
from .test_faults import ASK, EXPECTED, FAILED_LOAD, STREAM


def rests(proxy):
    return sum(count for name, count in proxy.metrics().items() if name.startswith("instance_rests:"))


def statuses(proxy, count, body=ASK, headers=None, clients=1):
    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(lambda _: proxy.fetch(COMPLETE, body, headers)[0], range(count)))


@pytest.mark.parametrize(("status", "prefills"), [(500, True), (500, False), (404, True), (400, True)])
def test_four_bad_decoders_of_sixteen_cost_few_requests_and_prefills(proxy, fleet, status, prefills):
    p, *decoders = fleet("P" + "D" * 16, prefills=prefills)
    for d in decoders[::4]:
        d.default = replying(status, "{}")
    assert statuses(proxy, 384, clients=32)[200] >= 0.99 * 384
    assert len(p.seen) <= 1.2 * 384
    assert {d for d in decoders if proxy.states()[d.address] == "resting"} >= {*decoders[::4]}


@pytest.mark.parametrize("role", "PD")
def test_an_engine_with_another_key_is_rested_and_probed_until_it_serves(proxy, fleet, role):
    engines = fleet("PPDD", key="right")
    bad, key = engines["PD".index(role) * 2], {"Authorization": "Bearer right"}
    bad.key = "other"
    assert statuses(proxy, 40, headers=key) == {200: 40}
    assert (proxy.states()[bad.address], proxy.answers("/readiness")) == ("resting", True)
    bad.key = "right"
    assert eventually(lambda: statuses(proxy, 2, headers=key) and proxy.states()[bad.address] == "serving")
    assert bad.seen


def test_an_engine_that_hangs_behind_a_good_health_check_is_rested(own_proxy, fleet):
    proxy = own_proxy("--timeout", "2")
    _, hung, _ = fleet("PDD", at=proxy)
    hung.default = waiting
    assert statuses(proxy, 1) == {200: 1}
    assert proxy.states()[hung.address] == "resting"


@pytest.mark.parametrize("status", [400, 404, 500])
@pytest.mark.parametrize("role", "PD")
def test_a_bad_request_rests_nobody(proxy, fleet, role, status):
    engines = fleet("PPPDDD")
    assert statuses(proxy, 6) == {200: 6}
    for each in engines:
        each.seen.clear()
        each.default = replying(status, "{}") if each.role == role else answer
    assert statuses(proxy, 1) == {status: 1}
    assert sum(len(each.seen) for each in engines if each.role == role) == (3 if status == 500 else 2)
    assert (statuses(proxy, 20, clients=4), rests(proxy)) == ({status: 20}, 0)


def test_an_engine_whose_clients_keep_giving_up_is_rested(proxy, fleet):
    _, hung, _ = fleet("PDD")
    hung.default = waiting

    def give_up_or_be_served():
        before, client = len(hung.seen), proxy.send(COMPLETE, ASK)
        if eventually(lambda: len(hung.seen) > before or select.select([client.sock], [], [], 0)[0]) is True:
            time.sleep(0.6)
        client.close()
        assert eventually(lambda: not proxy.metrics()["active_requests"])
        return proxy.states()[hung.address] == "resting"

    assert (eventually(give_up_or_be_served, timeout_s=60), len(hung.seen)) == (True, 3)


def test_an_engine_that_keeps_cutting_its_streams_is_rested(proxy, fleet):
    _, bad, _ = fleet("PDD")
    bad.default = pausing(1, then=FAILED_LOAD)
    bad.gate.set()
    assert eventually(lambda: statuses(proxy, 1, STREAM) and proxy.states()[bad.address] == "resting")
    assert len(bad.seen) == 3


def test_a_web_page_is_no_answer(proxy, fleet):
    _, bad, _ = fleet("PDD")
    bad.default = replying(200, "<html>")
    assert (text_in(proxy.fetch(COMPLETE, ASK)[1]), proxy.states()[bad.address]) == (EXPECTED, "resting")


def test_a_new_adapter_is_found_and_rests_nobody(proxy, fleet):
    _, p, _, d = fleet("PPDD")
    assert eventually(lambda: all(each["models"] for each in proxy.instances().values()))
    p.adapters = d.adapters = ["new"]
    assert (statuses(proxy, 10, ASK | {"model": "new"}), rests(proxy)) == ({200: 10}, 0)


def test_the_last_of_a_role_does_not_rest(proxy, fleet):
    _, bad, good = fleet("PDD")
    bad.script = [replying(500, "{}")]
    assert statuses(proxy, 1) == {200: 1}
    assert eventually(lambda: proxy.states()[bad.address] == "resting")
    good.say_goodbye()
    assert eventually(lambda: proxy.states()[bad.address] == "serving")
    assert statuses(proxy, 3) == {200: 3}


@pytest.mark.parametrize(
    ("body", "miss"), [(ASK, replying(500, "{}")), (STREAM, replying(200, FAILED_LOAD.decode()))]
)
def test_a_miss_rests_no_decoder(proxy, fleet, body, miss):
    _, *decoders = fleet("PDD", prefills=False)
    for d in decoders:
        d.script = [miss, answer] * 4
    assert (statuses(proxy, 8, body), rests(proxy)) == ({200: 8}, 0)


def test_a_prefiller_that_dies_under_a_load_rests_no_decoder(proxy, fleet):
    dying, _, d, _ = fleet("PPDD")

    async def fail_to_load(engine, request, body):
        await dying._cut()
        return await replying(500, "{}")(engine, request, body)

    d.script = [fail_to_load]
    assert statuses(proxy, 1) == {200: 1}
    assert eventually(lambda: proxy.states()[dying.address] == "unreachable")
    assert not rests(proxy)


def test_rests_double_up_to_a_minute_and_are_forgotten(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(resting.time, "monotonic", lambda: now[0])
    rest, lengths = resting.Rest(), []
    for _ in range(8):
        lengths.append(rest.begin(now[0]))
        assert (rest.begin(now[0] - 0.5), rest.wants_probe) == (0, False)  # one of the same burst
        now[0] += lengths[-1]
        assert rest.wants_probe
    assert lengths == [1, 2, 4, 8, 16, 32, 60, 60]
    rest.note_served(now[0])
    now[0] += 61
    assert (rest.is_on, rest.begin(now[0])) == (False, 1)
