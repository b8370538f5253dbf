"""`--skip-prefill`, and which D gets a later turn."""

import pytest

from tests.support import eventually

from .engines import pausing, replying
from .proxies import CHAT, COMPLETE, text_in
from .test_faults import ASK, EXPECTED

SAYS_SO = {"links_ahead": True}  # as today's connector, whose `prefills` is no mere default


def say(text, role="user"):
    return {"role": role, "content": text}


def take_turn(proxy, history, text, headers=None):
    history.append(say(text))
    status, data = proxy.fetch(CHAT, {"messages": history, "max_tokens": 400}, headers)
    assert status == 200
    history.append(say(text_in(data), "assistant"))


def test_by_default_no_prefill_is_skipped(proxy, fleet):
    fleet("D", beat=SAYS_SO)
    response = proxy.send(COMPLETE, ASK).getresponse()
    assert (response.status, response.getheader("Retry-After")) == (503, "1")


def test_fallback_needs_a_d_that_has_said_that_it_prefills(own_proxy, fleet):
    proxy = own_proxy("--skip-prefill", "fallback")
    unable = fleet("D", at=proxy, prefills=False, beat=SAYS_SO) + fleet("D", at=proxy)
    assert proxy.fetch(COMPLETE, ASK)[0] == proxy.fetch("/readiness")[0] == 503
    (d,) = fleet("D", at=proxy, beat=SAYS_SO)
    assert [text_in(proxy.fetch(COMPLETE, ASK)[1]) for _ in range(3)] == [EXPECTED] * 3
    assert [body["kv_transfer_params"] for _, body in d.seen] == [{"skip_prefill": True}] * 3
    assert (proxy.answers("/readiness"), [each.seen for each in unable]) == (True, [[], []])

    (p,) = fleet("P", at=proxy)
    assert (proxy.fetch(COMPLETE, ASK)[0], len(p.seen)) == (200, 1)
    p.kill_http()
    assert proxy.fetch(COMPLETE, ASK)[0] == 200
    assert proxy.metrics()["skipped_prefills:no_prefiller"] == 4


def test_auto_skips_what_is_mostly_cached_on_d(own_proxy, fleet):
    proxy = own_proxy("--skip-prefill", "auto")
    p, *decoders = fleet("PDD", at=proxy, beat=SAYS_SO)
    history, prefills = [], []
    for text in "a" * 1500, "Why? " * 150, "Go on.", "b" * 3000:
        take_turn(proxy, history, text)
        prefills.append(len(p.seen))
    assert (prefills, sorted(len(d.seen) for d in decoders)) == ([1, 1, 1, 2], [0, 4])


def test_a_d_given_by_a_flag_that_refuses_gets_its_prefill(own_proxy, engine):
    p, d = engine("P"), engine("D")
    proxy = own_proxy("--skip-prefill", "auto", "--prefill", p.address, "--decode", d.address)
    assert eventually(lambda: set(proxy.states().values()) == {"serving"})
    d.script = [replying(500, "{}")]
    assert [text_in(proxy.fetch(COMPLETE, ASK)[1]) for _ in range(2)] == [EXPECTED] * 2
    assert ["boot" in body["kv_transfer_params"] for _, body in d.seen] == [False, True, True]


def test_a_bad_request_does_not_end_the_fallback(own_proxy, engine):
    decoders = [engine("D"), engine("D")]
    proxy = own_proxy("--skip-prefill", "fallback", "--decode", *(d.address for d in decoders))
    for d in decoders:
        d.script = [replying(500, "{}")]
    assert [proxy.fetch(COMPLETE, ASK)[0] for _ in range(3)] == [500, 200, 200]


def test_even_short_conversations_stay_on_their_decoders(proxy, fleet):
    _, *decoders = fleet("PDDD")
    histories = [[] for _ in range(4)]
    for turn in range(3):
        for number, history in enumerate(histories):
            take_turn(proxy, history, f"Topic {number}, turn {turn}")
    topics = [[body["messages"][0]["content"] for _, body in d.seen] for d in decoders]
    assert sorted((len(each), len(set(each))) for each in topics) == [(3, 1), (3, 1), (6, 2)]


def test_every_proxy_sends_a_session_to_one_decoder(proxy, own_proxy, fleet):
    p, *decoders = fleet("PDDD")
    other = own_proxy("--prefill", p.address, "--decode", *(d.address for d in reversed(decoders)))
    for number in range(30):
        for each in proxy, other, proxy:
            assert each.fetch(COMPLETE, {"prompt": f"{each.port}"}, {"X-Session-Id": f"s{number}"})[0] == 200
    sessions = [{headers["X-Session-Id"] for headers, _ in d.seen} for d in decoders]
    assert (sum(map(len, sessions)), max(map(len, sessions)) < 30) == (30, True)


@pytest.mark.parametrize("headers", [{"X-Session-Id": "hot"}, {}])
def test_a_busy_session_or_conversation_spills_over(proxy, fleet, headers):
    _, *decoders = fleet("PDD")
    proxy.fetch(COMPLETE, ASK, headers)
    for d in decoders:
        d.default = pausing(1)
    later = {"prompt": "Hello, again", "stream": True}
    streams = [proxy.send(COMPLETE, later, headers).getresponse() for _ in range(20)]
    assert 12 <= max(len(d.seen) for d in decoders) <= 16
    for stream in streams:
        stream.close()
