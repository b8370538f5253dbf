"""The proxy continues a request that a D, short of blocks, ended with the stop reason "recomputed"."""

import json

import pytest

from .engines import DONE, UNLIMITED, generate, recomputed, replying, text_of, tokens_of
from .proxies import CHAT, COMPLETE, events_in, text_in

TALK = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]}
ASK = {"prompt": "Hello"}
USAGE = {"stream_options": {"include_usage": True}}


def ask(proxy, body):
    status, data = proxy.fetch(CHAT if "messages" in body else COMPLETE, body)
    assert status == 200
    assert b"recomputed" not in data
    return data


def endings(data):
    outputs = events_in(data) or [json.loads(data)]
    return [c["finish_reason"] for each in outputs for c in each.get("choices", ()) if c.get("finish_reason")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [TALK, ASK, {"prompt": [1, 2, 3]}], ids=["chat", "text", "tokens"])
def test_it_continues_from_the_exact_tokens_within_the_token_limit(proxy, fleet, body, stream):
    """This model's tokens are not those that its text would be cut into."""
    p, d = fleet("PD", recomputes=True, merges=True)
    d.script = [recomputed(5), recomputed(0), recomputed(4)]
    (prompt,) = tokens_of(body)
    data = ask(proxy, body | USAGE | {"stream": stream, "max_tokens": 20, "min_tokens": 7})
    assert (text_in(data), endings(data)) == (text_of(generate(prompt, 20, merges=True)), ["length"])
    assert [(body["max_tokens"], body["min_tokens"]) for _, body in d.seen] == [
        (20, 7),
        (15, 2),
        (15, 2),
        (11, 0),
    ]
    assert [body["kv_transfer_params"]["id"] for _, body in d.seen] == [
        lease.ticket["id"] for lease in p.leases
    ]

    outputs = events_in(data) or [json.loads(data)]
    usage = {"prompt_tokens": len(prompt), "completion_tokens": 20, "total_tokens": len(prompt) + 20}
    assert [each["usage"] for each in outputs if "usage" in each] == [usage]
    assert {each["id"] for each in outputs} == {"cmpl-1"}
    assert (data.count(DONE), data.count(b"role")) == (stream, stream and body is TALK)
    assert b'token_ids":[' not in data


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [TALK, ASK], ids=["chat", "text"])
def test_the_ids_that_we_ask_for_leave_no_trace(proxy, fleet, body, stream):
    answers = []
    for recomputes in (False, True):
        engines = fleet("PD", recomputes=recomputes)
        answers.append(ask(proxy, body | {"stream": stream}))
        assert engines[1].seen[0][1].get("return_token_ids", False) == recomputes
        for engine in engines:
            proxy.drain(engine.address).getresponse()
    assert answers[0] == answers[1]


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"stream": True} | USAGE])
@pytest.mark.parametrize(
    ("body", "length"), [(TALK | {"max_completion_tokens": 21}, 21), (TALK, UNLIMITED), (ASK, 16)]
)
def test_without_ids_it_continues_from_the_text_and_asks_for_them_next_time(proxy, fleet, body, length, more):
    _, d = fleet("PD", takes_ids=False)
    d.script = [recomputed(6), recomputed(4)]
    assert text_in(ask(proxy, body | more)) == text_of(generate(tokens_of(body)[0], length))
    assert all(sent.get("messages", [])[:2] == body.get("messages", []) for _, sent in d.seen)
    ask(proxy, body | more)
    assert d.seen[-1][1]["return_token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_asks_for_ids_gets_them_all(proxy, fleet, stream):
    fleet("PD", merges=True)[1].script = [recomputed(5)]
    data = ask(proxy, TALK | {"stream": stream, "max_tokens": 12, "return_token_ids": True})
    outputs, (prompt,) = events_in(data) or [json.loads(data)], tokens_of(TALK)
    assert [each["prompt_token_ids"] for each in outputs if each.get("prompt_token_ids")] == [prompt]
    tokens = [token for each in outputs for token in each["choices"][0].get("token_ids", ())]
    assert tokens == generate(prompt, 12, merges=True)


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_of_several_is_finished(proxy, fleet, stream):
    fleet("PD", recomputes=True, merges=True)[1].script = [recomputed(3)]
    data = ask(proxy, {"prompt": ["a", "b"], "n": 2, "stream": stream})
    assert [text_in(data, index) for index in range(4)] == [
        text_of(generate(prompt, 16, merges=True)) for prompt in (b"a", b"a", b"b", b"b")
    ]
    assert endings(data) == ["length"] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_reached_token_limit_ends_the_answer(proxy, fleet, stream):
    _, d = fleet("PD", recomputes=True)
    d.script = [recomputed(16)]
    assert (endings(ask(proxy, ASK | {"stream": stream})), len(d.seen)) == (["length"], 1)


@pytest.mark.parametrize("takes_ids", [True, False])
def test_reasoning_continues_only_where_the_engine_takes_ids(proxy, fleet, takes_ids):
    fleet("PD", recomputes=True, takes_ids=takes_ids)[1].script = [recomputed(4, field="reasoning")]
    data = ask(proxy, TALK | {"stream": True, "max_tokens": 10})
    expected = text_of(generate(tokens_of(TALK)[0], 10))
    assert (text_in(data, field="reasoning"), text_in(data)) == (
        expected[:4],
        expected[4:] if takes_ids else "",
    )
    assert ("error" in events_in(data)[-1]) != takes_ids


def test_constrained_output_starts_anew_or_ends_in_an_error(proxy, fleet):
    _, d = fleet("PD", recomputes=True)
    body = TALK | {"max_tokens": 10, "response_format": {"type": "json_object"}}
    d.script = [recomputed(4)]
    assert text_in(ask(proxy, body)) == text_of(generate(tokens_of(TALK)[0], 10))
    assert d.seen[1][1]["messages"] == TALK["messages"]
    d.script = [recomputed(4)]
    data = ask(proxy, body | {"stream": True})
    assert "cannot be taken up" in events_in(data)[-1]["error"]["message"]
    assert not endings(data)


def test_a_later_segment_that_fails_gives_an_error_event(proxy, fleet):
    fleet("PD")[1].script = [recomputed(4), replying(400, '{"error": {\n"message": "too long"}}')]
    assert events_in(ask(proxy, ASK | {"stream": True}))[-1] == {"error": {"message": "too long"}}


def test_a_request_that_never_advances_ends(proxy, fleet):
    fleet("PD")[1].script = [recomputed(0)] * 100
    status, data = proxy.fetch(COMPLETE, ASK)
    assert (status, b"keep running out of KV blocks" in data) == (503, True)
